"""The data of GRPO's quickstart: small sums in words, with their results. No sum of the test split is trained on."""

import functools
import itertools
import random

from horizonlm_base.errors import UserError
from collators.sources.base import IndexedSource, Record, Row

PATH = "builtin:sums"
_LARGEST, _TEST_ROWS = 20, 64
_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
_THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "marbles")
_WORDINGS = (
    "{name} has {first} {things} and gets {second} more. How many {things} does {name} have now?",
    "A box holds {first} {things}, and another holds {second}. How many {things} are there in all?",
    "{name} buys {first} {things} today and {second} tomorrow. How many is that together?",
)


def generate_sums(split: str) -> IndexedSource:
    # A sum and its mirror image are one.
    pairs = list(itertools.combinations_with_replacement(range(2, _LARGEST + 1), 2))
    random.Random(PATH).shuffle(pairs)
    splits = {"train": pairs[_TEST_ROWS:] * 4, "test": pairs[:_TEST_ROWS]}
    if split not in splits:
        raise UserError(f"{PATH} has no split {split!r}, only {', '.join(splits)}.")

    def record(index: int) -> Record:
        return Record(f"{PATH}, row {index + 1}", functools.partial(_problem, splits[split][index], f"{split}/{index}"))

    return IndexedSource(range(len(splits[split])), record, f"{PATH}/{split}/1")


def _problem(numbers: tuple[int, int], seed: str) -> Row:
    chance = random.Random(seed)
    first, second = chance.sample(numbers, 2)
    words = {"name": chance.choice(_NAMES), "things": chance.choice(_THINGS)}
    return {
        "prompt": chance.choice(_WORDINGS).format(first=first, second=second, **words),
        "answer": str(first + second),
    }
