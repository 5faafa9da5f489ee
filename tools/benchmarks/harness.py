"""The benchmark harness: it finds each system's best settings, times the systems in turn, and reports the results."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from horizonlm_base.errors import UserError, log
from sharding.memory import GLIBC_TUNABLES
from tools.benchmarks.systems.job import FACTS_PREFIX, UPDATE_PREFIX, Episode, Job, Task

_PACKAGES = Path(__file__).parents[2]
OURS = "horizonlm"
_LOSS_TOLERANCE = 0.01
# Peers may have the allocator that our own command uses on a CPU, or one that never returns memory.
_NO_UNMAPPING = f"glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"
ALLOCATORS = {
    "kept huge pages": f"{_NO_UNMAPPING}:glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0",
    "no unmapping": _NO_UNMAPPING,
    "huge pages": GLIBC_TUNABLES,
    "default": "",
}


class ChildResult(NamedTuple):
    output: str
    started: float
    peak_bytes: int
    """This is the largest resident size that was seen."""
    problem: str | None


def run_child(
    command: Sequence[str],
    memory_gb: float,
    environment: Mapping[str, str] | None = None,
    give_up: Callable[[str], str | None] = lambda output: None,
) -> ChildResult:
    """Run a process under a memory cap. `give_up` sees its output so far, and ends it by returning a reason."""
    # Watch the resident memory. A limit on address space would fail, as XLA and CUDA reserve far more than they use.
    paths = os.pathsep.join(filter(None, [str(_PACKAGES), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, **(environment or {})}
    with tempfile.NamedTemporaryFile() as file:
        started, peak, problem, log = time.time(), 0, None, Path(file.name)
        with subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment) as child:
            try:
                while child.poll() is None and problem is None:
                    peak = max(peak, psutil.Process(child.pid).memory_info().rss)
                    too_large = f"it took more than {memory_gb:g} GB" if peak > memory_gb * 1e9 else None
                    problem = too_large or give_up(log.read_text(errors="replace"))
                    time.sleep(0.05)
            finally:
                child.kill()
        output = log.read_text(errors="replace")
    if problem is None and child.returncode:
        last_lines = re.findall(r"^[\w.]*(?:Error|error)\b.*", output, re.MULTILINE) or output.strip().splitlines()
        problem = last_lines[-1][:300] if last_lines else f"it ended with status {child.returncode}"
    return ChildResult(output, started, peak, problem)


@dataclass(frozen=True)
class System:
    """A system under test, which is a module in `systems` and the Python that runs it."""

    module: str
    search_space: dict[str, list[Any]] = field(default_factory=dict)
    """Each setting has these values to try. The settings are tuned one at a time, from their first values."""
    python: str = sys.executable


class Measurement(NamedTuple):
    """The result of one process, which makes a warm-up update and then the timed ones."""

    first_loss: float
    first_update_s: float
    seconds: float
    tokens: int
    peak_bytes: int
    updates: list[dict[str, Any]]
    facts: dict[str, Any]


@dataclass
class Comparison:
    """A comparison of several systems on the same model and the same updates."""

    model: Path
    updates: list[list[Episode]]
    options: argparse.Namespace
    scratch: Path
    task: Task = "horizon"

    def run(self, systems: dict[str, System]) -> dict[str, Any]:
        if unknown := set(self.options.peers or []) - systems.keys():
            raise UserError(f"There is no peer {', '.join(unknown)}. Choose from {', '.join(list(systems)[1:])}.")
        if unknown := self.options.choices.keys() - {key for each in systems.values() for key in each.search_space}:
            raise UserError(f"No peer has the setting {', '.join(unknown)}. Correct --choices.")
        chosen = [name for name in systems if name == OURS or self.options.peers is None or name in self.options.peers]
        trials = {name: self._tune(name, systems[name]) for name in chosen}
        best = {name: winner for name in chosen if (winner := _fastest(trials[name]))}
        if OURS not in best:
            raise UserError(f"HorizonLM itself did not run: {trials[OURS][0][1]}")
        # The search's fastest run counts as a measurement, which favours the peers.
        runs = {name: [run] for name, (_, run) in best.items()}
        for _ in range(self.options.repeats):
            for name, (setting, _) in best.items():
                if isinstance(run := self._measure(name, systems[name], setting), Measurement):
                    runs[name].append(run)
                elif name == OURS:
                    raise UserError(f"HorizonLM ran once and then failed: {run}")
                else:
                    log.warning(f"{name} has one measurement fewer, since this repeat failed.")
        results, table = self._summarise(best, runs)
        log.info(table)
        return results | {"trials": {name: [_describe_trial(*trial) for trial in own] for name, own in trials.items()}}

    def _tune(self, name: str, system: System) -> list[tuple[dict[str, Any], Measurement | str]]:
        narrowed = {} if system.module.startswith("our") else self.options.choices
        choices = {key: narrowed.get(key, values) for key, values in system.search_space.items()}
        first = {key: values[0] for key, values in choices.items()}
        if not os.path.exists(system.python):
            log.warning(f"{name} is left out, because {system.python} does not exist. See CONTRIBUTING.md.")
            return [(first, "not installed")]
        trials = [(first, self._measure(name, system, first))]
        for key, values in choices.items():
            for value in values[1:]:
                winner = _fastest(trials)
                setting, to_beat = (winner[0], winner[1].seconds) if winner else (first, math.inf)
                trials.append((setting | {key: value}, self._measure(name, system, setting | {key: value}, to_beat)))
        return trials

    def _measure(
        self, name: str, system: System, setting: dict[str, Any], to_beat: float = math.inf
    ) -> Measurement | str:
        """Run a system once. Return the measurement, or the reason why there is none."""
        (job := self.scratch / "job.json").write_text(
            json.dumps(Job(str(self.model), self.updates, setting, self.task))
        )
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(self.scratch / "xla" / name),
            "GLIBC_TUNABLES": ALLOCATORS[setting.get("allocator", "default")],
        }

        def is_slower(output: str) -> str | None:
            done = _parse_reports(output, UPDATE_PREFIX)
            return "slower" if 0 < len(done) < len(self.updates) and time.time() - done[0]["time"] > to_beat else None

        command = [system.python, "-m", f"tools.benchmarks.systems.{system.module}", str(job)]
        child = run_child(command, self.options.memory_gb, environment, is_slower)
        updates = _parse_reports(child.output, UPDATE_PREFIX)
        if child.problem or len(updates) != len(self.updates):
            problem = f"{child.problem or 'it skipped updates'}, at {child.peak_bytes / 1e9:.2f} GB"
            log.info(f"{name} {json.dumps(setting)}: {problem}")
            return problem
        seconds, peak = updates[-1]["time"] - updates[0]["time"], updates[-1].get("device_bytes", child.peak_bytes)
        tokens = self._tokens_in(updates)
        log.info(f"{name} {json.dumps(setting)}: {tokens / seconds:,.0f} tokens/s, {peak / 1e9:.2f} GB")
        facts = next(iter(_parse_reports(child.output, FACTS_PREFIX)), {})
        return Measurement(
            updates[0]["loss"], updates[0]["time"] - child.started, seconds, tokens, peak, updates, facts
        )

    def _tokens_in(self, updates: list[dict[str, Any]]) -> int:
        """Count the tokens of the timed updates. `updates` has a system's reports, with the warm-up first."""
        return sum(len(episode.tokens) for update in self.updates[1:] for episode in update)

    def _row(self, best: tuple[dict[str, Any], Measurement], runs: list[Measurement]) -> dict[str, Any]:
        speeds = [run.tokens / run.seconds for run in runs]
        return {
            "setting": best[0],
            "tokens_per_second": statistics.median(speeds),
            "repeats": speeds,
            "peak_memory_gb": statistics.median(run.peak_bytes for run in runs) / 1e9,
            "first_update_s": best[1].first_update_s,
            "first_update_cached_s": statistics.median(
                run.first_update_s for run in [each for each in runs if each is not best[1]] or runs
            ),
        }

    def _summarise(self, best: dict[str, tuple], runs: dict[str, list[Measurement]]) -> tuple[dict[str, Any], str]:
        """Return the results for `--json`, and their table."""
        ours = runs[OURS][0]
        flops = sum(update["flops"] for update in ours.updates[1:])
        matmul_flops = max(run.facts["matmul_flops"] for own in runs.values() for run in own if run.facts)
        rows = {}
        for name, own in runs.items():
            rows[name] = self._row(best[name], own) | {
                "utilisation": flops / statistics.median(run.seconds for run in own) / matmul_flops,
                "first_loss": own[0].first_loss,
            }
        losses = {name: row["first_loss"] for name, row in rows.items()}
        agreeing = [name for name, loss in losses.items() if math.isclose(loss, losses[OURS], rel_tol=_LOSS_TOLERANCE)]
        differing = ", ".join(name for name in rows if name not in agreeing)
        results = {
            "device": ours.updates[0]["device"],
            "plan": ours.updates[0]["plan"],
            "packing_fill": ours.tokens / sum(update["slots"] for update in ours.updates[1:]),
            "matmul_gflops": matmul_flops / 1e9,
            "useful_tokens_timed": ours.tokens,
            "contenders": rows,
            "ratios": {name: ratio for name, ratio in speed_ratios(rows).items() if name in agreeing},
            "failure": f"The first loss of {differing} is not ours, so the work differs." if differing else None,
        }
        columns = {
            "Utilisation": "{utilisation:.0%}",
            "First update (cached)": "{first_update_s:.0f} s ({first_update_cached_s:.0f} s)",
            "First loss": "{first_loss:.4f}",
        }
        title = f"On {results['device']}, which multiplies matrices at {results['matmul_gflops']:,.0f} GFLOP/s:"
        return results, f"\n{title}\n{results_table(results, 'Useful tokens/s', columns)}"


def _describe_trial(setting: dict[str, Any], run: Measurement | str) -> dict[str, Any]:
    if isinstance(run, str):
        return {"setting": setting, "outcome": run}
    return {"setting": setting, "tokens_per_second": run.tokens / run.seconds, "peak_memory_gb": run.peak_bytes / 1e9}


def _fastest(trials: list[tuple[dict[str, Any], Measurement | str]]) -> tuple[dict[str, Any], Measurement] | None:
    finished = [(setting, run) for setting, run in trials if isinstance(run, Measurement)]
    return min(finished, key=lambda trial: trial[1].seconds / trial[1].tokens, default=None)


def _parse_reports(output: str, prefix: str) -> list[dict[str, Any]]:
    whole_lines = output.split("\n")[:-1]
    return [json.loads(line.removeprefix(prefix)) for line in whole_lines if line.startswith(prefix)]


def speed_ratios(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Return our speed divided by each peer's."""
    speeds = {name: row["tokens_per_second"] for name, row in rows.items()}
    return {name: speeds[OURS] / speed for name, speed in speeds.items() if name != OURS}


def results_table(results: Mapping[str, Any], unit: str, columns: Mapping[str, str], decimals: int = 0) -> str:
    """Format a Markdown table with a line for each system. `columns` maps further headings to format strings."""
    columns = {**columns, "Peak memory": "{peak_memory_gb:.2f} GB"}
    headings = ["System", f"{unit} (range)", "Our speed over it", *columns]
    lines = [headings, ["---"] * len(headings)]
    for name, row in results["contenders"].items():
        speeds = row["tokens_per_second"], min(row["repeats"]), max(row["repeats"])
        speed = "{} ({} to {})".format(*(f"{each:,.{decimals}f}" for each in speeds))
        ratio = f"{results['ratios'][name]:.2f}x" if name in results["ratios"] else ""
        lines.append([name, speed, ratio, *(cell.format_map(row) for cell in columns.values())])
    return "".join(f"\n| {' | '.join(cells)} |" for cells in lines)


def draw_speeds(results: dict[str, Any], file: Path) -> None:
    """Draw the systems' speeds as a bar chart."""
    from matplotlib.figure import Figure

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
