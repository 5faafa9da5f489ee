"""The horizon objective. A horizon is one row of related conversations, which are called its episodes.

    loss = (sum of assistant NLL + w * sum of auxiliary NLL) / (assistant count + w * auxiliary count)

The sums run over the global batch. Auxiliary tokens are all but the assistant's, and `w` is `trainer.aux_loss_weight`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import Field, NonNegativeFloat

from collators.horizon import ASSISTANT, AUXILIARY, EpisodeKeys, HorizonCollator
from configs.schema import FrozenLayers, TrainerConfig
from configs.schema.base import Regex
from trainers.step.predictions import Predictions, Sums
from trainers.trainer import Trainer

_KINDS = ((ASSISTANT, "total_loss", "lm_loss"), (AUXILIARY, "total_aux_loss", "aux_loss"))
"""Each kind of token has one metric for the whole update, and a prefix for its metrics by episode."""


class HorizonKeys(TrainerConfig):
    aux_loss_weight: NonNegativeFloat = 0.1
    """Tokens that are not the assistant's have this weight in the loss."""
    frozen: list[Regex | FrozenLayers] = Field(default=["^(embed_tokens|lm_head)/"])
    """Parameters that match these patterns are not trained. By default those are the embedding and the head."""

    def answers_only(self) -> Self:
        return self.model_copy(update={"aux_loss_weight": 0.0})


class HorizonLMTrainer(Trainer):
    Keys = HorizonKeys
    keys: HorizonKeys
    Collator = HorizonCollator
    collator_keys: EpisodeKeys
    report_charts: ClassVar[Mapping[str, str]] = {"Loss by episode position": r"lm_loss/episode_(?P<episode>\d+)"}

    def make_collator(self, tokenizer: Any) -> HorizonCollator:
        return self.Collator(self.collator_keys, tokenizer, self.keys.aux_loss_weight)

    def row_sums(self, predictions: Predictions) -> Sums:
        targets, episodes = predictions.targets, self.collator_keys.examples_in_a_row

        def by_group(values: jax.Array) -> jax.Array:  # [episodes, 2]
            return jax.ops.segment_sum(values, targets.groups, 2 * episodes).reshape(episodes, 2)

        loss, nll = predictions.weighted_nll(self.keys.z_loss, self.keys.label_smoothing)
        counts = by_group((targets.weights != 0).astype(jnp.int32))
        return {"loss": loss, "divisor": targets.weights.sum(), "nll": by_group(nll), "counts": counts}

    def summary_metrics(self, sums: Sums) -> dict[str, float]:
        return self._means(sums, {total: (slice(None), kind) for kind, total, _ in _KINDS})

    def detailed_metrics(self, sums: Sums) -> dict[str, float]:
        episodes = len(sums["nll"])
        parts: dict[str, tuple] = {}
        for kind, _, name in _KINDS:
            parts |= {f"{name}/episode_{episode:02d}": (episode, kind) for episode in range(episodes)}
            # Episode 0 is left out of its decade: no other episode has come before it.
            decades = {first // 10: slice(max(1, first), first + 10) for first in range(0, episodes, 10)}
            parts |= {f"grouped_{name}/decade_{decade:02d}": (span, kind) for decade, span in decades.items()}
        return self._means(sums, parts)

    @staticmethod
    def _means(sums: Sums, parts: dict[str, tuple]) -> dict[str, float]:
        """Return the mean NLL of each part that has a target. A part is an index into `[episodes, 2]`."""
        counts = {name: sums["counts"][part].sum() for name, part in parts.items()}
        return {name: float(sums["nll"][part].sum() / counts[name]) for name, part in parts.items() if counts[name]}
