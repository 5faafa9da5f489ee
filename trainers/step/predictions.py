"""What an objective works with: the model's `Predictions` for a packed row, and companion models."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from collators.examples import Targets
from models.architecture import Architecture
from sharding.collectives import gather, own_part
from sharding.mesh import SEQUENCE
from sharding.platforms import Platform, local_platform
from trainers.step import cross_entropy
from trainers.step.cross_entropy import Arguments, Chunking

Sums = dict[str, Any]
"""Totals over rows. An update's loss is `sums["loss"] / sums["divisor"]`."""


class TargetScores(NamedTuple):
    """Arrays `[targets]`, which are 0 where a target has no weight."""

    nll: jax.Array
    log_totals: jax.Array
    """The log of the softmax's denominator."""
    log_collisions: jax.Array
    """The log of the sum of the squared probabilities, if that was asked for. It has no gradient."""


@dataclass(frozen=True)
class Predictions:
    """The model's output for one whole row, on any mesh. Targets of weight 0 come last, and cost nothing."""

    hidden: jax.Array  # [tokens, hidden]
    head: jax.Array  # [vocabulary, hidden]
    targets: Targets
    chunk: int
    segments: Any = None
    """Each token's example, counted from 1, or 0 for padding."""
    companions: Mapping[str, Any] = field(default_factory=dict)
    """What each companion gives for this row, by name."""
    platform: Platform = field(default_factory=local_platform)
    parts: int = 1
    """How many devices share the row. They divide its targets among themselves, and each gets all values."""
    adjust: Callable[[jax.Array], jax.Array] | None = None

    def with_logits(self, adjust: Callable[[jax.Array], jax.Array]) -> "Predictions":
        """Returns predictions whose logits go through `adjust`, such as `lambda logits: logits / temperature`."""
        before = self.adjust
        return dataclasses.replace(self, adjust=(lambda logits: adjust(before(logits))) if before else adjust)

    def weighted_nll(self, z_loss: float = 0.0, label_smoothing: float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Returns the weighted sum of the targets' losses, and each target's plain negative log-likelihood.

        A target's loss is `(1 - label_smoothing) * its NLL + label_smoothing * the mean NLL of the vocabulary +
        z_loss * log(the softmax's denominator) ** 2`.

        Only the sum has a gradient. It is taken in the same pass, so no logit is computed twice.
        """
        visit = functools.partial(cross_entropy.cross_entropy, self.platform, z_loss, label_smoothing)
        total, values = self._in_one_pass(visit, self._arguments((self.targets.ids, self.targets.weights)))
        return total, values[:, 1]

    def scores(self, collisions: bool = False) -> TargetScores:
        """Scores each target, for a loss that is not linear in them. The backward pass recomputes the logits."""

        def score(logits: jax.Array, ids: jax.Array) -> jax.Array:
            values = cross_entropy.nll_and_log_totals(self.platform, logits, ids)
            log_probs = jax.lax.stop_gradient(logits - values[:, 1:])
            squares = cross_entropy.log_sum_exp(self.platform, 2 * log_probs) if collisions else 0 * values[:, :1]
            return jnp.concatenate([values, jax.lax.stop_gradient(squares)], axis=-1)

        return TargetScores(*self.map_logits(score, self.targets.ids).T)

    def map_logits(
        self, function: Callable[..., jax.Array], *by_target: jax.Array, beside: Sequence["Predictions"] = ()
    ) -> jax.Array:
        """Applies any function to each target's logits, giving `[targets]` or `[targets, k]`, and 0 at weight 0.

        `function` gets a chunk of the float32 logits, `[chunk, vocabulary]`, then that of each model `beside`, then
        that of each array in `by_target`. It must use no other array of the row. Only the first has a gradient.
        """
        ranks = []

        def in_columns(logits: jax.Array, *given: jax.Array) -> jax.Array:
            values = function(logits, *_adjusted(beside, given))
            ranks.append(values.ndim)
            return values.reshape(len(values), -1).astype(jnp.float32)

        arguments = self._arguments(by_target, beside)
        values = self._gather_targets(
            cross_entropy.map_logits(self._chunking, in_columns, self._rows, self.head, arguments)
        )
        return values[:, 0] if ranks[0] == 1 else values

    def weighted_sum(
        self, function: Callable[..., jax.Array], *by_target: jax.Array, beside: Sequence["Predictions"] = ()
    ) -> tuple[jax.Array, jax.Array]:
        """Like `map_logits` for values `[chunk, k]`, but returns the weighted sum of column 0, and all values.

        Only the sum has a gradient. It is taken in the same pass, so no logit is computed twice.
        """

        def visit(logits: jax.Array, *given: jax.Array) -> tuple[jax.Array, jax.Array]:
            def total(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
                values = function(logits, *_adjusted(beside, given[:-1]))
                return (values[:, 0] * given[-1]).sum(), values

            return jax.grad(total, has_aux=True)(logits)[::-1]

        return self._in_one_pass(visit, self._arguments((*by_target, self.targets.weights), beside))

    def sum_by_answer(self, values: jax.Array, answers: int = 1) -> jax.Array:
        """Sums weighted `values` `[targets]` into `[examples, answers]`. A target's group is its answer's number.

        There is room for the most examples that a row could hold. The sums of the rest are 0.
        """
        targets, room = self.targets, len(self.segments) // answers
        numbers = answers * (self.segments[targets.sources] - 1) + targets.groups
        return jax.ops.segment_sum(values * targets.weights, numbers, room * answers).reshape(room, answers)

    def _in_one_pass(self, visit: cross_entropy.ChunkFunction, arguments: Arguments) -> tuple[jax.Array, jax.Array]:
        total, values = cross_entropy.weighted_sum(self._chunking, visit, self._rows, self.head, arguments)
        return self._gather_targets(total[None]).sum(), self._gather_targets(jax.lax.stop_gradient(values))

    @property
    def _chunking(self) -> Chunking:
        return Chunking(self.platform, self.chunk, self.adjust)

    @property
    def _rows(self) -> jax.Array:
        return self.hidden[self._own_targets(self.targets.sources)]

    def _arguments(self, by_target: Sequence[jax.Array], beside: Sequence["Predictions"] = ()) -> Arguments:
        others = tuple((other._rows, other.head) for other in beside)
        return Arguments(self._own_targets(self.targets.weights), tuple(map(self._own_targets, by_target)), others)

    def _own_targets(self, values: jax.Array) -> jax.Array:
        """Selects this device's share of the targets, `[targets / parts, …]`."""
        if self.parts == 1:
            return values
        return own_part(values.reshape(-1, self.parts, *values.shape[1:]), 1, SEQUENCE)[:, 0]

    def _gather_targets(self, own: jax.Array) -> jax.Array:
        """Joins all devices' shares of the targets, undoing `_own_targets`."""
        return own if self.parts == 1 else gather(own[:, None], [None, SEQUENCE]).reshape(-1, *own.shape[1:])


def _adjusted(beside: Sequence[Predictions], given: Sequence[jax.Array]) -> list[jax.Array]:
    """`given` starts with the logits of the models `beside`."""
    theirs = (other.adjust(each) if other.adjust else each for other, each in zip(beside, given, strict=False))
    return [*theirs, *given[len(beside) :]]


class Following(NamedTuple):
    """Makes a companion a moving average of the trained model."""

    share: float
    """The trained model's share in the companion's new weights."""
    interval: int
    """The number of updates from one mix to the next."""


class Precomputing(NamedTuple):
    values: int
    """How many outputs each example has. They must be `[examples * values]`, one example after another."""
    folder: str | None = None
    """Where the outputs are kept. The default is `<run_dir>/<the companion's name>_scores`."""


@dataclass(frozen=True)
class Companion:
    """A model that runs forward beside the trained one, such as a reference or a teacher."""

    outputs: Callable[[Predictions], jax.Array] | None = None
    """Reduces its predictions for a row to the array that the objective gets. By default it gets them whole."""
    model: str | None = None
    """Anything that `initialization` takes. By default the weights that the run starts from, without new adapters."""
    key: str | None = None
    """The config key that gives `model`, for messages."""
    following: Following | None = None
    """If set, its weights follow the trained ones."""
    precomputing: Precomputing | None = None
    """If set, its outputs for all rows are computed before training, and its weights are then released."""
    architecture: Architecture | None = None
    """The architecture of `model`, which is filled in once that is open."""
