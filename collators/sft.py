"""The collators for SFT and pre-training, which turn conversations, texts and token ids into examples."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from horizonlm_base.errors import UserError
from horizonlm_base.pictures import Picture, pictures_within
from collators.chat import reasoning
from collators.chat.compatibility import LOST_PROMPT, LOST_REASONING
from collators.chat.encoder import ChatEncoder
from collators.chat.jinja import ARGUMENTS_KEY, check_arguments
from collators.chat.messages import ARGUMENTS, Conversation, find_conversations, read_content
from collators.chat.template import OTHER_END, OTHER_START, TEMPLATE_ADVICE, Rendering, template_of, without_end
from collators.examples import Example
from collators.images.processing import ImageProcessor
from collators.lengths import CUT_IMAGE, NO_TARGET, fit
from collators.parsing import Fields, NeededColumn, parse_row
from collators.rows import CONVERSATION_COLUMNS, IMAGE_MARK, IMAGES, MASKS, RowGuard, missing_columns, parsed
from collators.sources.base import CONTINUES, BadRow, Record, Row, Source, VerbatimFloat
from collators.unused import FIELD, UnusedInputs, distinguishing_column, unused_notice
from configs.schema import CollatorConfig

UNMASKED = "rows mark no answer, so all of their tokens carry loss"

ROWS_CHECKED, _TOKENS_CHECKED = 1000, 2_000_000
NO_TEMPLATE = f"the row is a conversation, and the tokenizer has no chat template. {TEMPLATE_ADVICE}"
UNUSED_ARGUMENTS = (
    f"the row has `{ARGUMENTS}`, and no chat template applies to it. Set data.dataset.ignore_columns=[{ARGUMENTS}]."
)
_Masked = tuple[np.ndarray, np.ndarray | None]
"""Token ids and a mask of the targets. The mask is `None` if the row marks no answer."""
_Content = _Masked | list[Conversation] | str
_NO_LABEL = -100


class TextKeys(CollatorConfig):
    overlong: Literal["auto", "keep_start", "keep_end", "drop", "split"] = "auto"
    """What becomes of an example over `max_length`. `auto` splits one whose tokens all carry loss. Under a limit that
    you set, any other keeps its start, or its end if the start has no target."""


class SFTKeys(TextKeys):
    loss_on: Literal["auto", "assistant", "last_turn", "completion", "all"] = "auto"
    """The targets. `auto` takes the completion or mask if a row has one, else the assistant's turns, else all of a
    text."""
    example_per_turn: Literal["auto"] | bool = "auto"
    """Make an example of each assistant's turn, after the prompt that a server builds for it. `auto` does so where the
    chat template would drop an answer's reasoning, or start the answer otherwise than its prompt does."""

    @model_validator(mode="after")
    def _check_targets_count_once(self) -> Self:
        if self.example_per_turn is True and self.loss_on == "all":
            raise ValueError(
                "with example_per_turn, loss_on=all would train on early turns many times. Drop one of them"
            )
        return self

    def answers_only(self) -> Self:
        return super().answers_only().model_copy(update={"loss_on": "auto"} if self.loss_on == "all" else {})


class SFTCollator:
    """Turns rows into examples whose targets all have weight 1.

    A row goes through `_content`, which parses its columns, and `_examples`, which tokenises the result and fits it to
    the length limit. The collators of other objectives override these two.
    """

    Keys: type[CollatorConfig] = SFTKeys
    advice = (
        "A conversation needs a message with the role `assistant` within data.collator.max_length, "
        "and a mask needs a 1."
    )
    """The advice in the error for data that gives no example."""
    images: ImageProcessor | None = None
    """A run that reads images sets this."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        self.config, self.loss_on, self.unused_inputs = config, getattr(config, "loss_on", "auto"), UnusedInputs()
        self._per_turn = getattr(config, "example_per_turn", "auto")
        check_arguments(tokenizer, config.template_arguments, ARGUMENTS_KEY)
        self.template = None
        if tokenizer.chat_template:
            self.template = template_of(tokenizer, config)
        elif self._per_turn is True:
            raise UserError(f"data.collator.example_per_turn needs a chat template. {TEMPLATE_ADVICE}")
        self._encode, self._vocabulary = ChatEncoder(tokenizer), max(tokenizer.get_vocab().values()) + 1
        starts_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._bos: int | None = tokenizer.bos_token_id if starts_with_bos else None
        self._eos: int | None = tokenizer.eos_token_id
        self._eos_text: str | None = tokenizer.eos_token

    def __call__(self, records: Sequence[Record], notices: Counter[str]) -> list[Example]:
        guard, examples = RowGuard(self.config), []
        for record in records:
            with guard.around(record, notices) as own:
                examples += self._examples(*self._read(record, own), own)
        return examples

    def inspect(self, source: Source, label: str) -> int:
        """Check that a source's first rows parse and give an example. Return the number of records in a row."""
        guard, notices = RowGuard(self.config), Counter[str]()
        good, has_example, tokens, asked = 0, False, 0, list[tuple[str, Row]]()
        for record in itertools.islice(source, ROWS_CHECKED):
            with guard.around(record, notices) as own:
                row, content = self._read(record, own)
                if not has_example or tokens < _TOKENS_CHECKED:
                    examples = self._examples(row, content, own)
                    tokens += sum(len(example.tokens) for example in examples)
                    has_example = has_example or (bool(examples) and self._teaches(own))
                if isinstance(content, list) and row.unused_columns:
                    asked.append((repr((content[0].messages[:-1], row.pictures)), row.unused_columns))
                self.unused_inputs.collect(own, label)
                good += 1
        guard.report(label, any_is_good=good > 0)
        if len(asked) == good and (name := distinguishing_column(asked)):
            raise UserError(
                f"The first rows of {label} all have the same prompt, and {NeededColumn(name, asked[0][1][name])}"
            )
        if not has_example:
            counts = "; ".join(f"{count:,} {notice}" for notice, count in notices.items())
            raise UserError(f"There is nothing to learn in the first {good:,} rows of {label}: {counts}. {self.advice}")
        return 1

    def _teaches(self, notices: Counter[str]) -> bool:
        """Tell whether the examples of a row with these notices give a gradient."""
        return True

    def _read(self, record: Record, notices: Counter[str]) -> tuple[Fields, _Content]:
        row, content = parse_row(record, self._content, self._renders, notices)
        messages = (message for each in content for message in each.messages) if isinstance(content, list) else ()
        if self.loss_on == "all" and any(message.get("weight") == 0 for message in messages):
            notices[unused_notice(FIELD, "weight, or the like, since every token carries loss")] = 1
        if self.images:
            row.pictures = self._pictures(row, content)
        return row, content

    def _pictures(self, row: Fields, content: Any) -> tuple[Picture, ...]:
        """Read the headers of a row's images, and check that the chat template gives each its place."""
        assert self.images
        files = row.peek(IMAGES) or []
        conversations = [content.conversation] if hasattr(content, "conversation") else content
        if not (self.template and isinstance(conversations, list)):
            if files:
                raise BadRow("an image needs a conversation and a chat template, and this row is plain text.")
            return ()
        for each in conversations:
            if files:
                self.images.check_places(
                    self.template.prompt(each) if each.is_rendered else self.template.text(each), len(files)
                )
            elif self.images.is_in_use and any(
                m["role"] == "user" and IMAGE_MARK in m["content"] for m in each.messages
            ):
                raise BadRow(
                    f"the text has {IMAGE_MARK}, and the row has no image. Give it one in `image` or `images`, or name "
                    "their column as in 'data.dataset.columns={images:NAME}'."
                )
        return tuple(map(self.images.picture, files))

    def _encode_with_images(self, rendering: Rendering, row: Fields) -> tuple[np.ndarray, np.ndarray]:
        return self._encode(self.images.expanded(rendering, row.pictures) if self.images else rendering)

    def _renders(self, role: str, field: str) -> bool:
        if self._per_turn and role == "assistant" and field in reasoning.FIELDS:
            return True  # it is moved to where the template reads it
        return self.template is not None and self.template.renders(role, field)

    def _content(self, row: Fields) -> _Content:
        """Parse a row. If it has several forms, as Alpaca's has with `text`, the one that marks the answer wins."""
        if "input_ids" in row:
            return _read_tokenized(row, self._vocabulary)
        if conversations := find_conversations(row):
            return self._ended_once(conversations, row)
        if "text" in row:
            return self._text(row)
        raise missing_columns(row, f"{CONVERSATION_COLUMNS}; `text`; `input_ids`")

    def _text(self, row: Fields) -> str:
        text = read_content(row["text"], "`text`")
        row.spare.append("title")
        is_ended = self._eos_text and not row.get(CONTINUES) and text.rstrip().endswith(self._eos_text)
        return text.rstrip() if is_ended else text  # or a second end token would follow the last line break

    def _ended_once(self, conversations: list[Conversation], row: Fields, is_bare: bool = False) -> list[Conversation]:
        """Strip end tokens that a row spells out, and recognise a template that is applied already."""
        if self.template is None or is_bare:
            # An end token that is the last thing in the text is taken as it is.
            return [
                without_end(each, self._eos_text) if each.messages[-1]["content"][-1:].isspace() else each
                for each in conversations
            ]
        return list(map(self.template.applied_once, conversations))

    def _examples(self, row: Fields, content: _Content, notices: Counter[str]) -> list[Example]:
        examples = []
        for tokens, mask in self._sequences(row, content, notices):
            if mask is None and self.loss_on == "auto":
                notices[UNMASKED] += 1
            elif mask is None and self.loss_on != "all":
                raise BadRow(
                    f"the row marks no answer, so data.collator.loss_on={self.loss_on} cannot apply. Use auto."
                )
            is_target = np.ones(len(tokens), bool) if mask is None or self.loss_on == "all" else mask
            if row.pictures:
                examples += self._with_pictures(tokens, is_target, row.pictures, notices)
            else:
                parts = fit(is_target, self.config, self.config.overlong, notices)
                examples += [_next_token_example(tokens[part], is_target[part]) for part in parts]
        return examples

    def _with_pictures(
        self, tokens: np.ndarray, is_target: np.ndarray, pictures: tuple[Picture, ...], notices: Counter[str]
    ) -> list[Example]:
        """An image is never a target. An example that is too long may lose its end, but nothing before an answer."""
        is_target, pending = is_target & (tokens != pictures[0].token), Counter[str]()
        parts = fit(is_target, self.config, self.config.overlong, pending)
        if len(tokens) > self.config.length_limit:
            parts = [slice(part.start, part.start + int(np.flatnonzero(is_target[part])[-1]) + 1) for part in parts]
        kept = [pictures_within(tokens, pictures, part) for part in parts]
        if None in kept or (pending[NO_TARGET] and is_target.any()):
            notices[CUT_IMAGE] += 1
            return []
        notices.update(pending)
        return [
            _next_token_example(tokens[part], is_target[part])._replace(pictures=own or ())
            for part, own in zip(parts, kept, strict=True)
        ]

    def _sequences(self, row: Fields, content: _Content, notices: Counter[str]) -> list[_Masked]:
        if isinstance(content, tuple):
            tokens, mask = content
            return [(tokens, _last_run(mask) if mask is not None and self.loss_on == "last_turn" else mask)]
        if isinstance(content, str):
            tokens = self._encode.ids(content)
            return [(self._framed(tokens, ends=not row.get(CONTINUES))[0] if len(tokens) else tokens, None)]
        if self.template is None:
            if not isinstance(row.peek("prompt"), str):
                raise BadRow(NO_TEMPLATE)
            return [self._joined(conversation) for conversation in content]
        renderings = (self._render(self._with_weights(each), notices) for each in content)
        return [self._encode_with_images(each, row) for each in itertools.chain(*renderings)]

    def _render(self, conversation: Conversation, notices: Counter[str]) -> list[Rendering]:
        assert self.template is not None
        if self._per_turn is True:
            return self.template.render_turns(conversation, notices)
        if self._per_turn is False:
            return [self.template.render(conversation, notices)]
        if self.loss_on != "all":
            return self.template.render_as_served(conversation, notices)
        # Every token carries loss, so an example for each turn would train on the early ones many times.
        whole = self.template.render(conversation, own := Counter[str]())
        if own[LOST_REASONING] or own[LOST_PROMPT]:
            raise BadRow(
                "the chat template drops reasoning or a message from a whole conversation. Train on each answer by "
                "itself, with the recipe sft and data.collator.loss_on=auto."
            )
        del own[OTHER_START], own[OTHER_END]
        notices.update(own)
        return [whole]

    def _with_weights(self, conversation: Conversation) -> Conversation:
        """Give weight 0 to the messages before those that `loss_on` selects."""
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
        """Encode a `prompt` and its `completion` as plain text, for a tokenizer without a chat template."""
        roles = [message["role"] for message in conversation.messages]
        if roles != ["user", "assistant"] or conversation.tools:
            raise BadRow(NO_TEMPLATE)
        if conversation.arguments:
            raise BadRow(UNUSED_ARGUMENTS)
        if any(field in conversation.messages[-1] for field in reasoning.FIELDS):
            raise BadRow(NO_TEMPLATE)
        prompt, completion = (message["content"] for message in conversation.messages)
        tokens, mask = self._encode(Rendering(prompt + completion, [(len(prompt), len(prompt + completion))]))
        framed, before = self._framed(tokens, ends=True)
        return framed, np.pad(mask, (before, len(framed) - len(tokens) - before), constant_values=(False, True))

    def _framed(self, tokens: np.ndarray, ends: bool) -> tuple[np.ndarray, int]:
        """Add missing start and end tokens. Return the result, and the number of tokens that were put in front."""
        if self._eos is None:
            raise UserError("The tokenizer has no token to end a text with. Choose one with data.collator.end_of_turn.")
        start = [] if self._bos is None or self._bos in tokens[:1] else [self._bos]
        end = [self._eos] if ends and self._eos not in tokens[-1:] else []
        return np.concatenate([start, tokens, end]).astype(np.int32), len(start)


class PretrainCollator(SFTCollator):
    """Makes every token a target, whatever the row marks."""

    Keys = TextKeys

    def __init__(self, config: TextKeys, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.loss_on = "all"

    def _content(self, row: Fields) -> _Content:
        if "text" in row and "input_ids" not in row:
            row.spare.append(".*")
            return self._text(row)
        content = super()._content(row)
        if isinstance(content, list) and not content[0].tools:
            first, *others = content[0].messages
            if not others and first["role"] == "assistant" and first.keys() == {"role", "content"}:
                row.spare.append(".*")  # This is how ms-swift stores a plain text.
                return str(first["content"])
        return content


def _next_token_example(tokens: np.ndarray, is_target: np.ndarray) -> Example:
    return Example.from_sequence(tokens, is_target.astype(np.float32), np.zeros_like(tokens))


def _last_run(mask: np.ndarray) -> np.ndarray:
    """Keep only the last run of true values in a mask."""
    starts = np.flatnonzero(mask[1:] & ~mask[:-1])
    return mask & (np.arange(len(mask)) > starts[-1]) if len(starts) else mask


def _read_tokenized(row: Row, vocabulary: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a tokenised row's ids without padding, and the intersection of its masks if it has any."""
    tokens = _integers(row, "input_ids")
    if outside := tokens[(tokens < 0) | (tokens >= vocabulary)].tolist():
        raise BadRow(
            f"`input_ids` holds {outside[0]}, and the tokenizer has {vocabulary:,} tokens. "
            "Tokenise the data with the model's own tokenizer."
        )
    masks = {column: _mask(row, column, tokens) for column in (*MASKS, "attention_mask") if column in row}
    is_real = masks.pop("attention_mask", slice(None))
    is_target = np.all(list(masks.values()), axis=0)[is_real] if masks else None
    return tokens[is_real].astype(np.int32), is_target


def _mask(row: Row, column: str, tokens: np.ndarray) -> np.ndarray:
    values = _integers(row, column)
    if len(values) != len(tokens):
        raise BadRow(f"`{column}` has {len(values)} entries and `input_ids` {len(tokens)}. Give one for each token.")
    if column != "labels":
        if not np.isin(values, (0, 1)).all():
            raise BadRow(f"`{column}` must hold only 0 and 1.")
        return values == 1
    if ((values != tokens) & (values != _NO_LABEL)).any():
        raise BadRow(f"each of `labels` must be {_NO_LABEL} or the id at the same place in `input_ids`, not shifted.")
    return values != _NO_LABEL


def _integers(row: Row, column: str) -> np.ndarray:
    values = parsed(row[column], f"`{column}`")
    if isinstance(values, list) and set(map(type, values)) <= {int, bool, float, VerbatimFloat}:
        array = np.array(values)
        # pandas turns a column's integers into floats once any is missing.
        if array.dtype.kind in "bif" and (np.abs(array) < 2**31).all() and (array == array.astype(np.int64)).all():
            return array.astype(np.int64)
    raise BadRow(f"`{column}` must be a list of whole numbers.")
