"""Holding the files in a tokenizer's folder to the limits, before transformers is imported and reads them.

That import takes seconds where PyTorch is installed, so the template and any weights' headers are tried here too.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from horizonlm_base.limits import TABLE_BYTES, TEMPLATE_BYTES, check_json_values, check_size, parse_json, read_file
from collators.chat.sandbox import Renderer, run

_SETTINGS = ("config", "generation_config", "special_tokens_map", "added_tokens", "chat_template", "tokenizer_config")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model")
_CHAT = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]


def check_tokenizer_files(folder: Path, origin: str, replacement: str | None = None) -> None:
    """`replacement` is the run's `data.collator.chat_template`."""
    for file in folder.glob("*.safetensors"):
        with contextlib.suppress(OSError, ValueError):  # here and below, the reader reports what is missing or damaged
            _check_header(file)
    for file in (folder / name for name in _VOCABULARIES):
        with contextlib.suppress(OSError):
            content = read_file(file, TABLE_BYTES)
            check_json_values(content if file.suffix == ".json" else b"", file, TABLE_BYTES)
    templates = []
    for file in (folder / f"{name}.json" for name in _SETTINGS):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            given = parse_json(read_file(file), file)["chat_template"]
            templates = [given] if isinstance(given, str) else [each["template"] for each in given]
    files = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    templates = _read_templates(files) or templates
    for template in templates:
        check_size(len(str(template)), f"The chat template of {origin}", TEMPLATE_BYTES)
    if replacement is not None:
        templates, origin = _read_templates([Path(replacement).expanduser()]), replacement
    for template in templates[:1]:
        with contextlib.suppress(ValueError):
            run(origin, len(_CHAT), Renderer(template, {"bos_token": "", "eos_token": ""}).__call__, _CHAT, True)


def _check_header(file: Path) -> None:
    with file.open("rb") as stream:
        if (length := int.from_bytes(stream.read(8), "little")) < file.stat().st_size:
            check_size(length, subject := f"The header of {file}")
            parse_json(stream.read(length), subject)


def _read_templates(files: Sequence[Path]) -> list[str]:
    try:
        return [read_file(file, TEMPLATE_BYTES).decode(errors="replace") for file in files]
    except OSError:
        return []
