"""Which files of a folder make up its model: those that a newer model replaces, and those that may be passed on."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from horizonlm_base.errors import UserError
from collators.chat.tokenizer import has_tokenizer
from models.hf.peft import PEFT_CONFIG

ADAPTER_BASE, PLAIN_TOKENIZER, PIECES = "adapter_base", "plain_tokenizer", "tokenizer.model"
WEIGHT_FILE = re.compile(
    r"((model|adapter_model|consolidated)(\.safetensors)?(-\d+-of-\d+)?\.safetensors|"
    r"(pytorch|adapter|tf|flax)_model(-\d+-of-\d+)?\.(bin|h5|msgpack))(\.index\.json)?"
)
_SETTINGS = re.compile(
    r"(generation_config|\w*processor_config|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json|"
    r"chat_template\.jinja|additional_chat_templates(/.*)?"
)
"""What these say goes into an export, whatever it is."""
MODEL_FILE = re.compile(
    rf"{WEIGHT_FILE.pattern}|{_SETTINGS.pattern}|(config|adapter_config|tokenizer|tekken|vocab)\.json|merges\.txt|"
    rf"tokenizer\.model(\.v\d+)?|README\.md|{ADAPTER_BASE}|{PLAIN_TOKENIZER}\.py"
)
"""A loader would mix any of an older model's into the new one."""


def holds_a_model(names: Collection[str]) -> bool:
    return ("config.json" in names or PEFT_CONFIG in names) and any(map(WEIGHT_FILE.fullmatch, names))


def refuse_foreign_settings(folder: Path) -> None:
    """A model from somebody else could link to any file of this machine, and an export would publish that."""
    for file in [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]:
        if not (_SETTINGS.fullmatch(file.relative_to(folder).as_posix()) and file.is_file()):
            continue
        target = Path(os.path.realpath(file))
        is_cached = target.match("models--*/blobs/*")
        is_another_models = is_cached or (target.name == file.name and has_tokenizer(target.parent))
        if leads_outside(file, folder) and not is_another_models:
            raise UserError(
                f"{file} is a link to {target}, outside the model, and would be copied with it. If that file belongs "
                "to the model, put a copy in the link's place."
            )


def leads_outside(file: Path, folder: Path) -> bool:
    """The Hub's cache links a snapshot's files to the blobs of its repository, and those to the blobs of all."""
    homes = [real := Path(os.path.realpath(folder))]
    for snapshots in (each for each in real.parents if each.name == "snapshots"):
        homes += [Path(os.path.realpath(snapshots / blobs)) for blobs in ("../blobs", "../../blobs")]
    return not any(map(Path(os.path.realpath(file)).is_relative_to, homes))
