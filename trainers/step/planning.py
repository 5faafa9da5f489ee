"""Finding the first plan that fits the devices, from the compiler's memory analysis."""

from collections.abc import Callable
from typing import TypeVar

import jax

from horizonlm_base.errors import UserError, first_line
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind
from sharding.mesh import EXPERT, SEQUENCE
from trainers.step.forward import ForwardPrograms, Plan
from trainers.step.layout import ModelLayout

P = TypeVar("P", bound=ForwardPrograms)


class DoesNotFit(UserError):
    def __init__(self, message: str, needed: dict[str, int]) -> None:
        super().__init__(message)
        self.needed = needed
        """Bytes a device by part, as far as they are known."""


def memory_by_part(programs: ForwardPrograms) -> dict[str, int]:
    """Bytes on each device at the peak of an update or an evaluation."""
    return programs.layout.bytes_per_device() | {"activations": programs.activation_bytes()}


def kept_activation_bytes(layout: ModelLayout, plan: Plan) -> int:
    """What the layers keep for the backward pass. It is known without compiling, and a step needs more."""
    shape = layout.architecture

    def kept(kind: LayerKind) -> int:
        mixer = shape.hidden_size + kind.mixer.kept_features
        features = {"none": mixer + 2 * kind.mlp.kept_width, "mlp": mixer, "layer": 0}[plan.recompute]
        if plan.recompute == "none" and layout.is_unrolled and not kind.is_always_recomputed:
            # Then the inputs of the projections stay too.
            features += 2 * shape.hidden_size + kind.mlp.kept_width
        if plan.recompute == "none" and isinstance(kind.mlp, ExpertsSpec) and layout.mesh.shape[EXPERT] == 1:
            features += 2 * kind.mlp.chosen * kind.mlp.width
        return shape.hidden_size + features

    layers = shape.layers[layout.selection.lowest_layer(shape.num_hidden_layers) :]
    return sum(map(kept, layers)) * (plan.row_tokens // layout.mesh.shape[SEQUENCE]) * layout.compute_dtype.itemsize


def fit_into_memory(layout: ModelLayout, plans: list[Plan], build: Callable[[Plan], P], budget: int) -> P:
    """The programs of the first plan that fits in `budget` bytes a device."""
    needed, refusal = layout.bytes_per_device(), ""
    seen_per_lane: dict[tuple[str, int], int] = {}  # fewer lanes need at least their share of what more did
    if sum(needed.values()) <= budget:
        for plan in plans:
            kind = plan.recompute, plan.lane_tokens
            least = max(kept_activation_bytes(layout, plan), plan.lanes * seen_per_lane.get(kind, 0))
            needed = layout.bytes_per_device() | {"activations": least}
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
            seen_per_lane[kind] = needed["activations"] // plan.lanes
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
