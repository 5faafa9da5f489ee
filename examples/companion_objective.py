"""An objective with keys of its own and a companion model: SFT that keeps close to an anchor model.

python examples/companion_objective.py name=sft initialization=… data.dataset.path=… trainer.kl_weight=0.5
"""

import sys

import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat

from horizonlm import Companion, NamesInput, Predictions, SFTTrainer, Sums, load_config, run_command


class AnchoredKeys(SFTTrainer.Keys):
    kl_weight: NonNegativeFloat = 0.1
    """KL(anchor || model) at each target has this weight beside the target's negative log-likelihood."""
    anchor: NamesInput[str | None] = None
    """The anchor is this model, which must have the same tokenizer. By default it is `initialization`."""


class AnchoredTrainer(SFTTrainer):
    Keys = AnchoredKeys
    keys: AnchoredKeys  # This line is only for a type checker.

    def companions(self) -> dict[str, Companion]:
        return {"anchor": Companion(model=self.keys.anchor, key="trainer.anchor")}

    def row_sums(self, predictions: Predictions) -> Sums:
        ids, weights = predictions.targets.ids, predictions.targets.weights
        nll, kl = weights @ predictions.map_logits(nll_and_kl, ids, beside=[predictions.companions["anchor"]])
        return {"loss": nll + self.keys.kl_weight * kl, "divisor": weights.sum(), "nll": nll, "kl": kl}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return {name: float(sums[name] / max(sums["divisor"], 1)) for name in ("nll", "kl")}


def nll_and_kl(logits: jax.Array, anchor_logits: jax.Array, ids: jax.Array) -> jax.Array:
    """Map both models' logits, `[chunk, vocabulary]`, and the target ids, `[chunk]`, to `[chunk, 2]`."""
    ours, theirs = jax.nn.log_softmax(logits), jax.nn.log_softmax(anchor_logits)
    nll = -jnp.take_along_axis(ours, ids[:, None], axis=-1)[:, 0]
    return jnp.stack([nll, (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)], axis=-1)


if __name__ == "__main__":
    sys.exit(run_command(lambda: AnchoredTrainer(load_config(sys.argv[1:], trainer=AnchoredTrainer)).train()))
