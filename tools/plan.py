"""Compile for hardware that is not here: `python -m tools.plan CONFIG --gpu h100-8 [--json]`."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log, run_command
from sharding.chips import GPUS, split_name
from tools.arguments import positive
from tools.planning.hardware import PLANNED_TPUS, Cluster, gpu_clusters, tpu_slices


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.plan") -> int:
    parser = argparse.ArgumentParser(
        prog, description="See whether a training fits a TPU slice or some GPUs, without them, its weights or its data."
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="what training takes")
    hardware = parser.add_mutually_exclusive_group()
    hardware.add_argument("--tpu", metavar="SLICE", help=f"one of {', '.join(PLANNED_TPUS)} and a size, as in v5e-16")
    hardware.add_argument("--gpu", metavar="GPUS", help=f"one of {', '.join(GPUS)} and a number, as in h100-8")
    parser.add_argument(
        "--smallest", action="store_true", help="find the smallest size of that kind that fits (default kind: v5p)"
    )
    parser.add_argument(
        "--example-tokens",
        type=positive,
        metavar="N",
        help="an example's mean length (default: data.collator.max_length)",
    )
    parser.add_argument(
        "--program", type=Path, metavar="FILE", help="write the compiled program that runs once a micro-batch here"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    if not (options.tpu or options.gpu or options.smallest):
        parser.error("name the hardware with --tpu or --gpu, or give --smallest")
    return run_command(lambda: _print_plan(options))


def _print_plan(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        forecast = _plan(options)
    from tools.planning.report import describe

    print(json.dumps(forecast, indent=2) if options.json else describe(forecast))
    if options.program and not forecast["fits"]:
        raise UserError(f"No program fits, so {options.program} is not written. Plan for more devices.")


def _plan(options: argparse.Namespace) -> dict[str, Any]:
    import jax

    from configs.loading import load_config

    clusters = _clusters(options)
    jax.config.update("jax_platforms", "cpu")  # a plug-in then compiles, and looks for no device
    config = load_config(options.overrides, {"data.": "unused"})
    from tools.planning.forecast import architecture_of, forecast
    from trainers.storage.guard import claim_file
    from trainers.storage.input_places import inputs_of_config

    claim_file(options.program, "--program", inputs_of_config(config.to_dict()), b"HloModule ")
    if options.gpu:
        _check_gpu_compiler(is_needed=options.program is not None)
    architecture = architecture_of(config)
    if not options.smallest:
        return forecast(config, architecture, clusters[0], options.example_tokens, options.program)
    last: dict[str, Any] | UserError = UserError("No size was tried.")
    for cluster in clusters:
        try:
            last = forecast(config, architecture, cluster, options.example_tokens, options.program)
        except UserError as error:  # the mesh or a rule does not suit this number of chips
            log.info(f"{cluster.name}: {error}")
            last = last if isinstance(last, dict) else error
            continue
        if last["fits"]:
            break
        log.info(f"{cluster.name} is too small.")
    if isinstance(last, UserError):
        raise last
    return last


def _check_gpu_compiler(is_needed: bool) -> None:
    from tools.planning.absent_gpus import missing_for_compiling

    if missing := missing_for_compiling():
        advice = f"{missing}. Install the extra `gpu-plan` on Python 3.12 or later, as docs/sharding.md shows."
        if is_needed:
            raise UserError(f"--program needs the GPU's compiler, and {advice}")
        log.warning(f"This is an estimate and not the GPU's compiler, since {advice}")


def _clusters(options: argparse.Namespace) -> list[Cluster]:
    kind, size = split_name(name := options.gpu or options.tpu or "v5p")
    flag, kinds = ("--gpu", GPUS) if options.gpu else ("--tpu", PLANNED_TPUS)
    if kind not in kinds:
        raise UserError(f"Unknown {flag} {name}. Give one of {', '.join(kinds)} and a size.")
    clusters = gpu_clusters(kind) if options.gpu else tpu_slices(kind)
    if options.smallest:
        return clusters
    if options.gpu and size:
        return gpu_clusters(kind, size)
    if not (named := [cluster for cluster in clusters if cluster.name == f"{kind}-{size}"]):
        raise UserError(f"There is no {name}. Give one of {', '.join(each.name for each in clusters)}, or --smallest.")
    return named


if __name__ == "__main__":
    sys.exit(main())
