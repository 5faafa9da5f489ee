"""What an update learns of its routers: the balancing loss, and each layer's load."""

from typing import Any, NamedTuple

import numpy as np

from models.architecture import Architecture
from trainers.step.predictions import Sums

LOADS, IMBALANCE, TOKENS = "routing:loads", "routing:imbalance", "routing:tokens"
"""Among a micro-batch's sums. An objective never sees them."""
WEIGHT = "routing:weight"
"""Among the weights: what the tokens' total imbalance is multiplied by, beside the sum of the losses."""

AUX_LOSS = "router/aux_loss"


class Balance(NamedTuple):
    divisor: float
    """Of the update."""
    of_a_token: Any
    """The value of `WEIGHT`."""


def take_routing_metrics(sums: Sums, architecture: Architecture) -> dict[str, float]:
    """It removes theirs from `sums`."""
    if LOADS not in sums:
        return {}
    loads, imbalance, tokens = (sums.pop(name) for name in (LOADS, IMBALANCE, TOKENS))
    metrics = {AUX_LOSS: float(imbalance / max(tokens, 1))}
    for layer, own in zip(architecture.expert_layers, loads, strict=True):
        metrics[f"router/max_load/layer_{layer:02d}"] = float(own.max() * len(own) / max(own.sum(), 1))
        metrics[f"router/idle_experts/layer_{layer:02d}"] = int(np.sum(own == 0))
    return metrics
