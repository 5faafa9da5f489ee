"""Runs and commands that start from quantised files, against those that start from the same weights in plain ones."""

import dataclasses
import json

import numpy as np
import pytest

from configs.loading import load_config
from horizonlm_store.stored_model import open_model
from models.weight_views import ExtendedWeights
from models.weights import load_arrays
from tests.support import tiny
from tests.support.gguf_models import export_gguf
from tests.support.quantized_files import FP8, NF4, bitsandbytes, fp8, write_gpt_oss_pair, write_pair
from tests.support.runs import assert_same_arrays, export, read_tensors
from tests.support.updates import adapter_gradients, assert_same_update
from tests.trainers.test_peft_adapters import write_adapter
from trainers.step.state import StateLayout

LORA = "model.lora.rank=2", "trainer.groups.slow.lr=1e-2"


@pytest.mark.slow
@pytest.mark.long_except("lora")
@pytest.mark.parametrize("keys", [(), LORA, (*LORA, "model.quantize=int8")], ids=["whole", "lora", "int8"])
def test_a_run_is_that_on_the_widened_weights_and_resumes(keys, sft, tmp_path):
    quantized, sft.model = write_pair(sft.model, tmp_path, FP8, fp8())
    sft.train(*keys).succeeded()
    run = dataclasses.replace(sft, folder=tmp_path / "other", model=quantized)
    assert "are in FP8" in run.train(*keys, "trainer.max_steps=1").succeeded().out
    run.train(*keys).succeeded()
    run.assert_same_as(sft)
    options = [[], *[["--base"], ["--adapter"]] * bool(keys), *[["--merge-into", "original"]] * (len(keys) > 2)]
    for number, own in enumerate(options):
        for each in run, sft:
            export(each.folder, each.folder / f"out{number}", *own).succeeded()
        assert_same_arrays(*(read_tensors(each.folder / f"out{number}") for each in (run, sft)))
        assert not any(
            "quantization_config" in file.read_text() for file in (run.folder / f"out{number}").glob("*.json")
        )
    if keys:
        adapter = json.loads((run.folder / "out2" / "adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == str(quantized)


def loaded_for_qlora(model, codec, *keys):
    config = load_config(["name=quickstart", LORA[0], f"model.quantize={codec}", *keys])
    layout = StateLayout.from_config(config, model.architecture)
    return load_arrays(
        ExtendedWeights(model.unmerged_weights(), layout.architecture, 0),
        {path: array for path, array in layout.params.items() if "kernel_" in path},
    )


def test_qlora_keeps_the_codes_of_nf4_and_quantises_the_layers_left_plain(tmp_path):
    source = tiny.write_model(tmp_path / "source", hidden_size=64, head_dim=32, intermediate_size=128)
    quantized, plain = write_pair(source, tmp_path, NF4, bitsandbytes(), r".*layers\.[02]\..*proj\.weight")
    adapter, stored = write_adapter(tmp_path / "adapter", plain), read_tensors(quantized)
    fresh = loaded_for_qlora(open_model(plain), "nf4")
    for model in open_model(quantized), open_model(adapter, base=str(quantized)):
        found = loaded_for_qlora(model, "nf4", "mesh.tensor_axis_size=2")
        for module in "mlp.down_proj", "self_attn.k_proj":
            for leaf, suffix in ("codes", ""), ("scales", ".absmax"):
                array = found[path := f"layers/{module.replace('.', '/')}/kernel_{leaf}"]
                np.testing.assert_array_equal(
                    array[2].T.ravel(), stored[f"model.layers.2.{module}.weight{suffix}"].ravel()
                )
                np.testing.assert_array_equal(array[1], fresh[path][1])


def test_qlora_keeps_the_codes_of_mxfp4(tmp_path):
    quantized, _ = write_gpt_oss_pair(tmp_path)
    found = loaded_for_qlora(open_model(quantized), "mxfp4", "mesh.expert_axis_size=2")
    for leaf, suffix in ("codes", "blocks"), ("scales", "scales"):
        stored = read_tensors(quantized)[f"model.layers.1.mlp.experts.gate_up_proj_{suffix}"].reshape(4, 128, -1)
        np.testing.assert_array_equal(found[f"layers/mlp/experts/up_proj/kernel_{leaf}"][1], stored[:, 1::2].mT)


@pytest.mark.slow
def test_experts_in_mxfp4_train_as_the_widened_ones_do(tmp_path):
    quantized, plain = write_gpt_oss_pair(tmp_path)
    assert_same_update(adapter_gradients(quantized, "model.quantize=mxfp4"), adapter_gradients(plain))


def test_an_adapter_merges_into_a_quantised_base_on_the_hub(tiny_model, hub, tmp_path):
    quantized, plain = write_pair(tiny_model, tmp_path, NF4, bitsandbytes("fp4", nested=4))
    hub.add("someone/model-bnb-4bit", quantized)
    adapter = write_adapter(tmp_path / "adapter", plain, base_model_name_or_path="someone/model-bnb-4bit")
    found, expected = (open_model(adapter, base=base).weights() for base in (None, str(plain)))
    for path, array in expected.types.items():
        whole = (slice(None),) * array.ndim
        np.testing.assert_array_equal(found.read(path, whole), expected.read(path, whole), strict=True)


def test_a_gguf_file_is_that_of_the_widened_weights(tiny_model, tmp_path):
    for folder in write_pair(tiny_model, tmp_path, FP8, fp8()):
        export_gguf(folder, tmp_path / f"{folder.name}-out" / "a.gguf").succeeded()
    found, expected = ((tmp_path / f"{name}-out" / "a.gguf").read_bytes() for name in ("quantized", "plain"))
    assert found == expected
