"""Telling a column that the example needs, such as a passage, from one that only describes the row."""

import re
from collections.abc import Iterator
from typing import Any

BOOKKEEPING = re.compile(
    r"(.*[_ ])?(u?u?ids?|idx|index|hash|urls?|links?|path|file(name)?|date|time(stamp)?|at|scores?|ratings?|count|"
    r"length|len|models?|lang(uage)?|type|categor(y|ies)|split|tags?|keywords|version|authors?|licen[cs]e|dataset|"
    r"subset|origin|domain|kind|difficulty|level)|(num|n|is|unnamed:)[_ ].*|__.*__|meta(data)?|"
    r"latent|annotations|(task|source|data)[_ ](name|source)"
)
OTHER_ANSWERS = r"(.*_)?(answers?|outputs?|responses?|completions?)(_?\w)?|(chosen|rejected).*|ground_truth"
"""An objective learns from one of a row's answers, and leaves the others."""
WORKINGS = r"(.*_)?(reasoning(_content)?|rationale|explanation|solution|thoughts?|thinking|cot|scratchpad)"
"""How an answer came about. Only an objective that imitates the answer needs it."""
PARTS_OF_A_TASK = (
    r"(.*_)?(passages?|contexts?|documents?|articles?|paragraphs?|story|evidence|hint|choices|options|table|schema|"
    r"code|premise|hypothesis|sentence\d?|text|inputs?|prompt|instructions?|question|problem|query)|"
    r"((choice|option)[_ ]?)?[a-e]|(choice|option)[_ ]?\d"
)
_MATERIAL = "passage|context|document|article|choices|options"
_CONTENT = re.compile(f"{PARTS_OF_A_TASK}|{WORKINGS}")
_LINK = re.compile(r"\w+://\S+|\S*/\S*\.\w{2,5}")
_UNSPACED_LETTER = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, Japanese and Chinese
_SMALL_WORDS = {"a", "an", "and", "at", "by", "for", "in", "of", "on", "or", "the", "to", "&", "-", "/"}
_LONGEST_TITLE, _LONGEST_TOPIC, _LONGEST_TAG, _LONGEST_UNSPACED_TAG, _SHORTEST_QUOTE = 8, 5, 4, 5, 20


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.strip():
        yield value.strip()


def repeats(text: str, part: str) -> bool:
    """Whether `text` has `part`, and not only inside a word."""
    part, start = part.strip(), -1
    while (start := text.find(part, start + 1)) >= 0:
        neighbours = text[start - 1 : start] + text[start + len(part) : start + len(part) + 1]
        if len(part) >= _SHORTEST_QUOTE or not re.search("[A-Za-z0-9]", neighbours):
            return True
    return False


def is_copy_of(text: str, parts: list[str]) -> bool:
    """Whether `text` is the example's `parts` in another form, as Alpaca's `text` is."""
    is_telling = len(parts) > 1 or sum(map(len, parts)) >= _SHORTEST_QUOTE
    return is_telling and all(repeats(text, part) for part in parts)


def is_needed(name: str, value: Any, example: list[str]) -> bool:
    """Whether training without `value` would teach something else. `example` has the texts that are read."""
    if BOOKKEEPING.fullmatch(name):
        parts = value.items() if isinstance(value, dict) else ()  # as in `metadata`
        return any(re.fullmatch(_MATERIAL, str(inner)) and is_needed(inner, item, example) for inner, item in parts)
    if re.fullmatch("topics?|subject", name) and isinstance(value, str) and len(value.split()) <= _LONGEST_TOPIC:
        return False
    is_content = bool(_CONTENT.fullmatch(name))
    if is_content and isinstance(value, list):  # choices may be numbers
        value = [str(item) if isinstance(item, int | float) else item for item in value]
    texts = (text for text in texts_in(value) if (is_content or _is_prose(text)) and not _LINK.fullmatch(text))
    return any(not any(repeats(each, text) for each in example) and not is_copy_of(text, example) for text in texts)


def missing_input(rows: list[tuple[str, dict[str, Any]]]) -> str | None:
    """Of rows as their prompt and unread columns: where all ask the same, a column that tells them apart."""
    if len(rows) < 2 or len({prompt for prompt, _ in rows}) > 1:
        return None
    for name in rows[0][1]:
        values = {repr(value) for _, columns in rows if not _is_an_id(value := columns.get(name))}
        if not BOOKKEEPING.fullmatch(name) and 2 * len(values) > len(rows) and len(values) > 1:
            return name
    return None


def _is_an_id(value: Any) -> bool:
    return not isinstance(value, list | dict) and (not isinstance(value, str) or bool(re.fullmatch(r"\S*\d\S*", value)))


def _is_prose(text: str) -> bool:
    """As against a tag or a name, such as `natural language inference` or `Wall Street Journal`."""
    words = text.split()
    if "\n" in text or len(_UNSPACED_LETTER.findall(text[:1000])) > _LONGEST_UNSPACED_TAG:
        return True
    if not any(word[0].islower() and word not in _SMALL_WORDS for word in words):
        return len(words) > _LONGEST_TITLE
    is_a_sentence = text[-1] in ".?!:" or (text[0].isupper() and len(words) > 2)
    return len(words) > _LONGEST_TAG or (len(words) > 1 and is_a_sentence)
