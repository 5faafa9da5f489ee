"""What a vision tower does in an update in which every row has one image."""

import math
from typing import Any, NamedTuple, Self

from models.vision.tiles import lane_tokens
from models.vision.tower import TOWER, Tower
from sharding.chips import H100_SUSTAINED
from tools.planning.launches import DataSizes, list_launches
from tools.planning.timing import Roofline
from trainers.step.image_encoder import TowerPrograms, tower_programs
from trainers.step.layout import ModelLayout

_ATTENTION_PASSES = 1, 4.5
"""The cost of attention in each program, in forward passes. The second has two of those, and the backward pass."""


class ImageWork(NamedTuple):
    layout: ModelLayout
    tower: Tower
    tile_tokens: int
    tiles_an_image: int
    images: int

    @classmethod
    def of(cls, layout: ModelLayout, tokens: int, images: int) -> Self:
        tower = layout.architecture.tower
        assert tower
        tile = tower.tile_side**2 if tower.tile_side else tokens
        return cls(layout, tower, tile, math.ceil(tokens / tile), images)

    @property
    def flops(self) -> float:
        """The FLOPs that are needed. A projector's backward pass is too small to count."""
        forward = 2 * self.tower.multiplications(self.layout.architecture.hidden_size, self.tile_tokens)
        return forward * self.tiles_an_image * self.images * (3 if self._is_trained else 1)

    def describe(self) -> dict[str, Any]:
        parameters = sum(spec.size for spec in self.layout.architecture.vision_parameters.values())
        tokens = self.tile_tokens * self.tiles_an_image
        return {"parameters": parameters, "tokens": tokens, "flops_per_image": self.flops / self.images}

    def seconds(self, roofline: Roofline) -> float:
        """Estimate a GPU's time from the compiled programs, without the host's copies."""
        programs, length = TowerPrograms.of(self.layout, is_checked=False), lane_tokens(self.tower, self.tile_tokens)
        lanes, tower = programs.lanes(length) // programs.mesh.size, self.tower
        compiled = tower_programs(self.layout, self.tile_tokens)
        seconds = sum(sum(roofline.seconds(list_launches(each.as_text(), DataSizes({}))).values()) for each in compiled)
        if programs.encoder.is_fused:
            pairs = lanes * (length * tower.merge**2) ** 2 * tower.num_attention_heads * tower.num_hidden_layers
            flops = 4 * pairs * tower.head_width * sum(_ATTENTION_PASSES[: 1 + self._is_trained])
            seconds += roofline.fused_attention(flops / H100_SUSTAINED.fused_flops)
        return seconds * math.ceil(self.images * self.tiles_an_image / (lanes * self.layout.mesh.size))

    @property
    def _is_trained(self) -> bool:
        return any(path.startswith(TOWER) for path in self.layout.selection.layers)
