"""Choosing the micro-batch size and what to recompute, from the compiler's memory analysis."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import jax
import psutil

from collators.packing import Demand
from configs.errors import UserError, first_line
from configs.schema import Recompute, RunConfig
from models.attention.backends import LONGEST_MASKED_ROW
from sharding.mesh import SEQUENCE
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout

# From the first length on, a row keeps the matrix units busy; the second is the longest worth taking.
# cuDNN computes the blocks between a row's examples, so there a longer row costs more for each token.
_EFFICIENT_ROWS = {"cpu": (1024, 1024), "gpu": (2048, 4096), "tpu": (4096, LONGEST_MASKED_ROW)}
_LOGIT_CHUNKS = {"cpu": 256, "gpu": 2048, "tpu": 1024}
_MICRO_BATCHES_WANTED = 8  # the last of an update is half empty on average
_CPU_LEEWAY, _FILL_WORTH_MEMORY = 1024, 0.02
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


USABLE_SHARE = 0.95
"""Of an accelerator's memory. The rest holds the programs and the batches."""


class DoesNotFit(UserError):
    def __init__(self, message: str, needed: dict[str, int]) -> None:
        super().__init__(message)
        self.needed = needed
        """Bytes a device by part, as far as they are known."""


def device_memory(device: Any, devices: int) -> int:
    """The bytes that one device may use. CPU devices share the machine, and leave a fifth of it to the rest."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return int(limit * USABLE_SHARE)
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return int(0.8 * min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())]) / devices)


def candidate_plans(config: RunConfig, platform: str, demand: Demand, rows: int = 1, row_parts: int = 1) -> list[Plan]:
    """The plans that the config allows, fastest first. A micro-batch has `rows`, and `row_parts` devices share each."""
    policies: tuple[Recompute, ...] = get_args(Recompute) if config.model.gradient_checkpointing else ("none",)
    if config.model.recompute != "auto":
        policies = (config.model.recompute,)
    wanted = config.trainer.micro_batch_tokens
    lengths = _row_lengths(config, platform, demand, rows) if wanted == "auto" else [wanted]
    lengths = [length + -length % row_parts for length in lengths]

    def chunk(length: int) -> int:
        return max(1, min(_LOGIT_CHUNKS[platform], length // config.trainer.num_logit_iterations))

    # Recomputing costs more than a shorter row does, until the row is too short to be efficient.
    plans = [Plan(length, policy, chunk(length)) for policy in policies for length in lengths]
    return sorted(plans, key=lambda plan: plan.row_tokens < min(_EFFICIENT_ROWS[platform][0], lengths[0]))


def _row_lengths(config: RunConfig, platform: str, demand: Demand, rows: int) -> list[int]:
    """The fastest length, then shorter ones down to the longest example."""
    (efficient, longest), shortest = _EFFICIENT_ROWS[platform], _round_up(config.data.collator.longest_example)
    tokens_per_row = demand.tokens / rows
    useful = max(min(efficient, tokens_per_row), tokens_per_row / _MICRO_BATCHES_WANTED)
    lengths = [max(shortest, _round_up(min(longest, useful)))]
    while lengths[-1] > shortest:
        lengths.append(max(shortest, _round_up(lengths[-1] / 2)))
    if platform != "cpu":
        return lengths
    # A CPU's rows hold only a few examples each, so the gaps that they leave depend much on the length.
    fills = {length: demand.fill(rows, length) for length in range(lengths[0], lengths[0] + _CPU_LEEWAY + 1, 128)}
    tightest = min(length for length, fill in fills.items() if fill >= max(fills.values()) - _FILL_WORTH_MEMORY)
    return sorted({tightest, *lengths}, reverse=True)


def memory_by_part(programs: Programs) -> dict[str, int]:
    """Bytes on each device at the peak of an update."""
    scoring = [programs.score] if programs.layout.reference else []
    analyses = (
        program.memory_analysis() for program in (programs.accumulate, programs.reduce, programs.apply, *scoring)
    )
    return programs.layout.bytes_per_device() | {"activations": max(each.temp_size_in_bytes for each in analyses)}


def kept_activation_bytes(layout: StateLayout, plan: Plan) -> int:
    """What the layers keep for the backward pass. It is known without compiling, and no step can need less."""
    shape = layout.architecture
    attention = shape.hidden_size + 2 * shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
    kept = {"none": attention + 2 * shape.intermediate_size, "mlp": attention, "layer": 0}[plan.recompute]
    layers = shape.num_hidden_layers - layout.selection.lowest_layer(shape.num_hidden_layers)
    tokens = plan.row_tokens // layout.mesh.shape[SEQUENCE]
    return layers * tokens * (shape.hidden_size + kept) * layout.compute_dtype.itemsize


def fit_into_memory(layout: StateLayout, plans: list[Plan], build: Callable[[Plan], Programs], budget: int) -> Programs:
    """The programs of the first plan that fits in `budget` bytes a device."""
    needed, refusal = layout.bytes_per_device(), ""
    if sum(needed.values()) <= budget:
        for plan in plans:
            needed = layout.bytes_per_device() | {"activations": kept_activation_bytes(layout, plan)}
            if sum(needed.values()) > budget:
                continue
            programs = build(plan)
            try:
                needed = memory_by_part(programs)
            except jax.errors.JaxRuntimeError as error:  # the TPU's compiler refuses a program that overflows the chip
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                refusal = f" The compiler says: {first_line(error)}"
                continue
            if sum(needed.values()) <= budget:
                return programs
    remedies = "Shard more of the model over more devices, freeze more of it (trainer.frozen), or take a smaller one."
    if refusal or "activations" in needed:
        remedies += (
            f" Activations, at {plans[-1].row_tokens} tokens with recompute={plans[-1].recompute}, shrink with "
            "data.collator.max_length, trainer.micro_batch_tokens=auto and model.gradient_checkpointing=true."
        )
    sizes = f"each device has {gigabytes(budget)} and needs at least {describe_memory(needed)}"
    raise DoesNotFit(f"Training does not fit: {sizes}.{refusal} {remedies}", needed)


def describe_memory(parts: dict[str, int]) -> str:
    each = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in parts.items())
    return f"{gigabytes(sum(parts.values()))} ({each})"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def _round_up(tokens: float) -> int:
    block = 512 if tokens > 1024 else 128  # the attention kernels work in these
    return math.ceil(tokens / block) * block
