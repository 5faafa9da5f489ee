"""The schema as a flat table of dotted keys: for suggestions, overrides and the manual."""

import functools
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic.fields import FieldInfo

from configs import registry
from configs.schema import CollatorConfig, RunConfig
from configs.schema.base import NAMES_INPUT, Section


def leaf_types(annotation: Any) -> Iterator[Any]:
    """The classes and literals inside unions, lists and `Annotated`."""
    if typing.get_origin(annotation) is typing.Annotated:
        yield from leaf_types(typing.get_args(annotation)[0])
    elif typing.get_origin(annotation) is None or typing.get_origin(annotation) is typing.Literal:
        yield annotation
    else:
        for argument in typing.get_args(annotation):
            yield from leaf_types(argument)


def walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        is_collection = typing.get_origin(field.annotation) in (list, dict)
        for inner in leaf_types(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from walk(inner, f"{key}.*." if is_collection else f"{key}.")


def keys_of(trainer: Any) -> dict[str, FieldInfo]:
    """The two sections that a trainer's class extends."""
    collator = getattr(trainer.Collator, "Keys", CollatorConfig)
    return dict(walk(trainer.Keys, "trainer.")) | dict(walk(collator, "data.collator."))


@functools.cache
def all_keys() -> dict[str, FieldInfo]:
    """Every key of every objective. `*` stands for a group's name or a list index."""
    keys = dict(walk(RunConfig, ""))
    for target in registry.OBJECTIVES:
        keys |= {key: field for key, field in keys_of(registry.objective_class(target)).items() if key not in keys}
    return keys


def learn_keys(trainer: Any) -> None:
    """Of a trainer from outside the package, so that overrides and messages treat them like ours."""
    for key, field in keys_of(trainer).items():
        all_keys().setdefault(key, field)


def names_an_input(key: str) -> bool:
    field = all_keys().get(generic_key(key))
    return field is not None and NAMES_INPUT in field.metadata


def generic_key(key: str) -> str:
    """`key` as `all_keys` spells it: `trainer.groups.slow.lr` becomes `trainer.groups.*.lr`."""
    parts: list[str] = []
    for part in key.split("."):
        parent = all_keys().get(".".join(parts))
        parts.append("*" if parent and typing.get_origin(parent.annotation) in (list, dict) else part)
    return ".".join(parts)


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Whether any of the dotted `others` is `key`, a section around it or a key within it."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def takes_text(key: str) -> bool:
    field = all_keys().get(generic_key(key))
    if field is None and (parent := all_keys().get(generic_key(key).removesuffix(".*"))):
        return (
            next(leaf_types(typing.get_args(parent.annotation)[-1]), None) is str
            and typing.get_origin(parent.annotation) is dict
        )  # an entry of a map to text
    if field is None or any(
        typing.get_origin(part) in (list, dict) for part in (field.annotation, *typing.get_args(field.annotation))
    ):
        return False
    return set(leaf_types(field.annotation)) <= {str, type(None)}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config as `{dotted key: value}`. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {f"{prefix}{name}": value}
    return flat
