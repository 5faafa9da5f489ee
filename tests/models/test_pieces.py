"""Reading slices by byte range, and loading them onto a mesh."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizonlm_base.location import LocalLocation
from configs.loading import load_config
from horizonlm_store.stored_model import open_model
from models import pieces, weights
from models.pieces import Piece, box_of, read_pieces
from tests.support import tiny
from trainers.step.state import StateLayout

SHAPE = (4, 6, 10)


class Bytes:
    def __init__(self, content):
        self.content, self.reads = content, []

    def read_range(self, start, stop):
        self.reads.append(stop - start)
        return self.content[start:stop]


def slices(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


@settings(max_examples=150)
@given(st.tuples(*map(slices, SHAPE)), st.permutations(range(3)), st.integers(4, 400), st.integers(0, 100))
def test_any_slice_of_pieces_in_any_order_of_axes_is_numpys(index, order, request_bytes, gap):
    array, parts = np.arange(240, dtype=np.float32).reshape(SHAPE), []
    for own in (np.s_[:, :2], np.s_[:1, 2:], np.s_[1:, 2:]):
        stored = np.ascontiguousarray(array[own].transpose(order))
        strides = tuple(4 * int(np.prod(stored.shape[order.index(axis) + 1 :])) for axis in range(3))
        parts.append(Piece(Bytes(b"header" + stored.tobytes()), 6, box_of(own, SHAPE), strides, np.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_REQUEST_BYTES", request_bytes)
        patch.setattr(pieces, "_LARGEST_GAP", gap)
        found = read_pieces(parts, jax.ShapeDtypeStruct(SHAPE, np.float32), index)
    np.testing.assert_array_equal(found, array[index], strict=True)
    assert max(size for part in parts for size in part.file.reads) <= request_bytes


@pytest.mark.parametrize("mesh", ["mesh.data_axis_size=1", "mesh={data_axis_size:2,tensor_axis_size:2}"])
def test_devices_read_each_byte_of_a_matrix_once_and_a_deep_stack_in_blocks(mesh, tmp_path, monkeypatch, capfd):
    stored = open_model(str(tiny.write_model(tmp_path, "bfloat16")))
    targets = StateLayout.from_config(load_config(["name=quickstart", mesh]), stored.architecture).params
    targets = {path: targets[path].update(dtype=np.float32) for path in targets if not path.endswith("scale")}
    arrays, sizes, read = stored.weights(), [], LocalLocation.read_range
    monkeypatch.setattr(weights, "_BLOCK_BYTES", 13_000)  # two layers of the widest
    monkeypatch.setattr(pieces, "_LARGEST_GAP", 0)
    monkeypatch.setattr(LocalLocation, "read_range", lambda *given: sizes.append(given[2] - given[1]) or read(*given))
    loaded = weights.load_arrays(arrays, targets)
    assert sum(sizes) == 2 * sum(array.size for array in targets.values())
    assert all(loaded[path].sharding.is_equivalent_to(array.sharding, array.ndim) for path, array in targets.items())
    tensors = tiny.random_tensors(tiny.CONFIG)
    for module in ("mlp/up_proj", "mlp/down_proj", "self_attn/k_proj"):
        expected = [tensors[f"model.layers.{layer}.{module.replace('/', '.')}.weight"].T for layer in range(3)]
        np.testing.assert_array_equal(loaded[f"layers/{module}/kernel"], np.stack(expected).astype("bfloat16"))
    assert "rematerialization" not in capfd.readouterr().err
