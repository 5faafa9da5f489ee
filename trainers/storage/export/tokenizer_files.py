"""What a server needs beside the weights: the tokenizer, its chat template, and when to stop."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import first_line
from collators.chat.template import ChatTemplate
from configs.schema import CollatorConfig
from models.hf.config import TEXT_CONFIG, read_json
from trainers.storage.export.model_files import PIECES, leads_outside, refuse_foreign_settings

GENERATION_CONFIG = "generation_config.json"
_TOKEN_ID_KEYS = {"bos_token_id", "pad_token_id"}
_NOT_SETTINGS = {"_from_model_config", "transformers_version"}
_OF_THIS_MACHINE = {"name_or_path", "_name_or_path", "cache_dir"}


def generation_settings(sources: Sequence[Path], tokenizer: Any, end_of_turn: str | None) -> dict[str, Any]:
    """The settings in the model's and the tokenizer's folders, with all their stop tokens and those that end a turn."""
    settings: dict[str, Any] = {}
    stops: list[int] = []
    for file in (source / name for source in sources for name in (GENERATION_CONFIG, "config.json")):
        found = read_json(file) if file.exists() else {}
        stops += _as_list(found.get("eos_token_id")) + _as_list((found.get(TEXT_CONFIG) or {}).get("eos_token_id"))
        names = found.keys() - _NOT_SETTINGS if file.name == GENERATION_CONFIG else _TOKEN_ID_KEYS
        settings = {name: found[name] for name in sorted(names) if found.get(name) is not None} | settings
    if tokenizer is not None:
        stops += _as_list(tokenizer.eos_token_id)
    if end_of_turn is not None:
        stops += _as_list(tokenizer.convert_tokens_to_ids(end_of_turn))
    if end_of_turn is not None and tokenizer.chat_template:
        template = ChatTemplate(tokenizer, CollatorConfig().template_date, tokenizer.name_or_path)
        stops += tokenizer.convert_tokens_to_ids(template.stop_tokens)
    return settings | ({"eos_token_id": list(dict.fromkeys(stops))} if stops else {})


def write_tokenizer_files(folder: Path, tokenizer: Any, generation: dict[str, Any]) -> None:
    write_json(folder / GENERATION_CONFIG, generation)
    if tokenizer is None:
        return
    refuse_foreign_settings(source := Path(tokenizer.name_or_path))
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` raises the bare class for a file that it cannot write
        raise OSError(first_line(error)) from error
    if (source / PIECES).is_file() and not leads_outside(source / PIECES, source):
        shutil.copyfile(source / PIECES, folder / PIECES)  # converters to GGUF take SentencePiece's scores from it
    elif (folder / "tokenizer.json").exists():
        (folder / PIECES).unlink(missing_ok=True)  # some of transformers' classes copy it themselves
    config = read_json(folder / "tokenizer_config.json")
    # transformers 5 writes a class name and a list that version 4 fails on, and where this machine keeps its files.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    local = {"is_local", "local_files_only", "auto_map", "token", *(key for key in config if key.endswith("_file"))}
    write_json(folder / "tokenizer_config.json", {key: value for key, value in config.items() if key not in local})


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(without_places(content), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def without_places(content: Any) -> Any:
    """transformers notes in each section of a config where it was loaded from."""
    if not isinstance(content, dict):
        return content
    return {key: without_places(value) for key, value in content.items() if key not in _OF_THIS_MACHINE}


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
