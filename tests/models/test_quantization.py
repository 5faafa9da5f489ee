"""The codecs against their definitions, and stored weights seen through them."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from horizonlm_base.errors import UserError
from models.parameters import ParameterSpec
from models.quantization import CODES, NF4_LEVELS, SCALES, dequantize, quantize, quantized_table
from models.weight_views import DequantizedWeights, QuantizedWeights
from tests.support.quantized_files import small_float
from tests.support.quantizing import LEVELS, nearest_levels, rounded

KERNEL = np.random.default_rng(0).normal(0, 0.02, (2, 3, 192, 10)).astype(np.float32)  # [layers, experts, in, out]
KERNEL[0, 1, 64:128, 4] = 0
TABLE = {
    "layers/up/kernel": ParameterSpec(
        KERNEL.shape, ("layer", "expert", "hidden", "mlp"), "projection", "normal", (0, 1)
    )
}


def test_nf4_codes_are_the_papers():
    np.testing.assert_allclose(NF4_LEVELS, LEVELS["nf4"], atol=3e-7)
    codes, scales = quantize(KERNEL, "nf4", 64)
    numbers, peaks = nearest_levels(KERNEL.mT, "nf4")
    np.testing.assert_array_equal(codes.mT.ravel(), 16 * numbers.ravel()[::2] + numbers.ravel()[1::2])
    np.testing.assert_array_equal(scales.mT.ravel(), peaks.ravel())


@pytest.mark.parametrize("codec", LEVELS)
def test_any_slice_of_a_stack_of_experts_is_that_of_the_whole(codec):
    reads = []
    stored = SimpleNamespace(
        types={"layers/up/kernel": jax.ShapeDtypeStruct(KERNEL.shape, KERNEL.dtype)},
        outer_axes={},
        read=lambda _, index: reads.append(index) or KERNEL[index],
    )
    shape = SimpleNamespace(
        parameters=quantized_table(TABLE, codec),
        quantization=codec,
        quantized_kernels=list(TABLE),
        unquantized=SimpleNamespace(parameters=TABLE),
    )
    weights, expected = QuantizedWeights(stored, shape), rounded(KERNEL.mT, codec).mT
    whole = {name: weights.read(f"layers/up/{name}", ()) for name in (CODES, SCALES)}
    assert len(reads) == 6  # each matrix once
    index = np.s_[1:2, 1:3, 35:70, 2:9]
    np.testing.assert_array_equal(weights.read(f"layers/up/{CODES}", index), whole[CODES][index])
    widened = DequantizedWeights(weights, shape, np.float32).read("layers/up/kernel", index)
    np.testing.assert_allclose(widened, expected[index], atol=3e-8)
    one_expert = {name: array[0, 1] for name, array in whole.items()}
    np.testing.assert_allclose(jax.jit(dequantize)(one_expert[CODES], one_expert[SCALES]), expected[0, 1], atol=3e-8)


def test_mxfp4_rounds_as_its_specification_says_and_only_once():
    blocks = KERNEL.mT.astype(np.float64).reshape(-1, 32)
    scales = 2 ** (np.floor(np.log2(np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-30))) - 2)
    levels = small_float(np.arange(16), 2, 1)
    nearest = levels[np.abs((blocks / scales)[..., None] - levels).argmin(axis=-1)]
    expected = (nearest * scales).reshape(KERNEL.mT.shape).mT.astype(np.float32)
    np.testing.assert_array_equal(dequantize(*quantize(KERNEL, "mxfp4", 32)), expected)
    np.testing.assert_array_equal(jax.jit(dequantize)(*quantize(expected, "mxfp4", 32)), expected)
    with np.errstate(invalid="ignore"):
        assert not np.isfinite(dequantize(*quantize(np.array([[np.nan], [1.0]]), "mxfp4", 2))).any()


def test_mxfp4_applies_to_experts_alone():
    dense = {"layers/q/kernel": ParameterSpec.of("projection", "normal", hidden=64, heads=8).stacked((0,))}
    shapes = {path: spec.shape for path, spec in quantized_table(TABLE | dense, "mxfp4").items()}
    assert shapes == {
        f"layers/up/{CODES}": (2, 3, 96, 10),
        f"layers/up/{SCALES}": (2, 3, 6, 10),
        "layers/q/kernel": (1, 64, 8),
    }
    with pytest.raises(UserError, match="is for experts"):
        quantized_table(dense, "mxfp4")


@pytest.mark.parametrize("codec", LEVELS)
def test_a_weight_that_is_not_finite_is_not_hidden(codec):
    codes, scales = quantize(np.array([[np.nan], [1.0]]), codec, 2)
    assert np.isnan(dequantize(codes, scales)).all()


def test_inputs_that_make_no_blocks_are_refused():
    with pytest.raises(UserError, match=r"the 100 of layers/up/kernel.*model\.quantize"):
        quantized_table({path: spec._replace(shape=(2, 3, 100, 10)) for path, spec in TABLE.items()}, "nf4")
