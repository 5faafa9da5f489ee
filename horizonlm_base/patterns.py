"""Picking the result out of an answer."""

import re


def last_match(pattern: str, text: str) -> str | None:
    """Its first group, if it has one."""
    found = [match[min(1, match.re.groups)] for match in re.finditer(pattern, text)]
    return (found[-1] or "").strip() if found else None
