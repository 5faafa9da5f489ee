"""Extracting the final answer from generated text, without the model's thought (such as a `<think>` block)."""

import functools
from collections.abc import Sequence
from typing import Any

import regex

from horizonlm_base import harmony
from horizonlm_base.limits import limit_errors
from horizonlm_base.sandbox import Sandbox

_THOUGHT_MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<|channel>": "<channel|>",
    "[THINK]": "[/THINK]",
}
_OPENS, _CLOSES = ("|".join(map(regex.escape, marks)) for marks in (_THOUGHT_MARKS, _THOUGHT_MARKS.values()))
_NAMES_A_MARK = r"(?i)(?:think|thinking|reasoning|channel)\)?\\?[>\]|]"
_LONGEST_OPENING = 64
_MATCH_SECONDS = 5
_SANDBOX = Sandbox(__name__)


def decode_answer(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
    """Decode like the tokenizer, except that gpt-oss's channels become a `<think>` block and the answer after it."""
    if harmony.control_tokens(tokenizer):
        return _decode_channels(tokenizer, tokens, skip_special_tokens)
    return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)


def _decode_channels(tokenizer: Any, tokens: Sequence[int], skip_special_tokens: bool) -> str:
    """More tokens only ever add to the text, so that it can be printed as it grows."""
    text, is_thinking = "", False
    for message in harmony.split_messages(tokenizer, tokens):
        if message.header and not message.header.endswith(harmony.MESSAGE):
            continue
        part = tokenizer.decode(message.tokens, skip_special_tokens=skip_special_tokens)
        is_thought = not (message.is_answer or message.recipient.startswith(harmony.FUNCTIONS))
        if is_thought and message.header:  # A closing mark that is spelt out must not pass for the thought's end.
            part = regex.sub(_CLOSES, lambda mark: f"{mark[0][:-1]} {mark[0][-1]}", part)
        if is_thought == is_thinking:
            text += "\n\n" * bool(text)
        elif message.header or is_thinking:
            text += "<think>" if is_thought else "</think>"
        text += f" to={message.recipient} {part}" if message.recipient else part
        is_thinking = is_thought
    return text


def decode_with_thought_marks(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Decode without special tokens, except for those that open and close a thought."""
    dropped = _other_special_ids(tokenizer)
    return decode_answer(tokenizer, [token for token in tokens if token not in dropped])


def opening_of_thought(prompt: str) -> str:
    """Return the end of a prompt if the template opens a thought there. The model then writes only the closing mark."""
    found = regex.search(rf"(?:{_OPENS})(?:thought)?\s*\Z", prompt[-_LONGEST_OPENING:])
    return found[0] if found else ""


def begins_with_thought(text: str) -> bool:
    return text.lstrip().startswith(tuple(_THOUGHT_MARKS))


def without_thought(text: str, prompt: str = "", pattern: str | None = None) -> str:
    """Return the answer in `text`, which the model wrote after `prompt`. It is empty if the text ends in a thought.

    A `pattern` that mentions a thought's mark is a check of the format, so the text stays whole for it.
    """
    if pattern and regex.search(_NAMES_A_MARK, pattern):
        return text
    *ended, last = regex.split(_CLOSES, opening_of_thought(prompt) + text)
    if regex.search(_OPENS, last):
        return ""
    answer = ""
    for part in ended:
        opening = regex.search(_OPENS, part)
        answer = answer + part[: opening.start()] if opening else ""
    return (answer + last).lstrip() if ended else last


def last_match(pattern: str, text: str) -> str | None:
    """Return the last match of a user's pattern, or its first group if it has one. Its time and memory are limited."""
    with limit_errors(f"On one answer, the pattern {pattern}", "Simplify its repetitions."):
        return _SANDBOX.call(_MATCH_SECONDS, _last_match, pattern, text)


def _last_match(pattern: str, text: str) -> str | None:
    found = [match[min(1, match.re.groups)] for match in regex.finditer(pattern, text)]
    return (found[-1] or "").strip() if found else None


@functools.lru_cache(4)
def _other_special_ids(tokenizer: Any) -> set[int]:
    marks = {*_THOUGHT_MARKS, *_THOUGHT_MARKS.values(), *harmony.control_tokens(tokenizer).values()}
    added = tokenizer.added_tokens_decoder.items()
    return {number for number, token in added if token.special and token.content not in marks}
