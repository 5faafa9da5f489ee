"""The outcome of one check."""

from typing import Any, Literal, NamedTuple

Verdict = Literal["passed", "failed", "note", "measured"]
Outcome = tuple[Verdict, str, dict[str, Any]]


class Finding(NamedTuple):
    name: str
    verdict: Verdict
    summary: str
    facts: dict[str, Any]
