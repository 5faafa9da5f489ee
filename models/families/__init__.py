"""Model families. Each is a file here that defines `FAMILY`: its layers, and how its files are read.

A family builds each layer from the specs in `models/layers`, where each field takes effect in its spec's own file.
Below, `shape` is always an `Architecture`.
"""

import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from horizonlm_base.errors import UserError
from configs.schema import RopeConfig
from configs.schema.base import Section
from models.layers.attention import AttentionSpec
from models.layers.layer import LayerKind
from models.layers.mlp import MLPSpec
from models.rope import Rotary

Config = dict[str, Any]
"""The content of a `config.json`."""
FULL, SLIDING = "full_attention", "sliding_attention"
LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...] | None


def attention(shape: Any, **changes: Any) -> AttentionSpec:
    """Returns Llama's attention at the model's sizes, with `changes`."""
    heads = shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim
    rotary = changes["rotary"] if "rotary" in changes else Rotary(shape.rope, shape.head_dim)
    return dataclasses.replace(AttentionSpec(*heads, shape.head_dim**-0.5, shape.sliding_window, rotary), **changes)


def all_alike(**changes: Any) -> Callable[[Any], list[LayerKind]]:
    """Returns a `Family.layers` that gives Llama's layers, with `changes` in their attention."""
    return lambda shape: (
        [LayerKind(attention(shape, **changes), MLPSpec(shape.intermediate_size))] * shape.num_hidden_layers
    )


@dataclass(frozen=True)
class Family:
    class_name: str  # in transformers
    layers: Callable[[Any], Sequence[LayerKind]] = field(default_factory=all_alike)
    """Gives the kind of each layer of an architecture."""
    options: type[Section] | None = None
    """The keys of `config.json` that only this family has. They are `model.options`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where `config.json` is silent."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `config.json` of which only one value is supported, with that value."""
    read_config: Callable[[Config], Config] = dict
    """Brings a `config.json` into the form that is read."""
    write_config: Callable[[Config], Config] = dict
    """Brings that form into the one that transformers expects."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps parts of our tensors' names to what the files have in their place. They are replaced in this order."""
    stored_modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Maps the files' modules to those of ours that they fuse along their outputs, as in
    `{"mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj")}`."""
    interleaved: Callable[[Any], Mapping[str, int]] = lambda _: {}
    """Gives the fused modules whose parts take turns along the outputs, each with the number of turns."""
    fuses_experts: bool = False
    """Whether the files always hold all of a layer's experts in one tensor."""
    experts_have_outputs_last: bool = False
    """Whether such a tensor is `[experts, in, out]`."""
    separate_expert_modules: Mapping[str, str] = field(default_factory=dict)
    """Maps our module names to those in files that have a tensor for each expert."""
    spare_tensors: str | None = None
    """A pattern for tensors that the files may hold and the decoder does not use. An export keeps them."""
    unembedded_tokens: tuple[str, ...] = ()
    """Tokens of the tokenizer that some models of the family have no embedding for."""
    reward_class_suffix: str | None = "ForSequenceClassification"
    """It is `None` where transformers has no reward model of this family."""

    has_window: bool = False
    rope_types: tuple[str, ...] = ("llama3", "linear", "yarn")
    has_centred_norms: bool = False
    """Whether the norms multiply by `1 + scale`."""
    embedding_scale: Callable[[Any], float] = lambda _: 1
    logit_scale: Callable[[Any], float] = lambda _: 1
    logit_cap: Callable[[Any], float | None] = lambda _: None

    @property
    def reward_class(self) -> str | None:
        return self.reward_class_suffix and self.class_name.replace("ForCausalLM", self.reward_class_suffix)


def family_named(model_type: str) -> Family:
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY


def for_each_layer(shape: Any, key: str, default: Callable[[int], Any]) -> Sequence[Any]:
    """Returns the list in the option `key`, or else `default` of each layer's number, counted from 1."""
    depth, given = shape.num_hidden_layers, getattr(shape.options, key)
    if given is not None and len(given) < depth:
        raise UserError(f"model.options.{key} has {len(given)} entries. Give one for each of the {depth} layers.")
    return given[:depth] if given else [default(number) for number in range(1, depth + 1)]


def layer_types(shape: Any, interval: int, others: str = SLIDING) -> Sequence[str]:
    """Returns each layer's type. By default, every `interval`-th layer has full attention."""
    return for_each_layer(shape, "layer_types", lambda number: others if number % interval else FULL)


def with_interval(config: Config, key: str, others: str = SLIDING) -> Config:
    """Fills in `layer_types` for older files, which give only the interval of full attention, under `key`."""
    if config.get("layer_types") or not config.get(key):
        return config
    numbers = range(1, config["num_hidden_layers"] + 1)
    return config | {"layer_types": [others if number % config[key] else FULL for number in numbers]}


def attention_of_type(shape: Any, layer_type: str, **changes: Any) -> AttentionSpec:
    """Returns a full or a sliding layer's attention, in a family that scales the rotation of its full layers only."""
    if layer_type == FULL:
        return attention(shape, window=None, **changes)
    if shape.sliding_window is None:
        raise UserError(f"A {shape.model_type} model has layers with a window. Set model.sliding_window.")
    rotary = Rotary(RopeConfig(theta=shape.options.rope_local_base_freq), shape.head_dim)
    return attention(shape, rotary=rotary, **changes)


def with_default_rope(config: Config, rope: Config) -> Config:
    """Fills in the rotary settings of a family whose context is scaled unless `config.json` says otherwise."""
    return config if config.get("rope_parameters") or config.get("rope_scaling") else config | {"rope_parameters": rope}


def write_rope_parameters(config: Config, *options: str) -> Config:
    """Moves the rotary settings, and the `options` that belong to them, to where only transformers 5 has them."""
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")} | (config.pop("rope_scaling") or {})
    return config | {"rope_parameters": rope | {key: config.pop(key) for key in options if key in config}}


def read_two_ropes(config: Config) -> Config:
    """Reads transformers 5's rotary settings by layer type. Those of the full layers become `model.rope`."""
    by_type = config.get("rope_parameters") or {}
    local = by_type.get(SLIDING) or {}
    if by_type.keys() - {FULL, SLIDING} or local.get("rope_type", "default") != "default":
        raise ValueError("rope_parameters must be by layer type, with no scaling in the sliding layers")
    theta = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
    full = (by_type.get(FULL) or {}) | (config.get("rope_scaling") or {})
    return config | theta | {"rope_parameters": full, "rope_scaling": None}


def write_two_ropes(config: Config) -> Config:
    """Adds transformers 5's rotary settings by layer type, beside the keys of transformers 4."""
    full = {"rope_type": "default", "rope_theta": config["rope_theta"]} | (config["rope_scaling"] or {})
    local = {"rope_type": "default", "rope_theta": config["rope_local_base_freq"]}
    return config | {"rope_parameters": {FULL: full, SLIDING: local}}
