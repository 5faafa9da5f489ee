"""Callbacks, through which a user's own code runs in the training loop."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from horizonlm_base.errors import UserError
from configs.schema import RunConfig

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class Running:
    """The view of a run that its callbacks get."""

    config: RunConfig
    step: int
    """This many updates are done."""
    stop: Callable[[], None]
    """Call it to have the run save and return before its next update. Training again resumes from there."""


class Callback:
    """Override any of these methods. The metrics that one returns are logged with those of the update."""

    def after_update(self, run: Running, metrics: Metrics) -> Metrics | None:
        """It is called on every host."""

    def after_evaluation(self, run: Running, metrics: Metrics) -> Metrics | None:
        """It is called on every host, also for the evaluation before training."""

    def after_save(self, run: Running, checkpoint: str) -> None:
        """It is called on the first host, with the folder of a numbered checkpoint once that is complete."""


class Callbacks:
    """This calls a run's callbacks in order, and checks the metrics that they add."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._all = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        for each in self._all:
            if not isinstance(each, Callback):
                raise UserError(f"{each!r:.80} is no callback. Give an instance of a subclass of horizonlm.Callback.")
            if misnamed := [name for name in dir(each) if name.startswith(("on_", "after_")) and name not in _EVENTS]:
                raise UserError(
                    f"{type(each).__name__}.{misnamed[0]} would never be called, unlike {', '.join(_EVENTS)}."
                )

    def attach(self, config: RunConfig, current_step: Callable[[], int], stop: Callable[[], None]) -> None:
        self._running = lambda: Running(config, current_step(), stop)

    def after_save(self, checkpoint: str) -> None:
        for each in self._all:
            each.after_save(self._running(), checkpoint)

    def added_metrics(self, event: Literal["after_update", "after_evaluation"], metrics: Metrics) -> dict[str, Any]:
        added: dict[str, Any] = {}
        for each in self._all:
            returned = getattr(each, event)(self._running(), MappingProxyType({**metrics, **added}))
            try:
                own = {str(name): float(value) for name, value in ({} if returned is None else returned).items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"{type(each).__name__} returned {returned!r:.80}. A callback returns a dict of numbers or None, "
                    "and stops the run with run.stop()."
                ) from error
            if taken := [name for name in own if name in metrics or name in added]:
                raise UserError(f"{type(each).__name__} returned the metric {taken[0]}, which exists. Rename it.")
            added |= {name: value if math.isfinite(value) else None for name, value in own.items()}  # JSON has no NaN.
        return added


_EVENTS = [name for name in vars(Callback) if name.startswith("after_")]
