"""The HTML report: one self-contained page with the curves, samples and settings of one run or several.

`read_run` reads a run folder, and `render_report` draws the charts as SVG and fills `report_template.html`.
"""

import io
import itertools
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from horizonlm_base.errors import UserError, log, redact
from horizonlm_base.location import Location, in_parallel
from configs.keys import flatten
from configs.registry import OBJECTIVES, objective_class
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME, DamagedCheckpoint, list_checkpoints
from horizonlm_store.metrics_file import EVAL_SAMPLES_FILE, METRICS_FILE, SAMPLES_FILE, TASK_METRICS, read_metrics
from horizonlm_store.run_folder import SPECTRA, read_finished

_SAMPLED_STEPS_SHOWN, _MAX_POINTS = 8, 500
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")
_SUMMARY_COLUMNS = {
    "Updates": "step",
    "Tokens": "atoms_seen",
    "Loss": "loss",
    "Held-out loss": "eval_loss",
    "Hours": "hours_elapsed",
}
_REWARD_COLUMNS = {"Reward": "reward", "Held-out reward": "eval_reward"}
_METRIC_CHARTS = {
    "Loss": "loss",
    "Held-out loss": "(initial_)?eval_loss",
    "Learning rate": "(.*_)?lr",
    "Gradient norm": "grad_norm",
    "Tokens a second": "tokens_per_second",
}
"""Each chart shows the metrics whose names match its pattern. Objectives add theirs in `report_charts`."""
_SPECTRUM_CHARTS = {
    "Stable rank of the weights": ("weights", "stable_rank"),
    "Spectral norm of the weights": ("weights", "spectral_norm"),
    "Frobenius norm of the change": ("change", "frobenius_norm"),
    "Effective rank of the change": ("change", "effective_rank"),
}


class RunData(NamedTuple):
    """What the report shows of a run. `curves` has each metric's steps and values, and `spectra` are the newest."""

    folder: Location
    config: dict[str, Any]  # empty before the first save
    curves: dict[str, tuple[array, array]]
    spectra: dict[str, Any] | None
    samples: list[dict[str, Any]]  # answers that the model wrote for training
    eval_samples: list[dict[str, Any]]  # answers to the sample prompts

    @property
    def name(self) -> str:
        return str(self.config.get("name") or self.folder.name)

    @property
    def samples_by_prompt(self) -> list[list[dict[str, Any]]]:
        """The same text may ask about different images."""
        groups = defaultdict(list)
        for line in self.eval_samples:
            groups[str(line.get("prompt")), str(line.get("images"))].append(line)
        return [groups[key] for key in sorted(groups)]


class _Chart(NamedTuple):
    title: str
    note: str
    svg: str


class _Line(NamedTuple):
    run: int
    label: str
    x: Any
    y: Any


def find_runs(folder: Location) -> list[Location]:
    """List the run in `folder`, or else the runs that have an update in its subfolders, as those of a sweep."""

    def has_an_update(run: Location) -> bool:
        return next(read_metrics(run), None) is not None

    if has_an_update(folder):
        return [folder]
    inner = [folder / name for name in folder.children()]
    return list(itertools.compress(inner, in_parallel(has_an_update, inner))) or [folder]


def read_run(folder: Location) -> RunData:
    curves: dict[str, tuple[array, array]] = defaultdict(lambda: (array("d"), array("d")))
    for line in read_metrics(folder):
        for name, value in line.items():
            if type(value) in (int, float):
                curves[name][0].append(line["step"])
                curves[name][1].append(value)
    if not curves:
        raise UserError(f"{folder} has no {METRICS_FILE} with an update in it. Give a run's or a sweep's folder.")
    samples = (_read_samples(folder, name) for name in (SAMPLES_FILE, EVAL_SAMPLES_FILE))
    return RunData(folder, _read_config(folder), dict(curves), _read_spectra(folder), *samples)


def _read_samples(folder: Location, name: str) -> list[dict[str, Any]]:
    """Read the samples of a few steps that are spread evenly over the run."""
    lines, count = list(read_metrics(folder, name)), _SAMPLED_STEPS_SHOWN
    steps = sorted({line["step"] for line in lines})
    shown = {steps[round(n * (len(steps) - 1) / (count - 1))] for n in range(count) if steps}
    return [line for line in lines if line["step"] in shown]


def _read_config(folder: Location) -> dict[str, Any]:
    saved = [each for kind in (NUMBERED, RESUME) for each in list_checkpoints(folder / kind) if each.is_committed()]
    for checkpoint in sorted(saved, key=lambda each: -each.step):
        try:
            return checkpoint.metadata["config"]
        except DamagedCheckpoint as error:
            log.warning(error.finding)
    return (read_finished(folder) or {}).get("config", {})


def _read_spectra(folder: Location) -> dict[str, Any] | None:
    names = [name for name in (folder / SPECTRA).children() if name.removesuffix(".json").isdecimal()]
    return json.loads((folder / SPECTRA / names[-1]).read() or b"") if names else None


def render_report(runs: Sequence[RunData]) -> str:
    """Return the page. The template escapes all text but the charts, so run names must stay out of the SVG."""
    configs = [flatten(run.config) for run in runs]
    settings = {
        key: [json.dumps(config[key], ensure_ascii=False) if key in config else "" for config in configs]
        for key in dict.fromkeys(key for config in configs for key in config)
    }
    rewards = {title: name for title, name in _REWARD_COLUMNS.items() if any(name in run.curves for run in runs)}
    source = Path(__file__).with_name("report_template.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        runs=runs,
        colour=_colour,
        summary={
            title: [_last_value(run, name) for run in runs] for title, name in (_SUMMARY_COLUMNS | rewards).items()
        },
        charts=_draw_charts(runs),
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
    return redact(page)


def _last_value(run: RunData, metric: str) -> str:
    if metric not in run.curves:
        return ""
    value = run.curves[metric][1][-1]
    return f"{value:,.0f}" if value.is_integer() else f"{value:.4g}"


def _colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def _draw_charts(runs: Sequence[RunData]) -> list[_Chart]:
    def lines(lines_of_run: Callable[..., Iterator[tuple]], *arguments: str) -> list[_Line]:
        return [_Line(number, *line) for number, run in enumerate(runs) for line in lines_of_run(run, *arguments)]

    objective_charts = dict(each for target in OBJECTIVES for each in objective_class(target).report_charts.items())
    scores = (name for run in runs for name in run.curves if name.startswith(TASK_METRICS))
    task_charts = {name.removeprefix(TASK_METRICS): f"(initial_)?{re.escape(name)}" for name in scores}
    charts = []
    for title, pattern in (_METRIC_CHARTS | objective_charts | task_charts).items():
        if index := next(iter(re.compile(pattern).groupindex), None):
            charts.append((title, index, "Mean of the last tenth of the run", lines(_by_index, pattern, index)))
        else:
            charts.append((title, "update", "", lines(_by_step, pattern)))
    for title, (kind, measure) in _SPECTRUM_CHARTS.items():
        charts.append((title, "layer", "Mean of a layer's matrices", lines(_by_layer, kind, measure)))
    return [_draw(*chart) for chart in charts if chart[-1]]


def _by_step(run: RunData, pattern: str) -> Iterator[tuple]:
    """Yield `(label, x, y)` for each matching metric. Its `initial_` twin, from before training, is the first point."""
    for name in (name for name in run.curves if re.fullmatch(pattern, name) and not name.startswith("initial_")):
        steps, values = map(np.array, run.curves[name])
        if initial := run.curves.get(f"initial_{name}"):
            steps, values = np.append(initial[0][0] - 1, steps), np.append(initial[1][0], values)
        yield name, steps, values


def _by_index(run: RunData, pattern: str, index: str) -> Iterator[tuple]:
    """Yield one line through numbered metrics. Its x is the number that the pattern's group named `index` captures."""
    curves = {int(match[index]): run.curves[name][1] for name in run.curves if (match := re.fullmatch(pattern, name))}
    if len(curves) > 1:
        yield "", sorted(curves), [np.mean(curves[n][-max(1, len(curves[n]) // 10) :]) for n in sorted(curves)]


def _by_layer(run: RunData, kind: str, measure: str) -> Iterator[tuple]:
    by_layer = defaultdict(list)
    for matrix in run.spectra["matrices"] if run.spectra else []:
        if matrix["layer"] is not None and kind in matrix:
            by_layer[matrix["layer"]].append(matrix[kind][measure])
    if by_layer:
        yield "", sorted(by_layer), [np.mean(by_layer[layer]) for layer in sorted(by_layer)]


def _draw(title: str, x_name: str, note: str, lines: list[_Line]) -> _Chart:
    import matplotlib  # It is slow to import, and reading a run does not need it.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.6, 2.7), layout="constrained")
    axes, labels = figure.subplots(), list(dict.fromkeys(line.label for line in lines))
    styles = {label: _LINE_STYLES[number % len(_LINE_STYLES)] for number, label in enumerate(labels)}
    for line in lines:
        x, y = _downsample(line.x), _downsample(line.y)
        axes.plot(x, y, color=_colour(line.run), linestyle=styles[line.label], marker="." if len(x) <= 32 else "")
    axes.set_xlabel(x_name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.ticklabel_format(axis="y", scilimits=(-3, 6), useOffset=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    notes = [note, *(f"{style}: {label}" for label, style in styles.items() if len(labels) > 1)]
    if max(len(line.x) for line in lines) > _MAX_POINTS:
        notes.append(f"averaged to {_MAX_POINTS} points")
    with io.StringIO() as file, matplotlib.rc_context({"svg.hashsalt": title}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return _Chart(title, "; ".join(filter(None, notes)), "<svg" + file.getvalue().partition("<svg")[2])


def _downsample(values: Any) -> list[float]:
    return [part.mean() for part in np.array_split(np.asarray(values), min(len(values), _MAX_POINTS))]
