"""Dotted keys such as `trainer.max_steps`: looking them up in the schema, and using them on nested dicts."""

import functools
import typing
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pydantic.fields import FieldInfo

from configs import registry
from configs.schema import CollatorConfig, RunConfig
from configs.schema.base import NAMES_INPUT, Section


def leaf_types(annotation: Any) -> Iterator[Any]:
    """Yield the classes and literals inside unions, lists and `Annotated`."""
    if typing.get_origin(annotation) is typing.Annotated:
        yield from leaf_types(typing.get_args(annotation)[0])
    elif typing.get_origin(annotation) is None or typing.get_origin(annotation) is typing.Literal:
        yield annotation
    else:
        for argument in typing.get_args(annotation):
            yield from leaf_types(argument)


def walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key of a section, and of the sections within it, with its pydantic field."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        is_collection = typing.get_origin(field.annotation) in (list, dict)
        for inner in leaf_types(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from walk(inner, f"{key}.*." if is_collection else f"{key}.")


def keys_of(trainer: Any) -> dict[str, FieldInfo]:
    """Return the keys under `trainer` and `data.collator` that a trainer class takes."""
    collator = getattr(trainer.Collator, "Keys", CollatorConfig)
    return dict(walk(trainer.Keys, "trainer.")) | dict(walk(collator, "data.collator."))


@functools.cache
def all_keys() -> dict[str, FieldInfo]:
    """Return the keys of all objectives. `*` stands for a group's name or a list index."""
    keys = dict(walk(RunConfig, ""))
    for target in registry.OBJECTIVES:
        keys |= {key: field for key, field in keys_of(registry.objective_class(target)).items() if key not in keys}
    return keys


def register_keys(trainer: Any) -> None:
    """Add the keys of a user's trainer class to `all_keys`, so that overrides and messages treat them like ours."""
    for key, field in keys_of(trainer).items():
        all_keys().setdefault(key, field)


def names_an_input(key: str) -> bool:
    """Tell whether the key's value names a model, a tokenizer or data."""
    field = all_keys().get(generic_key(key))
    return field is not None and NAMES_INPUT in field.metadata


def generic_key(key: str) -> str:
    """Spell a key as `all_keys` does: `trainer.groups.slow.lr` becomes `trainer.groups.*.lr`."""
    parts: list[str] = []
    for part in key.split("."):
        parent = all_keys().get(".".join(parts))
        parts.append("*" if parent and typing.get_origin(parent.annotation) in (list, dict) else part)
    return ".".join(parts)


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Tell whether any of `others` is `key`, a section around it, or a key within it."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def is_map(key: str) -> bool:
    """Tell whether the key holds entries that the user names, as `data.mixture` does."""
    field = all_keys().get(generic_key(key))
    return field is not None and typing.get_origin(field.annotation) is dict


def takes_text(key: str) -> bool:
    """Tell whether the key takes a single string, so that an override's value is taken as it is typed."""
    if (field := all_keys().get(generic_key(key))) is None:
        if is_map(parent := key.rpartition(".")[0]):
            entry_type = typing.get_args(all_keys()[generic_key(parent)].annotation)[-1]
            return next(leaf_types(entry_type), None) is str
        return key == "recipe"
    if any(typing.get_origin(part) in (list, dict) for part in (field.annotation, *typing.get_args(field.annotation))):
        return False
    return set(leaf_types(field.annotation)) <= {str, type(None)}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config as `{dotted key: value}`. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return flat


def without_keys(tree: dict[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Return a copy of a nested config without the given dotted keys."""
    return {
        name: without_keys(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in tree.items()
        if f"{prefix}{name}" not in keys
    }
