"""OLMo 3: OLMo 2 with three layers with a window to each full one."""

import dataclasses
from typing import Any

from pydantic import PositiveFloat

from configs.schema.base import Section
from models.families import (
    FULL,
    Family,
    LayerTypes,
    attention,
    layer_types,
    local_attention,
    olmo2,
    read_two_ropes,
    write_two_ropes,
)
from models.layers.layer import LayerKind


class Options(Section):
    layer_types: LayerTypes = None
    rope_local_base_freq: PositiveFloat = 500000.0


def layers(shape: Any) -> list[LayerKind]:
    def mixer(kind: str) -> Any:
        own = {"qk_norm": "projection"}
        return attention(shape, window=None, **own) if kind == FULL else local_attention(shape, **own)

    plain = olmo2.layers(shape)[0]
    return [dataclasses.replace(plain, mixer=mixer(kind)) for kind in layer_types(shape, interval=4)]


FAMILY = Family(
    "Olmo3ForCausalLM",
    layers,
    Options,
    defaults={**olmo2.FAMILY.defaults, "sliding_window": 4096, "rope_theta": 500000.0},
    read_config=read_two_ropes,
    write_config=write_two_ropes,
    has_window=True,
)
