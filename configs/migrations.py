"""Brings what an earlier release stored up to date as it is loaded, so that other code knows only today's form."""

import hashlib
from typing import Any

from configs import registry
from configs.keys import flatten, keys_of, without_keys

_FIRST_RELEASE_DEFAULTS = {
    "trainer.aux_loss_weight": 0.0,
    "trainer.beta": 0.1,
    "trainer.loss_type": "sigmoid",
    "trainer.discopop_tau": 0.05,
    "trainer.rpo_alpha": None,
    "trainer.use_weighting": False,
    "trainer.reference_free": False,
    "trainer.ref_model": None,
    "trainer.sync_ref_model": False,
    "trainer.ref_model_mixup_alpha": 0.6,
    "trainer.ref_model_sync_steps": 512,
    "trainer.precompute_ref_log_probs": False,
    "trainer.ref_cache_dir": None,
    "data.collator.max_prompt_length": None,
    "data.collator.max_completion_length": None,
    "data.collator.overlong": "auto",
    "data.collator.loss_on": "auto",
    "data.collator.cluster_length": 1,
}
"""In the first release every config had the keys of all objectives, with those of other objectives at these values."""


def migrate(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config, whose keys may be nested or dotted, as this release would have written it."""
    flat, unused = flatten(config), []
    if flat.keys() >= _FIRST_RELEASE_DEFAULTS.keys() and flat.get("trainer._target_") in registry.OBJECTIVES:
        used = keys_of(registry.objective_class(flat["trainer._target_"]))
        unused = [key for key, value in _FIRST_RELEASE_DEFAULTS.items() if key not in used and flat[key] == value]
    return without_keys(config, unused)


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Complete a `metadata.json` or a `finished.json`. What its release did not record is empty, or `None`."""
    migrated: dict[str, Any] = {"format_version": 0, "reading": 1, "run_id": metadata.get("wandb_run_id")}
    migrated |= {key: {} for key in ("files", "fingerprints", "held_out", "origins", "own_keys", "trained_layers")}
    migrated |= {key: [] for key in ("checkpoint_items", "earlier_stages", "first_position", "sizes")}
    migrated |= {"held_out_keys": "", "training_keys": "", "compute_dtype": None, "recipe": None, "trainer_class": None}
    progress = {"has_learnt": True} | metadata["progress"] if "progress" in metadata else {}
    return migrated | metadata | {"config": migrate(metadata["config"]), "progress": progress}


def earlier_scores_folder(fingerprint: str, architecture: Any, dtype: str) -> str:
    """Return the name under which the first two releases kept a reference's precomputed scores."""

    def spelled(title: str, owner: Any, names: str) -> str:
        return f"{title}({', '.join(f'{name}={getattr(owner, name)!r}' for name in names.split())})"

    rope = "theta factor high_freq_factor low_freq_factor original_context_len"
    rope += " type beta_fast beta_slow attention_factor short_factor long_factor" * (architecture.rope.type != "llama3")
    shape = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim "
        "max_position_embeddings rope rms_norm_eps tie_word_embeddings pad_token_id model_type sliding_window adapters"
    )
    text = spelled("Architecture", architecture, shape)
    text = text.replace(repr(architecture.rope), spelled("RopeConfig", architecture.rope, rope))
    text = f"({fingerprint!r}, {text}, {dtype!r}){architecture.options or ''}{architecture.quantization or ''}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]
