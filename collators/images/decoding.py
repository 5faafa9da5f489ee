"""Decoding the pictures of an update's rows, ahead of the devices."""

from collections import Counter
from typing import TypeVar

from horizonlm_base.pictures import Picture
from collators.examples import Example
from collators.prompts import Prompt
from collators.rows import RowGuard
from collators.sources.base import Record
from configs.schema import CollatorConfig

_Item = TypeVar("_Item", Example, Prompt)


class PictureDecoder:
    """Decodes each picture once, however many rows show it. An image that is cut short shows only here."""

    def __init__(self, keys: CollatorConfig) -> None:
        self._guard, self._known = RowGuard(keys), dict[str, Picture]()

    def __call__(self, items: list[_Item], origin: str, notices: Counter[str]) -> list[_Item]:
        """Return one row's examples or prompts with their pixels, or none of them if the row is bad and is skipped."""
        if not (pictures := [picture for item in items for picture in item.pictures]):
            return items
        with self._guard.around(Record(origin, dict), notices):
            self._known |= {each.key: each.decoded() for each in pictures if each.key not in self._known}
            return [item._replace(pictures=tuple(self._known[each.key] for each in item.pictures)) for item in items]
        return []
