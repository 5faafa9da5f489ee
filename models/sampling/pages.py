"""The bookkeeping of a pool of pages on one device: which are free, and how many texts share each of the others."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class PoolShape(NamedTuple):
    pages: int
    page_tokens: int
    remembers: float = math.inf
    """A token needs this many of the latest tokens, itself included. With 0, one page holds a text's whole state."""

    @property
    def is_state(self) -> bool:
        return not self.remembers

    def columns(self, cached: int, length: int) -> range:
        """Numbers the pages that a text needs to go on from `cached` tokens to `length`."""
        if self.is_state:
            return range(1)
        return range(int(max(0, cached + 1 - self.remembers)) // self.page_tokens, math.ceil(length / self.page_tokens))

    def most_pages(self, length: int, stride: int) -> int:
        """Counts the pages that a text of up to `length` tokens holds at once, if it grows by `stride` at a time."""
        if self.is_state:
            return 1
        return math.ceil(min(length, self.remembers + stride + self.page_tokens) / self.page_tokens)

    def pages_to_start(self, cached: int, length: int, stride: int, is_fork: bool) -> int:
        """Counts the pages of its own that a new text needs on its way from `cached` tokens to `length`."""
        first = cached // self.page_tokens if is_fork and not self.is_state else self.columns(cached, cached).start
        return min(self.columns(cached, length).stop - first, self.most_pages(length, stride))


class Holding(NamedTuple):
    """A text's pages in one pool."""

    first: int
    """A sliding window has freed this many pages before these."""
    pages: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class Pool:
    """The lowest free page is given out first, so that a pool's memory can follow its use."""

    def __init__(self, shape: PoolShape) -> None:
        self.shape = shape
        self.users: Counter[int] = Counter()
        self.high_water = 0
        """No page from this one on has been used."""
        self._freed: list[int] = []

    @property
    def free(self) -> int:
        return self.shape.pages - len(self.users)

    @property
    def lowest_free(self) -> int:
        return self._freed[0] if self._freed else self.high_water

    def missing(self, holding: Holding, length: int) -> int:
        return max(0, self.shape.columns(0, length).stop - holding.end)

    def growth(self, holding: Holding, length: int, stride: int) -> int:
        """Counts the further pages that a text takes on its way to `length` tokens. A window gives its own back."""
        if self.shape.remembers >= length:
            return self.missing(holding, length)
        own = sum(self.users[page] == 1 for page in holding.pages)
        return max(0, min(self.missing(holding, length), self.shape.most_pages(length, stride) - own))

    def cover(self, holding: Holding, cached: int, length: int) -> Holding:
        """Adds the pages that a text lacks for going on from `cached` tokens to `length`."""
        columns = self.shape.columns(cached, length)
        holding = holding if holding.pages else Holding(columns.start, ())
        return holding._replace(pages=holding.pages + tuple(self._take() for _ in range(holding.end, columns.stop)))

    def trim(self, holding: Holding, cached: int) -> Holding:
        """Frees the pages that have left the window."""
        count = self.shape.columns(cached, cached).start - holding.first
        self.release(holding.pages[:count])
        return Holding(holding.first + count, holding.pages[count:])

    def fork(self, holding: Holding, cached: int) -> tuple[Holding, list[tuple[int, int]]]:
        """Shares a text's full pages with another. Returns also the copy to make of a page that both will write to."""
        is_open = bool(holding.pages) and (self.shape.is_state or cached % self.shape.page_tokens > 0)
        shared = holding.pages[: len(holding.pages) - is_open]
        self.users.update(shared)
        own = [self._take()] if is_open else []
        return holding._replace(pages=(*shared, *own)), [(holding.pages[-1], page) for page in own]

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                heapq.heappush(self._freed, page)

    def _take(self) -> int:
        assert self.free, "the scheduler has promised more pages than there are"
        page = heapq.heappop(self._freed) if self._freed else self.high_water
        self.high_water = max(self.high_water, page + 1)
        self.users[page] = 1
        return page
