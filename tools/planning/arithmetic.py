"""A GPU's forecast. Its compiler needs the real device, so activations are added up from the shapes instead."""

import math
from typing import Any

from jax.sharding import AbstractMesh

from configs.schema import RunConfig
from models.architecture import Architecture, is_stacked
from sharding.mesh import AXES, SEQUENCE, axis_sizes
from trainers.step.planning import kept_activation_bytes
from trainers.step.programs import Plan
from trainers.step.state import StateLayout


class _GpuLayout(StateLayout):
    @property
    def platform(self) -> str:
        return "gpu"


def gpu_layout(
    config: RunConfig, architecture: Architecture, devices: int, reference: Architecture | None
) -> StateLayout:
    if config.model.compute_dtype == "auto":
        config = config.model_copy(update={"model": config.model.model_copy(update={"compute_dtype": "bfloat16"})})
    mesh: Any = AbstractMesh(tuple(axis_sizes(config.mesh, devices)), AXES)
    return _GpuLayout.from_config(config, architecture, mesh, reference)


def estimate_memory(layout: StateLayout, plan: Plan) -> dict[str, int]:
    shape, width = layout.architecture, layout.compute_dtype.itemsize
    in_one_layer = 8 * (shape.hidden_size + shape.intermediate_size)  # about: values and their gradients
    tokens = plan.row_tokens // layout.mesh.shape[SEQUENCE]
    logits = (4 + width) * plan.logit_chunk * shape.vocab_size
    mask = width * plan.row_tokens**2
    # One layer, the embedding and the head are whole at a time, with a float32 gradient if they are trained.
    whole = sum(
        math.prod(sizes[is_stacked(path) :]) * (width + 4 * (path in layout.selection))
        for path, sizes in shape.parameter_shapes().items()
    )
    activations = kept_activation_bytes(layout, plan) + width * in_one_layer * tokens + logits + mask + whole
    return layout.bytes_per_device() | {"activations": activations}
