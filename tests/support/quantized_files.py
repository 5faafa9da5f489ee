"""Quantised copies of a model's folder, with random codes, and the weights that each format's definition gives them.

A format here takes a tensor's name and shape, and returns the tensors to store and the weights that they stand for.
"""

import json
import re
import shutil
import zlib

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from safetensors.numpy import load_file, save_file

from tests.support import families, tiny
from tests.support.quantizing import LEVELS

PROJECTIONS = r".*layers\.\d+\..*(proj(_qkvz?)?|\.w\d)(\.weight)?"
FP8 = {"quant_method": "fp8", "weight_block_size": [20, 12]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
MXFP4 = {"quant_method": "mxfp4"}
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3, -0.0, -0.0625, -8, -12, -4, -6, -2, -3], np.float32) / 12


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def _chance(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def small_float(codes, exponent_bits, mantissa_bits):
    """A sign, a biased exponent and a mantissa, as the Open Compute Project defines E4M3 and E2M1."""
    codes, bias = codes.astype(int), 2 ** (exponent_bits - 1) - 1
    exponent, fraction = (codes >> mantissa_bits) % 2**exponent_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    sign = (-1.0) ** (codes >> exponent_bits + mantissa_bits)
    return (sign * ((exponent > 0) + fraction) * 2.0 ** (np.maximum(exponent, 1) - bias)).astype(np.float32)


def fp8(block=(20, 12), suffix="_scale_inv", scale_type=np.float32, scale_shape=None):
    """`None` in `block` is a whole axis."""

    def quantized(name, shape):
        chance, (*experts, outputs, inputs) = _chance(name), shape
        codes = (chance.randint(0, 127, shape) + 128 * chance.randint(0, 2, shape)).astype(np.uint8)
        rows, columns = np.arange(outputs) // (block[0] or outputs), np.arange(inputs) // (block[1] or inputs)
        grid = *experts, rows[-1] + 1, columns[-1] + 1
        if scale_type in (np.uint8, float8_e8m0fnu):
            exponents = chance.randint(115, 119, grid)
            stored, scales = exponents.astype(np.uint8).view(scale_type), 2.0 ** (exponents - 127)
        else:
            stored = scales = chance.uniform(1e-3, 2e-3, grid).astype(scale_type)
        tensors = {
            name: codes.view(float8_e4m3fn),
            name + suffix: stored if scale_shape is None else stored.reshape(scale_shape),
            name.removesuffix("weight") + "_" * bool(experts) + "activation_scale": np.ones((), np.float32),
        }
        return tensors, small_float(codes, 4, 3) * scales.astype(np.float32)[..., rows[:, None], columns]

    return quantized


def mxfp4(name, shape):
    """gpt-oss's plain experts are `[experts, in, out]`, and its blocks are by `[experts, out, in]`."""
    chance, (experts, inputs, outputs) = _chance(name), shape
    codes = chance.randint(0, 16, (experts, outputs, inputs // 32, 32)).astype(np.uint8)
    exponents = chance.randint(120, 124, codes.shape[:-1])
    weights = small_float(codes, 2, 1) * 2.0 ** (exponents[..., None] - 127)
    tensors = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents.astype(np.uint8)}
    return tensors, weights.reshape(experts, outputs, inputs).mT


def bitsandbytes(kind="nf4", block=64, nested=None, storage=np.uint8):
    def quantized(name, shape):
        chance, size = _chance(name), int(np.prod(shape))
        codes, blocks = chance.randint(0, 16, size).astype(np.uint8), np.arange(size) // block
        state = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": shape}
        levels = _FP4 if kind == "fp4" else LEVELS["nf4"].astype(np.float32)
        own = {"absmax": (scales := chance.uniform(0.2, 0.5, blocks[-1] + 1).astype(np.float32)), "quant_map": levels}
        if nested:
            state |= {"nested_blocksize": nested, "nested_dtype": "float32", "nested_offset": 0.375}
            own["absmax"] = inner = chance.randint(0, 256, len(scales)).astype(np.uint8)
            own["nested_quant_map"] = table = np.linspace(-1, 1, 256, dtype=np.float32) ** 3
            own["nested_absmax"] = outer = chance.uniform(0.1, 0.2, -(-len(scales) // nested)).astype(np.float32)
            scales = table[inner] * outer.repeat(nested)[: len(scales)] + np.float32(0.375)
        own[f"quant_state.bitsandbytes__{kind}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
        packed = {name: (16 * codes[::2] + codes[1::2]).view(storage)[:, None]}
        return packed | {f"{name}.{key}": each for key, each in own.items()}, (levels[codes] * scales[blocks]).reshape(
            shape
        )

    return quantized


def write_pair(model, folder, section, quantized, pattern=PROJECTIONS, dtype=bfloat16):
    """Returns a folder in which the tensors that match `pattern` are quantised, and a plain one of the same model."""
    config = json.loads((model / "config.json").read_text()) | {"dtype": np.dtype(dtype).name}
    stored, plain = {}, {}
    for name, tensor in load_file(model / "model.safetensors").items():
        own, weights = quantized(name, tensor.shape) if re.fullmatch(pattern, name) else (None, tensor)
        plain[name] = np.ascontiguousarray(weights, dtype)
        stored |= own or {name: plain[name]}
    assert len(stored) > len(plain)
    for name, tensors, keys in ("quantized", stored, {"quantization_config": section}), ("plain", plain, {}):
        (shutil.copytree(model, folder / name) / "config.json").write_text(json.dumps(config | keys))
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "quantized", folder / "plain"


def write_gpt_oss_pair(folder, dtype=bfloat16):
    """As in the published models, `down_proj` is square, so its shape does not tell its inputs from its outputs."""
    keys = {"model_type": "gpt_oss", "architectures": None, "num_local_experts": 4, "num_experts_per_tok": 2}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "tie_word_embeddings": False}
    file = tiny.write_model(folder / "source", **keys, **sizes) / "model.safetensors"
    shapes = {f"self_attn.{name}_proj.bias": (32 if name in "kv" else 64,) for name in "qkvo"}
    shapes |= {"self_attn.sinks": (4,), "mlp.router.weight": (4, 64), "mlp.router.bias": (4,)}
    for name, outputs in ("gate_up_proj", 128), ("down_proj", 64):
        shapes |= {f"mlp.experts.{name}": (4, 64, outputs), f"mlp.experts.{name}_bias": (4, outputs)}
    own = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in shapes.items()}
    tensors = {name: each for name, each in load_file(file).items() if ".mlp." not in name}
    save_file(tensors | {name: families.random_tensor(name, shape) for name, shape in own.items()}, file)
    return write_pair(file.parent, folder, MXFP4, mxfp4, r".*experts.*proj", dtype)


def changed(quantized, change):
    """The same format, with `change(tensors, name)` applied to what is stored."""

    def damaged(name, shape):
        tensors, weights = quantized(name, shape)
        change(tensors, name)
        return tensors | {f"{name}.input_scale": np.ones(1, np.float32)}, weights

    return damaged
