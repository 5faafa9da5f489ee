"""Running the compiled programs: `Scorer` evaluates fixed weights, and `Learner` updates a training state."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError
from collators.examples import MicroBatch, pictures_in
from models.architecture import Architecture
from models.decoder import Params
from models.dropout import token_keys
from trainers.step.device_pass import BALANCE_WEIGHT, IMAGE_GRADIENT, ROUTING_SUMS
from trainers.step.image_encoder import ImageEncoder
from trainers.step.layout import shardings_of
from trainers.step.predictions import Sums
from trainers.step.programs import ForwardPrograms, Programs
from trainers.step.state import TrainState

Precomputed = Mapping[str, Callable[[MicroBatch], np.ndarray]]
"""For each companion whose outputs were computed beforehand, a function that looks them up."""

_AUX_LOSS = "router/aux_loss"
_SIDE_THREAD = ThreadPoolExecutor(1, "companion")


class UpdateResult(NamedTuple):
    sums: Sums
    grad_norm: float
    applied: bool
    """It is false if the loss or the gradient was not finite. The state is then unchanged."""
    routing: Mapping[str, float] = {}
    """The metrics of a model with experts."""


class _Balance(NamedTuple):
    divisor: float
    token_weight: Any
    """What each token's load-balancing loss is multiplied by, beside the undivided sum of the losses."""


def divisor_of(sums: Sums) -> float:
    return float(sums["divisor"]) or 1.0


def add_sums(total: Sums, more: Mapping[str, Any]) -> Sums:
    return total | {name: total.get(name, 0) + np.asarray(value, np.float64) for name, value in more.items()}


class Scorer:
    """Evaluates micro-batches without changing the weights."""

    def __init__(
        self,
        programs: ForwardPrograms,
        state: TrainState,
        on_progress: Callable[[], None] = lambda: None,
        precomputed: Precomputed | None = None,
    ) -> None:
        self.programs, self.state = programs, state
        self._on_progress, self._precomputed = on_progress, precomputed or {}
        layout = programs.layout
        self.images = ImageEncoder(layout, on_progress=on_progress)
        self._own_towers = {
            name: ImageEncoder(each.model, each.own, on_progress)
            for name, each in layout.running_companions.items()
            if each.own.keys() & each.model.architecture.vision_parameters.keys()
        }
        """The other companions share the model's frozen tower, and so its embeddings."""

    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Sums:
        weights = self._weights()
        return self._add_up(
            self.programs.evaluate(weights, placed) for _, placed in self._placed(micro_batches, weights)
        )

    def compute_params(self) -> Params:
        """Returns the current weights in the compute type. They are valid until the next update."""
        return self.state.params

    def _weights(self) -> Params:
        return self.programs.weights(self.compute_params(), self.state.companions)

    def _placed(self, batches: Iterable[MicroBatch], weights: Params) -> Iterator[tuple[MicroBatch, MicroBatch]]:
        """Yields each micro-batch as it is, and on the devices with its images and its companions' outputs."""
        programs = self.programs
        own = {
            name: programs.companion_weights(name, weights, self.state.companions.get(name, {}))
            for name in programs.layout.running_companions
        }
        if programs.layout.architecture.tower:  # All images are encoded first, so that they fill whole batches.
            batches = list(batches)
            self.images(weights, pictures_in(batches))
            for name, encoder in self._own_towers.items():
                encoder(own[name], pictures_in(batches))
        for batch in batches:
            placed = programs.place(batch._replace(images=self.images.inputs(weights, batch)))
            outputs = programs.place({name: look_up(batch) for name, look_up in self._precomputed.items()})
            for name in own:
                tower = self._own_towers.get(name)
                images = programs.place(tower.inputs(own[name], batch)) if tower else placed.images
                outputs[name] = self._run_companion(name, own[name], placed._replace(images=images))
            yield batch, placed._replace(companions=outputs)

    def _run_companion(self, name: str, weights: Params, batch: MicroBatch) -> jax.Array:
        first, *others = self.programs.layout.mesh.devices.flat
        if first.platform != "cpu" or others:  # collectives must start in one order on all devices
            return self.programs.companion_programs[name](weights, batch)
        # From another thread it runs beside the previous micro-batch, on the cores that attention leaves idle.
        return _SIDE_THREAD.submit(self.programs.companion_programs[name], weights, batch).result()

    def _add_up(self, results: Iterator[Sums]) -> Sums:
        """Adds the results in float64. Each is fetched while the next is computed, so the device always has work."""
        total: Sums = {}
        current = next(results, None)
        while current is not None:
            following = next(results, None)
            total = add_sums(total, jax.device_get(current))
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
        """Runs one update. `known` is added to the rows' sums, and `randomness` is dropout's seed and step."""
        micro_batches, known = list(micro_batches), known or {}
        balance = self._balance(micro_batches, known)
        sums = add_sums(self._add_up(self._accumulate(micro_batches, randomness, balance)), known)
        routing = _pop_routing_metrics(sums, self.programs.layout.architecture)
        if balance:
            if not np.isclose(balance.divisor, divisor_of(sums)):
                raise UserError("This objective's divisor depends on the model. Set trainer.router_aux_loss_weight=0.")
            sums["loss"] += self.programs.layout.balancing_weight * routing[_AUX_LOSS] * balance.divisor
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

    def sync_companions(self, step: int) -> None:
        for name, each in self.programs.layout.running_companions.items():
            if (following := each.companion.following) and step % following.interval == 0:
                own = self.state.companions[name]
                mixed = _interpolate(own, {path: self.state.params[path] for path in own}, following.share)
                self.state = self.state._replace(companions={**self.state.companions, name: mixed})

    def compute_params(self) -> Params:
        """Runs `prepare` if it is due, which casts the weights and zeroes the gradient totals."""
        if self._prepared_from is not (params := self.state.params):
            self._casts, self.gradient_sums = self.programs.prepare(params, (self._casts, self.gradient_sums))
            self._prepared_from = params
        return params | self._casts

    def _balance(self, micro_batches: list[MicroBatch], known: Mapping[str, Any]) -> _Balance | None:
        """Finds the update's divisor in advance, since the load-balancing loss is a mean with another divisor."""
        if not (weight := self.programs.layout.balancing_weight) or not micro_batches:
            return None
        weights = self._weights()
        sums = add_sums(
            self._add_up(self.programs.count_divisor(weights, self.programs.place(each)) for each in micro_batches),
            known,
        )
        return _Balance(divisor_of(sums), np.float32(weight * divisor_of(sums) / max(sums["tokens"], 1)))

    def _accumulate(
        self, micro_batches: list[MicroBatch], randomness: tuple[int, int], balance: _Balance | None
    ) -> Iterator[Sums]:
        weights = self._weights()  # This calls `compute_params`, and so zeroes the gradient totals.
        self._prepared_from = None
        weights |= {BALANCE_WEIGHT: balance.token_weight} if balance else {}
        of_images = (
            self.images.gradients(weights, pictures_in(micro_batches)) if self.programs.layout.trains_vision else None
        )
        for batch, placed in self._placed(micro_batches, weights):
            if self.programs.layout.architecture.adapter_dropout:
                placed = placed._replace(dropout_keys=self.programs.place(token_keys(batch, *randomness)))
            self.gradient_sums, sums = self.programs.accumulate(weights, self.gradient_sums, placed)
            if of_images:
                of_images.add(batch, self.gradient_sums.pop(IMAGE_GRADIENT))
            yield sums
        if of_images:
            self.gradient_sums = self.images.backpropagate(of_images, weights, self.gradient_sums)


@functools.partial(jax.jit, donate_argnums=0)
def _interpolate(own: Params, trained: Params, share: float) -> Params:
    return {path: array + share * (trained[path] - array) for path, array in own.items()}


def _pop_routing_metrics(sums: Sums, architecture: Architecture) -> dict[str, float]:
    """Removes the routers' statistics from `sums`, and turns them into metrics."""
    if ROUTING_SUMS[0] not in sums:
        return {}
    loads, imbalance, tokens = map(sums.pop, ROUTING_SUMS)
    metrics = {_AUX_LOSS: float(imbalance / max(tokens, 1))}
    for layer, own in zip(architecture.expert_layers, loads, strict=True):
        metrics[f"router/max_load/layer_{layer:02d}"] = float(own.max() * len(own) / max(own.sum(), 1))
        metrics[f"router/idle_experts/layer_{layer:02d}"] = int(np.sum(own == 0))
    return metrics
