"""From a sweep's arguments to its runs, each with a checked config and places of its own."""

import itertools
import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from horizonlm_base.errors import UserError
from configs.loading import choose_recipe, load_config
from configs.overrides import MOST_RUNS, escape_interpolation, parse_override, swept_arguments
from configs.schema import RunConfig
from sharding.distributed import startup_arguments
from trainers.storage.location import Location, locate
from trainers.sweep.naming import label_of
from trainers.training.destinations import Destinations

_LONGEST_NAME = 255  # in bytes, on common file systems


@dataclass(frozen=True)
class SweptRun:
    values: str
    """The swept arguments, as a shell would take them."""
    arguments: list[str]
    """Of the command that trains this run alone."""
    config: RunConfig

    @property
    def folder(self) -> Location:
        return locate(self.config.trainer.run_dir)


@dataclass(frozen=True)
class Sweep:
    name: str
    folder: Location
    runs: list[SweptRun]


def plan_sweep(arguments: Sequence[str]) -> Sweep:
    """The last swept argument changes fastest, as in Hydra. Nothing is downloaded or written."""
    axes = {place: swept for place, argument in enumerate(arguments) if (swept := swept_arguments(argument))}
    if not axes:
        raise UserError("--multirun needs a key with several values, such as seed=1,2,3 or 'seed=range(3)'.")
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise UserError(f"These values make {count:,} runs, and a sweep has at most {MOST_RUNS:,}. Give fewer.")
    if any(swept[0].startswith("notes=") for swept in axes.values()):
        raise UserError("Under --multirun a comma in notes would make a run of each part. Write \"notes='a, b'\".")
    bases, runs = [], []
    for chosen in itertools.product(*axes.values()):
        own = list((dict(enumerate(arguments)) | dict(zip(axes, chosen, strict=True))).values())
        try:
            bases.append(load_config(own))
            runs.append(_named_run(own, chosen, bases[-1]))
        except UserError as error:
            raise UserError(
                f"No run was started, since the one with {shlex.join(chosen)} cannot be. {error}"
            ) from error
        _refuse_several_hosts(bases[-1])
    _check_they_form_one_sweep(bases)
    _refuse_twins(runs, bases)
    return Sweep(bases[0].name, locate(bases[0].trainer.run_dir), runs)


def _named_run(arguments: list[str], chosen: Sequence[str], base: RunConfig) -> SweptRun:
    label = label_of({each.key: each.value for each in map(parse_override, chosen)})
    if len((name := f"{base.name}-{label}").encode()) > _LONGEST_NAME:
        raise UserError(f"Its name, {name}, is too long for a folder. Sweep fewer keys.")
    recipe = choose_recipe({each.key: each.value for each in map(parse_override, arguments)})
    folder = escape_interpolation(str(locate(base.trainer.run_dir) / label))
    arguments = [*arguments, f"recipe={recipe}", f"name={name}", f"trainer.run_dir={folder}"]
    return SweptRun(shlex.join(chosen), arguments, load_config(arguments))


def _refuse_several_hosts(config: RunConfig) -> None:
    """Each host would decide by itself which run is next, and hosts in different runs wait for each other."""
    if (joining := startup_arguments(config.distributed)) is None:
        return
    is_a_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    if joining.get("num_processes", 2 if is_a_pod or config.distributed.initialize is True else 1) > 1:
        raise UserError(
            "--multirun trains on one host, and this is a job of several processes. Start a job for each run, whose "
            "configs --cfg job prints on a single machine, or train alone with distributed.initialize=false."
        )


def _check_they_form_one_sweep(bases: Sequence[RunConfig]) -> None:
    shared: dict[str, list[object]] = {
        "name": [base.name for base in bases],
        "trainer.run_dir": [base.trainer.run_dir for base in bases],
        "trainer.time_limit": [base.trainer.time_limit for base in bases],
    }
    for key, values in shared.items():
        if len(set(values)) > 1:
            advice = " To compare recipes, write name=mine recipe=a,b." * (key == "name")
            raise UserError(f"{key} belongs to the whole sweep, and differs between its runs. Give it once.{advice}")


def _refuse_twins(runs: Sequence[SweptRun], bases: Sequence[RunConfig]) -> None:
    """Two runs may share neither their config nor a place that they write to."""
    repeated = "Give each key once, and each of its values once."
    own_repo = "Leave trainer.huggingface.repo_id out, or put the run's name in it, as in 'me/${name}'."
    seen: dict[tuple[str, object], SweptRun] = {}
    for run, base in zip(runs, bases, strict=True):
        repo = Destinations.from_config(run.config).repo
        for what, value, advice in (
            ("config", json.dumps(base.to_dict(), sort_keys=True), repeated),
            ("folder", run.folder, repeated),
            ("Hub repository", repo and repo.repo_id, own_repo),
        ):
            if value and (first := seen.setdefault((what, value), run)) is not run:
                raise UserError(f"The runs with {first.values} and with {run.values} have the same {what}. {advice}")
