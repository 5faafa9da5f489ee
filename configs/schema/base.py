"""The base class of the config's sections, and the annotations that mark their keys."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    SerializeAsAny,
    ValidationInfo,
    WrapValidator,
    field_validator,
)


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from error
    return pattern


Regex = Annotated[str, AfterValidator(_check_regex)]

T = TypeVar("T")
HARMLESS, NAMES_INPUT = "harmless", "names an input"
Harmless = Annotated[T, HARMLESS]
"""This marks a key that may change when a run resumes. Either it does not affect the training, or its effect is
compared in another way: by a fingerprint, or by the resolved schedule."""
NamesInput = Annotated[T, NAMES_INPUT]
"""This marks a key that names a model or data. A launcher copies a local one to its workers."""


class Section(BaseModel):
    """A read-only group of keys. The docstring under a key is its entry in the manual."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("this key is not a switch, so it takes neither true nor false")
        return value

    def refuse_changed(self, keys: Iterable[str], reason: str) -> None:
        """In a validator, refuse any of `keys` that differs from its default, since it has no effect for `reason`."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"{key} has no effect {reason}; leave it out")

    def without_harmless_keys(self) -> dict[str, Any]:
        """Return the section as plain data, without the keys that are marked `Harmless`."""

        def filtered(value: Any, plain: Any) -> Any:
            if isinstance(value, dict):
                return {name: filtered(item, plain[name]) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(filtered, value, plain))
            return value.without_harmless_keys() if isinstance(value, Section) else plain

        values = self.model_dump(mode="json")
        for name, field in type(self).model_fields.items():
            if (key := field.alias or name) in values and HARMLESS in field.metadata:
                del values[key]
            elif key in values:  # `model.rope` dumps only the keys that were given.
                values[key] = filtered(getattr(self, name), values[key])
        return values


class WithSchema(NamedTuple):
    """A section's raw values, with the subclass that the objective wants them validated by."""

    schema: type[Section]
    values: Any


def _validate_with_schema(value: Any, validate: Callable[[Any], Any]) -> Any:
    return value.schema.model_validate(value.values) if isinstance(value, WithSchema) else validate(value)


PerObjective = Annotated[SerializeAsAny[T], WrapValidator(_validate_with_schema)]
"""This marks a section that each objective extends with keys of its own."""
