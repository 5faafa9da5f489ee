"""A row of preference data as conversations.

A pair gives two, the better one first, that differ only from their answers on. An answer with a label gives one.
"""

import contextlib
import os
from typing import Any

from collators.chat.flags import as_switch, verdict_columns
from collators.chat.messages import (
    Conversation,
    find_conversations,
    instruction_text,
    read_conversation,
    read_exchange,
    with_context,
)
from collators.fields import Fields
from collators.rows import HIDDEN, MESSAGE_LISTS, PAIR_PROMPTS, missing_columns, parsed
from collators.sources.base import BadRow
from collators.unread import WORKINGS

_COLUMNS = "`chosen` and `rejected`; `output_1`, `output_2` and `label`"
_LABELLED_COLUMNS = f"`prompt`, `completion` and a true or false `label`; `messages` and such a `label`; {_COLUMNS}"
_LABELS = ("label", "kto_tag", f"{HIDDEN}label")
"""The second is LLaMA-Factory's. `columns` hides `label` if it names only a prompt and a completion."""


def read_pair(row: Fields) -> list[Conversation]:
    answers, prompt = _answers(row), _prompt(row)
    row.spare.append(WORKINGS)  # beside a pair, it is a judge's
    if is_bare_text(row):
        return _split_texts(answers[0], answers[1], row)
    if prompt is not None:
        pair = [read_exchange(prompt, answer, row, "prompt/answer") for answer in answers]
        # Some sets give the prompt, and then give it again at the start of each answer.
        if all(each.messages[each.completion_start or 0]["role"] == "assistant" for each in pair):
            return pair
    pair = _split_conversations(*(read_conversation(answer, row, "chosen/rejected") for answer in answers))
    if isinstance(prompt, str) and not any(prompt.strip() in message["content"] for message in pair[0].messages):
        row.taken -= {"context", *(column for columns in PAIR_PROMPTS for column in columns)}
    return pair


def is_pair(row: Fields) -> bool:
    return ("chosen" in row and "rejected" in row) or "output_1" in row


def read_labelled(row: Fields) -> Conversation:
    """In any form of conversation. Where the row marks no completion, that is what follows the user's last message."""
    read_label(row)
    # Without its label, or an undesirable answer would be refused as one that is not to be learnt.
    if not (conversations := find_conversations(row.overlaid(dict.fromkeys([*_LABELS, *verdict_columns(row)])))):
        raise missing_columns(row, _LABELLED_COLUMNS)
    if len(conversations) > 1:
        raise BadRow("the row has several `instances` and one label. Give each a row of its own.")
    (conversation,) = conversations
    roles, start = [message["role"] for message in conversation.messages], conversation.completion_start
    if start is None:
        start = max((number + 1 for number, role in enumerate(roles) if role == "user"), default=0)
    if start == len(roles):
        raise BadRow("the conversation ends with the user, so it has no answer to go with the label. Add one.")
    if conversation.completion_start is not None and roles[start] != "assistant":
        raise BadRow(
            f"the completion starts with a message of the {roles[start]}, and must start with the assistant's. If it "
            "is the whole conversation, set 'data.dataset.columns={messages:completion}'."
        )
    return conversation._replace(completion_start=start)


def read_label(row: Fields) -> bool:
    """Whether the row's one answer is desirable."""
    if (column := next((name for name in _LABELS if name in row), None)) is None:
        raise missing_columns(row, _LABELLED_COLUMNS)
    if (is_desirable := as_switch(row[column])) is None:
        raise BadRow(
            f"`{column.removeprefix(HIDDEN)}` is {row[column]!r:.80}. It must be true or 1 for a desirable answer, "
            "and false or 0 for an undesirable one."
        )
    return is_desirable


def is_bare_text(row: Fields) -> bool:
    """Two whole texts that start alike. They have their own formatting, so no chat template applies."""
    return is_pair(row) and _prompt(row) is None and all(isinstance(answer, str) for answer in _answers(row))


def _answers(row: Fields) -> list[Any]:
    if "chosen" in row and "rejected" in row:
        return [as_value(row["chosen"]), as_value(row["rejected"])]
    if not {"output_1", "output_2", "label"} <= row.keys():
        raise missing_columns(row, _COLUMNS)
    if (label := str(row["label"]).strip().removesuffix(".0")) not in ("1", "2"):
        raise BadRow(f"`label` is {row['label']!r}. It must be 1 or 2, the number of the better output.")
    return [as_value(row[f"output_{number}"]) for number in ("12" if label == "1" else "21")]


def _prompt(row: Fields) -> Any:
    column = next((columns[0] for columns in PAIR_PROMPTS if columns[0] in row), None)
    if column == "instruction":
        return instruction_text(row)
    if column in MESSAGE_LISTS:
        messages = parsed(row[column], column)
        return None if messages == row.get("chosen") else messages
    return with_context(as_value(row[column]), row) if column else None


def as_value(field: Any) -> Any:
    """Text, or a list of messages, which a CSV file holds as JSON."""
    if isinstance(field, str) and field.lstrip().startswith("[") and '"role"' in field:
        with contextlib.suppress(BadRow):  # then it is an answer that only looks like JSON
            return parsed(field, "a field")
    return [field] if isinstance(field, dict) else field


def _split_conversations(chosen: Conversation, rejected: Conversation) -> list[Conversation]:
    before_the_last = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    same = [first == second for first, second in before_the_last]
    start = [*same, False].index(False)
    if start == 0 or any(each.messages[start]["role"] != "assistant" for each in (chosen, rejected)):
        raise BadRow(
            "`chosen` and `rejected` must share a prompt, and first differ in a message of the assistant. "
            "Correct the row, or add a `prompt`."
        )
    return [each._replace(completion_start=start) for each in (chosen, rejected)]


def _split_texts(chosen: str, rejected: str, row: Fields) -> list[Conversation]:
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are no paths)
    if (start := max(shared.rfind(" "), shared.rfind("\n"))) <= 0:  # an answer starts with a whole word
        raise BadRow("the row has no `prompt`, and `chosen` and `rejected` do not start with the same text. Add one.")
    return [read_exchange(shared[:start], text[start:], row, "chosen/rejected") for text in (chosen, rejected)]
