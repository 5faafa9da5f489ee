"""What a report reads of a run's folder."""

import json
from array import array
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from horizonlm_base.errors import UserError, log
from trainers.inspection.spectra.follower import SPECTRA
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME, DamagedCheckpoint, list_checkpoints
from trainers.storage.finished import FINISHED
from trainers.storage.location import Location
from trainers.storage.metrics_file import METRICS_FILE, read_metrics


@dataclass(frozen=True)
class Run:
    folder: Location
    config: dict[str, Any]
    """Empty before the first save."""
    curves: dict[str, tuple[array, array]]
    """Each metric's steps and values."""
    spectra: dict[str, Any] | None
    """The newest."""

    @property
    def name(self) -> str:
        return str(self.config.get("name") or self.folder.name)


def read_run(folder: Location) -> Run:
    curves: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))
    for line in read_metrics(folder):
        for name, value in line.items():
            if type(value) in (int, float):
                curves[name][0].append(line["step"])
                curves[name][1].append(value)
    if not curves:
        raise UserError(f"{folder} has no {METRICS_FILE} with an update in it. Give a run's folder.")
    return Run(folder, _config(folder), dict(curves), _spectra(folder))


def _config(folder: Location) -> dict[str, Any]:
    saved = [each for kind in (NUMBERED, RESUME) for each in list_checkpoints(folder / kind) if each.is_committed()]
    for checkpoint in sorted(saved, key=lambda each: -each.step):
        try:
            return checkpoint.metadata["config"]
        except DamagedCheckpoint as error:
            log.warning(error.finding)
    return json.loads((folder / FINISHED).read() or "{}").get("config", {})


def _spectra(folder: Location) -> dict[str, Any] | None:
    names = [name for name in (folder / SPECTRA).children() if name.removesuffix(".json").isdecimal()]
    return json.loads((folder / SPECTRA / names[-1]).read() or b"") if names else None
