"""The console script: `horizonlm COMMAND …` runs what `python -m MODULE …` does."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import horizonlm_base  # noqa: F401 (it checks that no other project's folder hides ours)
from horizonlm_base.watchdog import exit_soon

COMMANDS = {"train": "trainers.run"} | {
    name: f"tools.{name}"
    for name in (
        "preview",
        "export",
        "generate",
        "evaluate",
        "report",
        "spectrum",
        "import_config",
        "plan",
        "doctor",
        "tpu",
        "kubernetes",
        "benchmark",
    )
}


def main(arguments: Sequence[str] | None = None) -> int:
    is_the_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("horizonlm", description="Train language models with JAX.")
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    command = parser.parse_args(arguments[:1]).command
    status = importlib.import_module(COMMANDS[command]).main(arguments[1:], prog=f"horizonlm {command}")
    return exit_soon(status) if is_the_process else status


if __name__ == "__main__":
    sys.exit(main())
