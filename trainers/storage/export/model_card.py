"""The README of an export: where the model came from, its final metrics and its recipe."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from horizonlm_base.errors import redact
from trainers.storage.checkpoints.checkpoint import COMMIT
from trainers.storage.stored_model import StoredModel

_METRICS = ("loss", "total_loss", "total_aux_loss", "eval_loss", "eval_total_loss", "atoms_seen", "hours_elapsed")
_PRIVATE = {"notes", "distributed", "run_dir", "persist_root", "wandb", "huggingface"}
"""The author's own remarks, and where the run was and wrote. None of it bears on the model."""
_PLACE = re.compile(r"/|~[^/\s]*/|\.\./|\w+://")
_ARGUMENTS = (
    "The model was trained with these arguments, which are the defaults of its chat template. If a server uses a "
    "template or defaults of its own, pass them as `chat_template_kwargs`:"
)


def model_card(metadata: dict[str, Any] | None, has_reward_head: bool = False, note: str | None = None) -> str:
    """`metadata` is a checkpoint's, or `None` for weights that HorizonLM did not train."""
    config = _published((metadata or {}).get("config", {}))
    was_on_the_hub = (metadata or {}).get("fingerprints", {}).get(COMMIT)
    header = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-classification" if has_reward_head else "text-generation",
        tags=["horizonlm"],
        base_model=config["initialization"] if was_on_the_hub else None,
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_as_text(str(config.get('name', 'Model')))}"]
    parts += [_as_text(note)] if note else []
    if metadata is None:
        return redact("\n\n".join([*parts, "Exported with HorizonLM.\n"]))
    parts.append(f"Trained with HorizonLM for {int(metadata['step']):,} updates.")
    metrics = metadata.get("progress", {}).get("metrics", {})
    if rows := [f"| `{name}` | {metrics[name]:,.6g} |" for name in _METRICS if metrics.get(name) is not None]:
        parts += ["## Final metrics", "\n".join(["| Metric | Value |", "| --- | --- |", *rows])]
    if arguments := config.get("data", {}).get("collator", {}).get("template_arguments"):
        parts += ["## Chat template", _ARGUMENTS, f"    {json.dumps(arguments, ensure_ascii=False)}"]
    recipe = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    parts += ["## Recipe", f"{fence}yaml\n{recipe}{fence}\n"]
    return redact("\n\n".join(parts))


def published_note(model: StoredModel) -> str | None:
    labels = sorted([model.label, *([model.base.label] if model.base else [])], key=len, reverse=True)
    return model.note and re.sub("|".join(map(re.escape, labels)), lambda found: public_name(found[0]), model.note)


def public_name(text: str) -> str:
    """Of a path or an address that says where things are kept, the last part."""
    return PurePosixPath(text).name if _PLACE.match(text) else text


def _published(value: Any) -> Any:
    if isinstance(value, dict):
        return {public_name(key): _published(each) for key, each in value.items() if key not in _PRIVATE}
    if isinstance(value, list):
        return list(map(_published, value))
    return public_name(value) if isinstance(value, str) else value


def _as_text(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&#!|~])", r"\\\1", " ".join(name.split()))
