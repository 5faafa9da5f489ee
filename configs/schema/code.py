"""The schema of a tool or an environment: a name in one of the user's Python files."""

import re
from collections.abc import Callable
from typing import Any, Self

from pydantic import model_validator

from configs.schema.base import Harmless, NamesInput, Section
from configs.schema.data import IN_MEMORY

_FROM_PYTHON = f"{IN_MEMORY}code"


class CodeConfig(Section):
    file: Harmless[NamesInput[str]]
    """This Python file has the code."""
    name: str
    """The function or class has this name."""

    @model_validator(mode="before")
    @classmethod
    def _parse_short_form(cls, entry: Any) -> Any:
        if not isinstance(entry, str):
            return entry
        if not (code := re.fullmatch(r"(.+\.py):(\w+)", entry, re.DOTALL)):
            raise ValueError("give a file and a name in it, as in FILE.py:NAME")
        return {"file": code[1], "name": code[2]}

    @classmethod
    def standing_for(cls, code: Callable[..., Any]) -> Self:
        """Make the entry for code that was given from Python, so that a checkpoint records its name."""
        return cls(file=_FROM_PYTHON, name=getattr(code, "__name__", type(code).__name__))

    @property
    def is_from_python(self) -> bool:
        return self.file == _FROM_PYTHON

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"
