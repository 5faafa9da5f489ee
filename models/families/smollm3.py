"""SmolLM3: every fourth layer has no rotation."""

from typing import Any, Literal

from configs.schema.base import Section
from models.families import FULL, SLIDING, Config, Family, LayerTypes, attention, for_each_layer
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec


class Options(Section):
    no_rope_layers: tuple[Literal[0, 1], ...] | None = None
    """Despite the name, 1 marks a layer that has rotary embedding."""
    layer_types: LayerTypes = None


def layers(shape: Any) -> list[LayerKind]:
    rotates = for_each_layer(shape, "no_rope_layers", lambda number: number % 4)
    types = for_each_layer(shape, "layer_types", lambda number: FULL if rotates[number - 1] else SLIDING)
    changes = (
        ({} if has_rotation else {"rotary": None}) | ({"window": None} if kind == FULL else {})
        for has_rotation, kind in zip(rotates, types, strict=True)
    )
    return [LayerKind(attention(shape, **own), MLPSpec(shape.intermediate_size)) for own in changes]


def read_config(config: Config) -> Config:
    numbers, interval = range(1, config["num_hidden_layers"] + 1), config.get("no_rope_layer_interval", 4)
    has_window = SLIDING in config["layer_types"] if config.get("layer_types") else config.get("use_sliding_window")
    return config | {
        "no_rope_layers": config.get("no_rope_layers") or [int(number % interval > 0) for number in numbers],
        "sliding_window": config.get("sliding_window") if has_window else None,
        "use_sliding_window": None,
    }


FAMILY = Family(
    "SmolLM3ForCausalLM",
    layers,
    Options,
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "pad_token_id": 128004,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    },
    read_config=read_config,
    write_config=lambda config: config | {"use_sliding_window": config["sliding_window"] is not None},
    has_window=True,
)
