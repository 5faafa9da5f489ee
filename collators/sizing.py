"""Programs as large as the data needs: measuring its rows, and noticing a larger one that turns up later."""

from collections.abc import Iterable, Sequence
from typing import Any

from configs.schema import CollatorConfig
from configs.schema.data import Sizes

_ROWS_MEASURED, _TOKENS_MEASURED = 5000, 4_000_000


class LargerRow(Exception):
    """A row does not fit the compiled programs. The run saves, and goes on with larger ones."""

    @property
    def sizes(self) -> Sizes:
        return tuple(self.args[0])


def largest(every: Iterable[Sequence[int]]) -> Sizes:
    """Place by place. Empty sizes count for nothing."""
    return tuple(map(max, zip(*filter(None, every), strict=True)))


def refuse_larger(keys: CollatorConfig, examples: Sequence[Any]) -> None:
    if (sizes := largest([keys.sizes, *map(keys.sizes_of, examples)])) != keys.sizes:
        raise LargerRow(sizes)


def measure(keys: CollatorConfig, rows: Iterable[Sequence[Any]], is_limited: bool = True) -> tuple[Sizes, bool]:
    """The largest sizes among the examples of the first `rows`, and whether those were all."""
    sizes, tokens = Sizes(), 0
    for number, examples in enumerate(rows):
        if is_limited and (number == _ROWS_MEASURED or tokens > _TOKENS_MEASURED):
            return sizes, False
        sizes = largest([sizes, *map(keys.sizes_of, examples)])
        tokens += sum(len(example.tokens) for example in examples)
    return sizes, True
