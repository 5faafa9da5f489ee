"""OLMo 3: OLMo 2 with three sliding-window layers for each full one."""

import dataclasses
from typing import Any

from pydantic import PositiveFloat

from configs.schema.base import Section
from models.families import Family, LayerTypes, attention_of_type, layer_types, olmo2, read_two_ropes, write_two_ropes
from models.layers.layer import LayerKind


class Options(Section):
    layer_types: LayerTypes = None
    rope_local_base_freq: PositiveFloat = 500000.0


def layers(shape: Any) -> list[LayerKind]:
    plain = olmo2.layers(shape)[0]
    mixers = (attention_of_type(shape, kind, qk_norm="projection") for kind in layer_types(shape, interval=4))
    return [dataclasses.replace(plain, mixer=mixer) for mixer in mixers]


FAMILY = Family(
    "Olmo3ForCausalLM",
    layers,
    Options,
    defaults={**olmo2.FAMILY.defaults, "sliding_window": 4096, "rope_theta": 500000.0},
    read_config=read_two_ropes,
    write_config=write_two_ropes,
    has_window=True,
)
