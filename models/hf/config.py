"""`config.json` to an `Architecture` and back, in the layouts of transformers 4 and 5."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from horizonlm_base.errors import UserError, first_line
from configs.registry import FAMILIES
from configs.schema import ArchitectureConfig
from models.architecture import Architecture, resolve_architecture
from models.families import Family, family_named

# Options that the decoder has one way of doing.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "use_sliding_window": False,
    "use_mrope": False,
    "quantization_config": None,
    "partial_rotary_factor": 1.0,
}
_SAME_NAME = [key for key in ArchitectureConfig.model_fields if key != "rope"]
_ONE_LABEL = {"num_labels": 1, "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
_LLAMA3_KEYS = {
    "factor": "factor",
    "high_freq_factor": "high_freq_factor",
    "low_freq_factor": "low_freq_factor",
    "original_context_len": "original_max_position_embeddings",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or download the file again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or download the file again.")
    return content


def architecture_from_hf(config: dict[str, Any], origin: str) -> Architecture:
    if (name := config.get("model_type") or FAMILIES[0]) not in FAMILIES:
        raise UserError(f"{origin} has model_type={name!r}. HorizonLM trains {', '.join(FAMILIES)}.")
    family = family_named(name)
    config = family.read_config({**family.defaults, **config})
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    has_reward_head = config.get("architectures") == [_class_name(family, has_reward_head=True)]
    if has_reward_head and (labels := _count_labels(config)) != 1:
        raise UserError(f"{origin} is a classifier with {labels} labels. Take a reward model, which has one.")
    fixed = _FIXED | {"architectures": [_class_name(family, has_reward_head)], "layer_types": _layer_types(config)}
    for key, supported in (fixed if family.has_window else fixed | {"sliding_window": None}).items():
        if (value := (config | rope).get(key)) not in (supported, None):
            raise UserError(f"{origin} has {key}={value!r}, which HorizonLM's decoder does not support.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise UserError(f"{origin} uses {rope_type!r} rotary scaling. HorizonLM supports 'default' and 'llama3'.")
    try:
        scaling = {ours: rope[theirs] for ours, theirs in _LLAMA3_KEYS.items()} if rope_type == "llama3" else {}
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        values = {key: config.get(key) for key in _SAME_NAME} | {"rope": {"theta": theta, **scaling}}
        architecture = resolve_architecture(ArchitectureConfig.model_validate(values))
        return dataclasses.replace(architecture, has_reward_head=has_reward_head)
    except (KeyError, ValidationError, UserError) as error:
        raise UserError(f"The config.json of {origin} is not a complete {name.capitalize()} config: {error}") from error


def architecture_to_hf(architecture: Architecture) -> dict[str, Any]:
    rope = architecture.rope
    scaling = rope.factor and {"rope_type": "llama3"} | {new: getattr(rope, old) for old, new in _LLAMA3_KEYS.items()}
    return architecture.family.write_config(
        {"architectures": [_class_name(architecture.family, architecture.has_reward_head)]}
        | (_ONE_LABEL if architecture.has_reward_head else {})
        | {key: _FIXED[key] for key in ("hidden_act", "attention_dropout")}
        | {key: getattr(architecture, key) for key in _SAME_NAME}
        | {"pad_token_id": architecture.pad_token_id if architecture.pad_token_id >= 0 else None}
        # The layout of transformers 4: version 5 reads it too, while 4 would quietly ignore `rope_parameters`.
        | {"rope_theta": rope.theta, "rope_scaling": scaling}
    )


def _class_name(family: Family, has_reward_head: bool) -> str:
    return family.class_name.replace("CausalLM", "SequenceClassification") if has_reward_head else family.class_name


def _count_labels(config: dict[str, Any]) -> int:
    """transformers takes a classifier that does not say for one with two."""
    return config.get("num_labels") or len(config.get("id2label") or ()) or 2


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Unless the family's `read_config` has taken the key, every layer attends in the same way."""
    return ["sliding_attention" if config.get("sliding_window") else "full_attention"] * len(
        config.get("layer_types") or []
    )
