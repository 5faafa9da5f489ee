"""The files of a checkpoint: who writes them, how many there are, and what is checked when they are read."""

import dataclasses
import math
import shutil
import subprocess
import sys
import types
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint._src.serialization.replica_slices import get_balanced_replica_ids

from horizonlm_base.errors import UserError
from horizonlm_base.location import locate
from configs.loading import load_config
from horizonlm_store.checkpoints import orbax_adapter, writing
from horizonlm_store.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from horizonlm_store.checkpoints.writing import Snapshot, write_checkpoint
from models.architecture import resolve_architecture
from sharding.mesh import abstract_mesh
from sharding.platforms import TPU
from tests.support.buckets import bucket_server
from tests.support.runs import ROOT, assert_same_arrays, read_checkpoint
from trainers.step.state import StateLayout

LLAMA_70B = (
    "model={vocab_size:128256,hidden_size:8192,intermediate_size:28672,num_hidden_layers:80,num_attention_heads:64,"
    "num_key_value_heads:8,head_dim:128,max_position_embeddings:8192,tie_word_embeddings:false}"
)


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    platform: str = "tpu"
    device_kind: str = "TPU v5"


@pytest.mark.parametrize(("chips_a_host", "replicas"), [(4, 1), (1, 1), (4, 4)])
def test_a_state_of_70b_on_256_chips_has_few_files_of_which_all_hosts_write_as_much(chips_a_host, replicas):
    config = load_config(
        ["name=sft", "initialization=a/b", LLAMA_70B, f"mesh.data_axis_size={replicas}"], {"data.": "a"}
    )
    abstract = abstract_mesh(config.mesh, 256)
    layout = StateLayout.from_config(config, resolve_architecture(config.model), abstract, None, TPU)
    chips = np.array([Chip(n, n // chips_a_host) for n in range(256)]).reshape(abstract.axis_sizes)
    mesh, files, written = Mesh(chips, abstract.axis_names), 0, Counter()
    for tree in layout.saved_items.values():
        arrays = [
            types.SimpleNamespace(
                shape=a.shape, sharding=NamedSharding(mesh, a.sharding.spec), nbytes=a.size * a.dtype.itemsize
            )
            for a in jax.tree.leaves(tree)
            if a.size
        ]
        by_host = Counter()
        for array, replica in zip(arrays, get_balanced_replica_ids(arrays, False), strict=True):
            holders = {}
            for chip, index in array.sharding.devices_indices_map(array.shape).items():
                holders.setdefault(str(index), []).append(chip)
            for each in holders.values():
                by_host[each[replica].process_index] += array.nbytes / len(holders)
        size = writing.file_bytes(sum(by_host.values()))
        assert size <= 2e9
        files += sum(math.ceil(own / size) for own in by_host.values()) + 4  # as the next test finds on a disk
        written += by_host
    assert files < 1000
    assert sum(written.values()) == pytest.approx(3 * 4 * 70.55e9, rel=1e-3)
    assert max(written.values()) < 1.2 * sum(written.values()) * chips_a_host / 256


def save(folder, tree):
    checkpoint = Checkpoint(locate(folder) / "1")
    write_checkpoint(checkpoint, [tree], ROOT / "no-tokenizer", {"step": 1, "config": {}})
    return checkpoint.location


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Arrays that were replaced, in their own memory, before they were written."""
    monkeypatch.setattr(writing, "SMALLEST_FILE", 8000)
    monkeypatch.setattr(writing, "CHUNK_BYTES", 4000)
    values = {"stack": np.arange(9000, dtype="f").reshape(9, 10, 100), "half": np.ones(7, "bfloat16"), "n": np.int32(3)}
    tree = jax.tree.map(jnp.array, values)
    snapshot = Snapshot({"params": tree})
    jax.block_until_ready(jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(tree))
    return save(tmp_path, snapshot), values


def test_a_shard_larger_than_a_file_is_cut_and_holds_the_values_of_its_step(saved):
    folder, values = saved
    assert len((folder / "state").files()) == math.ceil(36_000 / 8000) + 4, (folder / "state").files()
    assert_same_arrays(read_checkpoint(folder.path), {f"params/{path}": array for path, array in values.items()})
    stored = Checkpoint(folder).arrays("params")
    assert_same_arrays({path: stored.read(path, ()) for path in stored.types}, values)


def test_the_weights_of_a_step_are_written_once_and_each_folder_stands_alone(run, unbroken):
    run.train("trainer.max_steps=2").succeeded()
    (numbered,), (full,) = (list(run.saved(2, kind).glob("state/*_0/d/*")) for kind in ("checkpoints", "resume"))
    assert numbered.samefile(full)
    shutil.rmtree(run.folder / "checkpoints")
    run.train().succeeded()
    run.assert_same_as(unbroken)


def test_a_range_is_checked_without_the_rest_of_its_file(saved):
    folder, values = saved
    last = values["stack"][8, 9].tobytes()
    (file,) = (file for file in folder.path.glob("state/*/d/*") if last in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(last, last[:-1] + b"\1"))
    stored = Checkpoint(folder).arrays("params")
    np.testing.assert_array_equal(stored.read("stack", np.s_[3:8, :7]), values["stack"][3:8, :7])
    with pytest.raises(DamagedCheckpoint, match=r"params/stack .* does not match its checksum"):
        stored.read("stack", np.s_[8:, 9:])
    with pytest.raises(Exception, match=r"(?i)checksum|digest"):
        read_checkpoint(folder.path)


def test_a_flipped_bit_in_any_file_is_found_or_changes_no_array(saved):
    folder, values = saved
    chance, found = np.random.default_rng(0), Counter()
    for file in (file for file in sorted(folder.path.rglob("state/**/*")) if file.is_file() and file.stat().st_size):
        intact = file.read_bytes()
        for place in (0, len(intact) - 1, *chance.integers(len(intact), size=10)):
            file.write_bytes(intact[:place] + bytes([intact[place] ^ 1 << place % 8]) + intact[place + 1 :])
            try:
                Checkpoint(folder).verify()
            except DamagedCheckpoint:
                found[file] += 1
            else:  # a data file also holds parts of its host's own index, which nothing reads
                stored = Checkpoint(folder).arrays("params")
                assert_same_arrays({path: stored.read(path, ()) for path in stored.types}, values)
        file.write_bytes(intact)
        assert found[file] > 6, file


def test_plain_orbax_restores_onto_another_mesh(tmp_path):
    values, mesh = np.arange(64, dtype="f").reshape(8, 8), Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
    folder = save(
        tmp_path, Snapshot({"params": {"w": jax.device_put(values, NamedSharding(mesh, PartitionSpec("b")))}})
    )
    wanted = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec(None, ("a", "b"))))
    restored = ocp.StandardCheckpointer().restore(folder.path / "state", {"params": {"w": wanted}})["params"]["w"]
    assert restored.sharding == wanted.sharding
    np.testing.assert_array_equal(restored, values)


@pytest.mark.slow
def test_a_bucket_out_of_reach_is_not_taken_for_damage(monkeypatch):
    monkeypatch.setitem(orbax_adapter._RETRIES, "max_retries", 1)
    with bucket_server("s3") as server:
        stored = Checkpoint(save("s3://runs/a", Snapshot({"params": {"w": jnp.ones(1000)}}))).arrays("params")
        server.kill()
        server.wait()
        with pytest.raises(UserError, match=r"Cannot use s3://runs/a/1/state: .* the network") as raised:
            stored.read("w", ())
    assert not isinstance(raised.value, DamagedCheckpoint)
    assert "test-key-id" not in str(raised.value)


@pytest.mark.slow
def test_orbax_neither_logs_nor_configures_a_scripts_logging(tmp_path):
    script = f"""
import logging, pathlib, horizonlm, jax
from horizonlm_base.location import locate
from horizonlm_store.checkpoints import checkpoint, writing
for step in (1, 2):
    assert step == 2 or not logging.root.handlers
    saved = checkpoint.Checkpoint(locate({str(tmp_path)!r}) / str(step))
    snapshots = [writing.Snapshot({{"params": {{"w": jax.numpy.ones(3)}}}})]
    writing.write_checkpoint(saved, snapshots, pathlib.Path("no-tokenizer"), {{"step": step, "config": {{}}}})
    assert step == 2 or not logging.root.handlers
    logging.basicConfig(level="INFO")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
