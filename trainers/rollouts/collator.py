"""GRPO's collator. Data workers import this module, so it must not import JAX."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from horizonlm_base.answer_extraction import without_thought
from horizonlm_base.errors import UserError, log, suggest
from horizonlm_base.watchdog import CallTimeout, call_within
from collators.chat.template import TEMPLATE_ADVICE
from collators.parsing import Fields
from collators.prompts import (
    VERL_ANSWER,
    CompletionKeys,
    ParsedPrompt,
    Prompt,
    PromptCollator,
    as_reference,
    find_reference,
)
from collators.rows import HIDDEN, field_at, listed_columns
from collators.sft import ROWS_CHECKED
from collators.sources.base import BadRow, Record, Row, SemicolonRow, Source, errors_at
from configs.schema.rewards import RewardConfig
from trainers.rollouts.mathematics.spelling import after_reasoning, has_decimal_comma, normalize

ENVIRONMENT_COLUMN = "environment"
_ROWS_SEARCHED_FOR_COLUMNS = 20_000
_PARSING_SECONDS = 30
_OR_SKIP = "data.collator.skip_bad_rows=true leaves such rows out."


class Signature(NamedTuple):
    """This is what a user's reward function requires of the data."""

    reward: str
    given: Sequence[str]
    """It can get these arguments whatever the data."""
    columns: Sequence[str]
    """Its other parameters without a default must be columns."""
    needs_ground_truth: bool


def ground_truth(row: Row) -> Any:
    """Return what verl's functions get under that name: verl's own field as it is, or else the row's right answer."""
    if (own := field_at(row, VERL_ANSWER)) is not None:
        return own
    return as_reference(found[1]) if (found := find_reference(row)) else None


class RewardedPromptCollator(PromptCollator):
    """This collator checks that the data has what the rewards need, and gives every prompt the same columns."""

    def __init__(
        self,
        config: CompletionKeys,
        tokenizer: Any,
        rewards: Sequence[RewardConfig],
        signatures: Sequence[Signature] = (),
        source_count: int = 1,
    ) -> None:
        """A function's column may be in any of the run's sources, so it is missed only when all have been inspected."""
        self._reference_rewards = [each for each in rewards if each.needs_reference]
        super().__init__(config, tokenizer, [each.column for each in self._reference_rewards], bool(signatures))
        self._signatures, self._source_count = signatures, source_count
        self._inspected: list[Source] = []
        self._columns: dict[str, None] = {}
        self._decimal_commas: dict[str, str] = {}
        """For each file, this says why its right answers may have decimal commas."""

    def inspect(self, source: Source, label: str) -> int:
        if self._signatures:
            self._find_columns(
                itertools.islice(source, _ROWS_SEARCHED_FOR_COLUMNS if source.num_rows else ROWS_CHECKED)
            )
        if any(each.name == "math" for each in self._reference_rewards):
            self._find_decimal_commas(source)
        records_in_a_row = super().inspect(source, label)
        self._inspected.append(source)
        if len(self._inspected) == self._source_count:
            sources, self._inspected = self._inspected, []  # The collator is sent to data workers, without them.
            self._check_signatures(sources)
        return records_in_a_row

    def prompts(self, records: Sequence[Record], notices: Counter[str]) -> list[Prompt]:
        return [each._replace(columns=self._columns | each.columns) for each in super().prompts(records, notices)]

    def _read(self, record: Record, notices: Counter[str]) -> tuple[Fields, Any]:
        row, content = super()._read(record, notices)
        references = cast(ParsedPrompt, content).references
        needy = [each.reward for each in self._signatures if each.needs_ground_truth]
        if needy and ground_truth(row) is None:
            raise BadRow(
                f"the reward {needy[0]} needs `ground_truth`, from `{VERL_ANSWER}` or `answer`. The row has "
                f"{listed_columns(row)}. Name the column as in 'data.dataset.columns={{answer:NAME}}'."
            )
        for reward in self._reference_rewards:
            if reward.name == "judge":
                continue
            if not (reference := without_thought(references[reward.column], pattern=reward.pattern)).strip():
                raise BadRow(f"the right answer is only a thought. Put the result after it. {_OR_SKIP}")
            if reward.name == "math":
                self._check_mathematics(reference, reward.decimal_comma, self._decimal_commas.get(_file_of(record)))
        return row, content

    def _check_mathematics(self, reference: str, decimal_comma: bool | None, sign_of_commas: str | None) -> None:
        from trainers.rollouts.mathematics.judging import parse_right_answer  # SymPy is slow to import.

        try:
            call_within(_PARSING_SECONDS, functools.partial(parse_right_answer, reference, decimal_comma))
        except CallTimeout:
            raise BadRow(f"the right answer is too involved to be read. Simplify it. {_OR_SKIP}") from None
        except BadRow as error:
            raise BadRow(f"{error}. {_OR_SKIP}") from None
        result = after_reasoning(reference)
        if sign_of_commas and decimal_comma is None and normalize(result) != normalize(result, comma_is_decimal=True):
            raise BadRow(
                f"the right answer `{result:.60}` may have decimals or thousands, since {sign_of_commas}. "
                f"Set {{name: math, decimal_comma: true}} or false. {_OR_SKIP}"
            )

    def _find_columns(self, records: Iterator[Record]) -> None:
        for record in records:
            with _ignoring_bad_row(record):
                self._columns |= dict.fromkeys(name.removeprefix(HIDDEN) for name in record.load())

    def _missing_columns(self) -> list[tuple[Signature, str]]:
        columns = self._columns.keys() - {"prompt"}  # A function gets that one as `prompts`.
        return [(each, name) for each in self._signatures for name in each.columns if name not in columns]

    def _check_signatures(self, sources: Sequence[Source]) -> None:
        """Before refusing a parameter, search the rest of the rows for it, or a longer start of a stream."""
        for source in sources:
            if not (missing := self._missing_columns()):
                return
            if (source.num_rows or 0) > _ROWS_SEARCHED_FOR_COLUMNS:
                log.info(f"Searching {source.num_rows:,} rows for `{missing[0][1]}`, as the first ones lack it.")
            records = itertools.islice(source, source.num_rows or _ROWS_SEARCHED_FOR_COLUMNS)
            self._find_columns(itertools.takewhile(lambda _: self._missing_columns(), records))
        for signature, name in self._missing_columns()[:1]:
            columns = [each for each in self._columns if each != "prompt" and each not in signature.given]
            mapping = f" 'data.dataset.columns={{{name}:NAME}}' takes it from another column."
            raise UserError(
                f"The reward {signature.reward} needs the argument `{name}`, and the data has no such column."
                f"{suggest(name, [*signature.given, *columns])} It can take {', '.join(signature.given)}, and the "
                f"columns: {listed_columns(dict.fromkeys(columns))}. Rename the parameter or give it a "
                f"default, or give its value in trainer.rewards with {{file: …, function: …, kwargs: {{{name}: …}}}}."
                + (mapping if name in ("answer", "solution") else "")
            )

    def _find_decimal_commas(self, source: Source) -> None:
        with_semicolons, with_points, swapped = set(), set(), str.maketrans(".,", ",.")
        for record in itertools.islice(source, ROWS_CHECKED):
            with _ignoring_bad_row(record):
                references = cast(ParsedPrompt, super()._read(record, Counter())[1]).references
                if any(has_decimal_comma(after_reasoning(each)) for each in references.values()):
                    sign = f"{record.origin} has a decimal comma or points between thousands"
                    self._decimal_commas.setdefault(_file_of(record), sign)
                if any(has_decimal_comma(after_reasoning(each).translate(swapped)) for each in references.values()):
                    with_points.add(_file_of(record))
                if isinstance(record.load(), SemicolonRow):
                    with_semicolons.add(_file_of(record))
        for file in with_semicolons - with_points:
            self._decimal_commas.setdefault(file, "spreadsheets write semicolons where the comma is the decimal mark")


class EpisodeCollator(RewardedPromptCollator):
    """This collator shows the model its tools. With an environment, a row needs no prompt."""

    def offer(self, tools: Mapping[str | None, list[dict[str, Any]]], has_environment: bool) -> None:
        """`tools` has the schemas for each environment that a row may name, or else those for `None`."""
        if self.template is None:
            raise UserError(f"Episodes need a chat template, which says what lies between turns. {TEMPLATE_ADVICE}")
        self._tools, self._has_environment = tools, has_environment
        self._uses_all_columns |= has_environment

    def _content(self, row: Fields) -> Any:
        if self._has_environment and not any(str(row.peek(name) or "").strip() for name in self.prompt_columns):
            row["prompt"] = [{"role": "user", "content": ""}]
        name = None if None in self._tools else str(row.get(ENVIRONMENT_COLUMN, "")).strip()
        if name not in self._tools:
            known = ", ".join(map(str, self._tools))
            raise BadRow(f"its column `{ENVIRONMENT_COLUMN}` must name one of {known}, and has {name!r:.60}.")
        parsed = super()._content(row)
        conversation, offered = parsed.conversation, [each["function"]["name"] for each in self._tools[name]]
        if conversation.is_rendered or conversation.messages[-1]["role"] == "assistant":
            raise BadRow("an episode needs a plain prompt, without a template applied and without a prefill.")
        listed = (
            each["function"] if isinstance(each.get("function"), dict) else each for each in conversation.tools or ()
        )
        if lacking := [each.get("name") for each in listed if each.get("name") not in offered]:
            raise BadRow(
                f"its `tools` list {lacking[0]}, which the run cannot call. Add that to trainer.tools, or set "
                "'data.dataset.ignore_columns=[tools]'."
            )
        return parsed._replace(conversation=conversation._replace(tools=self._tools[name] or None))


@contextlib.contextmanager
def _ignoring_bad_row(record: Record) -> Iterator[None]:
    """A bad row can be ignored here, since `inspect` goes on to report or count it."""
    with errors_at(record.origin), contextlib.suppress(BadRow):
        yield


def _file_of(record: Record) -> str:
    return record.origin.rpartition(", ")[0]
