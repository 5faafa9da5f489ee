"""A race's speeds as a bar chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw_speeds(results: dict[str, Any], file: Path) -> None:
    rows = results["contenders"]
    speeds = [row["tokens_per_second"] for row in rows.values()]
    ranges = [
        (speed - min(row["repeats"]), max(row["repeats"]) - speed)
        for speed, row in zip(speeds, rows.values(), strict=True)
    ]
    figure = Figure(figsize=(6.4, 0.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2"] + ["#a9b2ba"] * (len(rows) - 1)
    bars = axes.barh(list(rows), speeds, xerr=list(zip(*ranges, strict=True)), color=colours, capsize=3)
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    axes.set(xlabel="Useful tokens a second (median and range)", xlim=(0, 1.2 * max(speeds)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)
