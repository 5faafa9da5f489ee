"""Putting the page together. The template escapes everything but the charts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from horizonlm_base.errors import redact
from configs.keys import flatten
from trainers.inspection.report.charts import colour, draw_charts
from trainers.inspection.report.runs import Run

_SUMMARY = {
    "Updates": "step",
    "Tokens": "atoms_seen",
    "Loss": "loss",
    "Held-out loss": "eval_loss",
    "Hours": "hours_elapsed",
}
_REWARDS = {"Reward": "reward", "Held-out reward": "eval_reward"}


def render_report(runs: Sequence[Run]) -> str:
    configs = [flatten(run.config) for run in runs]
    settings = {
        key: [json.dumps(config[key], ensure_ascii=False) if key in config else "" for config in configs]
        for key in dict.fromkeys(key for config in configs for key in config)
    }
    rewards = {title: name for title, name in _REWARDS.items() if any(name in run.curves for run in runs)}
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        runs=runs,
        colour=colour,
        summary={title: [_last(run, name) for run in runs] for title, name in (_SUMMARY | rewards).items()},
        charts=draw_charts(runs),
        settings=settings,
        differences={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
    return redact(page)


def _last(run: Run, metric: str) -> Any:
    if metric not in run.curves:
        return ""
    value = run.curves[metric][1][-1]
    return f"{value:,.0f}" if value.is_integer() else f"{value:.4g}"
