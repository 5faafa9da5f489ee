"""A decoder's shape, and the parameters that follow from it."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from horizonlm_base.errors import UserError, log
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig, LoraConfig, ModelConfig, RopeConfig
from models.families import AttentionSpec, Family, family_named
from models.parameters import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    LORA_A,
    LORA_B,
    REWARD_HEAD,
    Axis,
    Initializer,
    ParameterSpec,
    Role,
)

_PROJECTIONS: dict[str, tuple[Axis, Axis]] = {
    "self_attn/q_proj": ("hidden", "heads"),
    "self_attn/k_proj": ("hidden", "kv_heads"),
    "self_attn/v_proj": ("hidden", "kv_heads"),
    "self_attn/o_proj": ("heads", "hidden"),
    "mlp/gate_proj": ("hidden", "mlp"),
    "mlp/up_proj": ("hidden", "mlp"),
    "mlp/down_proj": ("mlp", "hidden"),
}
_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


class Adapter(NamedTuple):
    """LoRA on one projection of every layer: its kernel becomes `kernel + alpha / rank * lora_a @ lora_b`."""

    module: str
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rope: RopeConfig = field(default_factory=RopeConfig)
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    pad_token_id: int = -1
    model_type: str = FAMILIES[0]
    sliding_window: int | None = None
    adapters: tuple[Adapter, ...] = ()
    # The repr names the folder of a reference's precomputed scores, so it stays as released runs have it.
    has_reward_head: bool = field(default=False, repr=False)
    """The head gives one number, in place of a logit for each token of the vocabulary."""

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError("model.num_attention_heads must be a multiple of model.num_key_value_heads.")
        if self.head_dim % 2:
            raise UserError("model.head_dim must be even, since rotary embedding turns its halves in pairs.")
        if self.sliding_window and not self.family.has_window:
            raise UserError(f"A {self.model_type} model has no model.sliding_window. Leave it out.")

    @property
    def family(self) -> Family:
        return family_named(self.model_type)

    @property
    def layer_pattern(self) -> tuple[AttentionSpec, ...]:
        """Layer `n` is of the kind at `n % len(pattern)`."""
        return self.family.layer_pattern(self)

    @property
    def windows(self) -> list[int | None]:
        """Of each layer."""
        pattern = self.layer_pattern
        return [pattern[layer % len(pattern)].window for layer in range(self.num_hidden_layers)]

    def adapter(self, module: str) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.module == module), None)

    def with_adapters(self, lora: LoraConfig | None) -> "Architecture":
        if lora is None:
            return dataclasses.replace(self, adapters=())
        adapters = (
            Adapter(module, lora.ranks.get(module, lora.rank), lora.alphas.get(module, lora.alpha))
            for module in dict.fromkeys(lora.modules)
        )
        return dataclasses.replace(self, adapters=tuple(adapters))

    def part(self, parts: int) -> "Architecture":
        """With one of `parts` equal shares of the heads and of the MLP's features."""
        sizes = {key: getattr(self, key) for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size")}
        for key, size in sizes.items():
            if size % parts:
                raise UserError(f"mesh.tensor_axis_size ({parts}) must divide model.{key} ({size}). Change the mesh.")
        return dataclasses.replace(self, **{key: size // parts for key, size in sizes.items()})

    @property
    def head_path(self) -> str:
        if self.has_reward_head:
            return REWARD_HEAD
        return EMBEDDING if self.tie_word_embeddings else HEAD

    @functools.cached_property
    def parameters(self) -> dict[str, ParameterSpec]:
        """By path. Checkpoints and users' patterns depend on those."""
        sizes: dict[Axis, int] = {
            "layer": self.num_hidden_layers,
            "vocabulary": self.vocab_size,
            "hidden": self.hidden_size,
            "heads": self.num_attention_heads * self.head_dim,
            "kv_heads": self.num_key_value_heads * self.head_dim,
            "head_dim": self.head_dim,
            "mlp": self.intermediate_size,
            "reward": 1,
        }
        table = {}

        def add(path: str, role: Role, initializer: Initializer, *axes: Axis, rank: int = 0) -> None:
            table[path] = ParameterSpec(tuple(sizes.get(axis, rank) for axis in axes), axes, role, initializer)

        add(EMBEDDING, "embedding", "normal", "vocabulary", "hidden")
        for norm, block in (("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")):
            add(f"layers/{norm}/scale", "scale", "ones", "layer", "hidden")
            for module in (module for module in _PROJECTIONS if module.startswith(block)):
                add(f"layers/{module}/kernel", "projection", "normal", "layer", *_PROJECTIONS[module])
        add(FINAL_NORM, "scale", "ones", "hidden")
        for module in (f"self_attn/{name}_proj" for name in "qkv" if self.family.has_qkv_bias):
            add(f"layers/{module}/bias", "bias", "zeros", "layer", _PROJECTIONS[module][1])
        for module in (f"self_attn/{name}_norm" for name in "qk" if self.family.has_qk_norm):
            add(f"layers/{module}/scale", "scale", "ones", "layer", "head_dim")
        for adapter in self.adapters:
            module = next(module for module in _PROJECTIONS if module.endswith(f"/{adapter.module}"))
            inputs, outputs = _PROJECTIONS[module]
            add(f"layers/{module}/{LORA_A}", "adapter", "fan_in", "layer", inputs, "rank", rank=adapter.rank)
            add(f"layers/{module}/{LORA_B}", "adapter", "zeros", "layer", "rank", outputs, rank=adapter.rank)
        if self.has_reward_head:
            add(REWARD_HEAD, "head", "normal", "hidden", "reward")
        elif not self.tie_word_embeddings:
            add(HEAD, "head", "normal", "hidden", "vocabulary")
        return table

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: spec.shape for path, spec in self.parameters.items()}

    @property
    def stacks(self) -> list[str]:
        """The paths of the parameters whose axis 0 runs over the layers."""
        return [path for path, spec in self.parameters.items() if spec.is_stacked]

    @property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.parameters.values())


def resolve_architecture(config: ArchitectureConfig, stored: Architecture | None = None) -> Architecture:
    """The config's keys, completed from the `stored` weights' architecture if there is one."""
    given = {key: value for key in ArchitectureConfig.model_fields if (value := getattr(config, key)) is not None}
    try:
        given["rope"] = (config.rope or RopeConfig()).over(stored.rope if stored else RopeConfig())
    except ValidationError as error:
        raise UserError("model.rope.high_freq_factor must be larger than low_freq_factor. Set both.") from error
    if stored is None:
        return _from_scratch(config, given)
    changed = {key: value for key, value in given.items() if value != getattr(stored, key)}
    is_larger = changed.get("vocab_size", 0) > stored.vocab_size
    if is_larger and isinstance(config, ModelConfig) and config.extend_vocabulary:
        stored = dataclasses.replace(stored, vocab_size=changed.pop("vocab_size"))
    # Untying copies the embedding, which is sound; tying would throw a trained head away.
    if contradictions := [key for key in changed if key in (*_SHAPE_KEYS, "model_type") or changed[key] is True]:
        details = "; ".join(f"model.{key} is {changed[key]}, not {getattr(stored, key)}" for key in contradictions)
        raise UserError(
            f"The config contradicts the weights of `initialization`: {details}. "
            "Add model=auto to take the architecture from the weights."
            + " To add rows to the vocabulary, set model.extend_vocabulary=true."
            * (is_larger and contradictions == ["vocab_size"])
        )
    for key in changed.keys() - {"pad_token_id"}:
        log.warning(
            f"Using model.{key} ({changed[key]}) from the config, not that of the weights ({getattr(stored, key)}). "
            "model=auto keeps the weights' own."
        )
    return dataclasses.replace(stored, **changed)


def missing_shape_keys(config: ArchitectureConfig) -> list[str]:
    """What the config lacks to describe a model without any weights."""
    return [f"model.{key}" for key in _SHAPE_KEYS[:5] if getattr(config, key) is None]


def _from_scratch(config: ArchitectureConfig, given: dict) -> Architecture:
    if missing := missing_shape_keys(config):
        raise UserError(f"With initialization=null the shape must be given: set {', '.join(missing)}.")
    heads = given["num_attention_heads"]
    return Architecture(**{"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given)
