"""An objective from outside the package, the focal loss: `python examples/own_objective.py name=sft key=value …`."""

import sys

import jax.numpy as jnp

from horizonlm import Predictions, SFTTrainer, Sums, load_config, run_command


class FocalTrainer(SFTTrainer):
    """Tokens that the model already finds likely count for less."""

    def row_sums(self, predictions: Predictions) -> Sums:
        nll, weights = predictions.scores().nll, predictions.targets.weights  # [targets]
        focal = (1 - jnp.exp(-nll)) ** 2 * nll
        return {"loss": (focal * weights).sum(), "divisor": weights.sum(), "nll": (nll * weights).sum()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {"nll": float(sums["nll"] / max(sums["divisor"], 1))}


if __name__ == "__main__":
    sys.exit(run_command(lambda: FocalTrainer(load_config(sys.argv[1:])).train()))
