import json
import math

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from horizonlm_base.errors import UserError
from configs.loading import load_config
from configs.schema import ArchitectureConfig
from horizonlm_store.stored_model import open_model
from models.architecture import resolve_architecture
from models.hf.config import architecture_from_hf
from models.weights import load_arrays
from tests.support import tiny
from tests.support.runs import SHARED
from trainers.step.state import StateLayout

LLAMA = SHARED / "model-configs" / "Llama-3.2-1B-Instruct.json"


@pytest.mark.skipif(not LLAMA.exists(), reason="Llama 3.2's config is not here")
def test_the_baseline_agrees_with_the_published_config(caplog):
    published = architecture_from_hf(json.loads(LLAMA.read_text()), "Llama")
    assert resolve_architecture(load_config(["name=baseline-fixed"]).model, published).parameter_count == 1_235_814_400
    assert not caplog.text


def test_both_layouts_of_the_rotary_settings_are_read():
    scaling = tiny.llama3_scaling(32.0)
    old = architecture_from_hf(tiny.CONFIG | {"rope_scaling": scaling}, "4")
    without_theta = {key: value for key, value in tiny.CONFIG.items() if key != "rope_theta"}
    assert architecture_from_hf(without_theta | {"rope_parameters": scaling | {"rope_theta": 500000.0}}, "5") == old
    assert (old.rope.theta, old.rope.factor) == (500000.0, 32.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic' rotary"),
        ({"hidden_size": None}, "not a complete Llama config"),
        ({"hidden_size": -4}, "has a wrong hidden_size"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        architecture_from_hf(tiny.CONFIG | change, "that model")


def test_a_shape_that_contradicts_the_weights_points_to_model_auto():
    with pytest.raises(UserError, match=r"model.hidden_size is 64, not 32.*model=auto"):
        resolve_architecture(ArchitectureConfig(hidden_size=64), architecture_from_hf(tiny.CONFIG, "tiny"))


def test_many_files_load_shard_by_shard(tmp_path):
    stored = open_model(str(tiny.write_model(tmp_path, files=3, tie_word_embeddings=False)))
    layout = StateLayout.from_config(load_config(["name=quickstart"]), stored.architecture)
    weights, largest_read = stored.weights(), {}
    read = weights.read

    def recording(path, index):
        part = read(path, index)
        largest_read[path] = max(part.size, largest_read.get(path, 0))
        return part

    weights.read = recording
    params = load_arrays(weights, jax.tree.map(lambda t: t.update(dtype=np.float32), layout.params))
    tensors = tiny.random_tensors(tiny.CONFIG | {"tie_word_embeddings": False})
    np.testing.assert_array_equal(
        params["layers/mlp/down_proj/kernel"][2], tensors["model.layers.2.mlp.down_proj.weight"].T
    )
    np.testing.assert_array_equal(params["lm_head/kernel"], tensors["lm_head.weight"].T)
    matrices = [path for path in params if not path.endswith("/scale")]
    assert [largest_read[path] for path in matrices] == [math.prod(params[path].shape) // 8 for path in matrices]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight should be .* missing"),
        (lambda tensors: tensors.update({"model.layers.0.self_attn.q_proj.bias": np.zeros(64, "f")}), "no place for"),
        (lambda tensors: tensors.update({"lm_head.weight": np.zeros((264, 32), "f")}), "different lm_head"),
        (lambda tensors: tensors.update({"model.norm.weight": np.zeros(32, "i1")}), "of type I8"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(change, message, tmp_path):
    file = tiny.write_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(UserError, match=message):
        open_model(str(tmp_path)).weights()


def test_a_truncated_file_is_named(tmp_path):
    file = tiny.write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        open_model(str(tmp_path)).weights()
