"""What `train()` returns."""

import functools
from dataclasses import dataclass
from typing import Any

from trainers.storage.location import Location
from trainers.storage.metrics_file import read_metrics
from trainers.storage.stored_model import StoredModel, open_model


@dataclass(frozen=True)
class Result:
    folder: Location
    stop_reason: str | None
    """`None` if the run has reached its end."""
    step: int | None
    """`None` if the run stopped during start-up, or has only its export left. The rest is then the folder's newest."""
    best_step: int | None = None
    """In a run with `keep_best`."""

    @property
    def finished(self) -> bool:
        return self.stop_reason is None

    @functools.cached_property
    def history(self) -> list[dict[str, Any]]:
        """Each update's metrics, from the run's first on."""
        return [line for line in read_metrics(self.folder) if self.step is None or line["step"] <= self.step]

    @property
    def metrics(self) -> dict[str, Any]:
        """Those of the last update."""
        return self.history[-1] if self.history else {}

    @functools.cached_property
    def model(self) -> StoredModel:
        """For `Sampler` and `export_model`: that of the best step, or else of the last."""
        return open_model(str(self.folder), self.best_step or self.step)
