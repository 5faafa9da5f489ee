"""From the targets of a packed row of pairs to its answers."""

import jax

from trainers.step.cross_entropy import Predictions


def sum_by_answer(predictions: Predictions, values: jax.Array) -> jax.Array:
    """`[targets]` -> `[tokens]`, in the order of `MicroBatch.reference`."""
    targets = predictions.targets
    answers = 2 * (predictions.segments[targets.sources] - 1) + targets.groups
    return jax.ops.segment_sum(values * targets.weights, answers, len(predictions.segments))


def in_pairs(by_answer: jax.Array) -> jax.Array:
    """`[tokens]` -> `[2, pairs]`: the chosen answers and the rejected ones."""
    return by_answer[: len(by_answer) // 2 * 2].reshape(-1, 2).T
