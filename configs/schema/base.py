"""What every section of the config has in common."""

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
"""A run may resume after such a key has changed: it leaves the training alone, or a fingerprint or the resolved
schedule judges its effect. A key without the mark counts as a change."""
NamesInput = Annotated[T, NAMES_INPUT]
"""A model or data, which a launcher takes to the workers if it is local."""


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
        """For a validator: these keys would have no effect."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect {reason}; leave it out")

    def without_harmless_keys(self) -> dict[str, Any]:
        """As plain data."""

        def own(value: Any, plain: Any) -> Any:
            if isinstance(value, dict):
                return {name: own(item, plain[name]) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(own, value, plain))
            return value.without_harmless_keys() if isinstance(value, Section) else plain

        values = self.model_dump(mode="json")
        for name, field in type(self).model_fields.items():
            if (key := field.alias or name) in values and HARMLESS in field.metadata:
                del values[key]
            elif key in values:  # `model.rope` has only those that were given
                values[key] = own(getattr(self, name), values[key])
        return values


class Chosen(NamedTuple):
    """A section's values, with the class that `trainer._target_` chooses for them."""

    schema: type[Section]
    values: Any


def _validate_as_chosen(value: Any, validate: Callable[[Any], Any]) -> Any:
    return value.schema.model_validate(value.values) if isinstance(value, Chosen) else validate(value)


OfObjective = Annotated[SerializeAsAny[T], WrapValidator(_validate_as_chosen)]
