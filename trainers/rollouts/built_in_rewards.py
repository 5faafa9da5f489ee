"""The rewards that need no code of the user's. Each gives 1 or 0."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

from horizonlm_base.patterns import last_match
from configs.schema.rewards import RewardConfig
from trainers.rollouts.answers import Answer

_MATH_SECONDS = 5
_FINAL_ANSWER = "####"
"""In GSM8K and sets like it, this parts the working from the result."""


def score_built_in(config: RewardConfig, answers: Sequence[Answer]) -> list[float | None]:
    def score(answer: Answer) -> bool | None:
        if config.name == "regex":
            return re.search(str(config.pattern), answer.text) is not None
        reference = answer.prompt.references[config.column]
        if config.name == "math":
            return _is_equivalent(answer.text, reference)
        if config.pattern is None:
            return answer.text.strip() == reference.strip()
        return last_match(config.pattern, answer.text) == (last_match(config.pattern, reference) or reference.strip())

    return [None if result is None else float(result) for result in map(score, answers)]


def _is_equivalent(text: str, reference: str) -> bool | None:
    """`None` where the reference is no mathematics."""
    from math_verify import parse, verify  # with it comes SymPy

    # Its limits are alarm signals, which only the main thread can set.
    limit: Any = _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
    if not (expected := _parsed_reference(reference, limit)):
        return None
    return verify(expected, parse(text, parsing_timeout=limit), timeout_seconds=limit)


@functools.lru_cache(64)
def _parsed_reference(reference: str, limit: Any) -> list[Any]:
    from math_verify import parse

    result = reference.rpartition(_FINAL_ANSWER)[2].strip()
    is_delimited = re.search(r"(?<!\\)(\$|\\boxed|\\\(|\\\[)", result)
    is_bare = not is_delimited and (
        "\\" in result or not re.search("[A-Za-z]{3}", result)
    )  # a formula, and no sentence
    return parse(f"${result}$" if is_bare else result, fallback_mode="no_fallback", parsing_timeout=limit)
