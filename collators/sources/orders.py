"""The quickstart's data: horizons in which orders, worded freely, are answered with a ticket line.

A horizon's latent is the town that all of its orders go to. The test split has goods and towns of its own, so its loss
falls only if the model learns the form and not the words.
"""

import functools
import random

from horizonlm_base.errors import UserError
from collators.sources.base import IndexedSource, Record, Row

PATH = "builtin:orders"
_EPISODES = 4
_ROWS = {"train": 512, "test": 32}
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
_WORDINGS = (
    "Please ship {count} {unit} of {goods} to {town} by {day}.",
    "Our shop in {town} needs {count} {unit} of {goods} before {day}.",
    "Can {town} get {goods} by {day}? We want {count} {unit}.",
    "By {day}, deliver {count} {unit} of {goods} to {town}, thanks!",
    "We are out of {goods} in {town}. Send {count} {unit} for {day}.",
)
_TICKET = "TICKET | item: {goods} | amount: {count} {unit} | to: {town} | due: {day}"


def generate_orders(split: str) -> IndexedSource:
    if split not in _ROWS:
        raise UserError(f"{PATH} has no split {split!r}, only {', '.join(_ROWS)}.")

    def record(index: int) -> Record:
        return Record(f"{PATH}, row {index + 1}", functools.partial(_horizon, split, index))

    return IndexedSource(range(_ROWS[split]), record, f"{PATH}/{split}/1")


def _horizon(split: str, index: int) -> Row:
    chance = random.Random(f"{split}/{index}")
    town = chance.choice(_TOWNS[split].split(","))
    row: Row = {"latent": town, "source": PATH, "kind": "order"}
    for episode in range(_EPISODES):
        order = {
            "town": town,
            "goods": chance.choice(_GOODS[split].split(",")),
            "count": chance.randint(2, 60),
            "unit": chance.choice(_UNITS),
            "day": chance.choice(_DAYS),
        }
        row[f"episode_{episode:02d}"] = [
            {"role": "user", "content": chance.choice(_WORDINGS).format(**order), "tool_calls": None},
            {"role": "assistant", "content": _TICKET.format(**order), "tool_calls": None},
        ]
    return row
