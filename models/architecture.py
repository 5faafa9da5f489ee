"""A decoder's shape, and the parameters that follow from it."""

import dataclasses
import math
from dataclasses import dataclass, field

from configs.errors import UserError, log
from configs.schema import ArchitectureConfig, RopeConfig

EMBEDDING = "embed_tokens/embedding"
HEAD = "lm_head/kernel"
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

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError("model.num_attention_heads must be a multiple of model.num_key_value_heads.")
        if self.head_dim % 2:
            raise UserError("model.head_dim must be even, since rotary embedding turns its halves in pairs.")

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
        return shapes if self.tie_word_embeddings else shapes | {HEAD: (hidden, self.vocab_size)}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))


def resolve_architecture(config: ArchitectureConfig, stored: Architecture | None = None) -> Architecture:
    """The config's keys, completed from the `stored` weights' architecture if there is one."""
    given = {key: value for key in ArchitectureConfig.model_fields if (value := getattr(config, key)) is not None}
    if stored is None:
        return _from_scratch(given)
    changed = {key: value for key, value in given.items() if value != getattr(stored, key)}
    # Untying copies the embedding, which is sound; tying would throw a trained head away.
    if contradictions := [key for key in changed if key in _SHAPE_KEYS or changed[key] is True]:
        details = "; ".join(f"model.{key} is {changed[key]}, not {getattr(stored, key)}" for key in contradictions)
        raise UserError(
            f"The config contradicts the weights of `initialization`: {details}. "
            "Add model=auto to take the architecture from the weights."
        )
    for key in changed.keys() - {"pad_token_id"}:
        log.warning(
            f"Using model.{key} ({changed[key]}) from the config, not that of the weights ({getattr(stored, key)}). "
            "model=auto keeps the weights' own."
        )
    return dataclasses.replace(stored, **changed)


def _from_scratch(given: dict) -> Architecture:
    if missing := [f"model.{key}" for key in _SHAPE_KEYS[:5] if key not in given]:
        raise UserError(f"With initialization=null the shape must be given: set {', '.join(missing)}.")
    heads = given["num_attention_heads"]
    return Architecture(**{"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given)
