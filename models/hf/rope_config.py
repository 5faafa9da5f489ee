"""The rotary settings of a `config.json`, in the layouts of transformers 4 and 5."""

from typing import Any

from configs.schema import RopeConfig
from configs.schema.rope import SCALING_KEYS
from models.families import Config
from models.rope import yarn_amplitude

_THEIR_NAMES = {"original_context_len": "original_max_position_embeddings"}


def rope_section(config: Config) -> Config:
    older, newer = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if older and newer and (_type_of(older), older.get("factor")) != (_type_of(newer), newer.get("factor")):
        raise ValueError("rope_scaling contradicts rope_parameters; put the scaling into the second alone")
    return newer or older


def read_rope(config: Config) -> dict[str, Any]:
    """The keys of a `RopeConfig`."""
    rope, longest = rope_section(config), config.get("max_position_embeddings", 2048)
    theta = {"theta": rope.get("rope_theta", config.get("rope_theta", 10000.0))}
    if (kind := _type_of(rope)) == "default":
        return theta
    if kind not in SCALING_KEYS:
        raise ValueError(f"it uses {kind!r} rotary scaling, and there are only {', '.join(SCALING_KEYS)}")
    if kind == "llama3":
        return theta | {key: rope[_THEIR_NAMES.get(key, key)] for key in SCALING_KEYS[kind]}
    if not rope.get("truncate", True):
        raise ValueError("its YaRN has truncate=false")
    given: dict[str, Any] = {key: rope.get(_THEIR_NAMES.get(key, key)) for key in SCALING_KEYS[kind]}
    if "original_context_len" in given:
        given["original_context_len"] = original = given["original_context_len"] or longest
        given["factor"] = given["factor"] or longest / original
    if kind == "yarn" and given["attention_factor"] is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_amplitude(given["factor"], rope[key]) for key in ("mscale", "mscale_all_dim"))
        given["attention_factor"] = above / below
    return theta | {"type": kind} | {key: value for key, value in given.items() if value is not None}


def write_rope(rope: RopeConfig) -> Config:
    """In the layout of transformers 4: version 5 reads it too, while 4 would quietly ignore `rope_parameters`."""
    own = {_THEIR_NAMES.get(key, key): getattr(rope, key) for key in SCALING_KEYS[rope.type]}
    given = {key: list(value) if isinstance(value, tuple) else value for key, value in own.items() if value is not None}
    return {"rope_theta": rope.theta, "rope_scaling": rope.factor and {"rope_type": rope.type} | given}


def _type_of(rope: Config) -> str:
    return rope.get("rope_type", rope.get("type")) or "default"
