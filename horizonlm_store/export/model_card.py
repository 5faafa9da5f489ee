"""The model card of an export: the base model, the final metrics and the recipe, without any private paths."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from horizonlm_base.errors import redact
from horizonlm_store.checkpoints.checkpoint import COMMIT
from horizonlm_store.stored_model import StoredModel

_METRICS = ("loss", "total_loss", "total_aux_loss", "eval_loss", "eval_total_loss", "atoms_seen", "hours_elapsed")
_PRIVATE_KEYS = {"notes", "distributed", "run_dir", "persist_root", "wandb", "huggingface"}
"""These hold the author's remarks and the run's hosts and destinations, none of which affects the model."""
_PRIVATE_PATH = re.compile(r"/|~[^/\s]*/|\.\./|\w+://")
_TEMPLATE_ARGUMENTS_NOTE = (
    "The model was trained with these arguments, which are the defaults of its chat template. If a server uses a "
    "template or defaults of its own, pass them as `chat_template_kwargs`:"
)


def model_card(metadata: dict[str, Any] | None, has_reward_head: bool = False, note: str | None = None) -> str:
    """Return the text of README.md from a checkpoint's metadata, which is None for a model trained elsewhere."""
    config = _public_config((metadata or {}).get("config", {}))
    was_on_the_hub = (metadata or {}).get("fingerprints", {}).get(COMMIT)
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-classification" if has_reward_head else "text-generation",
        tags=["horizonlm"],
        base_model=config["initialization"] if was_on_the_hub else None,
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_escape_markdown(str(config.get('name', 'Model')))}"]
    parts += [_escape_markdown(note)] if note else []
    if metadata is None:
        return redact("\n\n".join([*parts, "Exported with HorizonLM.\n"]))
    parts.append(f"Trained with HorizonLM for {int(metadata['step']):,} updates.")
    metrics = metadata.get("progress", {}).get("metrics", {})
    if rows := [f"| `{name}` | {metrics[name]:,.6g} |" for name in _METRICS if metrics.get(name) is not None]:
        parts += ["## Final metrics", "\n".join(["| Metric | Value |", "| --- | --- |", *rows])]
    if arguments := config.get("data", {}).get("collator", {}).get("template_arguments"):
        parts += ["## Chat template", _TEMPLATE_ARGUMENTS_NOTE, f"    {json.dumps(arguments, ensure_ascii=False)}"]
    recipe = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    parts += ["## Recipe", f"{fence}yaml\n{recipe}{fence}\n"]
    return redact("\n\n".join(parts))


def public_note(model: StoredModel) -> str | None:
    """Return the model's note with the paths in it shortened by `public_name`."""
    labels = sorted([model.label, *([model.base.label] if model.base else [])], key=len, reverse=True)
    return model.note and re.sub("|".join(map(re.escape, labels)), lambda found: public_name(found[0]), model.note)


def public_name(text: str) -> str:
    """Shorten a URL, or a path that leaves the working folder, to its last part. Other text stays as it is."""
    return PurePosixPath(text).name if _PRIVATE_PATH.match(text) else text


def _public_config(value: Any) -> Any:
    if isinstance(value, dict):
        return {public_name(key): _public_config(each) for key, each in value.items() if key not in _PRIVATE_KEYS}
    if isinstance(value, list):
        return list(map(_public_config, value))
    return public_name(value) if isinstance(value, str) else value


def _escape_markdown(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&#!|~])", r"\\\1", " ".join(name.split()))
