"""The files of a Hugging Face model folder: which they are, when they may be replaced, and writing the tokenizer's.

Checkpoints and exports both use this. Only `export/` writes weights.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.location import Location
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import has_tokenizer
from configs.schema import CollatorConfig
from horizonlm_store.checkpoints.checkpoint import NUMBERED, RESUME
from horizonlm_store.guard import Input, claim, real_location
from models.hf.config import TEXT_CONFIG, read_json
from models.hf.peft import PEFT_CONFIG

GENERATION_CONFIG, SENTENCEPIECE_FILE = "generation_config.json", "tokenizer.model"
ADAPTER_BASE, PLAIN_TOKENIZER = "adapter_base", "plain_tokenizer"
WEIGHT_FILE = re.compile(
    r"((model|adapter_model|consolidated)(\.safetensors)?(-\d+-of-\d+)?\.safetensors|"
    r"(pytorch|adapter|tf|flax)_model(-\d+-of-\d+)?\.(bin|h5|msgpack))(\.index\.json)?"
)
_SETTINGS_FILE = re.compile(
    r"(generation_config|\w*processor_config|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|"
    r"chat_template\.jinja|additional_chat_templates(/.*)?"
)
MODEL_FILE = re.compile(
    rf"{WEIGHT_FILE.pattern}|{_SETTINGS_FILE.pattern}|(config|adapter_config|tokenizer|tekken|vocab)\.json|merges\.txt|"
    rf"tokenizer\.model(\.v\d+)?|README\.md|{ADAPTER_BASE}|{PLAIN_TOKENIZER}\.py"
)
"""A new model replaces all files of these names, or a loader would mix the old model's into it."""
SWAP_MARKER = ".partial-export"
"""This file exists while an export swaps the old files for the new, so that the next recognises an interrupted one."""
STAGING_PREFIX = f"{SWAP_MARKER}-"

_IN_A_CHECKPOINT = re.compile(rf"/({NUMBERED}|{RESUME})/\d{{12}}(/|$)")
_TOKEN_ID_KEYS = {"bos_token_id", "pad_token_id"}
_BOOKKEEPING_KEYS = {"_from_model_config", "transformers_version"}
_LOCAL_PATH_KEYS = {"name_or_path", "_name_or_path", "cache_dir"}


def claim_model_folder(out: Location, named_by: str, inputs: Iterable[Input], overwrite: bool) -> None:
    """Raise unless `out` is empty, holds an interrupted export or, with `overwrite`, holds a model that is no input."""
    refuse_checkpoint(out, named_by)
    claim(out, named_by, inputs, _holds_an_export)
    if not overwrite and _holds_a_model(real_location(out).children()):
        raise UserError(f"{out} is not empty. Choose another folder, or pass --overwrite to replace the model in it.")


def refuse_checkpoint(out: Location, named_by: str) -> None:
    if _IN_A_CHECKPOINT.search(real_location(out).url):
        raise UserError(f"{named_by} leads into a checkpoint, which its run may copy or delete. Name another place.")


def _holds_an_export(folder: Location) -> bool:
    names = folder.children()
    was_interrupted = SWAP_MARKER in names or all(name.startswith(STAGING_PREFIX) for name in names)
    return bool(names) and (_holds_a_model(names) or was_interrupted)


def _holds_a_model(names: Collection[str]) -> bool:
    return ("config.json" in names or PEFT_CONFIG in names) and any(map(WEIGHT_FILE.fullmatch, names))


def refuse_outside_links(folder: Path) -> None:
    """Raise if a settings file links out of its model's folder.

    Exports copy these files, so somebody else's model could otherwise make one publish any file of this machine.
    """
    for file in [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]:
        if not (_SETTINGS_FILE.fullmatch(file.relative_to(folder).as_posix()) and file.is_file()):
            continue
        target = Path(os.path.realpath(file))
        is_cached = target.match("models--*/blobs/*")
        is_in_another_model = is_cached or (target.name == file.name and has_tokenizer(target.parent))
        if links_outside(file, folder) and not is_in_another_model:
            raise UserError(
                f"{file} is a link to {target}, outside the model, and would be copied with it. If that file belongs "
                "to the model, put a copy in the link's place."
            )


def links_outside(file: Path, folder: Path) -> bool:
    """Tell whether `file` resolves to a path outside `folder`. In the Hub's cache, the blob folders count as inside."""
    allowed = [real := Path(os.path.realpath(folder))]
    for snapshots in (parent for parent in real.parents if parent.name == "snapshots"):
        allowed += [Path(os.path.realpath(snapshots / blobs)) for blobs in ("../blobs", "../../blobs")]
    return not any(map(Path(os.path.realpath(file)).is_relative_to, allowed))


def generation_settings(sources: Sequence[Path], tokenizer: Any, end_of_turn: str | None) -> dict[str, Any]:
    """Merge the generation configs in the folders `sources`, of which the earlier take precedence.

    `eos_token_id` lists all their stop tokens, the tokenizer's, and those that end a turn in the chat template.
    """
    settings: dict[str, Any] = {}
    stops: list[int] = []
    for file in (source / name for source in sources for name in (GENERATION_CONFIG, "config.json")):
        found = read_json(file) if file.exists() else {}
        stops += _as_list(found.get("eos_token_id")) + _as_list((found.get(TEXT_CONFIG) or {}).get("eos_token_id"))
        names = found.keys() - _BOOKKEEPING_KEYS if file.name == GENERATION_CONFIG else _TOKEN_ID_KEYS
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
    """Save the generation config and the tokenizer, if there is one, so that transformers 4 and 5 both load them."""
    write_json(folder / GENERATION_CONFIG, generation)
    if tokenizer is None:
        return
    refuse_outside_links(source := Path(tokenizer.name_or_path))
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` raises a bare Exception for a file that it cannot write.
        raise OSError(first_line(error)) from error
    if (pieces := source / SENTENCEPIECE_FILE).is_file() and not links_outside(pieces, source):
        shutil.copyfile(pieces, folder / pieces.name)  # Converters to GGUF take SentencePiece's scores from it.
    elif (folder / "tokenizer.json").exists():
        (folder / pieces.name).unlink(missing_ok=True)  # Some of transformers' classes copy it themselves.
    config = read_json(folder / "tokenizer_config.json")
    # transformers 5 writes a class name and a list that version 4 fails on, and paths on this machine.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    local = {"is_local", "local_files_only", "auto_map", "token", *(key for key in config if key.endswith("_file"))}
    write_json(folder / "tokenizer_config.json", {key: value for key, value in config.items() if key not in local})


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(without_local_paths(content), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def without_local_paths(content: Any) -> Any:
    """Drop the keys in which transformers notes, in every section of a config, where it loaded that from."""
    if not isinstance(content, dict):
        return content
    return {key: without_local_paths(value) for key, value in content.items() if key not in _LOCAL_PATH_KEYS}


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
