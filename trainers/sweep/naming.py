"""What a run of a sweep is called. The name suits a folder and a Hub repository."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

_PLAIN = re.compile(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*")
_LONGEST_VALUE = 32


def label_of(values: Mapping[str, Any]) -> str:
    """Such as `seed-1_lr-0.001`. The sweep's other values play no part, so adding one renames no run."""
    return "_".join(f"{_short_key(key, values)}-{_short_value(values[key])}" for key in sorted(values))


def _short_key(key: str, keys: Collection[str]) -> str:
    """The shortest ending that no other key has, and that is more than a list's index."""
    parts = key.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts) - 1, 0, -1) if not parts[start].isdecimal())
    unique = (end for end in endings if sum(f".{each}".endswith(f".{end}") for each in keys) == 1)
    return next(unique, key).strip("_")


def _short_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if _PLAIN.fullmatch(text) and len(text) <= _LONGEST_VALUE:
        return text
    ending = text.rstrip("/").rpartition("/")[2] if isinstance(value, str) else text
    words = "-".join(re.findall(r"[A-Za-z0-9]+(?:[._][A-Za-z0-9]+)*", ending))[:_LONGEST_VALUE].rstrip("._-")
    # The digest tells apart values that differ only in what was left out.
    return f"{words}-{hashlib.sha256(text.encode()).hexdigest()[:6]}".lstrip("-")
