"""Parses another trainer's file into `{dotted key: value}`. It runs no code, and no `${…}` reads the environment."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from horizonlm_base import limits
from horizonlm_base.errors import UserError

_LONGEST_TEXT, _LONGEST_CHAIN = 4096, 32
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NONE_IS_A_CHOICE = ("scale_rewards", "train_on_eos", "train_on_eot", "train_vision")
_TEXTS_FOR_THE_MODEL = ("system_prompt", "default_system", "chat_template", "chat_template_jinja", "format")
_NUMBER = re.compile(r"[-+]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_READ_IN_METADATA = ("config", "own_keys", "origins")


class ParsedFile(NamedTuple):
    values: dict[str, Any]
    references: dict[str, list[str]]
    """For each key, this lists the keys whose values it uses through `${…}`."""


def parse_file(file: Path) -> ParsedFile:
    try:
        if not isinstance(tree := _read(file), dict):
            raise ValueError("it is not a mapping of keys to values")
        limits.check_recipe(tree, file)
        flat, resolved = dict(_flatten(tree)), ParsedFile({}, {})
        limits.check_recipe(values := {key: _resolve(key, flat, resolved) for key in flat}, file)
        return ParsedFile({key: _from_text(key, value) for key, value in values.items()}, resolved.references)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {file} as JSON or YAML: {' '.join(str(error).split())}") from error


def flatten_entry(prefix: str, tree: dict[Any, Any]) -> dict[str, Any]:
    """Flatten a mapping within a list, which `parse_file` leaves whole."""
    return {key: _from_text(key, value) for key, value in _flatten(tree, f"{prefix}.")}


def _read(file: Path) -> Any:
    """Parse the file. A checkpoint's metadata may exceed a config's limits, by lists that no recipe needs."""
    content = limits.read_file(file)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if "global_batch_size" in (tree := limits.parse_json(content, file))["config"]["trainer"]:
            return {key: value if key in _READ_IN_METADATA else None for key, value in tree.items()}
    limits.check_size(len(content), file, limits.RECIPE_BYTES)
    return _parse_json_or_yaml(content.decode(json.detect_encoding(content)), file)


def _parse_json_or_yaml(text: str, file: Path) -> Any:
    """Parse JSON, which may have a few lines of title above it, or else YAML."""
    if start := re.match(r"(?:[^\n{]*\n){0,4}?(?:\A\s*)?(?=\{)", text):  # An indented brace is YAML's.
        try:
            return limits.parse_json(text[start.end() :].encode(), file, object_pairs_hook=_refuse_duplicates)
        except json.JSONDecodeError as error:
            line = error.lineno + start.group().count("\n")
            try:
                return _parse_yaml(text[start.end() :], file)  # YAML allows comments and trailing commas.
            except yaml.YAMLError:
                raise ValueError(f"{error.msg} in line {line}") from error
    return _parse_yaml(text, file)


def _parse_yaml(text: str, file: Path) -> Any:
    return (node := limits.compose_yaml(text, file)) and yaml.SafeLoader("").construct_document(node)


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if repeated := [key for key, value in pairs if mapping[key] is not value and mapping[key] != value]:
        raise ValueError(f"it gives {repeated[0]} twice, with different values")
    return mapping


def _flatten(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + str(name).strip()
        yield from _flatten(value, f"{key}.") if isinstance(value, dict) and value else [(key, value)]


def _resolve(key: str, flat: dict[str, Any], resolved: ParsedFile, depth: int = 0) -> Any:
    """Return the key's value with its `${…}` references to other keys filled in, and record it in `resolved`."""
    if key in resolved.values or not isinstance(value := flat[key], str):
        return resolved.values.get(key, flat[key])
    if depth > _LONGEST_CHAIN:
        raise ValueError(f"{key} refers to itself, or through more keys than the limit of {_LONGEST_CHAIN}")
    names = [name for name in _REFERENCE.findall(value) if name in flat]
    parts = {name: _resolve(name, flat, resolved, depth + 1) for name in names}
    if names and _REFERENCE.fullmatch(value):
        value = parts[names[0]]
    elif names:
        texts = {name: str(part) for name, part in parts.items()}
        if len(value) + sum(len(texts[name]) for name in names) > _LONGEST_TEXT:
            raise ValueError(f"the references in {key} make it longer than the limit of {_LONGEST_TEXT:,} characters")
        value = _REFERENCE.sub(lambda match: texts.get(match[1], match[0]), value)
    resolved.references[key] = list({each for name in parts for each in (name, *resolved.references.get(name, ()))})
    resolved.values[key] = value
    return value


def _from_text(key: str, value: Any) -> Any:
    """Turn a string such as `'False'` or `'1e-5'` into its value, since some trainers save every value as text."""
    if isinstance(value, list):
        return [_from_text(key, item) for item in value]
    if not isinstance(value, str) or len(text := value.strip()) > _LONGEST_TEXT:
        return value
    if text.lower() in _WORDS and not (text == "none" and key.endswith(_NONE_IS_A_CHOICE)):
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) or text.startswith(("[", "(", "{")):
        try:
            return json.loads(json.dumps(ast.literal_eval(text)))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    return value if key.endswith(_TEXTS_FOR_THE_MODEL) else text
