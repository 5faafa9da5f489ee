"""The argparse arguments and value types that several commands share."""

import argparse
import math


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select a stored model."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a checkpoint, a Hugging Face or PEFT folder, or a Hub id")
    add(
        "--step", type=_step, metavar="N", help="a run's step, `best` or `last` (default: best with keep_best, or last)"
    )
    add("--base-model", metavar="MODEL", help="the base model of a PEFT adapter (default: the one that it names)")


def _step(text: str) -> int | str:
    if not (text.isdecimal() or text in ("best", "last")):
        raise argparse.ArgumentTypeError(f"must be a whole number, best or last, not {text!r}")
    return int(text) if text.isdecimal() else text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def non_negative(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 0, not {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be more than 0")
    return float(text)
