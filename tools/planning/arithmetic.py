"""A GPU's memory where its compiler is not installed: activations are added up from the shapes."""

import math
from typing import Any

from jax.sharding import AbstractMesh

from configs.schema import MeshConfig
from sharding.mesh import AXES, EXPERT, SEQUENCE, axis_sizes
from trainers.step.forward import Plan
from trainers.step.planning import kept_activation_bytes
from trainers.step.state import StateLayout


def abstract_mesh(config: MeshConfig, devices: int) -> Any:
    return AbstractMesh(tuple(axis_sizes(config, devices)), AXES)


def estimate_memory(layout: StateLayout, plan: Plan) -> dict[str, int]:
    shape, width = layout.architecture, layout.compute_dtype.itemsize
    sizes, inner = layout.mesh.shape, max(max(kind.mlp.widths) for kind in shape.layers)
    # About: values and their gradients. Experts also see the tokens of the other devices.
    in_one_layer = 8 * (shape.hidden_size * (sizes[EXPERT] if shape.experts else 1) + inner)
    tokens = plan.row_tokens // layout.mesh.shape[SEQUENCE]
    logits = (4 + width) * plan.logit_chunk * shape.vocab_size
    mask = width * plan.row_tokens * plan.lane_tokens
    # One layer, the embedding and the head are whole at a time, with a float32 gradient if they are trained.
    whole = sum(
        math.prod(spec.shape[spec.is_stacked :])
        * (width + 4 * (path in layout.selection))
        // (sizes[EXPERT] if "expert" in spec.axes else 1)
        for path, spec in shape.unquantized.parameters.items()
    )
    activations = kept_activation_bytes(layout, plan) + width * in_one_layer * tokens + logits + mask + whole
    return layout.bytes_per_device() | {"activations": activations}
