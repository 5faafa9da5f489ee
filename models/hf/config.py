"""`config.json` to an `Architecture` and back, in the layouts of transformers 4 and 5."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from configs.errors import UserError, first_line
from configs.schema import ArchitectureConfig
from models.architecture import Architecture, resolve_architecture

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
# What transformers assumes where a family's config.json is silent.
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "max_position_embeddings": 32768},
    "qwen3": {"num_key_value_heads": 32, "max_position_embeddings": 32768, "head_dim": 128},
}
_SAME_NAME = [key for key in ArchitectureConfig.model_fields if key != "rope"]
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
    if not isinstance(family := config.get("model_type") or "llama", str) or family not in _FAMILY_DEFAULTS:
        raise UserError(f"{origin} has model_type={family!r}. HorizonLM trains {', '.join(_FAMILY_DEFAULTS)}.")
    config = _FAMILY_DEFAULTS[family] | config
    if family.startswith("qwen"):  # it counts only with `use_sliding_window`
        config["sliding_window"] = None
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    fixed = _FIXED | {"architectures": [_class_name(family)], "layer_types": _layer_types(config)}
    for key, supported in (fixed if family == "mistral" else fixed | {"sliding_window": None}).items():
        if (value := (config | rope).get(key)) not in (supported, None):
            raise UserError(f"{origin} has {key}={value!r}, which HorizonLM's decoder does not support.")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ("default", "llama3"):
        raise UserError(f"{origin} uses {rope_type!r} rotary scaling. HorizonLM supports 'default' and 'llama3'.")
    try:
        scaling = {ours: rope[theirs] for ours, theirs in _LLAMA3_KEYS.items()} if rope_type == "llama3" else {}
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        values = {key: config.get(key) for key in _SAME_NAME} | {"rope": {"theta": theta, **scaling}}
        return resolve_architecture(ArchitectureConfig.model_validate(values))
    except (KeyError, ValidationError, UserError) as error:
        raise UserError(
            f"The config.json of {origin} is not a complete {family.capitalize()} config: {error}"
        ) from error


def architecture_to_hf(architecture: Architecture) -> dict[str, Any]:
    rope = architecture.rope
    scaling = rope.factor and {"rope_type": "llama3"} | {new: getattr(rope, old) for old, new in _LLAMA3_KEYS.items()}
    return (
        {"architectures": [_class_name(architecture.model_type)]}
        | {key: _FIXED[key] for key in ("hidden_act", "attention_dropout")}
        | {key: getattr(architecture, key) for key in _SAME_NAME}
        | {"pad_token_id": architecture.pad_token_id if architecture.pad_token_id >= 0 else None}
        # The layout of transformers 4: version 5 reads it too, while 4 would quietly ignore `rope_parameters`.
        | {"rope_theta": rope.theta, "rope_scaling": scaling}
    )


def _class_name(family: str) -> str:
    return f"{family.capitalize()}ForCausalLM"


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Every layer attends in the same way."""
    return ["sliding_attention" if config.get("sliding_window") else "full_attention"] * len(
        config.get("layer_types") or []
    )
