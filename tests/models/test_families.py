import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig

from horizonlm_base.errors import UserError
from configs.schema import ArchitectureConfig
from models.architecture import resolve_architecture
from models.hf.config import architecture_from_hf, architecture_to_hf
from models.sampling.settings import Sampling
from models.token_layout import TokenLayout
from tests.support import families, tiny
from tests.support.models import load_folder
from tests.support.runs import assert_same_arrays, export, read_tensors
from tests.support.sampling import generate


@pytest.fixture(scope="module", params=families.CONFIGS)
def family(request, tmp_path_factory):
    return request.param, families.write_model(tmp_path_factory.mktemp(request.param), request.param)


def test_logits_agree_with_transformers_wherever_the_example_is_packed(family):
    name, folder = family
    model, params = load_folder(folder)
    short, rest = 21, 300 - 150 - 21
    tokens = np.concatenate([families.TOKENS[0, :short], families.TOKENS[0], np.zeros(rest, int)])
    positions, segments = np.r_[:short, :150, [0] * rest], np.repeat([1, 2, 0], [short, 150, rest])
    forward, layout = jax.jit(model), TokenLayout(positions[None], segments[None], 0 * segments[None])
    packed = forward(params, tokens[None], layout)
    found = packed[:, short : short + 150][families.SCORED]
    np.testing.assert_allclose(found, families.stored(f"logits/{name}"), rtol=0, atol=5e-4)

    # Neither example depends on the other: on its tokens or, under LongRoPE, on its length.
    changed = forward(params, np.where(segments == 1, 7, tokens)[None], layout)
    np.testing.assert_array_equal(changed[0, segments == 2], packed[0, segments == 2])
    alone = jax.tree.map(lambda field: field * (segments == 1), (tokens[None], layout))
    np.testing.assert_array_equal(forward(params, *alone)[0, :short], packed[0, :short])


@pytest.mark.long_except("qwen3_5", "gemma4")
def test_greedy_answers_agree_with_transformers(family):
    name, folder = family
    answers = generate(*load_folder(folder), families.PROMPTS, [], Sampling(families.NEW_TOKENS))
    assert answers == families.stored(f"answers/{name}").tolist()


def test_import_then_export_changes_no_tensor_and_no_setting(family, tmp_path):
    _, folder = family
    export(folder, tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), load_file(folder / "model.safetensors"))
    before, after = (AutoConfig.from_pretrained(each) for each in (folder, tmp_path / "out"))
    assert architecture_from_hf(after.to_dict(), "").layers == architecture_from_hf(before.to_dict(), "").layers


def test_the_few_tensors_that_published_files_hold_in_float32_stay_so(tmp_path):
    file = families.write_model(tmp_path / "model", "qwen3_5") / "model.safetensors"
    tensors = {
        name: tensor if name.endswith(("A_log", "linear_attn.norm.weight")) else tensor.astype("bfloat16")
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file)
    export(file.parent, tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), tensors)


def test_fresh_parameters_have_the_declared_shapes(family):
    model, _ = load_folder(family[1])
    fresh = jax.eval_shape(model.initial_params, jax.random.key(0))
    assert {path: array.shape for path, array in fresh.items()} == model.architecture.parameter_shapes()


@pytest.mark.parametrize("model_type", sorted({config["model_type"] for config in families.CONFIGS.values()}))
def test_what_a_config_leaves_out_is_what_transformers_assumes(model_type):
    sparse = {key: families.CONFIGS["olmo2"][key] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    sparse |= {"model_type": model_type, "num_hidden_layers": 12, "num_attention_heads": 32, "hidden_size": 64}
    if model_type == families.DENSE_GRANITE_4["model_type"]:
        sparse |= families.DENSE_GRANITE_4 | {"layer_types": ["attention"] * 12}
    ours, theirs = (architecture_from_hf(each, "") for each in (sparse, AutoConfig.for_model(**sparse).to_dict()))
    assert (ours.layers, ours.keys | {"options": None}) == (theirs.layers, theirs.keys | {"options": None})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "one for each of the 5 layers"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        (
            "gemma4_moe",
            {
                "num_hidden_layers": 4,
                "layer_types": ["full_attention"] * 4,
                "num_kv_shared_layers": 1,
                "use_double_wide_mlp": True,
            },
            "use_double_wide_mlp",
        ),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("granite", {"mlp_bias": True}, "mlp_bias"),
        ("granite4", {"layer_types": ["attention", "mamba", "attention"]}, "Mamba layers"),
        ("granite4", {"num_local_experts": 4}, "num_local_experts"),
        ("granite4", {"position_embedding_type": None}, "position_embedding_type"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e4}}, "needs YaRN"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "no keys to share"),
        ("gemma4", {"per_layer_config": {"00": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4", {"vocab_size": 300}, "per-layer embeddings have 264 rows"),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "no scaling in the sliding"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("phi3", {"partial_rotary_factor": 1.0}, "need 4 numbers each"),
        ("linear", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' rotary"),
        ("linear", {"rope_parameters": {"rope_type": "default"}}, "rope_scaling contradicts rope_parameters"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, change, message):
    with pytest.raises(UserError, match=message):
        architecture_from_hf(families.CONFIGS[name] | change, "that model")


def resolved(stored, **keys):
    return resolve_architecture(ArchitectureConfig.model_validate(keys), architecture_from_hf(stored, "stored"))


def test_a_user_extends_the_context():
    unscaled = families.CONFIGS["yarn"] | {"rope_scaling": None, "max_position_embeddings": 64}
    extended = resolved(unscaled, rope={"type": "yarn", "factor": 4, "beta_fast": 8})
    assert extended == architecture_from_hf(families.CONFIGS["yarn"], "")
    assert resolved(families.CONFIGS["yarn"], rope={"factor": None}, max_position_embeddings=64) == resolved(unscaled)
    assert resolved(families.CONFIGS["linear"], rope={"factor": 8}).max_position_embeddings == 512
    # Scaling of another type gives way, and the length before it is the original one.
    replaced = resolved(tiny.CONFIG | tiny.VARIANTS["tied_llama3_32"], rope={"type": "yarn", "factor": 2})
    config = json.loads(json.dumps(architecture_to_hf(replaced)))
    assert (config["rope_scaling"]["original_max_position_embeddings"], config["max_position_embeddings"]) == (
        8192,
        16384,
    )


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("olmo2", {"rope": {"type": "yarn"}}, "needs model.rope.factor"),
        ("olmo2", {"rope": {"factor": 2, "beta_fast": 8}}, "beta_fast has no effect with model.rope.type=llama3"),
        ("gemma4", {"rope": {"type": "yarn", "factor": 2}}, "no yarn rotary scaling. Set model.rope.type to linear"),
        ("gemma4", {"options": {"global_head_dim": 8}}, "other parameters than the weights"),
        ("gemma3", {"options": {"layer_type": []}}, "no model.options.layer_type.*layer_types"),
        ("olmo2", {"options": {"layer_types": []}}, "no model.options.layer_types"),
    ],
)
def test_keys_that_would_have_no_effect_or_a_wrong_one_are_refused(name, keys, message):
    with pytest.raises(UserError, match=message):
        resolved(families.CONFIGS[name], **keys)
