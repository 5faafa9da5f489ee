"""Running the compiled programs: on fixed weights, or on a training state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError
from collators.examples import MicroBatch
from models.decoder import Params
from models.dropout import token_keys
from trainers.step import balancing
from trainers.step.balancing import Balance
from trainers.step.forward import ForwardPrograms
from trainers.step.layout import shardings_of
from trainers.step.predictions import Sums
from trainers.step.programs import Programs
from trainers.step.state import TrainState

Precomputed = Mapping[str, Callable[[MicroBatch], np.ndarray]]
"""By name, what stands in for each companion whose outputs were computed beforehand."""

_SIDE_THREAD = ThreadPoolExecutor(1, "companion")


class UpdateResult(NamedTuple):
    sums: Sums
    grad_norm: float
    applied: bool
    """False if the loss or the gradient was not finite. The state is then unchanged."""
    routing: Mapping[str, float] = {}
    """The metrics of a model with experts."""


def divisor_of(sums: Sums) -> float:
    return float(sums["divisor"]) or 1.0


def added(total: Sums, more: Mapping[str, Any]) -> Sums:
    return total | {name: total.get(name, 0) + np.asarray(value, np.float64) for name, value in more.items()}


class Scorer:
    """It leaves the weights as they are."""

    def __init__(
        self,
        programs: ForwardPrograms,
        state: TrainState,
        on_progress: Callable[[], None] = lambda: None,
        precomputed: Precomputed | None = None,
    ) -> None:
        self.programs, self.state = programs, state
        self._on_progress, self._precomputed = on_progress, precomputed or {}

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Sums:
        weights = self._weights()
        return self._add_up(self.programs.evaluate(weights, self._place(batch, weights)) for batch in micro_batches)

    def compute_params(self) -> Params:
        """The current weights in the compute type, valid until the next update."""
        return self.state.params

    def _weights(self) -> Params:
        return self.programs.weights(self.compute_params(), self.state.companions)

    def _place(self, batch: MicroBatch, weights: Params) -> MicroBatch:
        placed = self.programs.place(batch)
        outputs = self.programs.place({name: look_up(batch) for name, look_up in self._precomputed.items()})
        for name in self.programs.layout.running_companions:
            own = self.programs.companion_weights(name, weights, self.state.companions.get(name, {}))
            outputs[name] = self._accompany(name, own, placed)
        return placed._replace(companions=outputs)

    def _accompany(self, name: str, weights: Params, batch: MicroBatch) -> jax.Array:
        first, *others = self.programs.layout.mesh.devices.flat
        if first.platform != "cpu" or others:  # collectives must start in one order on all devices
            return self.programs.accompany[name](weights, batch)
        # From another thread it runs beside the previous micro-batch, on the cores that attention leaves idle.
        return _SIDE_THREAD.submit(self.programs.accompany[name], weights, batch).result()

    def _add_up(self, results: Iterator[Sums]) -> Sums:
        """Total in float64. Each result is fetched while the next is computed, so the device always has work."""
        total: Sums = {}
        current = next(results, None)
        while current is not None:
            following = next(results, None)
            total = added(total, jax.device_get(current))
            self._on_progress()
            current = following
        return total


class Learner(Scorer):
    programs: Programs

    def __init__(
        self,
        programs: Programs,
        state: TrainState,
        on_progress: Callable[[], None] = lambda: None,
        precomputed: Precomputed | None = None,
    ) -> None:
        super().__init__(programs, state, on_progress, precomputed)
        workspace = programs.layout.casts, programs.layout.gradients
        self._casts, self.gradient_sums = jax.jit(
            lambda: jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), workspace),
            out_shardings=shardings_of(workspace),
        )()
        self._prepared_from: Params | None = None

    def update(
        self,
        micro_batches: Iterable[MicroBatch],
        rates: Mapping[str, float],
        max_grad_norm: float | None,
        known: Mapping[str, Any] | None = None,
        randomness: tuple[int, int] = (0, 0),
    ) -> UpdateResult:
        """`known` is added to the rows' sums. `randomness` is the seed and the update's number, for dropout."""
        micro_batches, known = list(micro_batches), known or {}
        balance = self._balance(micro_batches, known)
        sums = added(self._add_up(self._accumulate(micro_batches, randomness, balance)), known)
        routing = balancing.take_routing_metrics(sums, self.programs.layout.architecture)
        if balance:
            if not np.isclose(balance.divisor, divisor_of(sums)):
                raise UserError("This objective's divisor depends on the model. Set trainer.router_aux_loss_weight=0.")
            sums["loss"] += self.programs.layout.balancing_weight * routing[balancing.AUX_LOSS] * balance.divisor
        self.gradient_sums, norm_of_sum = self.programs.reduce(self.gradient_sums)
        norm = float(norm_of_sum) / divisor_of(sums)
        if not np.isfinite([sums["loss"], norm]).all():
            return UpdateResult(sums, norm, False, routing)
        clipping = max_grad_norm / norm if max_grad_norm and norm > max_grad_norm else 1.0
        params, optimizer, companions = self.state
        trained, optimizer = self.programs.apply(
            {path: params[path] for path in self.programs.layout.selection.layers},
            optimizer,
            self.gradient_sums,
            np.float32(clipping / divisor_of(sums)),
            {name: np.float32(rate) for name, rate in rates.items()},
        )
        self.state = TrainState(params | jax.block_until_ready(trained), optimizer, companions)
        return UpdateResult(sums, norm, True, routing)

    def let_companions_follow(self, step: int) -> None:
        for name, each in self.programs.layout.running_companions.items():
            if (following := each.companion.following) and step % following.interval == 0:
                own = self.state.companions[name]
                mixed = _mixed(own, {path: self.state.params[path] for path in own}, following.share)
                self.state = self.state._replace(companions={**self.state.companions, name: mixed})

    def compute_params(self) -> Params:
        if self._prepared_from is not (params := self.state.params):
            self._casts, self.gradient_sums = self.programs.prepare(params, (self._casts, self.gradient_sums))
            self._prepared_from = params
        return params | self._casts

    def _balance(self, micro_batches: list[MicroBatch], known: Mapping[str, Any]) -> Balance | None:
        """The balancing loss is a mean over tokens, whose gradient shares the other's divisor. So that comes first."""
        if not (weight := self.programs.layout.balancing_weight) or not micro_batches:
            return None
        weights = self._weights()
        sums = added(
            self._add_up(self.programs.tally(weights, self.programs.place(each)) for each in micro_batches), known
        )
        return Balance(divisor_of(sums), np.float32(weight * divisor_of(sums) / max(sums["tokens"], 1)))

    def _accumulate(
        self, micro_batches: Iterable[MicroBatch], randomness: tuple[int, int], balance: Balance | None
    ) -> Iterator[Sums]:
        weights, self._prepared_from = self._weights(), None  # the gradients are no longer zero
        weights |= {balancing.WEIGHT: balance.of_a_token} if balance else {}
        for batch in micro_batches:
            placed = self._place(batch, weights)
            if self.programs.layout.architecture.adapter_dropout:
                placed = placed._replace(dropout_keys=self.programs.place(token_keys(batch, *randomness)))
            self.gradient_sums, sums = self.programs.accumulate(weights, self.gradient_sums, placed)
            yield sums


@functools.partial(jax.jit, donate_argnums=0)
def _mixed(own: Params, trained: Params, share: float) -> Params:
    return {path: array + share * (trained[path] - array) for path, array in own.items()}
