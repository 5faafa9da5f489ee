"""A hinge loss on pairs of answers: `python examples/pair_objective.py name=simpo trainer.margin=0.5 key=value …`."""

import sys

import jax.numpy as jnp

from horizonlm import Predictions, SimPOTrainer, Sums, load_config, run_command


class HingeKeys(SimPOTrainer.Keys):
    margin: float = 1.0


class HingeTrainer(SimPOTrainer):
    """The chosen answer's mean log-probability should exceed the rejected one's by the margin."""

    Keys = HingeKeys
    keys: HingeKeys

    def row_sums(self, predictions: Predictions) -> Sums:
        nll = predictions.scores().nll
        lengths = predictions.sum_by_answer(jnp.ones_like(nll), 2)  # [examples, 2], with the chosen answer first
        means = predictions.sum_by_answer(-nll, 2) / jnp.maximum(lengths, 1)
        is_pair = lengths[:, 0] > 0  # The other examples are padding.
        losses = jnp.maximum(0, self.keys.margin - (means[:, 0] - means[:, 1]))
        wins = means[:, 0] > means[:, 1]
        return {"loss": (losses * is_pair).sum(), "divisor": is_pair.sum(), "wins": (wins * is_pair).sum()}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {"accuracy": float(sums["wins"] / max(sums["divisor"], 1))}


if __name__ == "__main__":
    sys.exit(run_command(lambda: HingeTrainer(load_config(sys.argv[1:], trainer=HingeTrainer)).train()))
