"""Suite `storage`: the local disk and host memory that loading, saving, resuming and exporting take, at two sizes."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, locate
from collators.chat.tokenizer import load_tokenizer
from configs.loading import load_config
from configs.schema import ArchitectureConfig
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint
from horizonlm_store.checkpoints.writing import Snapshot, write_checkpoint
from horizonlm_store.export.model_folder import export_model
from horizonlm_store.stored_model import from_checkpoint, open_model
from models.architecture import Architecture
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from tools.benchmarks.harness import run_child
from tools.benchmarks.synthetic import LLAMA_3_2_1B, write_random_model
from trainers.step.state import StateLayout

_TIMES = 10


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    place, results = locate(options.place or scratch) / f"horizonlm-benchmark-{uuid.uuid4().hex}", {}
    for layers in (options.layers, _TIMES * options.layers):
        (local := scratch / f"local-{layers}").mkdir()
        try:
            write_random_model(_architecture(layers, options.width), place / "model")
            caches = dict.fromkeys(("TMPDIR", "HF_HOME", "XDG_CACHE_HOME"), str(local))
            child = run_child([sys.executable, "-m", __name__, str(place)], options.memory_gb, caches)
        finally:
            place.remove()
        if child.problem:
            raise UserError(f"The model of {layers} layers failed: {child.problem}")
        results[layers] = size = json.loads(child.output.splitlines()[-1])
        log.info(f"{layers} layers, a state of {size['state_bytes'] / 1e6:,.0f} MB")
        for name, phase in size["phases"].items():
            disk, memory = phase["disk_bytes"] / 1e6, phase["extra_memory_bytes"] / 1e6
            log.info(f"  {name:<7}{disk:7.2f} MB of disk {memory:6.0f} MB of memory more {phase['seconds']:7.1f} s")
    return {"sizes": results}


def _architecture(layers: int, width: int) -> Architecture:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    shape = {"vocab_size": 4 * width, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return dataclasses.replace(LLAMA_3_2_1B, **shape, **heads)  # type: ignore[arg-type]


def _measure(place: Location) -> dict[str, Any]:
    local, process, phases = locate(os.environ["TMPDIR"]), psutil.Process(), {}
    byte_tokenizer().save_pretrained(tokenizer := Path(local.url, "tokenizer"))
    load_tokenizer(tokenizer, "the benchmark")  # its imports are no part of an export
    model = open_model(str(place / "model"))
    config = load_config(["name=sft", f"initialization={place / 'model'}"], {"data.": "unused"})
    layout = StateLayout.from_config(config, model.architecture)
    shape = ArchitectureConfig(**model.architecture.keys)
    metadata = {"step": 1, "config": {"model": shape.model_dump(mode="json")}}

    before = process.memory_info().rss

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        """Its memory is the peak, less what the process held at first and, on a CPU, the state."""
        start, done, peaks = time.monotonic(), threading.Event(), []

        def watch() -> None:
            while not done.wait(0.01):
                with contextlib.suppress(UserError):  # a file went away while they were listed
                    peaks.append((process.memory_info().rss, sum(local.files().values())))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        yield
        done.set()
        watcher.join()
        memory, disk = map(max, zip(*peaks, (process.memory_info().rss, 0), strict=True))
        extra = memory - before - sum(layout.saved_bytes) * (jax.default_backend() == "cpu")
        phases[name] = {"disk_bytes": disk, "extra_memory_bytes": extra, "seconds": time.monotonic() - start}

    with phase("load"):
        state = jax.block_until_ready(layout.load(model.weights(), None))
    with phase("save"):
        snapshots = [Snapshot({"params": state.params}), Snapshot({"optimizer": state.optimizer})]
        for kind, parts in ((NUMBERED, snapshots[:1]), (RESUME, snapshots)):
            write_checkpoint(Checkpoint.at_step(place / kind, 1), parts, tokenizer, metadata)
    del state, snapshots, parts
    with phase("resume"):
        (saved := Checkpoint.at_step(place / RESUME, 1)).verify()
        state = jax.block_until_ready(layout.load(saved.arrays("params"), saved.arrays("optimizer")))
    with phase("export"):
        export_model(dataclasses.replace(from_checkpoint(saved), checkpoint=None), place / "export", jnp.bfloat16)
    return {"state_bytes": sum(array.nbytes for array in jax.tree.leaves(state)), "phases": phases}


if __name__ == "__main__":
    print(json.dumps(_measure(locate(sys.argv[1]))))
