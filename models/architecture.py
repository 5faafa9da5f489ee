"""`Architecture`: a model's hyperparameters, layers and table of parameters, and how a config resolves into one."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError

from horizonlm_base.errors import UserError, log, suggest
from horizonlm_base.limits import MOST_EXPERTS, check_model_sizes
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig, LoraConfig, ModelConfig, RopeConfig
from configs.schema.model import SCALING_KEYS, Quantization
from models.families import Family, family_named
from models.layers.attention import AttentionSpec
from models.layers.experts import ExpertsSpec
from models.layers.layer import LayerInputSpec, LayerKind
from models.parameters import (
    EMBEDDING,
    HEAD,
    LORA_A,
    LORA_B,
    MAGNITUDE,
    REWARD_HEAD,
    Adapter,
    ParameterSpec,
    Table,
    norm,
    prefixed,
)
from models.quantization import quantized_table
from models.vision.tower import Tower

T = TypeVar("T")
_REQUIRED_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPE_KEYS = (*_REQUIRED_KEYS, "num_key_value_heads", "head_dim")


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
    has_reward_head: bool = False
    """Whether the head gives one score for each token, in place of logits."""
    options: Any = None
    """The config keys that only this family has, as an instance of `Family.options`."""
    adapter_dropout: float = 0.0
    quantization: Quantization | None = None
    also_trained: tuple[str, ...] = ()
    """The patterns of the base's parameters that are trained beside the adapters."""
    tower: Tower | None = None
    """Only the architecture of a model that is about to read images has its vision tower."""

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
        """The values of the `ArchitectureConfig` that describes this model."""
        options = self.options and self.options.model_dump(mode="json")
        return {key: getattr(self, key) for key in ArchitectureConfig.model_fields} | {"options": options}

    @functools.cached_property
    def layers(self) -> tuple[LayerKind, ...]:
        return tuple(self.family.layers(self))

    def blocks(self, spec_type: type[T]) -> dict[int, T]:
        """Returns the mixers or the feed-forward blocks of one type, by the index of their layer."""
        blocks = ((index, block) for index, kind in enumerate(self.layers) for block in (kind.mixer, kind.mlp))
        return {index: block for index, block in blocks if isinstance(block, spec_type)}

    @property
    def attentions(self) -> list[AttentionSpec]:
        return list(self.blocks(AttentionSpec).values())

    @property
    def windows(self) -> Counter[int | None]:
        """For each sliding window, the total query width of the layers that have it."""
        return sum((Counter({spec.window: spec.heads * spec.head_dim}) for spec in self.attentions), Counter())

    def sees_whole_images(self, window: int | None) -> bool:
        """Tells whether, in the layers with this window, an image's tokens also attend to its later ones."""
        return self.tower is not None and self.tower.sees_whole_image(window)

    @property
    def context_length(self) -> int:
        """The usable length. Published configs often enable YaRN without raising `max_position_embeddings`."""
        stretched = self.rope.original_context_len * (self.rope.factor or 0) * (self.rope.type == "yarn")
        return max(self.max_position_embeddings, round(stretched))

    def rows_needed(self, vocabulary: Mapping[str, int]) -> int:
        """Returns how many embedding rows a tokenizer with this vocabulary needs."""
        return 1 + max(number for token, number in vocabulary.items() if token not in self.family.unembedded_tokens)

    @property
    def expert_layers(self) -> dict[int, ExpertsSpec]:
        return self.blocks(ExpertsSpec)

    @property
    def experts(self) -> ExpertsSpec | None:
        """The model's experts, which are alike in all layers that have any."""
        return next(iter(self.expert_layers.values()), None)

    @property
    def layer_input(self) -> LayerInputSpec | None:
        return self.layers[0].layer_input

    def adapter(self, module: str) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.module == module), None)

    def adapter_of(self, kernel: str) -> Adapter | None:
        """Returns the adapter of the projection whose kernel has this path, if it has one."""
        module = kernel.removesuffix("/kernel")
        return self.adapter(module.rpartition("/")[2]) if f"{module}/{LORA_A}" in self.parameters else None

    def with_adapters(self, lora: LoraConfig | None) -> "Architecture":
        if lora is None:
            return dataclasses.replace(self, adapters=(), adapter_dropout=0.0, also_trained=())
        dora = MAGNITUDE if lora.dora else None
        adapters = (
            Adapter(module, lora.ranks.get(module, lora.rank), lora.alphas.get(module, lora.alpha), dora)
            for module in dict.fromkeys(lora.modules)
        )
        return dataclasses.replace(
            self, adapters=tuple(adapters), adapter_dropout=lora.dropout, also_trained=tuple(lora.also_train)
        )

    @property
    def magnitudes(self) -> list[str]:
        """The paths of DoRA's magnitudes."""
        return [path for path in self.parameters if path.endswith(f"/{MAGNITUDE}")]

    @functools.cached_property
    def unquantized(self) -> "Architecture":
        """The same model with plain kernels. Parameter counts and users' patterns refer to this form."""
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
        """The spec of every parameter, by path. Checkpoints and users' patterns depend on these paths."""
        return self.decoder_parameters | self.vision_parameters

    @functools.cached_property
    def vision_parameters(self) -> Table:
        return self.tower.parameters(self.hidden_size) if self.tower else {}

    @functools.cached_property
    def decoder_parameters(self) -> Table:
        hidden, is_centred = self.hidden_size, self.family.has_centred_norms
        table = {EMBEDDING: ParameterSpec.of("embedding", "normal", vocabulary=self.vocab_size, hidden=hidden)}
        if self.layer_input:
            table |= self.layer_input.model_parameters(hidden, self.num_hidden_layers)
        by_kind = {kind: prefixed("layers", kind.parameters(hidden, is_centred)) for kind in self.layers}
        for path, spec in {path: spec for own in by_kind.values() for path, spec in own.items()}.items():
            table[path] = spec.stacked(tuple(n for n, kind in enumerate(self.layers) if path in by_kind[kind]))
        # Biases and the heads' norms come last, as in the fingerprints that released runs took of their weights.
        late = {path: table.pop(path) for path, s in list(table.items()) if s.role == "bias" or "head_dim" in s.axes}
        table |= norm("norm", is_centred, hidden=hidden) | late
        for adapter in self.adapters:
            for path in [path for path in table if path.endswith(f"/{adapter.module}/kernel")]:
                table |= prefixed(path.removesuffix("/kernel"), _adapter_parameters(table[path], adapter))
        if self.has_reward_head:
            table[REWARD_HEAD] = ParameterSpec.of("head", "normal", hidden=hidden, reward=1)
        elif not self.tie_word_embeddings:
            table[HEAD] = ParameterSpec.of("head", "normal", hidden=hidden, vocabulary=self.vocab_size)
        return quantized_table(table, self.quantization) if self.quantization else table

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: spec.shape for path, spec in self.parameters.items()}

    @property
    def stacks(self) -> dict[str, tuple[int, ...]]:
        """For each parameter that is stacked along axis 0, the layers that it holds."""
        return {path: spec.layers for path, spec in self.parameters.items() if spec.is_stacked}

    @property
    def embeddings(self) -> list[str]:
        return [path for path, spec in self.parameters.items() if spec.role == "embedding"]

    @property
    def input_paths(self) -> list[str]:
        """The paths of the parameters that are used before the first layer."""
        others = self.layer_input.model_parameters(self.hidden_size, self.num_hidden_layers) if self.layer_input else ()
        return [EMBEDDING, *others]

    @property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.unquantized.parameters.values())


def _adapter_parameters(kernel: ParameterSpec, adapter: Adapter) -> Table:
    (*leading, inputs, outputs), (*outer, from_axis, to_axis), rank = kernel.shape, kernel.axes, adapter.rank
    table = {
        LORA_A: ParameterSpec(
            (*leading, inputs, rank), (*outer, from_axis, "rank"), "adapter", "fan_in", kernel.layers
        ),
        LORA_B: ParameterSpec((*leading, rank, outputs), (*outer, "rank", to_axis), "adapter", "zeros", kernel.layers),
    }
    if adapter.dora:
        table[adapter.dora] = ParameterSpec(
            (*leading, outputs), (*outer, to_axis), "magnitude", "zeros", kernel.layers, dtype="float32"
        )
    return table


def resolve_architecture(config: ArchitectureConfig, stored: Architecture | None = None) -> Architecture:
    """Takes each key that the config leaves out from `stored`, and refuses keys that contradict its weights."""
    given = {key: value for key in ArchitectureConfig.model_fields if (value := getattr(config, key)) is not None}
    given["rope"] = rope = _resolve_rope(config.rope or RopeConfig(), stored)
    if stored is None:
        return _from_scratch(config, given)
    given["options"] = _resolve_options(config.options or {}, stored.model_type, stored.options)
    if rope.type in ("yarn", "linear") and (rope.type, rope.factor) != (stored.rope.type, stored.rope.factor):
        unscaled = rope.original_context_len if rope.type == "yarn" else _unscaled_context(stored)
        given.setdefault("max_position_embeddings", round(unscaled * (rope.factor or 1)))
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
    if dataclasses.replace(stored, options=given["options"]).parameters != stored.parameters:
        raise UserError("model.options gives other parameters than the weights of `initialization` have. Leave it out.")
    for key in changed.keys() - {"pad_token_id"}:
        log.warning(
            f"Using model.{key} ({changed[key]}) from the config, not that of the weights ({getattr(stored, key)}). "
            "model=auto keeps the weights' own."
        )
    return dataclasses.replace(stored, **changed)


def checkpoint_architecture(section: Mapping[str, Any], has_reward_head: bool) -> Architecture:
    """Builds the model that a checkpoint's `config["model"]` describes, with its adapters and its quantisation."""
    config = ArchitectureConfig.model_validate({key: section.get(key) for key in ArchitectureConfig.model_fields})
    if missing := missing_shape_keys(config):
        raise UserError(f'The config lacks {missing[0]}. It must be metadata["config"]["model"] of a checkpoint.')
    lora = LoraConfig.model_validate(section["lora"]) if section.get("lora") else None
    architecture = resolve_architecture(config).with_adapters(lora)
    return dataclasses.replace(architecture, quantization=section.get("quantize"), has_reward_head=has_reward_head)


def missing_shape_keys(config: ArchitectureConfig) -> list[str]:
    """Lists the keys that the config lacks to describe a model without any weights."""
    return [f"model.{key}" for key in _REQUIRED_KEYS if getattr(config, key) is None]


def _from_scratch(config: ArchitectureConfig, given: dict) -> Architecture:
    if missing := missing_shape_keys(config):
        raise UserError(f"With initialization=null the shape must be given: set {', '.join(missing)}.")
    heads = given["num_attention_heads"]
    given["options"] = _resolve_options(config.options or {}, config.model_type or FAMILIES[0])
    return Architecture(**{"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given)


def _resolve_rope(given: RopeConfig, stored: Architecture | None) -> RopeConfig:
    base = stored.rope if stored else RopeConfig()
    if "type" in given.model_fields_set and given.type != base.type:  # the other type's keys do not carry over
        context = {"original_context_len": _unscaled_context(stored)} if stored and given.type == "yarn" else {}
        base = RopeConfig.model_validate({"theta": base.theta, **context})
    try:
        rope = given.over(base)
    except ValidationError as error:
        raise UserError("model.rope.high_freq_factor must be larger than low_freq_factor. Set both.") from error
    for key in given.model_fields_set - {"theta", "type", *SCALING_KEYS[rope.type]}:
        if getattr(given, key) != getattr(RopeConfig(), key):
            raise UserError(f"model.rope.{key} has no effect with model.rope.type={rope.type}. Leave it out.")
    if rope.factor is None and rope.type != "llama3":
        if given.type != "llama3":
            raise UserError(f"model.rope.type={rope.type} needs model.rope.factor, how far it stretches the context.")
        return RopeConfig(theta=rope.theta).over(RopeConfig())
    return rope


def _unscaled_context(stored: Architecture) -> int:
    rope = stored.rope
    if rope.factor is None:
        return stored.max_position_embeddings
    return round(stored.max_position_embeddings / rope.factor) if rope.type == "linear" else rope.original_context_len


def _resolve_options(given: dict[str, Any], model_type: str, stored: Any = None) -> Any:
    schema = family_named(model_type).options
    known = list(schema.model_fields) if schema else []
    for key in given.keys() - known:
        raise UserError(f"A {model_type} model has no model.options.{key}.{suggest(key, known) or ' Leave it out.'}")
    try:
        return schema and schema.model_validate(dict(stored or ()) | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"model.options.{first['loc'][0]} is not valid: {first['msg']}.") from error
