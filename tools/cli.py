"""The `horizonlm` console script. It imports a command's module only to run it, so that `--help` is quick."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import horizonlm_base  # noqa: F401 (it checks that no other project's folder hides ours)
from horizonlm_base.watchdog import exit_soon

_SUMMARIES = {
    "train": "Train a model, or resume a run from its last checkpoint.",
    "preview": "Show a run's examples as the model will see them.",
    "export": "Write a model for transformers, PEFT, llama.cpp or Ollama.",
    "generate": "Answer prompts with a model.",
    "chat": "Talk with a model in the terminal.",
    "evaluate": "Score a model on held-out data or on lm-eval tasks.",
    "report": "Write an HTML page with the curves of one or more runs.",
    "spectrum": "Show the norms and ranks of a model's weight matrices.",
    "import_config": "Convert a config of TRL, Axolotl and others to a recipe.",
    "plan": "Check whether a run fits a TPU slice or some GPUs.",
    "doctor": "Check that this machine trains correctly, and how fast.",
    "tpu": "Launch and manage a run on a Cloud TPU slice.",
    "kubernetes": "Print a Kubernetes JobSet for a run.",
    "benchmark": "Measure HorizonLM's speed beside other trainers.",
}
COMMANDS = {name: "trainers.run" if name == "train" else f"tools.{name}" for name in _SUMMARIES}
"""This maps each command to the module whose `main` runs it."""


def main(arguments: Sequence[str] | None = None) -> int:
    is_the_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        "horizonlm",
        usage="horizonlm COMMAND [ARGUMENT ...]",
        description="Train language models with JAX.\n\ncommands:\n"
        + "\n".join(f"  {name:<15}{summary}" for name, summary in _SUMMARIES.items()),
        epilog="`horizonlm COMMAND --help` describes a command's arguments.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    if not arguments:
        parser.exit(2, parser.format_help())
    command = parser.parse_args(arguments[:1]).command
    status = importlib.import_module(COMMANDS[command]).main(arguments[1:], prog=f"horizonlm {command}")
    return exit_soon(status) if is_the_process else status


if __name__ == "__main__":
    sys.exit(main())
