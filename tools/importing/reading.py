"""Another trainer's file as `{dotted key: value}`. Nothing in it is executed, and no `${…}` reaches the environment."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from horizonlm_base.errors import UserError

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH, _LONGEST_TEXT = 2**20, 20_000, 20, 4096
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_settings(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError("it has more than 1 MB, which no config has")
        tree = _parse(content.decode(json.detect_encoding(content)))
        if not isinstance(tree, dict):
            raise ValueError("it is not a mapping of keys to values")
        if any(count > _MAX_VALUES for count, _ in enumerate(_walk(tree))):
            raise ValueError(f"it has more than {_MAX_VALUES:,} values")
        flat = dict(_flatten(tree))
        resolved: dict[str, Any] = {}
        return {key: _typed(_resolve(key, flat, resolved)) for key in flat}
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        reason = "it is nested too deeply, or refers to itself" if isinstance(error, RecursionError) else error
        raise UserError(f"Cannot read {file} as JSON or YAML: {' '.join(str(reason).split())}") from error


def settings_under(prefix: str, tree: dict[Any, Any]) -> dict[str, Any]:
    """For a mapping within a list, which `read_settings` leaves whole."""
    return {key: _typed(value) for key, value in _flatten(tree, f"{prefix}.")}


def _parse(text: str) -> Any:
    """A line or two of title may stand above JSON."""
    if start := re.match(r"(?:[^\n{]*\n){0,4}?(?:\A\s*)?(?=\{)", text):  # an indented brace is YAML's
        try:
            return json.loads(text[start.end() :], object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            line = error.lineno + start.group().count("\n")
            try:
                return yaml.safe_load(text[start.end() :])  # takes comments and trailing commas
            except yaml.YAMLError:
                raise ValueError(f"{error.msg} in line {line}") from error
    return yaml.safe_load(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if repeated := [key for key, value in pairs if mapping[key] is not value and mapping[key] != value]:
        raise ValueError(f"it gives {repeated[0]} twice, with different values")
    return mapping


def _walk(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth > _MAX_DEPTH:
        raise RecursionError
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _walk(item, depth + 1)


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + str(name).strip()
        yield from _flatten(value, f"{key}.") if isinstance(value, dict) and value else [(key, value)]


def _resolve(key: str, flat: dict[str, Any], resolved: dict[str, Any]) -> Any:
    def part(match: re.Match[str]) -> str:
        return str(_resolve(match[1], flat, resolved)) if match[1] in flat else match[0]

    if key not in resolved:
        value = flat[key]
        if isinstance(value, str) and (whole := _REFERENCE.fullmatch(value)) and whole[1] in flat:
            value = _resolve(whole[1], flat, resolved)
        elif (
            isinstance(value, str)
            and _REFERENCE.search(value)
            and len(value := _REFERENCE.sub(part, value)) > _LONGEST_TEXT
        ):
            raise ValueError(f"the references in {key} make it longer than {_LONGEST_TEXT:,} characters")
        resolved[key] = value
    return resolved[key]


def _typed(value: Any) -> Any:
    """Some trainers save every value as Python's text for it."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str) or len(text := value.strip()) > _LONGEST_TEXT:
        return value
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) or text.startswith(("[", "(", "{")):
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            return value
    return text
