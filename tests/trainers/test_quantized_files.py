"""Runs and commands that start from quantised files, against those that start from the same weights in plain ones."""

import dataclasses
import json

import numpy as np
import pytest

from horizonlm_store.stored_model import open_model
from tests.support.gguf_models import export_gguf
from tests.support.quantized_files import FP8, NF4, bitsandbytes, fp8, write_pair
from tests.support.runs import assert_same_arrays, export, read_tensors
from tests.trainers.test_peft_adapters import write_adapter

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
