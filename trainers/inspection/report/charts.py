"""A report's charts, as SVG. Names of runs stay out of them: the page has the legend."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from configs.registry import OBJECTIVES, objective_class
from trainers.inspection.report.runs import Run
from trainers.inspection.tasks import TASK_METRICS

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_STYLES = ("solid", "dashed", "dotted", "dashdot")
_MOST_POINTS = 500
_OVER_TIME = {
    "Loss": "loss",
    "Held-out loss": "(initial_)?eval_loss",
    "Learning rate": "(.*_)?lr",
    "Gradient norm": "grad_norm",
    "Tokens a second": "tokens_per_second",
}
_BY_LAYER = {
    "Stable rank of the weights": ("weights", "stable_rank"),
    "Spectral norm of the weights": ("weights", "spectral_norm"),
    "Frobenius norm of the change": ("change", "frobenius_norm"),
    "Effective rank of the change": ("change", "effective_rank"),
}


class Chart(NamedTuple):
    title: str
    note: str
    svg: str


class _Line(NamedTuple):
    run: int
    label: str
    x: Any
    y: Any


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def draw_charts(runs: Sequence[Run]) -> list[Chart]:
    def lines(of_run: Any, *arguments: Any) -> list[_Line]:
        return [_Line(number, *line) for number, run in enumerate(runs) for line in of_run(run, *arguments)]

    of_objectives = [each for target in OBJECTIVES for each in objective_class(target).report_charts.items()]
    scores = (name for run in runs for name in run.curves if name.startswith(TASK_METRICS))
    of_tasks = {name.removeprefix(TASK_METRICS): f"(initial_)?{re.escape(name)}" for name in scores}
    wanted = []
    for title, pattern in (_OVER_TIME | dict(of_objectives) | of_tasks).items():
        if index := next(iter(re.compile(pattern).groupindex), None):
            wanted.append((title, index, "Mean of the last tenth of the run", lines(_by_index, pattern, index)))
        else:
            wanted.append((title, "update", "", lines(_over_time, pattern)))
    wanted += [(title, "layer", "Mean of a layer's matrices", lines(_by_layer, *of)) for title, of in _BY_LAYER.items()]
    return [_draw(*chart) for chart in wanted if chart[-1]]


def _over_time(run: Run, pattern: str) -> Iterator[tuple]:
    names = [name for name in run.curves if re.fullmatch(pattern, name)]
    for name in (name for name in names if not name.startswith("initial_")):
        steps, values = map(np.array, run.curves[name])
        if before := run.curves.get(f"initial_{name}"):
            steps, values = np.append(before[0][0] - 1, steps), np.append(before[1][0], values)
        yield name, steps, values


def _by_index(run: Run, pattern: str, index: str) -> Iterator[tuple]:
    curves = {int(match[index]): run.curves[name][1] for name in run.curves if (match := re.fullmatch(pattern, name))}
    if len(curves) > 1:
        yield "", sorted(curves), [np.mean(curves[n][-max(1, len(curves[n]) // 10) :]) for n in sorted(curves)]


def _by_layer(run: Run, kind: str, measure: str) -> Iterator[tuple]:
    by_layer = defaultdict(list)
    for matrix in run.spectra["matrices"] if run.spectra else []:
        if matrix["layer"] is not None and kind in matrix:
            by_layer[matrix["layer"]].append(matrix[kind][measure])
    if by_layer:
        yield "", sorted(by_layer), [np.mean(by_layer[layer]) for layer in sorted(by_layer)]


def _draw(title: str, x_name: str, note: str, lines: list[_Line]) -> Chart:
    figure = Figure(figsize=(4.6, 2.7), layout="constrained")
    axes, labels = figure.subplots(), list(dict.fromkeys(line.label for line in lines))
    styles = {label: _STYLES[number % len(_STYLES)] for number, label in enumerate(labels)}
    for line in lines:
        x, y = (
            [part.mean() for part in np.array_split(np.asarray(values), min(len(values), _MOST_POINTS))]
            for values in line[2:]
        )
        axes.plot(x, y, color=colour(line.run), linestyle=styles[line.label], marker="." if len(x) <= 32 else "")
    axes.set_xlabel(x_name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.ticklabel_format(axis="y", scilimits=(-3, 6), useOffset=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    notes = [note, *(f"{style}: {label}" for label, style in styles.items() if len(labels) > 1)]
    if max(len(line.x) for line in lines) > _MOST_POINTS:
        notes.append(f"averaged to {_MOST_POINTS} points")
    with io.StringIO() as file, matplotlib.rc_context({"svg.hashsalt": title}):
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Chart(title, "; ".join(filter(None, notes)), "<svg" + file.getvalue().partition("<svg")[2])
