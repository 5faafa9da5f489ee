"""The files of a checkpoint: who writes them, how many there are, and what is checked when they are read."""

import dataclasses
import math
import shutil
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from configs.loading import load_config
from models.resolution import resolve_architecture
from models.weights import by_path
from sharding.platforms import TPU
from tests.support.runs import assert_same_arrays, read_checkpoint
from tools.planning.arithmetic import abstract_mesh
from trainers.step.state import StateLayout
from trainers.storage.checkpoints import arrays, shards
from trainers.storage.checkpoints.checkpoint import Checkpoint, DamagedCheckpoint
from trainers.storage.checkpoints.writing import Snapshot, write_checkpoint
from trainers.storage.location import locate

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
    mesh, files, written = Mesh(chips, abstract.axis_names), {}, Counter()
    for item, tree in layout.saved_items.items():
        placed = {path: a.update(sharding=NamedSharding(mesh, a.sharding.spec)) for path, a in by_path(tree).items()}
        files |= shards.plan_files(item, placed)
    for file in files.values():
        written[file.host] += (size := sum(4 * math.prod(map(len, shard.box)) for shard in file.shards))
        assert size <= 2e9
        assert {shard.device.process_index for shard in file.shards} == {file.host}
    assert len(files) < 1000
    assert sum(written.values()) == pytest.approx(3 * 4 * 70.55e9, rel=1e-3)
    assert max(written.values()) < 1.2 * sum(written.values()) * chips_a_host / 256


def test_the_weights_of_a_step_are_written_once_and_each_folder_stands_alone(run, unbroken):
    run.train("trainer.max_steps=2").succeeded()
    (numbered,), (full,) = (list(run.saved(2, kind).glob("state/params-*")) for kind in ("checkpoints", "resume"))
    assert numbered.samefile(full)
    shutil.rmtree(run.folder / "checkpoints")
    run.train().succeeded()
    run.assert_same_as(unbroken)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Arrays that were replaced, in their own memory, before they were written."""
    monkeypatch.setattr(shards, "FILE_BYTES", 1000)
    monkeypatch.setattr(arrays, "CHECKED_BYTES", 64)
    values = {"stack": np.arange(900, dtype="f").reshape(9, 10, 10), "half": np.ones(7, "bfloat16"), "n": np.int32(3)}
    tree = jax.tree.map(jnp.array, values)
    snapshot = Snapshot("params", tree)
    jax.block_until_ready(jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(tree))
    checkpoint = Checkpoint(locate(tmp_path / "1"))
    write_checkpoint(
        checkpoint, [snapshot], tmp_path / "none", {"step": 1, "config": {}, "checkpoint_items": ["params"]}
    )
    return checkpoint.location, values


def test_a_shard_larger_than_a_file_is_cut_and_holds_the_values_of_its_step(saved):
    folder, values = saved
    assert len(list(folder.path.glob("state/*.safetensors"))) == 5
    assert_same_arrays(read_checkpoint(folder.path), {f"params/{path}": array for path, array in values.items()})
    stored = Checkpoint(folder).arrays("params")
    assert_same_arrays({path: stored.read(path, ()) for path in stored.types}, values)


def test_a_range_is_checked_without_the_rest_of_its_file(saved):
    folder, values = saved
    file = max(folder.path.glob("state/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    stored = Checkpoint(folder).arrays("params")
    np.testing.assert_array_equal(stored.read("stack", np.s_[3:, :7]), values["stack"][3:, :7])
    with pytest.raises(DamagedCheckpoint, match=f"{file.name} does not match its checksum"):
        stored.read("stack", np.s_[8:, 9:])
