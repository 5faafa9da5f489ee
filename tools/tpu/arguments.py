"""The command line."""

import argparse
import functools
from collections.abc import Callable, Sequence

from horizonlm_base.errors import run_command
from tools.arguments import positive, positive_number
from tools.tpu import commands


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.tpu") -> int:
    parser = argparse.ArgumentParser(
        prog, description="Train on a Cloud TPU slice, through gcloud.", epilog="docs/pods.md is the manual."
    )
    parser.add_argument("command", choices=_COMMANDS, help="each has its own --help")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    chosen = parser.parse_args(arguments)

    # Subparsers would not let key=value arguments stand among the options.
    command, add_options = _COMMANDS[chosen.command]
    parser = argparse.ArgumentParser(f"{prog} {chosen.command}", description=command.__doc__, allow_abbrev=False)
    if command is not commands.launch:
        parser.add_argument("slice", metavar="SLICE", help="the name of the queued resource")
    parser.add_argument("--zone", required=True, help="such as us-east5-b")
    parser.add_argument("--project", help="default: the project that gcloud is set to")
    parser.add_argument("--internal-ip", action="store_true", help="reach the workers from inside their network")
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")
    add_options(parser)
    options = parser.parse_intermixed_args(chosen.rest, argparse.Namespace(prog=prog))
    return run_command(functools.partial(command, options))


def _launch_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the config, as for training")
    add = parser.add_argument_group("the slice").add_argument
    add("--tpu", required=True, metavar="TYPE", help="such as v4-32, v5e-16, v5p-16 or v6e-8")
    add("--slice", metavar="NAME", help="the queued resource to create or reuse (default: from the run's name)")
    add("--spot", action="store_true", help="cheaper capacity that can be preempted (default: on-demand)")
    add("--reserved", action="store_true", help="capacity from the project's reservation")
    add("--runtime", metavar="VERSION", help="the VM image (default: Google's for JAX on this TPU)")
    add("--maintenance-notice", action="store_true", help="be told of maintenance, and save first (gcloud alpha)")
    add(
        "--create-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for `gcloud compute tpus queued-resources create`, as in --create-flag=--network=mine; repeatable",
    )
    add = parser.add_argument_group("what the workers get").add_argument
    add("--bucket", metavar="URL", help="gs://… or s3://…; sets trainer.run_dir to URL/<name>")
    add("--mount", metavar="DIR", help="a shared file system on the workers; paths under it are not shipped")
    add("--env", action="append", default=[], metavar="NAME", help="also pass this variable's value; repeatable")
    add("--max-upload-gb", type=positive_number, default=2.0, metavar="GB", help="ship no more (default: 2)")
    add = parser.add_argument_group("supervision").add_argument
    add("--supervise", action="store_true", help="stay, resume after preemptions, and free the slice at the end")
    add("--max-failures", type=positive, metavar="N", help="give up at the job's N-th own failure (default: 3)")
    add("--keep", action="store_true", help="do not free the slice at the end")
    add("--poll", type=positive_number, default=30.0, metavar="SECONDS", help="time between looks (default: 30)")


def _logs_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--worker", type=int, metavar="N", help="default: the one with the longest log")
    parser.add_argument("--lines", type=positive, default=100, metavar="N", help="the last N (default: 100)")
    parser.add_argument("--follow", action="store_true", help="go on printing until the run ends")


def _stop_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kill", action="store_true", help="end the run at once, without saving")


def _delete_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="delete it whatever it runs or holds, whoever created it")


_COMMANDS: dict[str, tuple[Callable[[argparse.Namespace], None], Callable[[argparse.ArgumentParser], None]]] = {
    "launch": (commands.launch, _launch_options),
    "status": (commands.status, lambda _: None),
    "logs": (commands.logs, _logs_options),
    "stop": (commands.stop, _stop_options),
    "delete": (commands.delete, _delete_options),
}
