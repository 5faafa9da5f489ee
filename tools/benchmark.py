"""The command `horizonlm benchmark`, which runs one suite of `tools.benchmarks`."""

import argparse
import importlib
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.errors import UserError, run_command
from horizonlm_store.guard import claim_file
from tools.arguments import positive, positive_number

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MODULES = {
    **dict.fromkeys(("horizon", "sft", "lora", "dpo"), "cpu"),
    **dict.fromkeys(("generate", "grpo"), "rollouts"),
    "choices": "multiple_choice",
}
# An existing output file is replaced only if it matches one of these, which shows that this command wrote it.
_RESULTS = rb'\{\n  "suite": "\w+",\n'
_CHART = rb"(?s)\x89PNG.{12}\0\0\x03\x40.{,99}Matplotlib|<\?xml.*<!-- Useful tokens a second"


def main(arguments: Sequence[str] | None = None, prog: str = "horizonlm benchmark") -> int:
    parser = argparse.ArgumentParser(
        prog,
        description="Measure HorizonLM's speed, memory or robustness, mostly against other trainers on the same work.",
        epilog="docs/performance.md has the results, and CONTRIBUTING.md the methods.",
    )
    suites = parser.add_subparsers(dest="suite", required=True)

    def add_suite(name: str, summary: str) -> argparse.ArgumentParser:
        suite = suites.add_parser(name, help=summary, description=summary)
        suite.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
        return suite

    horizon = add_suite("horizon", "Train SmolLM2-135M on horizons on this CPU, against padding, TRL and Tunix.")
    sft = add_suite("sft", "Fine-tune all of SmolLM2-135M on this CPU, against TRL.")
    lora = add_suite("lora", "Fine-tune SmolLM2-135M with LoRA on this CPU, against TRL and PEFT.")
    dpo = add_suite("dpo", "Train SmolLM2-135M on preference pairs on this CPU, against TRL.")
    dpo.add_argument(
        "--prompt-share", type=_share, default=1.0, metavar="X", help="a prompt's length over an answer's (1)"
    )
    for suite in (horizon, sft, lora):
        suite.add_argument("--data", metavar="FILE", help="conversations to train on, in place of generated ones")
    horizon.add_argument("--tunix-python", default=".venv-tunix/bin/python", metavar="PATH", help="a Python with Tunix")
    accelerator = add_suite("accelerator", "Train a real model's shape with random weights, against a PyTorch loop.")
    accelerator.add_argument("--model", metavar="FOLDER", help="take the shape from this folder's config.json")
    accelerator.add_argument(
        "--task",
        choices=["horizon", "sft", "lora", "dpo", "long", "experts", "grpo"],
        default="horizon",
        help="what is trained: experts on a part of Qwen3-30B-A3B, the others on Llama-3.2-1B (%(default)s)",
    )
    accelerator.add_argument(
        "--document-tokens", type=positive, metavar="N", help="the longest document of the task long (32768)"
    )
    accelerator.add_argument(
        "--episodes", type=positive, help="episodes or pairs (1024), documents (16) or prompts (32) an update"
    )
    accelerator.add_argument(
        "--max-tokens", type=positive, metavar="N", help="the longest answer of the task grpo (2048)"
    )
    generate = add_suite("generate", "Sample groups of answers from SmolLM2-135M on this CPU, against transformers.")
    grpo = add_suite("grpo", "Run whole GRPO steps with SmolLM2-135M on this CPU, against TRL.")
    for suite in (generate, grpo):
        suite.add_argument("--prompts", type=positive, help="prompts a batch (4, or 32 with wide answers)")
        suite.add_argument("--group", type=positive, default=8, help="answers to each prompt (%(default)s)")
        suite.add_argument("--prompt-tokens", type=positive, default=160, help="a prompt's length, about (%(default)s)")
        suite.add_argument(
            "--answers",
            choices=["varied", "capped", "wide"],
            default="varied",
            help="whether they end by themselves, at the limit, or at widely varied lengths (%(default)s)",
        )
        suite.add_argument(
            "--max-tokens", type=positive, help="most tokens in an answer (96, or 256 with wide answers)"
        )
    waiting = add_suite("episodes", "Sample episodes in which one tool call in sixteen is slow, against TRL.")
    waiting.add_argument("--prompts", type=positive, default=8, help="groups of 8 episodes (%(default)s)")
    waiting.add_argument("--calls", type=positive, default=8, help="calls in an episode (%(default)s)")
    waiting.add_argument("--slow", type=positive_number, default=4.0, help="a slow call's seconds (%(default)s)")
    waiting.add_argument("--fast", type=positive_number, default=0.1, help="any other call's seconds (%(default)s)")
    waiting.add_argument("--updates", type=positive, default=3, help="timed rollouts after the warm-up (%(default)s)")
    images = add_suite("images", "Fine-tune SmolVLM-256M's decoder on images on this CPU, against TRL.")
    images.add_argument("--model", default=SMOLVLM, help="a Hub id or folder (%(default)s)")

    choices = add_suite("choices", "Score multiple-choice questions on this CPU, against lm-eval's hf back end.")
    choices.add_argument("--questions", type=positive, default=24, help="questions in a task (%(default)s)")
    choices.add_argument("--prompt-words", type=positive, default=32, help="a question's mean length (%(default)s)")
    choices.add_argument("--choice-words", type=positive, default=6, help="a choice's mean length (%(default)s)")
    experts = add_suite("experts", "Time a mixture with few and with many experts, against transformers.")
    experts.add_argument(
        "--experts",
        type=positive,
        nargs=2,
        default=[16, 128],
        metavar=("FEW", "MANY"),
        help="experts in a layer (16 128)",
    )
    experts.add_argument("--chosen", type=positive, default=8, help="experts for each token (%(default)s)")
    experts.add_argument(
        "--width", type=int, choices=[64, 256, 512, 1024, 2048], default=512, help="the hidden size (%(default)s)"
    )
    experts.add_argument("--tokens", type=positive, default=8192, help="tokens in a pass, about (%(default)s)")
    for suite, episodes in ((horizon, 8), (sft, 8), (lora, 8), (dpo, 16), (images, 8)):
        suite.add_argument(
            "--episodes", type=positive, default=episodes, help="episodes or pairs an update (%(default)s)"
        )
    for suite in (horizon, sft, lora, dpo, accelerator):
        suite.add_argument("--chart", type=_image, metavar="FILE", help="draw the speeds here, as PNG or SVG")
    for suite in (horizon, sft, lora, dpo, accelerator, generate, grpo, choices, experts, images):
        suite.add_argument("--updates", type=positive, default=1, help="timed updates after the warm-up (%(default)s)")
        suite.add_argument(
            "--repeats",
            type=int,
            choices=range(100),
            metavar="N",
            default=3,
            help="interleaved repeats after the search (%(default)s)",
        )
        suite.add_argument("--peers", nargs="*", metavar="NAME", help="run only these peers")
        suite.add_argument(
            "--choices", type=_choices, default={}, metavar="JSON", help="the values to try for peers' settings"
        )
        suite.add_argument(
            "--memory-gb", type=positive_number, default=14, help="end a process that takes more (%(default)s)"
        )
    scaling = add_suite("scaling", "Measure the data pipeline, and how memory and time grow with a run's size.")
    for suite in (horizon, sft, lora, dpo, generate, grpo, choices, scaling):
        suite.add_argument("--model", default=SMOLLM2, help="a Hub id or folder (%(default)s)")
    faults = add_suite("faults", "Kill a tiny run at random moments, and compare it with an unbroken run.")
    faults.add_argument("--kills", type=positive, default=50, help="how many runs to kill (%(default)s)")
    storage = add_suite("storage", "Measure the disk and host memory that loading, saving and exporting take.")
    storage.add_argument("--place", metavar="URL", help="a bucket or folder to work in (default: a temporary folder)")
    storage.add_argument("--layers", type=positive, default=3, help="layers of the smaller model (%(default)s)")
    storage.add_argument(
        "--width", type=int, choices=[64, 256, 1024, 4096], default=1024, help="the hidden size (%(default)s)"
    )
    storage.add_argument(
        "--memory-gb", type=positive_number, default=14, help="end a run that takes more (%(default)s)"
    )
    options = parser.parse_args(arguments)
    return run_command(lambda: _run(options))


def _choices(text: str) -> dict[str, list]:
    choices = json.loads(text)
    if not isinstance(choices, dict) or not all(values and isinstance(values, list) for values in choices.values()):
        raise argparse.ArgumentTypeError('must map settings to lists, as in {"precision": ["bfloat16"]}')
    return choices


def _image(text: str) -> Path:
    if Path(text).suffix not in (".png", ".svg"):
        raise argparse.ArgumentTypeError("must end in .png or .svg")
    return Path(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError("must be above 0 and at most 100")
    return float(text)


def _run(options: argparse.Namespace) -> None:
    chart, inputs = getattr(options, "chart", None), [vars(options).get(name) for name in ("data", "model")]
    claim_file(options.json, "--json", filter(None, inputs), _RESULTS)
    claim_file(chart, "--chart", filter(None, inputs), _CHART)
    if chart and options.json and chart.resolve() == options.json.resolve():
        raise UserError("--chart would write over --json. Name two files.")
    with tempfile.TemporaryDirectory(prefix="horizonlm-benchmark-") as scratch:
        module = _MODULES.get(options.suite, options.suite)
        results = importlib.import_module(f"tools.benchmarks.{module}").run(options, Path(scratch))
    if options.json:
        options.json.write_text(json.dumps({"suite": options.suite} | results, indent=2) + "\n")
    if chart:
        from tools.benchmarks.harness import draw_speeds

        draw_speeds(results, chart)
    if results.get("failure"):
        raise UserError(results["failure"])


if __name__ == "__main__":
    sys.exit(main())
