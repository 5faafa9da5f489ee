"""A decoder's shape, and the parameters that follow from it."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from horizonlm_base.errors import UserError
from horizonlm_base.limits import MOST_EXPERTS, check_model_sizes
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig, LoraConfig, RopeConfig
from configs.schema.model import Quantization
from models.families import Family, family_named
from models.layers.attention import AttentionSpec
from models.layers.block import rms_norm
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerKind
from models.layers.layer_inputs import LayerInputSpec
from models.parameters import EMBEDDING, HEAD, LORA_A, LORA_B, REWARD_HEAD, ParameterSpec, Table, norm, under
from models.quantization import quantized_table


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
    options: Any = field(default=None, repr=False)
    """The family's own keys, if it has any."""
    adapter_dropout: float = field(default=0.0, repr=False)
    quantization: Quantization | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.options is None and self.family.options:
            object.__setattr__(self, "options", self.family.options())
        self._check_sizes()
        if self.sliding_window and not self.family.has_window:
            raise UserError(f"A {self.model_type} model has no model.sliding_window. Leave it out.")
        if self.has_reward_head and not self.family.reward_class:
            raise UserError(f"transformers has no reward model of type {self.model_type}. Take another family.")
        if self.rope.factor and self.rope.type not in self.family.rope_types:
            raise UserError(
                f"A {self.model_type} model has no {self.rope.type} rotary scaling. Set model.rope.type to "
                f"{' or '.join(self.family.rope_types)}."
            )
        if any(kind.mixer.heads % kind.mixer.kv_heads for kind in self.layers):
            raise UserError("model.num_attention_heads must be a multiple of model.num_key_value_heads.")

    def _check_sizes(self) -> None:
        try:
            check_model_sizes(vars(self) | dict(self.options or ()))
            if (experts := sum(spec.count for spec in self.expert_layers.values())) > MOST_EXPERTS:
                raise ValueError(f"its layers have {experts:,} experts in all, and the limit is {MOST_EXPERTS:,}")
        except ValueError as error:
            raise UserError(f"The model is too large: {error}. Correct its config.json, or the key.") from error

    @property
    def family(self) -> Family:
        return family_named(self.model_type)

    @property
    def keys(self) -> dict[str, Any]:
        """The values of an `ArchitectureConfig` that gives it."""
        options = self.options and self.options.model_dump(mode="json")
        return {key: getattr(self, key) for key in ArchitectureConfig.model_fields} | {"options": options}

    @functools.cached_property
    def layers(self) -> tuple[LayerKind, ...]:
        return tuple(self.family.layers(self))

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Of each layer that has softmax attention."""
        return [kind.mixer for kind in self.layers if isinstance(kind.mixer, AttentionSpec)]

    @property
    def windows(self) -> Counter[int | None]:
        """For each window, the features of the queries in all layers that have it."""
        return sum((Counter({spec.window: spec.heads * spec.head_dim}) for spec in self.attentions), Counter())

    @property
    def context_length(self) -> int:
        """Published configs often switch YaRN on and leave `max_position_embeddings` as it was."""
        stretched = self.rope.original_context_len * (self.rope.factor or 0) * (self.rope.type == "yarn")
        return max(self.max_position_embeddings, round(stretched))

    def rows_needed(self, vocabulary: Mapping[str, int]) -> int:
        """Of the embedding, for a tokenizer's vocabulary."""
        return 1 + max(number for token, number in vocabulary.items() if token not in self.family.unembedded_tokens)

    @property
    def expert_layers(self) -> dict[int, ExpertsSpec]:
        return {layer: kind.mlp for layer, kind in enumerate(self.layers) if isinstance(kind.mlp, ExpertsSpec)}

    @property
    def experts(self) -> ExpertsSpec | None:
        """All layers that have any have the same."""
        return next(iter(self.expert_layers.values()), None)

    @property
    def layer_input(self) -> LayerInputSpec | None:
        return self.layers[0].own_input

    def normalise(self, inputs: jax.Array, scale: jax.Array, axis: str | None = None) -> jax.Array:
        scale = 1 + scale.astype(jnp.float32) if self.family.has_centred_norms else scale
        return rms_norm(inputs, scale, self.rms_norm_eps, axis)

    def adapter(self, module: str) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.module == module), None)

    def adapter_of(self, kernel: str) -> Adapter | None:
        """By the path of a projection's kernel."""
        module = kernel.removesuffix("/kernel")
        return self.adapter(module.rpartition("/")[2]) if f"{module}/{LORA_A}" in self.parameters else None

    def with_adapters(self, lora: LoraConfig | None) -> "Architecture":
        if lora is None:
            return dataclasses.replace(self, adapters=(), adapter_dropout=0.0)
        adapters = (
            Adapter(module, lora.ranks.get(module, lora.rank), lora.alphas.get(module, lora.alpha))
            for module in dict.fromkeys(lora.modules)
        )
        return dataclasses.replace(self, adapters=tuple(adapters), adapter_dropout=lora.dropout)

    @functools.cached_property
    def unquantized(self) -> "Architecture":
        """Counts, and users' patterns and rules, are of its parameters."""
        return dataclasses.replace(self, quantization=None) if self.quantization else self

    @property
    def quantized_kernels(self) -> list[str]:
        return [path for path in self.unquantized.parameters if path not in self.parameters]

    @property
    def head_path(self) -> str:
        if self.has_reward_head:
            return REWARD_HEAD
        return EMBEDDING if self.tie_word_embeddings else HEAD

    @functools.cached_property
    def parameters(self) -> Table:
        """Checkpoints and users' patterns depend on the paths. A stack holds the layers that have its parameter."""
        hidden, is_centred = self.hidden_size, self.family.has_centred_norms
        table = {EMBEDDING: ParameterSpec.of("embedding", "normal", vocabulary=self.vocab_size, hidden=hidden)}
        if self.layer_input:
            table |= self.layer_input.model_parameters(hidden, self.num_hidden_layers)
        by_kind = {kind: under("layers", kind.parameters(hidden, is_centred)) for kind in self.layers}
        for path, spec in {path: spec for own in by_kind.values() for path, spec in own.items()}.items():
            table[path] = spec.stacked(tuple(n for n, kind in enumerate(self.layers) if path in by_kind[kind]))
        # Biases and the heads' norms come last, as in the fingerprints that released runs took of their weights.
        late = {path: table.pop(path) for path, s in list(table.items()) if s.role == "bias" or "head_dim" in s.axes}
        table |= norm("norm", is_centred, hidden=hidden) | late
        for adapter in self.adapters:
            for path in [path for path in table if path.endswith(f"/{adapter.module}/kernel")]:
                table |= under(path.removesuffix("/kernel"), _factors(table[path], adapter.rank))
        if self.has_reward_head:
            table[REWARD_HEAD] = ParameterSpec.of("head", "normal", hidden=hidden, reward=1)
        elif not self.tie_word_embeddings:
            table[HEAD] = ParameterSpec.of("head", "normal", hidden=hidden, vocabulary=self.vocab_size)
        return quantized_table(table, self.quantization) if self.quantization else table

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: spec.shape for path, spec in self.parameters.items()}

    @property
    def stacks(self) -> dict[str, tuple[int, ...]]:
        """The layers of each parameter whose axis 0 runs over layers."""
        return {path: spec.layers for path, spec in self.parameters.items() if spec.is_stacked}

    @property
    def embeddings(self) -> list[str]:
        return [path for path, spec in self.parameters.items() if spec.role == "embedding"]

    @property
    def input_paths(self) -> list[str]:
        """Of the parameters that come before the first layer."""
        others = self.layer_input.model_parameters(self.hidden_size, self.num_hidden_layers) if self.layer_input else ()
        return [EMBEDDING, *others]

    @property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.unquantized.parameters.values())


def _factors(kernel: ParameterSpec, rank: int) -> Table:
    (*leading, inputs, outputs), (*outer, from_axis, to_axis) = kernel.shape, kernel.axes
    return {
        LORA_A: ParameterSpec(
            (*leading, inputs, rank), (*outer, from_axis, "rank"), "adapter", "fan_in", kernel.layers
        ),
        LORA_B: ParameterSpec((*leading, rank, outputs), (*outer, "rank", to_axis), "adapter", "zeros", kernel.layers),
    }
