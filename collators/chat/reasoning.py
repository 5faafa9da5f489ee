"""An assistant's reasoning: where a message holds it, and its prefill.

The *prefill* is the start of the reasoning that a generation prompt writes for the model, such as `<think>`.
"""

import re

from collators.chat.messages import Message

FIELDS = ("reasoning_content", "reasoning", "thinking")
MARKS = ("<think>", "</think>", "<|channel>", "<channel|>")
THINK_TOKEN = "[THINK]"

_CLOSING = {"<think>": "</think>", "<|channel>thought": "<channel|>"}
_OPENS, _CLOSES = ("|".join(map(re.escape, marks)) for marks in (_CLOSING, _CLOSING.values()))
_INLINE = re.compile(rf"\s*(?:{_OPENS})(.*?)(?:{_CLOSES})\s*", re.DOTALL)
_PREFILL = re.compile(rf"({_OPENS})\s*({_CLOSES})?\s*\Z")
_LONGEST_PREFILL = 64


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return the reasoning, from a field or else from a block at the start of `content`, and the rest of `content`."""
    for field in FIELDS:
        if text := str(message.get(field, "")).strip():
            return text, message["content"]
    if block := _INLINE.match(message["content"]):
        return block[1].strip(), message["content"][block.end() :]
    thought, close, rest = message["content"].partition("</think>")
    # A model whose prompt opened the reasoning writes only its end.
    return (thought.strip(), rest.lstrip()) if close and "<think>" not in thought else ("", message["content"])


def has_reasoning(message: Message) -> bool:
    return message["role"] == "assistant" and bool(split_reasoning(message)[0])


def with_reasoning_in(message: Message, field: str | None) -> Message:
    """Move a message's reasoning into `field`, or for `None` into a block at the start of `content`."""
    is_inline = not any(str(message.get(name, "")).strip() for name in FIELDS)
    if message["role"] != "assistant" or (is_inline and (field is None or not _INLINE.match(message["content"]))):
        return message
    reasoning, content = split_reasoning(message)
    rest = without_fields(message)
    if field is None:
        return rest | {"content": as_block(reasoning) + content}
    return rest | {"content": content, field: reasoning}


def as_block(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def with_think_tokens(messages: list[Message], field: str | None) -> list[Message]:
    """Have reasoning written between Mistral's own tokens: by the template if it reads a `field`, and else here."""
    if field:
        return [each if each.get(field) else with_reasoning_in(each, field) for each in messages]
    return [
        without_fields(each) | {"content": f"{THINK_TOKEN}{each[FIELDS[0]]}[/THINK]{each['content']}"}
        if each.get(FIELDS[0])
        else each
        for each in (with_reasoning_in(message, FIELDS[0]) for message in messages)
    ]


def without_fields(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in FIELDS}


def with_marker(message: Message, marker: str) -> Message:
    """Put `marker` into a message's reasoning. Its own words prove nothing, as they may be rendered elsewhere too."""
    if fields := [name for name in FIELDS if str(message.get(name, "")).strip()]:
        return message | dict.fromkeys(fields, marker)
    return message | {"content": re.sub(_CLOSES, lambda mark: marker + mark[0], message["content"], count=1)}


def split_prefill(prompt: str) -> tuple[str, str]:
    """Split a prompt into the text before its prefill, and the prefill, which may be empty."""
    found = _PREFILL.search(prompt, max(len(prompt) - _LONGEST_PREFILL, 0))
    return (prompt[: found.start()], found[0]) if found else (prompt, "")


def missing_close(prefill: str) -> str:
    """Return the mark that ends the reasoning, if `prefill` leaves it open."""
    found = _PREFILL.match(prefill)
    return _CLOSING[found[1]] if found and not found[2] else ""


def written_length(prefill: str, answer: str) -> int:
    """Count the characters of `prefill` that an answer starts with. A mark matches whole or not at all."""
    length = 0
    for piece in re.findall(rf"{_OPENS}|{_CLOSES}|\s", prefill):
        if not answer.startswith(piece, length):
            break
        length += len(piece)
    return length


def after_prefill(prefill: str, answer: str) -> str | None:
    """Return what the model must write of `answer` after `prefill`, or `None` if that leaves no place for reasoning."""
    close, block = missing_close(prefill), _INLINE.match(answer)
    if prefill and block and not block[1].strip() and _INLINE.match(answer, block.end()):
        return None  # the template has put an empty block before the message's own
    if answer.startswith(prefill):
        return answer[len(prefill) :]
    if not close:
        return answer if not block else None if block[1].strip() else answer[block.end() :]
    rest = answer[written_length(prefill, answer) :]
    return rest if close in rest else close + rest
