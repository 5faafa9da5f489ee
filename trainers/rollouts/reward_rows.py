"""Prompts with what their rewards need: right answers that can be judged, and the same columns in every row."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from horizonlm_base.patterns import without_thought
from horizonlm_base.watchdog import TimeIsUp, call_within
from collators.prompts import Prompt, PromptCollator
from collators.rows import HIDDEN
from collators.sft import ROWS_CHECKED
from collators.sources.base import BadRow, Record, Source, blamed
from configs.schema.rewards import RewardConfig
from trainers.rollouts.mathematics.spelling import after_working, has_decimal_comma, respell

_ROWS_SEARCHED_FOR_COLUMNS = 20_000
_READING_SECONDS = 30
_OR_SKIP = "data.collator.skip_bad_rows=true leaves such rows out."


class RewardRows(PromptCollator):
    def __init__(
        self, config: Any, tokenizer: Any, rewards: Sequence[RewardConfig], parameters: Collection[str] = ()
    ) -> None:
        """`parameters` are those that the user's functions cannot be called without."""
        self._judges = [each for each in rewards if each.needs_reference]
        self._has_functions = any(each.file for each in rewards)
        super().__init__(config, tokenizer, [each.column for each in self._judges], self._has_functions)
        self._parameters = parameters
        self._columns: dict[str, None] = {}
        self._decimal_commas: dict[str, str] = {}
        """By file, a row whose right answer has one."""

    def inspect(self, source: Source, label: str) -> int:
        if self._has_functions:
            self._find_columns(source)
        if any(each.name == "math" for each in self._judges):
            self._find_decimal_commas(source)
        return super().inspect(source, label)

    def prompts(self, records: Sequence[Record], notices: Counter[str]) -> list[Prompt]:
        return [each._replace(columns=self._columns | each.columns) for each in super().prompts(records, notices)]

    def _read(self, record: Record, notices: Counter[str]) -> tuple[Any, Any]:
        question: Any
        row, question = super()._read(record, notices)
        for judge in self._judges:
            if not (reference := without_thought(question.references[judge.column], pattern=judge.pattern)).strip():
                raise BadRow(f"the right answer is only a thought. Put the result after it. {_OR_SKIP}")
            if judge.name == "math":
                self._check_mathematics(reference, judge.decimal_comma, self._decimal_commas.get(_file_of(record)))
        return row, question

    def _check_mathematics(self, reference: str, decimal_comma: bool | None, row_with_comma: str | None) -> None:
        from trainers.rollouts.mathematics.judging import read_right_answer  # with it comes SymPy

        try:
            call_within(_READING_SECONDS, functools.partial(read_right_answer, reference, decimal_comma))
        except TimeIsUp:
            raise BadRow(f"the right answer is too involved to be read. Simplify it. {_OR_SKIP}") from None
        except BadRow as error:
            raise BadRow(f"{error}. {_OR_SKIP}") from None
        result = after_working(reference)
        if row_with_comma and decimal_comma is None and respell(result) != respell(result, comma_is_decimal=True):
            raise BadRow(
                f"the right answer `{result:.60}` may have decimals or thousands, since {row_with_comma} has a decimal "
                f"comma. Set {{name: math, decimal_comma: true}} or false. {_OR_SKIP}"
            )

    def _find_columns(self, source: Source) -> None:
        most = _ROWS_SEARCHED_FOR_COLUMNS if source.num_rows else ROWS_CHECKED
        for record in itertools.islice(source, most):
            with _passing_over_a_bad(record):
                self._columns |= dict.fromkeys(name.removeprefix(HIDDEN) for name in record.load())
        if not source.num_rows or source.num_rows > most:  # a later row may have them
            self._columns |= dict.fromkeys(self._parameters)

    def _find_decimal_commas(self, source: Source) -> None:
        for record in itertools.islice(source, ROWS_CHECKED):
            with _passing_over_a_bad(record):
                question: Any = super()._read(record, Counter())[1]
                if any(has_decimal_comma(after_working(each)) for each in question.references.values()):
                    self._decimal_commas.setdefault(_file_of(record), record.origin)


@contextlib.contextmanager
def _passing_over_a_bad(record: Record) -> Iterator[None]:
    """The check that follows reports or counts it."""
    with blamed(record.origin), contextlib.suppress(BadRow):
        yield


def _file_of(record: Record) -> str:
    return record.origin.rpartition(", ")[0]
