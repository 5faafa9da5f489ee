"""The real update, compiled for devices that only describe a TPU slice or some GPUs."""

import importlib.util
import os
from typing import Any

import jax
from jax._src import cloud_tpu_init
from jax.experimental import topologies

from horizonlm_base.errors import UserError
from configs.registry import objective_class
from configs.schema import RunConfig
from models.attention.backends import backend_for
from models.sampling.generator import Generator
from sharding.mesh import EXPERT, SEQUENCE, TENSOR
from tools.planning.gpu_work import COUNTS, count_work
from tools.planning.hardware import Cluster
from tools.planning.traffic import find_collectives
from trainers.step.forward import Plan
from trainers.step.layout import shard_bytes
from trainers.step.planning import fit_into_memory
from trainers.step.programs import Programs
from trainers.step.state import StateLayout

# Without these, libtpu asks the cloud's metadata server what machine this is, and writes logs to /tmp.
_NO_MACHINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def describe_devices(cluster: Cluster) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("Compiling for a TPU needs libtpu. Install it with: pip install 'jax[tpu]'")
    os.environ.update(_NO_MACHINE)
    # Only on a TPU's host does JAX write kernels for the installed libtpu. Elsewhere they can be too new for it.
    cloud_tpu_init.running_in_cloud_tpu_vm = True
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if cluster.chips == 1 else {}
    if str(cluster.topology).count("x") == 2:  # v4 and v5p run a chip's two cores as one device
        options["chip_config_name"] = "megacore"
    return topologies.get_topology_desc(str(cluster.topology), "tpu", **options).devices


def compile_to_fit(config: RunConfig, layout: StateLayout, backend: str, plans: list[Plan], budget: int) -> Programs:
    objective, attention = objective_class(config.trainer.target)(config), backend_for(backend, layout.platform)
    return fit_into_memory(
        layout,
        plans,
        lambda plan: Programs(layout, objective.row_sums, attention, plan, objective.target_extras),
        budget,
    )


def work_per_token(programs: Programs) -> dict[str, float]:
    """On a GPU, for a full row in which every token is a target. Calls are counted for the whole micro-batch."""
    plan, scoring = programs.plan, [programs.accompany[name] for name in programs.layout.running_companions]
    tokens = plan.row_tokens // programs.layout.mesh.shape[SEQUENCE]
    turns = tokens / plan.logit_chunk, _expert_turns(programs, tokens)
    counts = [count_work(each.as_text(), *turns) for each in (programs.accumulate, *scoring)]
    totals = {name: sum(each[name] for each in counts) for name in COUNTS}
    return totals | {name: totals[name] / tokens for name in ("product_flops", "moved_bytes")}


def _expert_turns(programs: Programs, tokens: int) -> float:
    """At even load, where each device has `tokens`."""
    layout, sizes = programs.layout, programs.layout.mesh.shape
    if (experts := layout.architecture.experts) is None:
        return 0
    return experts.blocking(layout.platform, tokens * sizes[TENSOR] * sizes[EXPERT], sizes[EXPERT]).expected_turns


def work_per_sampling_step(generator: Generator) -> dict[str, float]:
    """On a GPU, for one more token of each answer of the largest wave, with full caches.

    The products must read the weights and the caches once. Moved bytes are those of all other kernels.
    """
    assert generator.largest_wave
    program, arguments = generator.fullest_calls(generator.largest_wave)["decode"]
    counts = count_work(program.lower(*arguments).compile().as_text(), 1)
    weights, prompts, _, answers, *_ = arguments
    needed = sum(map(shard_bytes, jax.tree.leaves((weights, prompts, answers))))
    return {"product_flops": counts["product_flops"], "moved_bytes": counts["moved_bytes"], "needed_bytes": needed}


def traffic_of(programs: Programs, micro_batches: int) -> list[dict[str, Any]]:
    """For each program and kind of collective: how many an update has, and the bytes that each chip receives.

    On a GPU, `hidden_bytes` are those that travel while a product runs.
    """
    totals: dict[tuple[str, str], dict[str, Any]] = {}
    scoring = [("score", programs.accompany[name], micro_batches) for name in programs.layout.running_companions]
    others = [
        ("accumulate", programs.accumulate, micro_batches),
        ("reduce", programs.reduce, 1),
        ("apply", programs.apply, 1),
    ]
    for name, program, calls in scoring + others:
        for each in find_collectives(program.as_text(), programs.layout.mesh.size):
            row = totals.setdefault((name, each.kind), {"program": name, "kind": each.kind, "count": 0, "bytes": 0})
            row["count"] += calls * each.times
            row["bytes"] += (received := round(calls * each.times * each.bytes))
            if programs.layout.platform.name == "gpu":
                row["hidden_bytes"] = row.get("hidden_bytes", 0) + each.is_hidden * received
    return list(totals.values())
