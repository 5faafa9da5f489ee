"""The keys under `model`: the architecture, LoRA, sharding rules, and how the model is computed."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_serializer, model_validator

from horizonlm_base.limits import check_model_sizes
from configs.registry import DECODER, FAMILIES
from configs.schema.base import Harmless, Regex, Section

Spec = list[str | list[str] | None]
Recompute = Literal["none", "mlp", "layer"]
Quantization = Literal["int8", "nf4", "mxfp4"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SCALING_KEYS = {
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", "original_context_len"),
    "linear": ("factor",),
    "yarn": ("factor", "original_context_len", "beta_fast", "beta_slow", "attention_factor", "truncate"),
    "longrope": ("factor", "original_context_len", "short_factor", "long_factor", "attention_factor"),
}
"""Each type of RoPE scaling reads these keys."""


class RopeConfig(Section):
    theta: PositiveFloat = 10000.0
    """The base of the rotary frequencies."""
    factor: PositiveFloat | None = None
    """Scaling stretches the context by this factor. `null` turns scaling off."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`, wavelengths under `original_context_len` / this are not scaled."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`, wavelengths over `original_context_len` / this are fully scaled."""
    original_context_len: PositiveInt = 8192
    """The context length before scaling. If you turn `yarn` on, the default is the weights' own."""
    type: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    """The method of scaling."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`, frequencies with more rotations than this in the original context are not scaled."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn`, frequencies with fewer rotations than this are fully scaled."""
    truncate: bool = True
    """For `yarn`, those two bounds are rounded outwards to whole pairs of features."""
    attention_factor: PositiveFloat | None = None
    """For `yarn` and `longrope`, queries and keys are multiplied by this. By default it follows from `factor`."""
    short_factor: tuple[PositiveFloat, ...] | None = None
    """For `longrope`, these divide the frequencies in an example of up to `original_context_len` tokens."""
    long_factor: tuple[PositiveFloat, ...] | None = None
    """For `longrope`, these divide the frequencies in a longer example."""

    @model_validator(mode="after")
    def _check_frequency_bounds(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be larger than low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self

    @model_serializer
    def _only_the_given_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}

    def over(self, base: "RopeConfig") -> "RopeConfig":
        """Return a config with the keys that were given here, and all others from `base`."""
        return RopeConfig(**dict(base) | self.model_dump())

    @property
    def long_from(self) -> int | None:
        """Return the position from which LongRoPE uses the long factors for a whole example, or `None` without it."""
        return self.original_context_len if self.type == "longrope" else None


class ShardingRule(Section):
    pattern: Regex
    """The rule applies where this regex is found in a parameter's path, such as `layers/mlp/up_proj/kernel`."""
    spec: Spec
    """Each axis of the array is split over a mesh axis or a list of them, or with `null` not at all."""
    optional: bool = False
    """Allow the rule to match nothing."""


class ShardingConfig(Section):
    default: Spec = Field(default_factory=list)
    """Parameters that no rule matches get this spec. `[]` replicates them."""
    rules: list[ShardingRule] = Field(default_factory=list)
    """The first rule that matches a parameter gives its spec."""


class ArchitectureConfig(Section):
    """The model's shape, which `model=auto` clears. A key that is null comes from `initialization`."""

    model_type: Literal[FAMILIES] | None = None  # type: ignore[valid-type]
    """The model's family."""
    vocab_size: PositiveInt | None = None
    """The number of rows in the embedding."""
    pad_token_id: int | None = None
    """This is only written to exports, since training needs no pad token. A negative id means none."""
    hidden_size: PositiveInt | None = None
    """The width of the residual stream."""
    intermediate_size: PositiveInt | None = None
    """The width of the MLP."""
    num_hidden_layers: PositiveInt | None = None
    """The number of layers."""
    num_attention_heads: PositiveInt | None = None
    """The number of query heads."""
    num_key_value_heads: PositiveInt | None = None
    """The number of key and value heads."""
    head_dim: PositiveInt | None = None
    """The width of a head."""
    max_position_embeddings: PositiveInt | None = None
    """The longest sequence that the model is meant for."""
    rope: RopeConfig | None = None
    """These keys set the rotary position embedding. One that you leave out comes from `initialization`, so their
    defaults apply only from scratch."""
    rms_norm_eps: PositiveFloat | None = None
    """Each RMS norm adds this to the mean square."""
    tie_word_embeddings: bool | None = None
    """Use the embedding as the output head."""
    sliding_window: PositiveInt | None = None
    """In a family with a sliding window, a token attends to this many tokens, itself included."""
    options: dict[str, Any] | None = None
    """This holds the keys that only one family has, such as `layer_types`, named as in its `config.json`."""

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
    """These projections get an adapter in every layer."""
    ranks: dict[Projection, PositiveInt] = Field(default_factory=dict)
    """Give single projections another rank, as in `{q_proj: 32}`."""
    alphas: dict[Projection, PositiveFloat] = Field(default_factory=dict)
    """Give single projections another alpha."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """In training, drop this share of an adapter's inputs."""
    dora: bool = False
    """Also train the length of each output's weights, apart from their direction (DoRA)."""
    also_train: list[Regex] = Field(default_factory=list)
    """Beside the adapters, train the base model's parameters that match these patterns."""

    @model_validator(mode="after")
    def _check_modules(self) -> Self:
        check_model_sizes({"rank": max((self.rank, *self.ranks.values()))})
        if unused := sorted((self.ranks.keys() | self.alphas.keys()) - set(self.modules)):
            raise ValueError(f"{unused[0]} has a rank or an alpha and is not in model.lora.modules; add it there")
        return self


class ModelConfig(ArchitectureConfig):
    target: Literal[DECODER] = Field(default=DECODER, alias="_target_")  # type: ignore[valid-type]
    """The model's class, which is the same for every family."""
    extend_vocabulary: bool = False
    """Add rows to the weights, up to `model.vocab_size` or else the tokenizer's size. They start as the mean row."""
    lora: LoraConfig | None = None
    """Train low-rank adapters on a frozen base model."""
    quantize: Quantization | None = None
    """With LoRA, hold the frozen base model's projections in 8 or 4 bits. `mxfp4` applies to the experts
    alone, and keeps those of gpt-oss exactly."""
    images: Harmless[Literal["auto"] | bool] = "auto"
    """Load the model's vision tower. `auto` does so if it finds an image among 2,000 of the data's rows."""
    train_vision: Literal["none", "projector", "all"] = "none"
    """Train the projector too, or both it and the vision tower. They are trained whole, also beside LoRA."""
    sharding: Harmless[ShardingConfig] = ShardingConfig()
    compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Compute in this type. `auto` is bfloat16, or float32 on a CPU or GPU without units for that, and a resumed run
    keeps its own. Norms, softmax, loss sums and the master copies of trained weights are always float32."""
    fp8: bool = False
    """In training, the layers' projections multiply in scaled float8, in both passes. Masters, logits, attention,
    adapters and routed experts stay as they are. It needs an NVIDIA GPU from Ada on, or a CPU, which emulates it."""
    gradient_checkpointing: Harmless[bool] = True
    """Allow activations to be recomputed where they would not fit."""
    recompute: Harmless[Literal["auto"] | Recompute] = "auto"
    """The backward pass recomputes no matrix product, those of the MLP, or the whole layer."""
    attention_backend: Harmless[Literal["auto", "splash", "cudnn", "block_sparse", "blockwise", "plain"]] = "auto"
    """`auto` takes `splash` on a TPU, `cudnn` or `block_sparse` on a GPU that they suit, and else `blockwise`."""
    expert_backend: Harmless[Literal["auto", "mosaic", "megablox", "loop"]] = "auto"
    """`auto` computes experts as grouped products where that is faster: `mosaic` on Hopper, or `megablox` on a TPU."""

    @model_validator(mode="after")
    def _check_recompute(self) -> Self:
        if not self.gradient_checkpointing and self.recompute not in ("auto", "none"):
            raise ValueError(f"recompute={self.recompute} needs model.gradient_checkpointing=true")
        return self

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        if self.images is False and self.train_vision != "none":
            raise ValueError("model.train_vision has no effect with model.images=false; leave one of them out")
        return self

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.quantize and self.lora is None:
            raise ValueError("quantised weights cannot be trained, so model.quantize needs LoRA; set model.lora.rank")
        return self
