"""Arguments that several commands take."""

import argparse
import math


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a checkpoint folder, a Hugging Face or PEFT folder, or a Hub id")
    parser.add_argument(
        "--step",
        type=_step,
        metavar="N",
        help="a run's step, `best` or `last` (default: the best with keep_best, else the last)",
    )
    parser.add_argument(
        "--base-model", metavar="MODEL", help="what a PEFT adapter goes on (default: the one that its config names)"
    )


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
