"""Loading a tokenizer, and fingerprinting it and its template."""

import hashlib
import json
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError, first_line
from collators.chat.file_limits import check_tokenizer_files

TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "config.json",
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path, origin: str, other_template: str | None = None) -> Any:
    check_tokenizer_files(folder, origin, other_template)
    from transformers import AutoTokenizer

    advice = "Set data.collator.tokenizer_url to a Hub id or folder that has one."
    # Given only a config.json, transformers would build a tokenizer with an empty vocabulary.
    if not has_tokenizer(folder):
        raise UserError(f"{origin} has no tokenizer. {advice}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises the bare class for a file that it cannot parse
        raise UserError(f"Cannot load the tokenizer of {origin}: {first_line(error)}. {advice}") from error


def fingerprint_tokenizer(tokenizer: Any) -> dict[str, str]:
    """Hashes of what the tokenizer does, not of its files, whose layout changes between library versions."""
    probe = "Hello,  wörld!\n\tIt's 12345.6 — 你好 ﬁn "
    vocabulary = [sorted(tokenizer.get_vocab().items()), tokenizer.encode(probe, add_special_tokens=False)]
    template = [tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]
    return {"tokenizer": _hash(vocabulary), "template": _hash(template)}


def _hash(value: object) -> str:
    return f"sha256:{hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]}"
