"""A user's own code in the loop."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from horizonlm_base.errors import UserError
from configs.schema import RunConfig

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class Running:
    config: RunConfig
    step: int
    """Updates done."""
    stop: Callable[[], None]
    """Have the run save and end before its next update. Training again goes on from there."""


class Callback:
    """Override any of these. The metrics that one returns are logged with the update's."""

    def after_update(self, run: Running, metrics: Metrics) -> Metrics | None:
        """On every host."""

    def after_evaluation(self, run: Running, metrics: Metrics) -> Metrics | None:
        """On every host, also for the evaluation before training."""

    def after_save(self, run: Running, checkpoint: str) -> None:
        """On the first host, with the folder of a numbered checkpoint once that is complete."""


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._all = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        for each in self._all:
            if not isinstance(each, Callback):
                raise UserError(f"{each!r:.80} is no callback. Give an instance of a subclass of horizonlm.Callback.")
            if misnamed := [name for name in dir(each) if name.startswith(("on_", "after_")) and name not in _EVENTS]:
                raise UserError(
                    f"{type(each).__name__}.{misnamed[0]} would never be called, unlike {', '.join(_EVENTS)}."
                )

    def after_update(self, run: Running, metrics: Metrics) -> dict[str, Any]:
        """Gives the metrics that they add."""
        return self._added(metrics, lambda each, known: each.after_update(run, known))

    def after_evaluation(self, run: Running, metrics: Metrics) -> dict[str, Any]:
        return self._added(metrics, lambda each, known: each.after_evaluation(run, known)) if metrics else {}

    def after_save(self, run: Running, checkpoint: str) -> None:
        for each in self._all:
            each.after_save(run, checkpoint)

    def _added(self, metrics: Metrics, call: Callable[[Callback, Metrics], Any]) -> dict[str, Any]:
        added: dict[str, Any] = {}
        for each in self._all:
            returned = call(each, MappingProxyType({**metrics, **added}))
            try:
                own = {str(name): float(value) for name, value in ({} if returned is None else returned).items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"{type(each).__name__} returned {returned!r:.80}. A callback returns a dict of numbers or None, "
                    "and stops the run with run.stop()."
                ) from error
            if taken := [name for name in own if name in metrics or name in added]:
                raise UserError(f"{type(each).__name__} returned the metric {taken[0]}, which exists. Rename it.")
            added |= {name: value if math.isfinite(value) else None for name, value in own.items()}  # JSON has no NaN
        return added


_EVENTS = [name for name in vars(Callback) if name.startswith("after_")]
