"""Contenders on the same work: find each one's best setting, then time them in turns."""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError, log
from sharding.allocator import TUNABLES
from tools.benchmarks.child import run_child
from tools.benchmarks.contenders.job import FACTS_MARK, UPDATE_MARK, Episode, Job, Task

OURS = "horizonlm"
_LOSS_TOLERANCE = 0.01
# Peers may have the allocator that our own command uses on a CPU, or one that never returns memory.
_NO_UNMAPPING = f"glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"
ALLOCATORS = {
    "kept huge pages": f"{_NO_UNMAPPING}:glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0",
    "no unmapping": _NO_UNMAPPING,
    "huge pages": TUNABLES,
    "default": "",
}


@dataclass(frozen=True)
class Contender:
    module: str
    choices: dict[str, list[Any]] = field(default_factory=dict)
    """Its settings, each with the values to try. They are tuned one after another, from the first values."""
    python: str = sys.executable


class Lap(NamedTuple):
    """One process: a warm-up update, then the timed ones."""

    first_loss: float
    first_update_s: float
    seconds: float
    tokens: int
    peak_bytes: int
    updates: list[dict[str, Any]]
    facts: dict[str, Any]


@dataclass
class Race:
    model: Path
    updates: list[list[Episode]]
    options: argparse.Namespace
    scratch: Path
    task: Task = "horizon"

    def run(self, contenders: dict[str, Contender]) -> dict[str, Any]:
        if unknown := set(self.options.peers or []) - contenders.keys():
            raise UserError(f"There is no peer {', '.join(unknown)}. Choose from {', '.join(list(contenders)[1:])}.")
        if unknown := self.options.choices.keys() - {key for each in contenders.values() for key in each.choices}:
            raise UserError(f"No peer has the setting {', '.join(unknown)}. Correct --choices.")
        chosen = [
            name for name in contenders if name == OURS or self.options.peers is None or name in self.options.peers
        ]
        trials = {name: self._tune(name, contenders[name]) for name in chosen}
        best = {name: winner for name in chosen if (winner := _fastest(trials[name]))}
        if OURS not in best:
            raise UserError(f"HorizonLM itself did not run: {trials[OURS][0][1]}")
        laps = {name: [lap] for name, (_, lap) in best.items()}  # the best of several, which favours the peers
        for _ in range(self.options.repeats):
            for name, (setting, _) in best.items():
                if isinstance(lap := self._lap(name, contenders[name], setting), Lap):
                    laps[name].append(lap)
                elif name == OURS:
                    raise UserError(f"HorizonLM ran once and then failed: {lap}")
                else:
                    log.warning(f"{name} has one measurement fewer, since this repeat failed.")
        results, table = self._summarise(best, laps)
        log.info(table)
        return results | {"trials": {name: [_describe_trial(*trial) for trial in own] for name, own in trials.items()}}

    def _tune(self, name: str, contender: Contender) -> list[tuple[dict[str, Any], Lap | str]]:
        narrowed = {} if contender.module.startswith("our") else self.options.choices
        choices = {key: narrowed.get(key, values) for key, values in contender.choices.items()}
        first = {key: values[0] for key, values in choices.items()}
        if not os.path.exists(contender.python):
            log.warning(f"{name} is left out, because {contender.python} does not exist. See docs/performance.md.")
            return [(first, "not installed")]
        trials = [(first, self._lap(name, contender, first))]
        for key, values in choices.items():
            for value in values[1:]:
                winner = _fastest(trials)
                setting, to_beat = (winner[0], winner[1].seconds) if winner else (first, math.inf)
                trials.append((setting | {key: value}, self._lap(name, contender, setting | {key: value}, to_beat)))
        return trials

    def _lap(self, name: str, contender: Contender, setting: dict[str, Any], to_beat: float = math.inf) -> Lap | str:
        """The measurement, or why there is none."""
        (job := self.scratch / "job.json").write_text(
            json.dumps(Job(str(self.model), self.updates, setting, self.task))
        )
        environment = {
            "JAX_COMPILATION_CACHE_DIR": str(self.scratch / "xla" / name),
            "GLIBC_TUNABLES": ALLOCATORS[setting.get("allocator", "default")],
        }

        def is_beaten(output: str) -> str | None:
            done = _marked(output, UPDATE_MARK)
            return "slower" if 0 < len(done) < len(self.updates) and time.time() - done[0]["time"] > to_beat else None

        command = [contender.python, "-m", f"tools.benchmarks.contenders.{contender.module}", str(job)]
        child = run_child(command, self.options.memory_gb, environment, is_beaten)
        updates = _marked(child.output, UPDATE_MARK)
        if child.problem or len(updates) != len(self.updates):
            problem = f"{child.problem or 'it skipped updates'}, at {child.peak_bytes / 1e9:.2f} GB"
            log.info(f"{name} {json.dumps(setting)}: {problem}")
            return problem
        seconds, peak = updates[-1]["time"] - updates[0]["time"], updates[-1].get("device_bytes", child.peak_bytes)
        tokens = self._tokens_in(updates)
        log.info(f"{name} {json.dumps(setting)}: {tokens / seconds:,.0f} tokens/s, {peak / 1e9:.2f} GB")
        facts = next(iter(_marked(child.output, FACTS_MARK)), {})
        return Lap(updates[0]["loss"], updates[0]["time"] - child.started, seconds, tokens, peak, updates, facts)

    def _tokens_in(self, updates: list[dict[str, Any]]) -> int:
        """Those of the timed updates, from a contender's reports of all."""
        return sum(len(episode.tokens) for update in self.updates[1:] for episode in update)

    def _row(self, best: tuple[dict[str, Any], Lap], laps: list[Lap]) -> dict[str, Any]:
        speeds = [lap.tokens / lap.seconds for lap in laps]
        return {
            "setting": best[0],
            "tokens_per_second": statistics.median(speeds),
            "repeats": speeds,
            "peak_memory_gb": statistics.median(lap.peak_bytes for lap in laps) / 1e9,
            "first_update_s": best[1].first_update_s,
            "first_update_cached_s": statistics.median(
                lap.first_update_s for lap in [each for each in laps if each is not best[1]] or laps
            ),
        }

    def _summarise(self, best: dict[str, tuple], laps: dict[str, list[Lap]]) -> tuple[dict[str, Any], str]:
        """The results, and their table."""
        ours = laps[OURS][0]
        flops = sum(update["flops"] for update in ours.updates[1:])
        matmul_flops = max(lap.facts["matmul_flops"] for own in laps.values() for lap in own if lap.facts)
        rows = {}
        for name, own in laps.items():
            rows[name] = self._row(best[name], own) | {
                "utilisation": flops / statistics.median(lap.seconds for lap in own) / matmul_flops,
                "first_loss": own[0].first_loss,
            }
        astray = [
            name
            for name, row in rows.items()
            if not math.isclose(row["first_loss"], ours.first_loss, rel_tol=_LOSS_TOLERANCE)
        ]
        peers = [name for name in rows if name != OURS and name not in astray]
        results = {
            "device": ours.updates[0]["device"],
            "plan": ours.updates[0]["plan"],
            "packing_fill": ours.tokens / sum(update["slots"] for update in ours.updates[1:]),
            "matmul_gflops": matmul_flops / 1e9,
            "useful_tokens_timed": ours.tokens,
            "contenders": rows,
            "ratios": {name: rows[OURS]["tokens_per_second"] / rows[name]["tokens_per_second"] for name in peers},
            "failure": f"The first loss of {', '.join(astray)} is not ours, so the work differs." if astray else None,
        }
        return results, _table(results)


def _describe_trial(setting: dict[str, Any], lap: Lap | str) -> dict[str, Any]:
    if isinstance(lap, str):
        return {"setting": setting, "outcome": lap}
    return {"setting": setting, "tokens_per_second": lap.tokens / lap.seconds, "peak_memory_gb": lap.peak_bytes / 1e9}


def _fastest(trials: list[tuple[dict[str, Any], Lap | str]]) -> tuple[dict[str, Any], Lap] | None:
    finished = [(setting, lap) for setting, lap in trials if isinstance(lap, Lap)]
    return min(finished, key=lambda trial: trial[1].seconds / trial[1].tokens, default=None)


def _marked(output: str, mark: str) -> list[dict[str, Any]]:
    whole_lines = output.split("\n")[:-1]
    return [json.loads(line.removeprefix(mark)) for line in whole_lines if line.startswith(mark)]


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row has its cells by their headings."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def speed_and_range(row: Mapping[str, Any], decimals: int = 0) -> str:
    speeds = row["tokens_per_second"], min(row["repeats"]), max(row["repeats"])
    return "{} ({} to {})".format(*(f"{speed:,.{decimals}f}" for speed in speeds))


def _table(results: dict[str, Any]) -> str:
    cells = [
        {
            "Contender": name,
            "Useful tokens/s (range)": speed_and_range(row),
            "Our speed over it": f"{results['ratios'][name]:.2f}x" if name in results["ratios"] else "",
            "Utilisation": f"{row['utilisation']:.0%}",
            "Peak memory": f"{row['peak_memory_gb']:.2f} GB",
            "First update (cached)": f"{row['first_update_s']:.0f} s ({row['first_update_cached_s']:.0f} s)",
            "First loss": f"{row['first_loss']:.4f}",
        }
        for name, row in results["contenders"].items()
    ]
    title = f"On {results['device']}, which multiplies matrices at {results['matmul_gflops']:,.0f} GFLOP/s:"
    return f"\n{title}\n\n{markdown_table(cells)}"
