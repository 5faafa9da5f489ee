"""Planning the micro-batch: listing candidate plans, and compiling the fastest one that fits the devices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import jax
import numpy as np

from horizonlm_base.errors import UserError, first_line
from collators.packing import Demand
from configs.schema import Recompute, RunConfig
from models.kernels.attention import Backend
from models.kernels.backends import backend_for
from models.kernels.cudnn import LONGEST_MASKED_LANE
from models.layers.layer import LayerKind
from sharding.memory import device_memory
from sharding.mesh import EXPERT, SEQUENCE, count_rows
from sharding.platforms import Platform
from trainers.step.kernel_choice import KernelChoice, Kernels
from trainers.step.kernel_timings import cache_folder
from trainers.step.layout import ModelLayout
from trainers.step.out_of_memory import is_out_of_memory
from trainers.step.programs import ForwardPrograms, Plan

P = TypeVar("P", bound=ForwardPrograms)
_FEWEST_LOGITS = 256
_SHARE_AFTER_FAILING = 0.75
_MICRO_BATCHES_WANTED = 8  # The last micro-batch of an update is half empty on average.
_LEEWAY, _FILL_WORTH_MEMORY = 1024, 0.02
# These two costs come from the counts of the compiled 1B step and an H100's published rates.
_MICRO_BATCH_OVERHEAD = 512  # Adding to the gradient totals takes as long as computing this many tokens.
_LANE_THAT_DOUBLES = 16384  # In a lane this long, attention takes as long as all the rest.


def enable_compilation_cache() -> None:
    """`JAX_COMPILATION_CACHE_DIR` moves the cache, and `JAX_ENABLE_COMPILATION_CACHE=false` turns it off."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))


class PlanRequest(NamedTuple):
    """The settings that a plan must respect. The defaults suit a forward pass, which keeps no activations."""

    longest_example: int
    kernels: Kernels = Kernels()
    row_tokens: int | Literal["auto"] = "auto"
    recompute: tuple[Recompute, ...] = ("layer",)
    logit_iterations: int = 1

    @classmethod
    def of(cls, config: RunConfig) -> "PlanRequest":
        model, trainer = config.model, config.trainer
        automatic: tuple[Recompute, ...] = get_args(Recompute) if model.gradient_checkpointing else ("none",)
        recompute = automatic if model.recompute == "auto" else (model.recompute,)
        longest, kernels = config.data.collator.longest_example, Kernels(model.attention_backend, model.expert_backend)
        return cls(longest, kernels, trainer.micro_batch_tokens, recompute, trainer.num_logit_iterations)

    def allows(self, plan: Plan) -> bool:
        return (
            self.row_tokens in ("auto", plan.row_tokens)
            and plan.recompute in self.recompute
            and self.longest_example <= plan.lane_tokens
            and plan.logit_chunk <= max(1, plan.row_tokens // self.logit_iterations)
        )


def compile_run(
    request: PlanRequest,
    layout: ModelLayout,
    make_programs: Callable[[Backend, Plan], P],
    demand: Demand,
    earlier: Plan | None = None,
    too_large: Plan | None = None,
    earlier_kernels: dict[str, Any] | None = None,
) -> tuple[P, KernelChoice]:
    """Returns the compiled programs, and the choice of their kernels.

    `earlier` is the plan of the run being resumed. It is kept where it can be, so that rounding stays the same.
    `too_large` is a plan that has run out of memory on these devices.
    """
    plans = plans_for(request, layout, demand)
    if earlier is not None and request.allows(earlier) and _suits_devices(earlier, layout, plans[0]):
        plans.insert(0, earlier)
    if too_large is not None:
        plans = smaller_plans(layout, plans, too_large) or plans[-1:]  # Longer rows may have turned up since.
    choice = KernelChoice(layout, demand, request.kernels, earlier_kernels)
    return fit_into_memory(layout, plans, with_kernels(choice, make_programs), memory_budget(layout)), choice


def with_kernels(choice: KernelChoice, make_programs: Callable[[Backend, Plan], P]) -> Callable[[Plan], P]:
    """Returns a function that makes a plan's programs, with the kernels that are chosen for that plan."""

    def build(plan: Plan) -> P:
        attention, experts = choice.for_plan(plan)
        programs = make_programs(backend_for(attention, choice.layout.platform), plan)
        if experts == programs.layout.platform.expert_kernel:
            return programs
        platform = dataclasses.replace(programs.layout.platform, expert_kernel=experts)
        return dataclasses.replace(programs, layout=dataclasses.replace(programs.layout, platform=platform))

    return build


def memory_budget(layout: ModelLayout) -> int:
    """Returns the bytes that every device of every host may use."""
    devices = layout.mesh.local_devices
    return min(layout.exchange("memory", device_memory(devices[0], len(devices))))


def _suits_devices(plan: Plan, layout: ModelLayout, fastest: Plan) -> bool:
    """Says whether an earlier plan suits this mesh. On more devices, a row of many lanes could be mostly empty."""
    lanes_suit = plan.lanes == 1 or (layout.platform.rows == "lanes" and plan.row_tokens <= fastest.row_tokens)
    return lanes_suit and plan.row_tokens % layout.mesh.shape[SEQUENCE] == 0


def plans_for(request: PlanRequest, layout: ModelLayout, demand: Demand) -> list[Plan]:
    """Lists the candidate plans for the layout's mesh, and then the last of them with fewer logits at a time."""
    plans = candidate_plans(request, layout.platform, demand, count_rows(layout.mesh), layout.mesh.shape[SEQUENCE])
    # With a large vocabulary on a small card, the logits can outweigh all that the layers keep.
    return plans + [plans[-1]._replace(logit_chunk=_FEWEST_LOGITS)] * (plans[-1].logit_chunk > _FEWEST_LOGITS)


def smaller_plans(layout: ModelLayout, plans: list[Plan], failed: Plan) -> list[Plan]:
    """Keeps the plans that need clearly less memory than `failed`, since each try costs a compilation and a load."""

    def size(plan: Plan) -> int:
        return kept_activation_bytes(layout, plan) + 4 * plan.logit_chunk * layout.architecture.vocab_size

    smaller = [plan for plan in plans if plan.row_tokens <= failed.row_tokens and size(plan) < size(failed)]
    return [plan for plan in smaller if size(plan) <= _SHARE_AFTER_FAILING * size(failed)] or smaller[-1:]


def candidate_plans(
    request: PlanRequest, platform: Platform, demand: Demand, rows: int = 1, row_parts: int = 1
) -> list[Plan]:
    """Lists the plans that the request allows, fastest first, for `rows` rows that `row_parts` devices each share."""
    wanted, longest_example = request.row_tokens, request.longest_example
    if wanted != "auto":
        length = _round_up(wanted, row_parts)
        shapes = [(length, _lanes_in(length, longest_example, demand, rows) if platform.rows == "lanes" else 1)]
    elif platform.rows == "lanes":
        lane = _best_lane(_lane_lengths(longest_example, row_parts), demand, rows)
        shapes = [(lanes * lane, lanes) for lanes in _lane_counts(lane, platform, demand, rows)]
    else:
        shapes = [(_round_up(length, row_parts), 1) for length in _row_lengths(longest_example, platform, demand, rows)]

    def chunk(length: int) -> int:
        return max(1, min(platform.logit_chunk, length // request.logit_iterations))

    # Recomputing costs more than a shorter row does, until the row is too short to be efficient.
    plans = [Plan(length, policy, chunk(length), lanes) for policy in request.recompute for length, lanes in shapes]
    return sorted(plans, key=lambda plan: plan.row_tokens < min(platform.efficient_row, shapes[0][0]))


def _row_lengths(longest_example: int, platform: Platform, demand: Demand, rows: int) -> list[int]:
    """Lists the fastest row length, then shorter ones down to the longest example."""
    shortest, tokens_per_row = _in_blocks(longest_example), demand.tokens / rows
    useful = max(min(platform.efficient_row, tokens_per_row), tokens_per_row / _MICRO_BATCHES_WANTED)
    lengths = [max(shortest, _in_blocks(min(platform.longest_row, useful)))]
    while lengths[-1] > shortest:
        lengths.append(max(shortest, _in_blocks(lengths[-1] / 2)))
    if platform.rows == "long":
        return lengths
    # Short rows hold only a few examples each, so the gaps that they leave depend much on the length.
    fills = {length: demand.fill(rows, length) for length in range(lengths[0], lengths[0] + _LEEWAY + 1, 128)}
    tightest = min(length for length, fill in fills.items() if fill >= max(fills.values()) - _FILL_WORTH_MEMORY)
    return sorted({tightest, *lengths}, reverse=True)


def _lane_lengths(longest_example: int, row_parts: int) -> range:
    block = math.lcm(128, row_parts)
    shortest = _round_up(longest_example, block)
    return range(shortest, _longest_lane(shortest) + 1, _round_up(shortest / 8, block))


def _longest_lane(shortest: int) -> int:
    return max(shortest, min(2 * shortest, LONGEST_MASKED_LANE))


def _best_lane(lengths: range | list[int], demand: Demand, rows: int) -> int:
    """Picks the cheapest lane. A longer one has less padding, but wastes more attention between examples."""

    def cost(lane: int) -> float:
        return np.ceil(demand.rows_needed(lane) / rows).mean() * lane * (1 + lane / _LANE_THAT_DOUBLES)

    return min(lengths, key=cost)


def _lanes_in(row_tokens: int, longest_example: int, demand: Demand, rows: int) -> int:
    counts = range(max(1, row_tokens // longest_example), 0, -1)
    lengths = [row_tokens // count for count in counts if row_tokens % count == 0]
    short = [length for length in lengths if length <= _longest_lane(lengths[0])]
    return row_tokens // _best_lane(short, demand, rows)


def _lane_counts(lane: int, platform: Platform, demand: Demand, rows: int) -> list[int]:
    """Lists the fastest number of lanes in a row, then the fastest below that, and so on down to one."""
    needed = demand.rows_needed(lane)

    def cost(lanes: int) -> float:
        return np.ceil(needed / (rows * lanes)).mean() * (lanes * lane + _MICRO_BATCH_OVERHEAD)

    # The counts lie about a tenth apart, since each one that does not fit may cost a compilation.
    counts = [n for n in range(1, max(1, platform.longest_row // lane) + 1) if n % (1 << (n // 16).bit_length()) == 0]
    chosen = [min(counts, key=cost)]
    while chosen[-1] > 1:
        chosen.append(min((count for count in counts if count < chosen[-1]), key=cost))
    return chosen


def _in_blocks(tokens: float) -> int:
    return _round_up(tokens, 512 if tokens > 1024 else 128)  # The attention kernels work in such blocks.


def _round_up(tokens: float, block: int) -> int:
    return math.ceil(tokens / block) * block


class DoesNotFit(UserError):
    def __init__(self, message: str, needed: dict[str, int]) -> None:
        super().__init__(message)
        self.needed = needed
        """The bytes that each part needs on a device, as far as they are known."""


def memory_by_part(programs: ForwardPrograms) -> dict[str, int]:
    """Returns the bytes on each device at the peak of an update or an evaluation."""
    return programs.layout.bytes_per_device() | {"activations": programs.activation_bytes()}


def kept_activation_bytes(layout: ModelLayout, plan: Plan) -> int:
    """Counts what the layers keep for the backward pass: a lower bound that needs no compilation."""
    shape = layout.architecture

    def kept(kind: LayerKind) -> int:
        mixer = shape.hidden_size + kind.mixer.kept_features
        mlp = kind.mlp.kept_width(layout.mesh.shape[EXPERT])
        features = {"none": mixer + 2 * mlp, "mlp": mixer, "layer": 0}[plan.recompute]
        if plan.recompute == "none" and layout.is_unrolled and not kind.is_always_recomputed:
            # Then the inputs of the projections stay too.
            features += 2 * shape.hidden_size + mlp
        return shape.hidden_size + features

    layers = shape.layers[layout.selection.lowest_layer(shape.num_hidden_layers) :]
    return sum(map(kept, layers)) * (plan.row_tokens // layout.mesh.shape[SEQUENCE]) * layout.compute_dtype.itemsize


def fit_into_memory(layout: ModelLayout, plans: list[Plan], build: Callable[[Plan], P], budget: int) -> P:
    """Returns the programs of the first plan that fits in `budget` bytes on each device."""
    needed, refusal = layout.bytes_per_device(), ""
    seen_per_lane: dict[tuple, int] = {}  # This bounds the memory of plans with fewer lanes from below.
    if sum(needed.values()) <= budget:
        for plan in plans:
            kind = plan.recompute, plan.lane_tokens, plan.logit_chunk
            least = max(kept_activation_bytes(layout, plan), plan.lanes * seen_per_lane.get(kind, 0))
            needed = layout.bytes_per_device() | {"activations": least}
            if sum(needed.values()) > budget:
                continue
            programs = build(plan)
            try:
                needed = memory_by_part(programs)
            except jax.errors.JaxRuntimeError as error:  # the TPU's compiler refuses a program that overflows the chip
                if not is_out_of_memory(error):
                    raise
                refusal = f" The compiler says: {first_line(error)}"
                continue
            if sum(needed.values()) <= budget:
                return programs
            seen_per_lane[kind] = needed["activations"] // plan.lanes
    sizes = f"each device has {gigabytes(budget)} and needs at least {describe_memory(needed)}"
    advice = remedies(layout, plans[-1] if refusal or "activations" in needed else None)
    raise DoesNotFit(f"Training does not fit: {sizes}.{refusal} {advice}", needed)


def remedies(layout: ModelLayout, smallest: Plan | None) -> str:
    """Says what would lower the memory. `smallest` is the last plan, if the activations matter too."""
    shape, is_trained = layout.architecture, bool(layout.selection.layers)
    is_wide = layout.compute_dtype == np.float32 and (smallest or not is_trained)  # Master weights stay in float32.
    ways = {
        "Shard more of the model over more devices": True,
        "train adapters (model.lora.rank=16)": is_trained and not shape.adapters,
        "freeze more of it (trainer.frozen)": is_trained and not shape.adapters,
        "hold the adapters' base in 4 bits (model.quantize=nf4)": shape.adapters and shape.quantization != "nf4",
        "compute in 16 bits (model.compute_dtype=bfloat16)": is_wide,
    }
    advice = f"{', '.join(way for way, applies in ways.items() if applies)}, or take a smaller one."
    if smallest:
        advice += (
            f" Activations, at {smallest.row_tokens} tokens with recompute={smallest.recompute}, shrink with "
            "data.collator.max_length, trainer.micro_batch_tokens=auto and model.gradient_checkpointing=true."
        )
    return advice


def describe_memory(parts: dict[str, int]) -> str:
    each = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in parts.items())
    return f"{gigabytes(sum(parts.values()))} ({each})"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
