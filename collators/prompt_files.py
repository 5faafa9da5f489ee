"""A file of prompts or conversations for a model to answer, in any format and form that training reads."""

import copy
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Any

from horizonlm_base.errors import UserError, log
from collators.account import COLUMN, FIELD, unread
from collators.fields import Fields, NeededColumn
from collators.prompts import Prompt, PromptCollator, PromptKeys
from collators.sft import NO_TEMPLATE
from collators.sources.base import BadRow, Record
from collators.sources.files import suffix_of
from collators.sources.finding import FORMATS
from collators.sources.opening import open_source
from collators.unread import PARTS_OF_A_TASK
from configs.schema import DatasetConfig


class _Reader(PromptCollator):
    """Its errors name no key of a run's config, since there is none."""

    questions = (*PromptCollator.questions, "text")
    system: str | None = None

    def _content(self, row: Fields) -> Any:
        if not row.keys() & set(self.questions):
            found = ", ".join(row)[:300] or "no value"
            raise BadRow(f"the row has {found}. Call its prompt one of: {', '.join(self.questions)}.")
        row.spare.append(f"(?!(?:{PARTS_OF_A_TASK})$).*")  # a file of prompts has no key to confirm a column with
        if self.system is not None and row.peek("system"):
            raise BadRow("the row has a `system` message of its own. Leave out --system.")
        return super()._content(row if self.system is None else row.overlaid({"system": self.system}))

    def _read(self, record: Record, notices: Counter[str]) -> Any:
        try:
            return super()._read(record, notices)
        except NeededColumn as error:
            raise BadRow(f"{error.finding}. Write it into the prompt, call it `context`, or remove it.") from error

    def _tokens(self, question: Any, notices: Counter[str]) -> list[int]:
        try:
            return super()._tokens(question, notices)
        except BadRow as error:
            if str(error) != NO_TEMPLATE:
                raise
            raise BadRow("a system message or a conversation needs a chat template, and none is in use.") from error


def read_prompts(
    path: str,
    tokenizer: Any,
    template_date: date | None,
    system: str | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> list[Prompt]:
    """One for each row, or each line of a text, in order. Without a `template_date`, no chat template is applied."""
    if (kind := FORMATS.get(suffix_of(path))) is None:
        raise UserError(f"Cannot tell the format of {path}. Give a file that ends in {', '.join(FORMATS)}.")
    keys = PromptKeys(
        max_length=sys.maxsize, tokenizer_url="the model", template_arguments=dict(template_arguments or {})
    )
    if template_date is None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = None
    reader, notices = _Reader(keys.model_copy(update={"template_date": template_date}), tokenizer), Counter[str]()
    reader.system = system
    source = open_source(DatasetConfig(path=path, text_rows="line" if kind == "text" else None))
    if not (prompts := reader.prompts(list(source), notices)):
        raise UserError(f"{path} has no rows. Give a file with a prompt in it.")
    for part in (COLUMN, FIELD):
        prefix = unread(part, "")
        if names := sorted(each.removeprefix(prefix) for each in notices if each.startswith(prefix)):
            log.warning(f"No part of a prompt in {path}: the {part}{'s' * (len(names) > 1)} {', '.join(names)}.")
    return prompts
