"""Keys under `model.rope`."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_serializer, model_validator

from configs.schema.base import Section

SCALING_KEYS = {
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", "original_context_len"),
    "linear": ("factor",),
    "yarn": ("factor", "original_context_len", "beta_fast", "beta_slow", "attention_factor"),
    "longrope": ("factor", "original_context_len", "short_factor", "long_factor", "attention_factor"),
}
"""Those that each type reads."""
_FIRST_KEYS = ("theta", *SCALING_KEYS["llama3"])


class RopeConfig(Section):
    theta: PositiveFloat = 10000.0
    """The base of the rotary frequencies."""
    factor: PositiveFloat | None = None
    """How far scaling stretches the context; `null` for no scaling."""
    high_freq_factor: PositiveFloat = 4.0
    """llama3: wavelengths under `original_context_len` / this are not scaled."""
    low_freq_factor: PositiveFloat = 1.0
    """llama3: wavelengths over `original_context_len` / this are fully scaled."""
    original_context_len: PositiveInt = 8192
    """The context length before scaling. Where `yarn` is switched on, by default that of the weights."""
    type: Literal["llama3", "linear", "yarn", "longrope"] = "llama3"
    """Of the scaling."""
    beta_fast: PositiveFloat = 32.0
    """yarn: waves that turn more often than this in the original context are not scaled."""
    beta_slow: PositiveFloat = 1.0
    """yarn: waves that turn less often than this are fully scaled."""
    attention_factor: PositiveFloat | None = None
    """yarn and longrope: queries and keys are multiplied by this. By default it follows from `factor`."""
    short_factor: tuple[PositiveFloat, ...] | None = None
    """longrope: what each frequency is divided by, in an example of up to `original_context_len` tokens."""
    long_factor: tuple[PositiveFloat, ...] | None = None
    """longrope: the same in a longer example."""

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be larger than low_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self

    @model_serializer
    def _only_the_given_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """The repr names the folder of a reference's precomputed scores, so it stays as released runs have it."""
        return ((key, value) for key, value in self if key in _FIRST_KEYS or self.type != "llama3")

    def over(self, base: "RopeConfig") -> "RopeConfig":
        """With every key given: those that this leaves out are `base`'s."""
        return RopeConfig(**dict(base) | self.model_dump())

    @property
    def long_from(self) -> int | None:
        """With LongRoPE, an example that reaches this position has the long factors in all of its tokens."""
        return self.original_context_len if self.type == "longrope" else None
