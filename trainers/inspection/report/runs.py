"""What a report reads of a run's folder."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from horizonlm_base.errors import UserError, log
from trainers.inspection.spectra.follower import SPECTRA
from trainers.storage.checkpoints.checkpoint import NUMBERED, RESUME, DamagedCheckpoint, list_checkpoints
from trainers.storage.finished import FINISHED
from trainers.storage.guard import Input, begins_with, claim
from trainers.storage.location import Location
from trainers.storage.metrics_file import EVAL_SAMPLES_FILE, METRICS_FILE, SAMPLES_FILE, read_metrics

_UPDATES_SHOWN = 8
_START_OF_A_REPORT = rb"""<!doctype html>\n(<.*>\n){4}.*"default-src 'none'; style-src 'unsafe-inline'">"""


@dataclass(frozen=True)
class Run:
    folder: Location
    config: dict[str, Any]
    """Empty before the first save."""
    curves: dict[str, tuple[array, array]]
    """Each metric's steps and values."""
    spectra: dict[str, Any] | None
    """The newest."""
    samples: Sequence[dict[str, Any]] = ()
    """The model's own answers, at some updates spread over the run."""
    eval_samples: Sequence[dict[str, Any]] = ()
    """The same for its answers to the sample prompts."""

    @property
    def name(self) -> str:
        return str(self.config.get("name") or self.folder.name)


def claim_report(file: Location, named_by: str, inputs: Iterable[Input]) -> None:
    """A report replaces only an earlier one."""
    claim(file, named_by, inputs, begins_with(_START_OF_A_REPORT))


def read_run(folder: Location) -> Run:
    curves: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))
    for line in read_metrics(folder):
        for name, value in line.items():
            if type(value) in (int, float):
                curves[name][0].append(line["step"])
                curves[name][1].append(value)
    if not curves:
        raise UserError(f"{folder} has no {METRICS_FILE} with an update in it. Give a run's folder.")
    samples = (_samples(folder, name) for name in (SAMPLES_FILE, EVAL_SAMPLES_FILE))
    return Run(folder, _config(folder), dict(curves), _spectra(folder), *samples)


def _samples(folder: Location, name: str) -> list[dict[str, Any]]:
    lines = list(read_metrics(folder, name))
    steps = sorted({line["step"] for line in lines})
    shown = {steps[round(n * (len(steps) - 1) / (_UPDATES_SHOWN - 1))] for n in range(_UPDATES_SHOWN) if steps}
    return [line for line in lines if line["step"] in shown]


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
