"""The costs of an update: its work, time and communication as compiled, or its memory as estimated from the shapes."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from collators.packing import Demand
from models.kernels.backends import BACKENDS, AttentionWork, attention_work
from models.kernels.blockwise import BLOCKWISE_LOOP
from models.kernels.expert_backends import grouped_rows, loop_turns
from models.kernels.experts import EXPERT_LOOP
from models.kernels.paged import PAGED_ATTENTION
from models.kernels.paged_backends import PLAIN
from models.sampling.engine import EngineSpec, count_request_devices
from models.sampling.scheduler import Counts, Request, Scheduler
from models.sampling.simulation import simulate
from sharding.mesh import EXPERT, SEQUENCE, TENSOR
from tools.planning.hlo import find_collectives
from tools.planning.launches import DataSizes, Launch, count_work, list_launches, unsized_loops
from tools.planning.timing import Roofline
from trainers.step.cross_entropy import LOGIT_LOOP
from trainers.step.kernel_choice import expert_shape, sample_layout
from trainers.step.layout import ModelLayout, shard_bytes
from trainers.step.planning import kept_activation_bytes
from trainers.step.policy import Answering
from trainers.step.programs import Plan, Programs, temporary_bytes
from trainers.step.state import StateLayout


def attention_by_layer(layout: ModelLayout, backend: str, demand: Demand, plan: Plan) -> list[AttentionWork]:
    """Count each attention layer's work for a typical micro-batch of the demand's examples."""
    work = functools.partial(attention_work, backend, layout.platform, layout=sample_layout(demand, plan))
    return list(map(functools.cache(work), layout.architecture.attentions))


@dataclasses.dataclass(frozen=True)
class UpdateWork:
    """What a GPU does in an update, when rows are full of targets and the experts' load is even."""

    programs: Programs
    attention: list[AttentionWork]

    def per_token(self) -> dict[str, Any]:
        """Count the FLOPs and bytes of one token. Calls, kernels and turns are those of a micro-batch."""
        totals = count_work(self._micro_batch)
        per_token = {name: totals[name] / self._tokens for name in ("product_flops", "moved_bytes")}
        return totals | per_token | {"unsized_loops": unsized_loops(self._micro_batch)}

    def seconds(self, roofline: Roofline, micro_batches: int) -> dict[str, float]:
        """Estimate an update's time by cause, without communication."""
        programs, totals = self.programs, count_work(self._micro_batch)
        seconds = roofline.seconds(self._micro_batch)
        if fused := [each for each in self.attention if BACKENDS[each.backend].is_fused]:
            forward = totals["attention_forward_calls"] * sum(each.forward_seconds for each in fused)
            backward = totals["attention_backward_calls"] * sum(each.backward_seconds for each in fused)
            sharing = len(fused) * programs.layout.mesh.shape[SEQUENCE]
            seconds["fused attention"] = roofline.fused_attention((forward + backward) / sharing)
        once = (list_launches(each.as_text(), DataSizes({})) for each in (programs.reduce, programs.apply))
        optimizer = sum(roofline.seconds(itertools.chain(*once)).values())
        return {cause: micro_batches * time for cause, time in seconds.items()} | {"optimizer": optimizer}

    @property
    def _tokens(self) -> int:
        return self.programs.plan.row_tokens // self.programs.layout.mesh.shape[SEQUENCE]

    @functools.cached_property
    def _micro_batch(self) -> list[Launch]:
        programs, layout = self.programs, self.programs.layout
        turns = [each.turns_per_loop for each in self.attention if each.backend == "blockwise"] or [1]
        loops = {
            LOGIT_LOOP: math.ceil(self._tokens / programs.plan.logit_chunk),
            BLOCKWISE_LOOP: sum(turns) / len(turns),
        }
        launches = list_launches(programs.accumulate.as_text(), _with_experts(loops, layout, programs.plan.row_tokens))
        for name, companion in layout.running_companions.items():
            sizes = _with_experts(loops, companion.model, programs.plan.row_tokens)
            launches += list_launches(programs.companion_programs[name].as_text(), sizes)
        return launches


def _with_experts(loops: dict[str, float], layout: ModelLayout, row_tokens: int) -> DataSizes:
    if layout.architecture.experts is None:
        return DataSizes(loops)
    shape = expert_shape(layout, layout.architecture, row_tokens)
    turns = loop_turns(layout.platform, shape)
    return DataSizes(loops | {EXPERT_LOOP: turns}, grouped_rows(layout.platform, shape), shape.experts)


def sampling_work(layout: ModelLayout, spec: EngineSpec, answering: Answering, roofline: Roofline) -> dict[str, Any]:
    """Count a GPU's work for one decoding step of the widest batch, and estimate an update's sampling.

    Every step is taken to launch the kernels of the widest, and to read the pages that are in use.
    """
    programs, platform, rows = spec.largest_programs(), spec.model.platform, spec.capacity.widths[-1]
    sampler = dataclasses.replace(layout, architecture=spec.model.architecture, platform=platform)
    counts, pages = _simulated_rollout(spec, answering)
    page_bytes = sum(
        count * spec.kinds[name].page_bytes(spec.model, layout.mesh.shape[TENSOR]) for name, count in pages.items()
    )
    # The plain form has two loops, whose own kernels read the pages. Each ends with a turn that is half full.
    loops = {PAGED_ATTENTION: (1 + max(pages.values(), default=0) / (platform.pages_per_row * rows)) / 2}

    def launches_of(name: str, tokens: int) -> list[Launch]:
        sizes = _with_experts(loops, sampler, tokens * layout.mesh.shape[SEQUENCE])
        return list_launches(programs[name].as_text(), sizes)

    row_tokens = spec.row_tokens(math.inf, spec.capacity.longest_read)
    step, prefill = launches_of("decode", rows), launches_of("prefill", row_tokens)
    step_seconds = sum(roofline.seconds(step).values()) + roofline.moving(page_bytes) * (platform.paged_kernel != PLAIN)
    prefill_seconds = counts.prefilled_tokens / row_tokens * sum(roofline.seconds(prefill).values())
    work = count_work(step)
    return {name: work[name] for name in ("product_flops", "moved_bytes", "kernels", "host_turns")} | {
        "needed_bytes": sum(map(shard_bytes, spec.preparation.types.values())) + round(page_bytes),
        "temporary_bytes": temporary_bytes(programs["decode"]),
        "steps": counts.steps,
        "seconds": counts.steps * step_seconds + prefill_seconds,
    }


def _simulated_rollout(spec: EngineSpec, answering: Answering) -> tuple[Counts, dict[str, float]]:
    """Run the real scheduler on one device's share of the prompts, with answers spread evenly up to the limit.

    Returns also the pages of keys and values that an average step has in use, by pool.
    """
    limit, group = answering.sampling.max_tokens, answering.sampling.n
    answers = math.ceil(answering.prompts * group / count_request_devices(spec.mesh))
    lengths = np.random.default_rng(0).permutation(np.ceil(np.arange(1, answers + 1) * limit / answers))
    scheduler = Scheduler(spec.capacity, 1, [0])
    scheduler.submit(Request([number // group] * answering.prompt_tokens, None, limit) for number in range(answers))
    pools = {name: pool for name, pool in scheduler.devices[0].pools.items() if not pool.shape.is_state}
    totals = dict.fromkeys(pools, 0)
    for steps in simulate(scheduler, lambda request: int(lengths[request.number])):
        totals = {name: totals[name] + steps * len(pool.users) for name, pool in pools.items()}
    return scheduler.counts, {name: total / scheduler.counts.steps for name, total in totals.items()}


def traffic_of(programs: Programs, micro_batches: int) -> list[dict[str, Any]]:
    """Total an update's collectives, and the bytes that each chip receives, by program and kind of collective.

    On a GPU, `hidden_bytes` are those whose transfer overlaps with a matmul.
    """
    totals: dict[tuple[str, str], dict[str, Any]] = {}
    scoring = [
        ("score", programs.companion_programs[name], micro_batches) for name in programs.layout.running_companions
    ]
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


def estimate_memory(layout: StateLayout, plan: Plan, attention: str) -> dict[str, int]:
    """Estimate a GPU's memory from the shapes, for use where its compiler is not installed."""
    shape, width = layout.architecture, layout.compute_dtype.itemsize
    sizes, inner = layout.mesh.shape, max(max(kind.mlp.widths) for kind in shape.layers)
    # This is a rough count of a layer's values and their gradients. Experts also see the tokens of the other devices.
    in_one_layer = 8 * (shape.hidden_size * (sizes[EXPERT] if shape.experts else 1) + inner)
    tokens = plan.row_tokens // layout.mesh.shape[SEQUENCE]
    logits = (4 + width) * plan.logit_chunk * shape.vocab_size
    mask = width * plan.row_tokens * plan.lane_tokens * (attention in ("cudnn", "plain"))
    # One layer, the embedding and the head are gathered at a time, with a float32 gradient if they are trained.
    whole = sum(
        math.prod(spec.shape[spec.is_stacked :])
        * (width + 4 * (path in layout.selection))
        // (sizes[EXPERT] if "expert" in spec.axes else 1)
        for path, spec in shape.unquantized.decoder_parameters.items()
    )
    activations = kept_activation_bytes(layout, plan) + width * in_one_layer * tokens + logits + mask + whole
    return layout.bytes_per_device() | {"activations": activations}
