"""What sets a family of models apart. Each family is a file here that defines `FAMILY`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from configs.schema import RopeConfig


class AttentionSpec(NamedTuple):
    """A kind of layer."""

    scale: float
    """Of the scores, before the softmax."""
    window: int | None
    """How many tokens each sees, itself included."""
    rope: RopeConfig


def all_alike(architecture: Any) -> tuple[AttentionSpec, ...]:
    return (AttentionSpec(architecture.head_dim**-0.5, architecture.sliding_window, architecture.rope),)


@dataclass(frozen=True)
class Family:
    class_name: str
    """In transformers."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where `config.json` is silent."""
    read_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From `config.json` to the keys that are in force."""
    write_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """The way back."""
    stored_modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """A layer's modules that have another name in the files, and ours for them. Several are fused along their outputs,
    as in `{"mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj")}`."""

    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    has_window: bool = False
    layer_pattern: Callable[[Any], tuple[AttentionSpec, ...]] = all_alike
    """From the architecture to the kinds of its first layers, which then repeat."""


def family_named(model_type: str) -> Family:
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
