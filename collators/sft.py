"""Conversations, texts and token ids to examples whose targets all weigh the same."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from collators.chat.encoder import ChatEncoder
from collators.chat.messages import Conversation, find_conversations, read_content
from collators.chat.template import BORROW, ChatTemplate, Rendering
from collators.examples import Example
from collators.lengths import fit
from collators.rows import CONVERSATION_COLUMNS, RowGuard, missing_columns, read_row
from collators.sources.base import BadRow, Record, Row, Source
from collators.sources.text_files import CONTINUES
from collators.tokenized import read_tokenized
from configs.errors import UserError
from configs.schema import CollatorConfig

UNMASKED = "rows mark no answer, so all of their tokens carry loss"

_ROWS_CHECKED = 1000
_NO_TEMPLATE = f"the row is a conversation, and the tokenizer has no chat template. {BORROW}"
_Masked = tuple[np.ndarray, np.ndarray | None]
"""Token ids and which of them are targets; `None` where the row does not say."""


class SFTCollator:
    def __init__(self, config: CollatorConfig, tokenizer: Any) -> None:
        self.config, self.loss_on = config, config.loss_on
        self._origin = str(config.chat_template or config.tokenizer_url)
        self.template = ChatTemplate(tokenizer, config.template_date, self._origin) if tokenizer.chat_template else None
        self._encode, self._vocabulary = ChatEncoder(tokenizer), max(tokenizer.get_vocab().values()) + 1
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos: int | None = tokenizer.bos_token_id if starts_with_bos else None
        self._eos: int | None = tokenizer.eos_token_id

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        guard, examples = RowGuard(self.config), []
        for record in records:
            with guard.around(record, notices) as own:
                examples += self._examples(read_row(record), own)
        return examples

    def inspect(self, source: Source, label: str) -> int:
        """Check the form of a source's first rows, and that one of them gives an example."""
        guard, notices = RowGuard(self.config), Counter[str]()
        good, has_example = 0, False
        for record in itertools.islice(source, _ROWS_CHECKED):
            with guard.around(record, notices) as own:
                row = read_row(record)
                self._content(row)
                has_example = has_example or bool(self._examples(row, own))
                good += 1
        guard.report(label, any_is_good=good > 0)
        if not has_example:
            counts = "; ".join(f"{count:,} {notice}" for notice, count in notices.items())
            raise UserError(
                f"There is nothing to learn in the first {good:,} rows of {label}: {counts}. A conversation needs a "
                "message with the role `assistant` within data.collator.max_length, and a mask needs a 1."
            )
        return 1

    def _content(self, row: Row) -> _Masked | list[Conversation] | str:
        """A row in several forms, as Alpaca's with its `text`, is read in the one that marks the answer."""
        if "input_ids" in row:
            return read_tokenized(row, self._vocabulary)
        if conversations := find_conversations(row):
            return conversations
        if "text" in row:
            return read_content(row["text"], "`text`")
        raise missing_columns(row, f"{CONVERSATION_COLUMNS}; `text`; `input_ids`")

    def _examples(self, row: Row, notices: Counter[str]) -> list[Example]:
        examples = []
        for tokens, mask in self._sequences(row, notices):
            if mask is None and self.loss_on == "auto":
                notices[UNMASKED] += 1
            elif mask is None and self.loss_on != "all":
                raise BadRow(
                    f"the row marks no answer, so data.collator.loss_on={self.loss_on} cannot apply. Use auto."
                )
            is_target = np.ones(len(tokens), bool) if mask is None or self.loss_on == "all" else mask
            for part in fit(is_target, self.config.max_length, self.config.overlong, notices):
                weights = is_target[part].astype(np.float32)
                examples.append(Example.from_sequence(tokens[part], weights, np.zeros_like(tokens[part])))
        return examples

    def _sequences(self, row: Row, notices: Counter[str]) -> list[_Masked]:
        content = self._content(row)
        if isinstance(content, tuple):
            tokens, mask = content
            return [(tokens, _last_run(mask) if mask is not None and self.loss_on == "last_turn" else mask)]
        if isinstance(content, str):
            tokens = self._encode.ids(content)
            return [(self._framed(tokens, ends=not row.get(CONTINUES))[0] if len(tokens) else tokens, None)]
        if self.template is None:
            if not isinstance(row.get("prompt"), str):
                raise BadRow(_NO_TEMPLATE)
            return [self._joined(conversation) for conversation in content]
        return [self._encode(self.template.render(self._with_weights(each), notices)) for each in content]

    def _with_weights(self, conversation: Conversation) -> Conversation:
        """Weight 0 on the messages before those that `loss_on` selects."""
        messages, first = conversation.messages, conversation.completion_start or 0
        last = {message["role"]: index for index, message in enumerate(messages)}
        if self.loss_on == "last_turn":
            first = last.get("assistant", 0)
        elif self.loss_on == "assistant":
            first = 0
        elif self.loss_on == "completion" and conversation.completion_start is None:
            questions = (n for n in range(last.get("assistant", 0)) if messages[n]["role"] == "user")
            first = max(questions, default=0)
        return conversation._replace(messages=[each | {"weight": 0} for each in messages[:first]] + messages[first:])

    def _joined(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """Without a template, a `completion` goes on from its `prompt` as plain text."""
        roles = [message["role"] for message in conversation.messages]
        if roles != ["user", "assistant"] or conversation.tools:
            raise BadRow(_NO_TEMPLATE)
        prompt, completion = (message["content"] for message in conversation.messages)
        tokens, mask = self._encode(Rendering(prompt + completion, [(len(prompt), len(prompt + completion))]))
        framed, before = self._framed(tokens, ends=True)
        return framed, np.pad(mask, (before, len(framed) - len(tokens) - before), constant_values=(False, True))

    def _framed(self, tokens: np.ndarray, ends: bool) -> tuple[np.ndarray, int]:
        """With one start token, if the tokenizer uses that, and one end token; and how many were put in front."""
        if self._eos is None:
            raise UserError("The tokenizer has no token to end a text with. Choose one with data.collator.end_of_turn.")
        start = [] if self._bos is None or self._bos in tokens[:1] else [self._bos]
        end = [self._eos] if ends and self._eos not in tokens[-1:] else []
        return np.concatenate([start, tokens, end]).astype(np.int32), len(start)


class PretrainCollator(SFTCollator):
    """Every token is a target, whatever the row marks."""

    def __init__(self, config: CollatorConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.loss_on = "all"

    def _content(self, row: Row) -> _Masked | list[Conversation] | str:
        has_text = "text" in row and "input_ids" not in row
        return super()._content({"text": row["text"]} if has_text else row)


def _last_run(mask: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(mask[1:] & ~mask[:-1])
    return mask & (np.arange(len(mask)) > starts[-1]) if len(starts) else mask
