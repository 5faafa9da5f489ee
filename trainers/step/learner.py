"""Running the compiled programs on a training state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from collators.examples import MicroBatch
from models.llama import Params
from trainers.step.programs import Programs, Sums
from trainers.step.state import TrainState, shardings_of

_SIDE_THREAD = ThreadPoolExecutor(1, "reference")


class UpdateResult(NamedTuple):
    sums: Sums
    grad_norm: float
    applied: bool
    """False if the loss or the gradient was not finite. The state is then unchanged."""


def divisor_of(sums: Sums) -> float:
    return float(sums["divisor"]) or 1.0


@functools.partial(jax.jit, donate_argnums=0)
def _mixed(reference: Params, policy: Params, share: float) -> Params:
    return {path: array + share * (policy[path] - array) for path, array in reference.items()}


class Learner:
    def __init__(
        self,
        programs: Programs,
        state: TrainState,
        on_progress: Callable[[], None] = lambda: None,
        known_scores: Callable[[MicroBatch], np.ndarray] | None = None,
    ) -> None:
        """`known_scores` stands in for a reference whose log-probabilities are precomputed."""
        self.known_scores = known_scores
        self.programs, self.state, self._on_progress = programs, state, on_progress
        workspace = programs.layout.casts, programs.layout.gradients
        self._casts, self.gradient_sums = jax.jit(
            lambda: jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), workspace),
            out_shardings=shardings_of(workspace),
        )()

    def update(
        self, micro_batches: Iterable[MicroBatch], rates: Mapping[str, float], max_grad_norm: float | None
    ) -> UpdateResult:
        sums = self._add_up(self._accumulate(micro_batches))
        self.gradient_sums, norm_of_sum = self.programs.reduce(self.gradient_sums)
        norm = float(norm_of_sum) / divisor_of(sums)
        if not np.isfinite([sums["loss"], norm]).all():
            return UpdateResult(sums, norm, applied=False)
        clipping = max_grad_norm / norm if max_grad_norm and norm > max_grad_norm else 1.0
        params, optimizer, reference = self.state
        trained, optimizer = self.programs.apply(
            {path: params[path] for path in self.programs.layout.selection.layers},
            optimizer,
            self.gradient_sums,
            np.float32(clipping / divisor_of(sums)),
            {name: np.float32(rate) for name, rate in rates.items()},
        )
        self.state = TrainState(params | jax.block_until_ready(trained), optimizer, reference)
        return UpdateResult(sums, norm, applied=True)

    def mix_into_reference(self, share: float) -> None:
        policy = {path: self.state.params[path] for path in self.state.reference}
        self.state = self.state._replace(reference=_mixed(self.state.reference, policy, share))

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Sums:
        params = self.compute_params()
        return self._add_up(self.programs.evaluate(params, self._place(batch, params)) for batch in micro_batches)

    def compute_params(self) -> Params:
        """The current weights in the compute type, valid until the next call."""
        self._casts, self.gradient_sums = self.programs.prepare(self.state.params, (self._casts, self.gradient_sums))
        return self.state.params | self._casts

    def _accumulate(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Sums]:
        params = self.compute_params()
        for batch in micro_batches:
            self.gradient_sums, sums = self.programs.accumulate(params, self.gradient_sums, self._place(batch, params))
            yield sums

    def _place(self, batch: MicroBatch, params: Params) -> MicroBatch:
        if self.known_scores:
            return self.programs.place(batch._replace(reference=self.known_scores(batch)))
        placed = self.programs.place(batch)
        if self.programs.layout.reference is None:
            return placed
        reference = self.programs.reference_view(params, self.state.reference)
        return placed._replace(reference=self._score(reference, placed))

    def _score(self, reference: Params, batch: MicroBatch) -> jax.Array:
        first, *others = self.programs.layout.mesh.devices.flat
        if first.platform != "cpu" or others:  # collectives must start in one order on all devices
            return self.programs.score(reference, batch)
        # From another thread it runs beside the previous micro-batch, on the cores that attention leaves idle.
        return _SIDE_THREAD.submit(self.programs.score, reference, batch).result()

    def _add_up(self, results: Iterator[Sums]) -> Sums:
        """Total in float64. Each result is fetched while the next is computed, so the device always has work."""
        total: Sums = {}
        current = next(results, None)
        while current is not None:
            following = next(results, None)
            for name, value in jax.device_get(current).items():
                total[name] = total.get(name, 0) + np.asarray(value, np.float64)
            self._on_progress()
            current = following
        return total
