"""Loading a file of prompts for `generate`, in any file format and row format that training accepts."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any

from horizonlm_base.errors import UserError, log
from collators.images.processing import ImageProcessor
from collators.images.rows import ImageRows, files_in
from collators.parsing import Fields, NeededColumn
from collators.prompts import ParsedPrompt, Prompt, PromptCollator, PromptKeys
from collators.sft import NO_TEMPLATE
from collators.sources.base import BadRow, Record, errors_at
from collators.sources.files import FORMATS, suffix_of
from collators.sources.opening import open_source
from collators.unused import COLUMN, FIELD, TASK_COLUMNS, unused_notice
from configs.schema import DatasetConfig


class _FileCollator(PromptCollator):
    """Its errors name no key of a run's config, since there is none."""

    prompt_columns = (*PromptCollator.prompt_columns, "text")
    system: str | None = None

    def _content(self, row: Fields) -> Any:
        if not row.keys() & set(self.prompt_columns):
            found = ", ".join(row)[:300] or "no value"
            raise BadRow(f"the row has {found}. Call its prompt one of: {', '.join(self.prompt_columns)}.")
        row.spare.append(f"(?!(?:{TASK_COLUMNS})$).*")  # There is no `ignore_columns` key to allow a column here.
        if self.system is not None and row.peek("system"):
            raise BadRow("the row has a `system` message of its own. Leave out --system.")
        return super()._content(row if self.system is None else row.overlaid({"system": self.system}))

    def _read(self, record: Record, notices: Counter[str]) -> Any:
        try:
            return super()._read(record, notices)
        except NeededColumn as error:
            raise BadRow(f"{error.finding}. Write it into the prompt, call it `context`, or remove it.") from error

    def _tokens(self, question: ParsedPrompt, row: Fields, notices: Counter[str]) -> list[int]:
        try:
            return super()._tokens(question, row, notices)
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
    open_images: Callable[[], ImageProcessor] | None = None,
) -> list[Prompt]:
    """Return a prompt for each row or line of text. Without a `template_date`, no chat template is applied.

    A vision-language model gives `open_images`, which is called if a row has an image.
    """
    if (kind := FORMATS.get(suffix_of(path))) is None:
        raise UserError(f"Cannot tell the format of {path}. Give a file that ends in {', '.join(FORMATS)}.")
    keys = PromptKeys(
        max_length=sys.maxsize, tokenizer_url="the model", template_arguments=dict(template_arguments or {})
    )
    if template_date is None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = None
    collator, notices = (
        _FileCollator(keys.model_copy(update={"template_date": template_date}), tokenizer),
        Counter[str](),
    )
    collator.system = system
    source = open_source(DatasetConfig(path=path, text_rows="line" if kind == "text" else None))
    if open_images:
        source = ImageRows().wrap(source, path)
        collator.images = open_images() if any(files_in(source)) else None
    if not (prompts := collator.prompts(list(source), notices)):
        raise UserError(f"{path} has no rows. Give a file with a prompt in it.")
    for prompt in prompts:
        with errors_at(prompt.origin):
            for picture in prompt.pictures:
                picture.pixels()  # A damaged image is refused before any answer. All pixels would not fit in memory.
    for part in (COLUMN, FIELD):
        prefix = unused_notice(part, "")
        if names := sorted(each.removeprefix(prefix) for each in notices if each.startswith(prefix)):
            log.warning(f"No part of a prompt in {path}: the {part}{'s' * (len(names) > 1)} {', '.join(names)}.")
    return prompts
