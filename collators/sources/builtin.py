"""The generated data of the quickstarts, `builtin:orders` and `builtin:sums`, and `builtin:seeds` for environments."""

import functools
import itertools
import random

from horizonlm_base.errors import UserError
from collators.sources.base import IndexedSource, Record, Row
from collators.sources.shapes import SHAPES, generate_shapes

_ORDERS = "builtin:orders"
_EPISODES = 4
_ORDER_ROWS = {"train": 512, "test": 32}
_GOODS = {
    "train": "lemons,walnuts,rice,candles,bricks,tea,blankets,onions,paper,soap,rope,honey,nails,cocoa,tiles,figs",
    "test": "pears,lentils,chalk,kettles,barley,gloves",
}
_TOWNS = {
    "train": "Oslo,Lima,Porto,Osaka,Accra,Quito,Turin,Perth,Graz,Hanoi,Leeds,Tunis,Denver,Pune",
    "test": "Ghent,Nairobi,Bergen,Kyoto,Malaga",
}
_UNITS = ("crates", "boxes", "sacks", "pallets")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_ORDER_WORDINGS = (
    "Please ship {count} {unit} of {goods} to {town} by {day}.",
    "Our shop in {town} needs {count} {unit} of {goods} before {day}.",
    "Can {town} get {goods} by {day}? We want {count} {unit}.",
    "By {day}, deliver {count} {unit} of {goods} to {town}, thanks!",
    "We are out of {goods} in {town}. Send {count} {unit} for {day}.",
)
_TICKET = "TICKET | item: {goods} | amount: {count} {unit} | to: {town} | due: {day}"

_SUMS = "builtin:sums"
_LARGEST_TERM, _SUM_TEST_ROWS = 20, 64
_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
_THINGS = ("apples", "books", "coins", "eggs", "pens", "shells", "stamps", "marbles")
_SUM_WORDINGS = (
    "{name} has {first} {things} and gets {second} more. How many {things} does {name} have now?",
    "A box holds {first} {things}, and another holds {second}. How many {things} are there in all?",
    "{name} buys {first} {things} today and {second} tomorrow. How many is that together?",
)

_SEEDS = "builtin:seeds"
_SEED_RANGES = {"train": range(64, 100_064), "test": range(64)}


def generate_orders(split: str) -> IndexedSource:
    """Generate horizons in which freely worded orders, all for one town, are answered with a ticket line.

    The test split has its own goods and towns, so its loss falls only if the model learns the form and not the words.
    """
    if split not in _ORDER_ROWS:
        raise UserError(f"{_ORDERS} has no split {split!r}, only {', '.join(_ORDER_ROWS)}.")

    def record(index: int) -> Record:
        return Record(f"{_ORDERS}, row {index + 1}", functools.partial(_horizon, split, index))

    return IndexedSource(range(_ORDER_ROWS[split]), record, f"{_ORDERS}/{split}/1")


def _horizon(split: str, index: int) -> Row:
    rng = random.Random(f"{split}/{index}")
    town = rng.choice(_TOWNS[split].split(","))
    row: Row = {"latent": town, "source": _ORDERS, "kind": "order"}
    for episode in range(_EPISODES):
        order = {
            "town": town,
            "goods": rng.choice(_GOODS[split].split(",")),
            "count": rng.randint(2, 60),
            "unit": rng.choice(_UNITS),
            "day": rng.choice(_DAYS),
        }
        row[f"episode_{episode:02d}"] = [
            {"role": "user", "content": rng.choice(_ORDER_WORDINGS).format(**order), "tool_calls": None},
            {"role": "assistant", "content": _TICKET.format(**order), "tool_calls": None},
        ]
    return row


def generate_sums(split: str) -> IndexedSource:
    """Generate small sums in words, with their results, for GRPO. No sum of the test split is trained on."""
    # The pairs are unordered, so that 2 + 3 and 3 + 2 fall into the same split.
    pairs = list(itertools.combinations_with_replacement(range(2, _LARGEST_TERM + 1), 2))
    random.Random(_SUMS).shuffle(pairs)
    splits = {"train": pairs[_SUM_TEST_ROWS:] * 4, "test": pairs[:_SUM_TEST_ROWS]}
    if split not in splits:
        raise UserError(f"{_SUMS} has no split {split!r}, only {', '.join(splits)}.")

    def record(index: int) -> Record:
        return Record(
            f"{_SUMS}, row {index + 1}", functools.partial(_problem, splits[split][index], f"{split}/{index}")
        )

    return IndexedSource(range(len(splits[split])), record, f"{_SUMS}/{split}/1")


def _problem(numbers: tuple[int, int], seed: str) -> Row:
    rng = random.Random(seed)
    first, second = rng.sample(numbers, 2)
    words = {"name": rng.choice(_NAMES), "things": rng.choice(_THINGS)}
    return {
        "prompt": rng.choice(_SUM_WORDINGS).format(first=first, second=second, **words),
        "answer": str(first + second),
    }


def generate_seeds(split: str) -> IndexedSource:
    """Generate rows with only a `seed`, from which an environment makes its own problem."""
    if split not in _SEED_RANGES:
        raise UserError(f"{_SEEDS} has no split {split!r}, only {', '.join(_SEED_RANGES)}.")

    def record(index: int) -> Record:
        return Record(f"{_SEEDS}, row {index + 1}", functools.partial(dict, seed=_SEED_RANGES[split][index]))

    return IndexedSource(range(len(_SEED_RANGES[split])), record, f"{_SEEDS}/{split}/1")


BUILT_IN = {_ORDERS: generate_orders, _SUMS: generate_sums, _SEEDS: generate_seeds, SHAPES: generate_shapes}
