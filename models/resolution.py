"""From a config's keys, and the weights that it starts from, to an `Architecture`."""

import dataclasses
from typing import Any

from pydantic import ValidationError

from horizonlm_base.errors import UserError, log, suggest
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig, ModelConfig, RopeConfig
from configs.schema.rope import SCALING_KEYS
from models.architecture import Architecture
from models.families import family_named

_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def resolve_architecture(config: ArchitectureConfig, stored: Architecture | None = None) -> Architecture:
    """The config's keys, completed from the `stored` weights' architecture if there is one."""
    given = {key: value for key in ArchitectureConfig.model_fields if (value := getattr(config, key)) is not None}
    given["rope"] = rope = _rope(config.rope or RopeConfig(), stored)
    if stored is None:
        return _from_scratch(config, given)
    given["options"] = _options(config.options or {}, stored.model_type, stored.options)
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


def missing_shape_keys(config: ArchitectureConfig) -> list[str]:
    """What the config lacks to describe a model without any weights."""
    return [f"model.{key}" for key in _SHAPE_KEYS[:5] if getattr(config, key) is None]


def _from_scratch(config: ArchitectureConfig, given: dict) -> Architecture:
    if missing := missing_shape_keys(config):
        raise UserError(f"With initialization=null the shape must be given: set {', '.join(missing)}.")
    heads = given["num_attention_heads"]
    given["options"] = _options(config.options or {}, config.model_type or FAMILIES[0])
    return Architecture(**{"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads} | given)


def _rope(given: RopeConfig, stored: Architecture | None) -> RopeConfig:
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


def _options(given: dict[str, Any], model_type: str, stored: Any = None) -> Any:
    schema = family_named(model_type).options
    known = list(schema.model_fields) if schema else []
    for key in given.keys() - known:
        raise UserError(f"A {model_type} model has no model.options.{key}.{suggest(key, known) or ' Leave it out.'}")
    try:
        return schema and schema.model_validate(dict(stored or ()) | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"model.options.{first['loc'][0]} is not valid: {first['msg']}.") from error
