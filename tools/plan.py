"""The command `horizonlm plan`, which compiles a run for hardware that is not here."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, log, run_command
from sharding.chips import GPUS, TPUS, Cluster, GpuSpec, split_name
from tools.arguments import positive

_PLANNED_TPUS = [name for name, tpu in TPUS.items() if tpu.devices == 1]


def main(arguments: Sequence[str] | None = None, prog: str = "horizonlm plan") -> int:
    parser = argparse.ArgumentParser(
        prog,
        description="Check whether a run fits a TPU slice or a number of GPUs, and estimate its memory and step time. "
        "This compiles the training step on the CPU, and needs neither the hardware nor the weights nor the data.",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the config, as for horizonlm train")
    hardware = parser.add_mutually_exclusive_group()
    hardware.add_argument("--tpu", metavar="SLICE", help=f"one of {', '.join(_PLANNED_TPUS)} and a size, as in v5e-16")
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
        "--image-tokens",
        type=positive,
        metavar="N",
        help="count the vision tower, for an image of N tokens in each example",
    )
    parser.add_argument(
        "--program", type=Path, metavar="FILE", help="write the HLO of a micro-batch's forward and backward pass here"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    options = parser.parse_intermixed_args(arguments)
    if not (options.tpu or options.gpu or options.smallest):
        parser.error("name the hardware with --tpu or --gpu, or give --smallest")
    return run_command(lambda: _print_plan(options))


def _print_plan(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        forecast = _plan(options)
    from tools.planning.report import describe_forecast

    print(json.dumps(forecast, indent=2) if options.json else describe_forecast(forecast))
    if options.program and not forecast["fits"]:
        raise UserError(f"No program fits, so {options.program} is not written. Plan for more devices.")


def _plan(options: argparse.Namespace) -> dict[str, Any]:
    import jax

    from configs.loading import load_config

    clusters = _clusters(options)
    jax.config.update("jax_platforms", "cpu")  # A plug-in then only compiles, and looks for no device.
    config = load_config(options.overrides, {"data.": "unused"})
    from horizonlm_store.guard import claim_file, inputs_of_config
    from tools.planning.forecast import architecture_of, forecast

    claim_file(options.program, "--program", inputs_of_config(config.to_dict()), b"HloModule ")
    if spec := clusters[0].chip.spec:
        _check_gpu_compiler(spec, is_needed=options.program is not None)
    architecture = architecture_of(config, with_images=bool(options.image_tokens))
    if not options.smallest:
        return forecast(
            config, architecture, clusters[0], options.example_tokens, options.program, options.image_tokens
        )
    last: dict[str, Any] | UserError = UserError("No size was tried.")
    for cluster in clusters:
        try:
            last = forecast(
                config, architecture, cluster, options.example_tokens, options.program, options.image_tokens
            )
        except UserError as error:  # The mesh or a sharding rule does not suit this number of chips.
            log.info(f"{cluster.name}: {error}")
            last = last if isinstance(last, dict) else error
            continue
        if last["fits"]:
            break
        log.info(f"{cluster.name} is too small.")
    if isinstance(last, UserError):
        raise last
    return last


def _check_gpu_compiler(spec: GpuSpec, is_needed: bool) -> None:
    from tools.planning.compile_only import gpu_compiler_problem

    if problem := gpu_compiler_problem(spec):
        if is_needed:
            raise UserError(f"--program needs the GPU's compiler, and {problem}")
        log.warning(f"This is an estimate and not the GPU's compiler, since {problem}")


def _clusters(options: argparse.Namespace) -> list[Cluster]:
    """Return the cluster that the options name or, with `--smallest`, all of its kind from the smallest up."""
    kind, size = split_name(name := options.gpu or options.tpu or "v5p")
    flag, kinds = ("--gpu", GPUS) if options.gpu else ("--tpu", _PLANNED_TPUS)
    if kind not in kinds:
        raise UserError(f"Unknown {flag} {name}. Give one of {', '.join(kinds)} and a size.")
    if options.gpu:
        counts = [size] if size and not options.smallest else [2**n for n in range(11)]
        clusters = [Cluster(f"{kind}-{count}", GPUS[kind], count) for count in counts]
    else:
        tpu = TPUS[kind]
        clusters = [
            Cluster(f"{kind}-{cores}", tpu.chip, cores // tpu.cores, f"{kind}:{shape}")
            for cores, shape in tpu.slices.items()
        ]
    if options.smallest:
        return clusters
    if not (named := [cluster for cluster in clusters if cluster.name == f"{kind}-{size}"]):
        raise UserError(f"There is no {name}. Give one of {', '.join(each.name for each in clusters)}, or --smallest.")
    return named


if __name__ == "__main__":
    sys.exit(main())
