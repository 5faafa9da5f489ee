"""Sources that take turns in the proportion of their weights."""

import math
from collections.abc import Sequence
from fractions import Fraction

from collators.sources.base import Source


class Mixture:
    """Source `s` gives its row `k`, from 0, at the time `(2 k + 1) / weight[s]`; ties go to the first source.

    Nothing is drawn by chance, so every update has the shares that were asked for, to within a row or two.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self.sources, self.shares = sources, [weight / sum(exact) for weight in exact]
        self.fingerprint = " + ".join(f"{share} {s.fingerprint}" for share, s in zip(self.shares, sources, strict=True))
        common = math.lcm(*(share.numerator for share in self.shares))
        self._periods = [int(common / share) for share in self.shares]
        self.rows_taken = self._count_rows()
        """From each source in an epoch, which lasts until all have been read through. `None` with a stream."""
        self.num_rows = sum(self.rows_taken) if self.rows_taken else None

    def next_turn(self, taken: Sequence[int]) -> int:
        return min(range(len(taken)), key=lambda s: (2 * taken[s] + 1) * self._periods[s])

    def _count_rows(self) -> list[int] | None:
        sizes = [source.num_rows for source in self.sources if source.num_rows]
        if len(sizes) < len(self.sources):
            return None
        end, last = max(((2 * size - 1) * self._periods[s], s) for s, size in enumerate(sizes))
        return [((end - (s > last)) // period + 1) // 2 for s, period in enumerate(self._periods)]
