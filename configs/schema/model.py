"""Keys under `model`."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from horizonlm_base.limits import check_model_sizes
from configs.registry import DECODER, FAMILIES
from configs.schema.base import Harmless, Regex, Section
from configs.schema.rope import RopeConfig

Spec = list[str | list[str] | None]
Recompute = Literal["none", "mlp", "layer"]
Quantization = Literal["int8", "nf4"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class ShardingRule(Section):
    pattern: Regex
    """Searched for in a parameter's path, such as `layers/mlp/up_proj/kernel`."""
    spec: Spec
    """For each array axis: a mesh axis, a list of them, or `null`."""
    optional: bool = False
    """Allow the rule to match nothing."""


class ShardingConfig(Section):
    default: Spec = Field(default_factory=list)
    """The spec of parameters that no rule matches; `[]` replicates them."""
    rules: list[ShardingRule] = Field(default_factory=list)
    """The first rule that matches a parameter gives its spec."""


class ArchitectureConfig(Section):
    """The keys that `model=auto` clears. One that is null comes from `initialization`."""

    model_type: Literal[FAMILIES] | None = None  # type: ignore[valid-type]
    """The family."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding."""
    pad_token_id: int | None = None
    """Written to the export; negative for none. Training needs no pad token."""
    hidden_size: PositiveInt | None = None
    """Width of the residual stream."""
    intermediate_size: PositiveInt | None = None
    """Width of the MLP."""
    num_hidden_layers: PositiveInt | None = None
    """Number of layers."""
    num_attention_heads: PositiveInt | None = None
    """Query heads."""
    num_key_value_heads: PositiveInt | None = None
    """Key and value heads."""
    head_dim: PositiveInt | None = None
    """Width of a head."""
    max_position_embeddings: PositiveInt | None = None
    """The longest sequence that the model is meant for."""
    rope: RopeConfig | None = None
    """Rotary position embedding. A key that is left out is that of `initialization`; its default is for training
    from scratch."""
    rms_norm_eps: PositiveFloat | None = None
    """Added to the mean square in each norm."""
    tie_word_embeddings: bool | None = None
    """Use the embedding as the output head."""
    sliding_window: PositiveInt | None = None
    """In a family with a window, how many tokens each sees, itself included."""
    options: dict[str, Any] | None = None
    """The keys that only this family has, such as `layer_types`, named as in its `config.json`."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        check_model_sizes((self.options or {}) | dict(self))
        return self


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of the adapters. Setting any `model.lora` key turns LoRA on."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by its alpha over its rank."""
    modules: list[Projection] = Field(default_factory=lambda: list(get_args(Projection)), min_length=1)
    """The projections that get an adapter in every layer."""
    ranks: dict[Projection, PositiveInt] = Field(default_factory=dict)
    """Other ranks for single projections, such as `{q_proj: 32}`."""
    alphas: dict[Projection, PositiveFloat] = Field(default_factory=dict)
    """Other alphas for single projections."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of an adapter's inputs that is dropped, in training only."""
    also_train: list[Regex] = Field(default_factory=list)
    """Patterns of the base's parameters that are trained beside the adapters."""

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        check_model_sizes({"rank": max((self.rank, *self.ranks.values()))})
        if unused := sorted((self.ranks.keys() | self.alphas.keys()) - set(self.modules)):
            raise ValueError(f"{unused[0]} has a rank or an alpha and is not in model.lora.modules; add it there")
        return self


class ModelConfig(ArchitectureConfig):
    target: Literal[DECODER] = Field(default=DECODER, alias="_target_")  # type: ignore[valid-type]
    """The decoder."""
    extend_vocabulary: bool = False
    """Add rows to the weights, up to `model.vocab_size` or else the tokenizer's size. They start as the mean row."""
    lora: LoraConfig | None = None
    """Train low-rank adapters on a frozen base."""
    quantize: Quantization | None = None
    """Hold the projections of that frozen base in 8 or 4 bits."""
    sharding: Harmless[ShardingConfig] = ShardingConfig()
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of the arithmetic. `auto` is bfloat16, or float32 on a CPU without instructions for that; a resumed run
    keeps its own. Norms, softmax, loss sums and trainable masters are always float32."""
    gradient_checkpointing: Harmless[bool] = True
    """Allow activations to be recomputed where they would not fit."""
    recompute: Harmless[Literal["auto"] | Recompute] = "auto"
    """What the backward pass computes again: no matrix product, the MLP's, or the whole layer."""
    attention_backend: Harmless[Literal["auto", "splash", "cudnn", "blockwise", "plain"]] = "auto"
    """`auto` takes `splash` on a TPU, `cudnn` on a GPU and `blockwise` elsewhere."""

    @model_validator(mode="after")
    def _check_recompute(self) -> Self:
        if not self.gradient_checkpointing and self.recompute not in ("auto", "none"):
            raise ValueError(f"recompute={self.recompute} needs model.gradient_checkpointing=true")
        return self

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.quantize and self.lora is None:
            raise ValueError("quantised weights cannot be trained, so model.quantize needs LoRA; set model.lora.rank")
        return self
