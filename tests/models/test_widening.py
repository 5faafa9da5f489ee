"""Quantised files against plain ones that the tests have widened by each format's definition, and against peers."""

import json
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2, float8_e8m0fnu
from safetensors.numpy import load_file, save_file

from horizonlm_base.errors import UserError
import models.hf.widening
import models.pieces
from horizonlm_store.stored_model import open_model
from models.quantization import dequantize
from models.weights import read_codes
from tests.support import families, tiny
from tests.support.quantized_files import (
    FP8,
    NF4,
    PROJECTIONS,
    bitsandbytes,
    changed,
    compressed,
    fp8,
    write_gpt_oss_pair,
    write_pair,
)
from tests.support.runs import assert_same_arrays, export, read_tensors

WHOLE = {"quant_method": "fp8", "weight_block_size": None}
FORMATS = {
    "blocks": (FP8, fp8()),
    "bfloat16_scales": (FP8, fp8(scale_type=bfloat16)),
    "e8m0_scales": (FP8, fp8(scale_type=float8_e8m0fnu)),
    "mxfp8": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, fp8((1, 32), scale_type=np.uint8)),
    "tensors": (WHOLE, fp8((None, None), scale_type=bfloat16, scale_shape=())),
    "compressed_tensors": (compressed(strategy="tensor"), fp8((None, None), "_scale", scale_shape=(1,))),
    "compressed_channels": (compressed(strategy="channel"), fp8((1, None), "_scale", bfloat16)),
    "compressed_blocks": (compressed(strategy="block", block_structure=[20, 12]), fp8(suffix="_scale")),
    "compressed_groups": (compressed(strategy="group", group_size=16), fp8((1, 16), "_scale")),
    "nf4": (NF4, bitsandbytes()),
    "nested_nf4": (NF4, bitsandbytes(nested=5, storage=bfloat16)),
    "fp4_with_a_short_block": (NF4, bitsandbytes("fp4", block=1024)),
}


def write_source(folder, name):
    if name != "fused_experts":
        return families.write_model(folder, name)
    tensors = load_file(families.write_model(folder, "qwen3_5_moe") / "model.safetensors")
    for experts in {name.partition(".0.gate_proj")[0] for name in tensors if ".experts.0.gate_proj" in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{number}.{part}_proj.weight") for number in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{experts}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_same_weights(quantized, plain):
    """Each array is compared whole and in a random slice. The tests' NF4 levels differ in their last digit."""
    found, expected, chance = open_model(quantized).weights(), open_model(plain).weights(), np.random.RandomState(0)
    assert found.types == expected.types
    for path, array in expected.types.items():
        part = tuple(slice(first := chance.randint(size), chance.randint(first, size) + 1) for size in array.shape)
        for index in (slice(None),) * array.ndim, part:
            ours, theirs = (each.read(path, index).astype(np.float32) for each in (found, expected))
            np.testing.assert_allclose(ours, theirs, rtol=2e-6, err_msg=path)


@pytest.fixture
def small_reads(monkeypatch):
    monkeypatch.setattr(models.pieces, "_REQUEST_BYTES", 3000)
    monkeypatch.setattr(models.hf.widening, "_WEIGHTS_AT_ONCE", 200)


@pytest.mark.parametrize(
    ("source", "form"),
    [
        *(("phi3", form) for form in FORMATS),
        *((source, form) for source in ("mixtral", "fused_experts", "qwen3_next") for form in ("blocks", "nested_nf4")),
        ("fused_experts", "compressed_channels"),
    ],
)
def test_any_slice_is_widened_as_its_format_defines(source, form, small_reads, tmp_path):
    section, quantized = FORMATS[form]
    pattern, dtype = rf"(?!.*layers\.1\.self_attn)({PROJECTIONS}|lm_head.*)", np.float32 if section is NF4 else bfloat16
    assert_same_weights(
        *write_pair(write_source(tmp_path / "source", source), tmp_path, section, quantized, pattern, dtype)
    )


def test_any_slice_of_gpt_oss_is_widened_as_mxfp4_defines(small_reads, tmp_path):
    assert_same_weights(*write_gpt_oss_pair(tmp_path))


def test_scales_that_do_not_fit_their_mxfp4_blocks_and_unsloths_experts_are_refused(tmp_path):
    folder, _ = write_gpt_oss_pair(tmp_path)
    tensors, name = load_file(file := folder / "model.safetensors"), "model.layers.1.mlp.experts.down_proj_scales"
    save_file(tensors | {name: tensors[name][:3]}, file)
    with pytest.raises(UserError, match=re.escape(f"{name} is (3, 64, 2), which does not fit")):
        open_model(folder).weights()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": NF4}))
    with pytest.raises(UserError, match="Unsloth's own layout"):
        open_model(folder)


def test_without_a_type_in_the_config_weights_get_that_of_the_embedding(tiny_model, tmp_path):
    quantized, plain = write_pair(tiny_model, tmp_path, FP8, fp8(), dtype=np.float16)
    (quantized / "config.json").write_text(json.dumps(tiny.CONFIG | {"quantization_config": FP8}))
    assert_same_weights(quantized, plain)


@pytest.mark.parametrize("source", ["phi3", "mixtral"])
def test_nf4_gives_its_codes_and_scales_for_blocks_of_our_size(source, small_reads, tmp_path):
    model = write_source(tmp_path / "source", source)
    quantized, _ = write_pair(
        model, tmp_path, NF4, bitsandbytes(nested=5), rf"(?!.*layers\.0){PROJECTIONS}", np.float32
    )
    stored, path = open_model(quantized).weights(), f"layers/mlp/{'experts/' * (source == 'mixtral')}up_proj/kernel"
    index = slice(1, 2), *[slice(1, 3)] * (source == "mixtral"), slice(16, 32), slice(5, 41)
    np.testing.assert_array_equal(dequantize(*read_codes(stored, path, index, "nf4", 16)), stored.read(path, index))
    assert read_codes(stored, path, (slice(0, 2), *index[1:]), "nf4", 16) is None


def test_an_export_widens_the_towers_too_and_says_nothing_of_quantisation(tmp_path):
    tensors = load_file(families.write_model(source := tmp_path / "source", "gemma3") / "model.safetensors")
    tensors = {f"language_model.{name}": each for name, each in tensors.items()}
    save_file(tensors | {"vision_tower.layers.0.q_proj.weight": np.ones((6, 25), "f")}, source / "model.safetensors")
    for number, (section, form) in enumerate([(FP8, fp8()), (NF4, bitsandbytes("fp4", nested=2))]):
        text = families.CONFIGS["gemma3"] | {"quantization_config": section}
        (source / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
        quantized, plain = write_pair(source, tmp_path / str(number), section if number else None, form)
        export(quantized, out := tmp_path / f"out{number}").succeeded()
        assert_same_arrays(read_tensors(out), read_tensors(plain))
        assert "quant" not in (out / "config.json").read_text()
        assert "widened from" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "bitsandbytes' 8 bits"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt (NVFP4)"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "experts in FP4"),
        (
            compressed(type="int", num_bits=4) | {"format": "pack-quantized"},
            "compressed-tensors' int4 (pack-quantized)",
        ),
        (compressed(num_bits=4) | {"format": "nvfp4-pack-quantized"}, "float4 (nvfp4-pack-quantized)"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (FP8 | {"weight_block_size": [0, 128]}, "quantization_config.weight_block_size.0: 0"),
        ("fp8", "a wrong quantization_config: 'fp8'"),
    ],
)
def test_other_schemes_are_refused_by_name_from_the_config_alone(keys, name, tmp_path):
    config = tiny.CONFIG | {"quantization_config": keys} | ({"quantization": keys} if name == "MLX" else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=re.escape(name)):
        open_model(tmp_path)


def replacing(suffix, change):
    return lambda tensors, name: tensors.update({name + suffix: np.array(change(tensors[name + suffix]), order="C")})


STATE = ".quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("blocks", lambda tensors, name: tensors.pop(f"{name}_scale_inv"), "weight_scale_inv is missing"),
        ("blocks", replacing("_scale_inv", np.transpose), "weight_scale_inv should be (2, 6), but it is (6, 2)"),
        ("blocks", replacing("_scale_inv", lambda scales: scales * np.inf), "has a scale that is not finite"),
        ("blocks", replacing("_scale_inv", np.int32), "weight_scale_inv is of type I32"),
        ("blocks", replacing("", lambda codes: codes.astype(bfloat16)), "weight_scale_inv belongs to no tensor in FP8"),
        ("blocks", replacing("", lambda codes: codes.view(float8_e5m2)), "is of type F8_E5M2"),
        ("mxfp8", replacing("_scale_inv", lambda scales: scales | 255), "has a scale that is not finite"),
        ("nf4", replacing(".absmax", lambda scales: scales[1:]), "absmax has 31 values, not 32"),
        ("nf4", replacing("", lambda codes: codes[1:]), "has 1,023 bytes"),
        ("nf4", replacing(STATE, lambda text: text[:-1]), "bitsandbytes__nf4 is damaged"),
        ("nf4", lambda tensors, name: tensors.pop(name + STATE), "belongs to no tensor in bitsandbytes' 4 bits"),
        ("nested_nf4", lambda tensors, name: tensors.pop(f"{name}.nested_absmax"), "nested_absmax is missing"),
    ],
)
def test_damaged_codes_and_scales_are_named(form, change, message, tiny_model, tmp_path):
    section, quantized = FORMATS[form]
    folder, _ = write_pair(tiny_model, tmp_path, section, changed(quantized, change), r".*1\.self_attn\.o_proj.*")
    with pytest.raises(UserError, match=rf"layers\.1\.self_attn\.o_proj.*{re.escape(message)}"):
        open_model(folder).weights().read("layers/self_attn/o_proj/kernel", (slice(None),) * 3)


def test_codes_are_refused_where_the_config_does_not_describe_them(tiny_model, tmp_path):
    with pytest.raises(UserError, match="is of type F8_E4M3, and no quantization_config"):
        open_model(write_pair(tiny_model, tmp_path, None, fp8())[0]).weights()


def assert_widened_as_in(model, folder, tmp_path):
    """`model` is what a peer has made of `folder`."""
    from safetensors.torch import save_file

    export(folder, tmp_path / "ours").succeeded()
    (theirs := tmp_path / "theirs").mkdir()
    save_file({name: each.clone() for name, each in model.state_dict().items()}, theirs / "model.safetensors")
    (theirs / "config.json").write_text((tmp_path / "ours" / "config.json").read_text())
    found, expected = open_model(tmp_path / "ours").weights(), open_model(theirs).weights()
    for path, array in expected.types.items():
        whole = (slice(None),) * array.ndim
        np.testing.assert_array_equal(found.read(path, whole), expected.read(path, whole), err_msg=path, strict=True)


@pytest.mark.peer
@pytest.mark.long_except("nf4-True-uint8-bfloat16")
@pytest.mark.parametrize(
    ("kind", "nested", "storage", "dtype"),
    [
        ("nf4", True, "uint8", "bfloat16"),
        ("nf4", True, "float32", "float32"),
        ("nf4", False, "bfloat16", "float16"),
        ("fp4", False, "uint8", "float32"),
        ("fp4", True, "float16", "bfloat16"),
    ],
)
def test_what_bitsandbytes_wrote_is_widened_as_it_does(kind, nested, storage, dtype, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    source = tiny.write_model(tmp_path / "source", hidden_size=96, intermediate_size=200, tie_word_embeddings=False)
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    )
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, dtype=dtype, device_map="cpu")
    model.save_pretrained(folder := tmp_path / "quantized")
    tiny.byte_tokenizer().save_pretrained(folder)
    assert sum(name.endswith(".absmax") for name in read_tensors(folder)) == 3 * 7 - 3
    assert_widened_as_in(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").dequantize(), folder, tmp_path)


@pytest.mark.peer
@pytest.mark.long_except("mixtral-block0-float")
@pytest.mark.parametrize(
    ("source", "block", "scales"),
    [
        ("mixtral", [16, 8], "float"),
        ("phi3", [16, 8], "ue8m0"),
        ("ministral3", None, "float"),
        ("fused_experts", [4, 4], "float"),
    ],
)
def test_what_transformers_quantised_to_fp8_is_widened_as_it_does(source, block, scales, tmp_path):
    from types import SimpleNamespace

    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    # Its loader quantises only on a GPU, so the test calls the step that does the work.
    settings = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scales)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert
    folder = write_source(tmp_path / "quantized", source)
    tensors = {name: each.to(torch.bfloat16) for name, each in load_file(folder / "model.safetensors").items()}
    tensors |= quantize({name: each for name, each in tensors.items() if re.fullmatch(PROJECTIONS, name)})
    assert any(each.dtype == torch.float8_e4m3fn for each in tensors.values())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"dtype": "bfloat16", "quantization_config": settings.to_dict()})
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    if source == "fused_experts":  # Its loader drops the scales of those.
        fused = {name: each for name, each in tensors.items() if ".experts." in name}
        widened = Fp8Dequantize(None).convert(fused)
        model.load_state_dict({name: widened[name][0] for name in fused if name.endswith("_proj")}, strict=False)
    assert_widened_as_in(model, folder, tmp_path)


@pytest.mark.peer
def test_mxfp4_is_widened_as_in_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, Mxfp4Config

    folder, _ = write_gpt_oss_pair(tmp_path)  # transformers writes this format only on a GPU.
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True))
    assert_widened_as_in(model, folder, tmp_path)
