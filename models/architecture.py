"""A decoder's shape, and the parameters that follow from it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ValidationError

from configs.errors import UserError, log
from configs.schema import ArchitectureConfig, Family, LoraConfig, ModelConfig, RopeConfig

EMBEDDING = "embed_tokens/embedding"
HEAD = "lm_head/kernel"
VOCABULARY_AXES = {EMBEDDING: 0, HEAD: 1}
LORA_A, LORA_B = "lora_a", "lora_b"
_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def is_stacked(path: str) -> bool:
    """Whether axis 0 of this parameter runs over the layers."""
    return path.startswith("layers/")


def is_adapter(path: str) -> bool:
    return path.endswith((LORA_A, LORA_B))


def inner_axis(path: str) -> int | None:
    """The axis of a layer's parameter, from the end, that runs over the heads or the MLP's features."""
    *_, module, leaf = path.split("/")
    if module in ("o_proj", "down_proj"):
        return None if leaf == LORA_B else -2
    return -1 if module.endswith("_proj") and leaf != LORA_A else None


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
    model_type: Family = "llama"
    sliding_window: int | None = None
    adapters: tuple[Adapter, ...] = ()

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError("model.num_attention_heads must be a multiple of model.num_key_value_heads.")
        if self.head_dim % 2:
            raise UserError("model.head_dim must be even, since rotary embedding turns its halves in pairs.")
        if self.sliding_window and self.model_type != "mistral":
            raise UserError(f"model.sliding_window is for Mistral, and this is {self.model_type}. Leave it out.")

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2"

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type == "qwen3"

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
        return EMBEDDING if self.tie_word_embeddings else HEAD

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        layers, hidden, inner = self.num_hidden_layers, self.hidden_size, self.intermediate_size
        query, key_value = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            EMBEDDING: (self.vocab_size, hidden),
            "layers/input_layernorm/scale": (layers, hidden),
            "layers/self_attn/q_proj/kernel": (layers, hidden, query),
            "layers/self_attn/k_proj/kernel": (layers, hidden, key_value),
            "layers/self_attn/v_proj/kernel": (layers, hidden, key_value),
            "layers/self_attn/o_proj/kernel": (layers, query, hidden),
            "layers/post_attention_layernorm/scale": (layers, hidden),
            "layers/mlp/gate_proj/kernel": (layers, hidden, inner),
            "layers/mlp/up_proj/kernel": (layers, hidden, inner),
            "layers/mlp/down_proj/kernel": (layers, inner, hidden),
            "norm/scale": (hidden,),
        }
        if self.has_qkv_bias:
            widths = {"q": query, "k": key_value, "v": key_value}
            shapes |= {f"layers/self_attn/{name}_proj/bias": (layers, width) for name, width in widths.items()}
        if self.has_qk_norm:
            shapes |= {f"layers/self_attn/{name}_norm/scale": (layers, self.head_dim) for name in "qk"}
        for adapter in self.adapters:
            module = next(path for path in shapes if path.endswith(f"/{adapter.module}/kernel")).removesuffix("kernel")
            _, inputs, outputs = shapes[f"{module}kernel"]
            shapes[module + LORA_A], shapes[module + LORA_B] = (
                (layers, inputs, adapter.rank),
                (layers, adapter.rank, outputs),
            )
        return shapes if self.tie_word_embeddings else shapes | {HEAD: (hidden, self.vocab_size)}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))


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
