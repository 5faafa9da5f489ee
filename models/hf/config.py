"""Converting between `config.json` and an `Architecture`, in the layouts of transformers 4 and 5."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.limits import check_model_sizes, parse_json, read_file
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig, RopeConfig
from configs.schema.model import SCALING_KEYS
from models.architecture import Architecture, resolve_architecture
from models.families import Config, Family, family_named
from models.rope import yarn_amplitude

# The decoder supports only one value of each of these keys.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "use_sliding_window": False,
    "use_mrope": False,
    "partial_rotary_factor": 1.0,
}
_SAME_NAME = [key for key in ArchitectureConfig.model_fields if key not in ("rope", "options")]
_ONE_LABEL = {"num_labels": 1, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
TEXT_CONFIG, VISION_CONFIG = "text_config", "vision_config"
"""The keys under which a vision-language model's config has those of its text model and of its tower."""
_DEFAULT_TEXT_TYPES = {"mistral3": "mistral", "idefics3": "llama"}
_HF_NAMES = {"original_context_len": "original_max_position_embeddings"}
_ROTARY_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "per_layer_config")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_json(read_file(path), path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or download the file again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or download the file again.")
    return content


def architecture_from_hf(config: Config, origin: str) -> Architecture:
    """Reads a config, and refuses what the decoder cannot compute. A vision-language model gives its text model."""
    if text_type := _text_type(config):
        config = _text_model(config, text_type, origin)
    if (name := config.get("model_type") or FAMILIES[0]) not in FAMILIES:
        raise UserError(f"{origin} has model_type={name!r}. HorizonLM trains {', '.join(FAMILIES)}.")
    family, incomplete = family_named(name), f"The config.json of {origin} is not a complete {name.capitalize()} config"
    try:
        check_model_sizes(config)  # This comes first, since a family may build a list of its layers.
        config = family.read_config({**family.defaults, **config})
        rope = _read_rope(config)
        config |= _rope_section(config)
    except ValueError as error:
        raise UserError(f"HorizonLM's decoder does not support {origin}: {error}.") from error
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{incomplete}: {error}") from error
    has_reward_head = config.get("architectures") == [family.reward_class]
    if has_reward_head and (labels := _count_labels(config)) != 1:
        raise UserError(f"{origin} is a classifier with {labels} labels. Take a reward model, which has one.")
    options = {key: config[key] for key in _option_keys(family) if key in config}
    fixed = _fixed(family) | {
        "architectures": [family.reward_class if has_reward_head else family.class_name],
        "layer_types": _layer_types(config),
    }
    for key, supported in (fixed if family.has_window else fixed | {"sliding_window": None}).items():
        if key not in options and (value := config.get(key)) not in (supported, None):
            raise UserError(f"{origin} has {key}={value!r}, which HorizonLM's decoder does not support.")
    try:
        values = {key: config.get(key) for key in _SAME_NAME} | {"rope": rope, "options": options}
        architecture = resolve_architecture(ArchitectureConfig.model_validate(values))
        return dataclasses.replace(architecture, has_reward_head=has_reward_head)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(
            f"The config.json of {origin} has a wrong {key or 'value'}: {first['msg']}. Correct it."
        ) from error
    except UserError as error:
        raise UserError(f"{incomplete}: {error}") from error


def architecture_to_hf(architecture: Architecture) -> Config:
    family, fixed = architecture.family, _fixed(architecture.family)
    return family.write_config(
        {"architectures": [family.reward_class if architecture.has_reward_head else family.class_name]}
        | (_ONE_LABEL if architecture.has_reward_head else {})
        | {key: fixed[key] for key in ("hidden_act", "attention_dropout")}
        | dict(family.fixed)
        | {key: getattr(architecture, key) for key in _SAME_NAME}
        | {"pad_token_id": architecture.pad_token_id if architecture.pad_token_id >= 0 else None}
        | (architecture.options.model_dump(mode="json", exclude_none=True) if architecture.options else {})
        | _write_rope(architecture.rope)
    )


def with_text_model(whole: Config, text: Config) -> Config:
    """Returns a vision-language model's config with `text` as the config of its text model."""
    replaced = {*_ROTARY_KEYS, *_option_keys(family_named(text["model_type"]))}
    kept = {key: value for key, value in whole.get(TEXT_CONFIG, {}).items() if key not in replaced}
    own = {key: value for key, value in text.items() if key != "architectures"}
    # These count for the whole model. transformers 5 prefers `dtype` to `torch_dtype`.
    outer = {key: text[key] for key in ("tie_word_embeddings", "eos_token_id") if text.get(key) is not None}
    types = dict.fromkeys(("dtype", "torch_dtype"), text["torch_dtype"])
    return whole | outer | types | {TEXT_CONFIG: kept | own | types}


def _text_type(config: Config) -> str | None:
    """Returns the `model_type` of a vision-language model's text model. Some may have any of several."""
    if (name := str(config.get("model_type"))) in _DEFAULT_TEXT_TYPES and isinstance(config.get(TEXT_CONFIG), dict):
        return config[TEXT_CONFIG].get("model_type") or _DEFAULT_TEXT_TYPES[name]
    return f"{name}_text" if f"{name}_text" in FAMILIES else None


def _text_model(whole: Config, model_type: str, origin: str) -> Config:
    if any(not name.endswith(("ForConditionalGeneration", "ForCausalLM")) for name in whole.get("architectures") or ()):
        raise UserError(f"{origin} is a {whole['architectures'][0]}. Take the model that generates text.")
    outer = {"tie_word_embeddings": whole["tie_word_embeddings"]} if "tie_word_embeddings" in whole else {}
    return (whole.get(TEXT_CONFIG) or {}) | outer | {"model_type": model_type, "architectures": None}


def _option_keys(family: Family) -> list[str]:
    return list(family.options.model_fields) if family.options else []


def _fixed(family: Family) -> Config:
    return _FIXED | {"hidden_act": family.fixed.get("hidden_activation", _FIXED["hidden_act"])} | dict(family.fixed)


def _count_labels(config: dict[str, Any]) -> int:
    """transformers assumes two labels where the config does not say."""
    return config.get("num_labels") or len(config.get("id2label") or ()) or 2


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Returns the only `layer_types` that a family without that option supports: all layers alike."""
    kind = "sliding_attention" if config.get("sliding_window") else "full_attention"
    return [kind] * len(config.get("layer_types") or [])


def _rope_section(config: Config) -> Config:
    older, newer = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if older and newer and (_type_of(older), older.get("factor")) != (_type_of(newer), newer.get("factor")):
        raise ValueError("rope_scaling contradicts rope_parameters; put the scaling into the second alone")
    return newer or older


def _read_rope(config: Config) -> dict[str, Any]:
    """Returns the keys of a `RopeConfig`."""
    rope, longest = _rope_section(config), config.get("max_position_embeddings", 2048)
    theta = {"theta": rope.get("rope_theta", config.get("rope_theta", 10000.0))}
    if (kind := _type_of(rope)) == "default":
        return theta
    if kind not in SCALING_KEYS:
        raise ValueError(f"it uses {kind!r} rotary scaling, and there are only {', '.join(SCALING_KEYS)}")
    if kind == "llama3":
        return theta | {key: rope[_HF_NAMES.get(key, key)] for key in SCALING_KEYS[kind]}
    given: dict[str, Any] = {key: rope.get(_HF_NAMES.get(key, key)) for key in SCALING_KEYS[kind]}
    if "original_context_len" in given:
        given["original_context_len"] = original = given["original_context_len"] or longest
        given["factor"] = given["factor"] or longest / original
    if kind == "yarn" and given["attention_factor"] is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_amplitude(given["factor"], rope[key]) for key in ("mscale", "mscale_all_dim"))
        given["attention_factor"] = above / below
    return theta | {"type": kind} | {key: value for key, value in given.items() if value is not None}


def _write_rope(rope: RopeConfig) -> Config:
    """Uses the layout of transformers 4, which 5 reads too, while 4 would silently ignore `rope_parameters`."""
    own = {_HF_NAMES.get(key, key): getattr(rope, key) for key in SCALING_KEYS[rope.type]}
    own["truncate"] = None if rope.truncate else False  # Older readers refuse the key.
    given = {key: list(value) if isinstance(value, tuple) else value for key, value in own.items() if value is not None}
    return {"rope_theta": rope.theta, "rope_scaling": rope.factor and {"rope_type": rope.type} | given}


def _type_of(rope: Config) -> str:
    return rope.get("rope_type", rope.get("type")) or "default"
