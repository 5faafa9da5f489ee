"""An estimate of a GPU's time for its kernels. Each takes as long as its arithmetic or its memory traffic does."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sharding.chips import H100_SUSTAINED, Chip
from tools.planning.launches import Launch

# A kernel is taken to reach these shares of the card's published rate for bfloat16, and of its memory's bandwidth.
_PRODUCT_SHARES = {"float8": 1.3, "bfloat16": 0.7, "tensorfloat32": 0.35, "float32": 0.05}
_FUSED_SHARE, _BANDWIDTH_SHARE = 0.5, 0.9
_LAUNCH_SECONDS, _HOST_TURN_SECONDS = 2e-6, 10e-6


@dataclass(frozen=True)
class Roofline:
    chip: Chip

    def seconds(self, launches: Iterable[Launch]) -> dict[str, float]:
        """Sums the time by cause. Of fused attention and of collectives, it counts only the launch."""
        totals: dict[str, float] = defaultdict(float)
        for each in launches:
            totals["launches"] += each.times * (_HOST_TURN_SECONDS if each.kind == "host turn" else _LAUNCH_SECONDS)
            moving = self.moving(each.bytes)
            if each.flops:
                totals["products"] += each.times * max(each.flops / self._product_rate(each), moving)
            else:
                totals["other kernels"] += each.times * moving
        return totals

    def moving(self, size: float) -> float:
        assert self.chip.spec
        return size / (_BANDWIDTH_SHARE * self.chip.spec.memory_bandwidth)

    def fused_attention(self, seconds_on_an_h100: float) -> float:
        return seconds_on_an_h100 * H100_SUSTAINED.fused_flops / (_FUSED_SHARE * self._peak)

    def _product_rate(self, product: Launch) -> float:
        assert self.chip.spec
        if self.chip.spec.capability < (8, 0):  # These cards' published rate is that of float32.
            return _PRODUCT_SHARES["bfloat16"] * self._peak
        return self._peak * (_FUSED_SHARE if product.kind == "grouped product" else _PRODUCT_SHARES[product.dtype])

    @property
    def _peak(self) -> float:
        return 1e12 * self.chip.teraflops[self.chip.kind]
