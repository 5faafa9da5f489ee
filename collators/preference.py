"""A preference pair as one example: the prompt, then the chosen and the rejected answer on branches of their own."""

from collections import Counter
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from collators.chat.messages import Conversation
from collators.chat.pairs import is_bare_text, read_pair
from collators.chat.template import Rendering
from collators.examples import Example, Targets
from collators.fields import Fields
from collators.lengths import refuse_past_context
from collators.sft import SFTCollator
from collators.sources.base import BadRow
from configs.schema import CollatorConfig

CUT_PROMPT = "prompts were cut, keeping their end"
CUT_ANSWER = "answers were cut, keeping their start"
IDENTICAL = "pairs have identical answers, so they teach no preference"
EMPTY = "answers are empty, so only their end-of-turn token is scored"

_Sequence = tuple[np.ndarray, np.ndarray]
"""Token ids, and which of them are scored."""


class PairKeys(CollatorConfig):
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt with one answer. By default none is cut."""
    max_prompt_length: PositiveInt | None = None
    """A prompt keeps its last so many tokens."""
    max_completion_length: PositiveInt | None = None
    """An answer keeps its first so many tokens. Under `max_length`, by default what `max_prompt_length` leaves, and at
    least half."""

    @property
    def longest_answer(self) -> int:
        limit = self.length_limit
        left_to_the_prompt = 1 if self.is_length_open else min(self.max_prompt_length or 1, limit // 2)
        return min(self.max_completion_length or limit - left_to_the_prompt, limit - 1)

    @property
    def longest_allowed(self) -> int:
        """A pair has a second answer beside its `max_length` tokens."""
        prompt = min(self.max_prompt_length or self.length_limit, self.length_limit - self.longest_answer)
        return prompt + 2 * self.longest_answer

    def answers_only(self) -> Self:
        return super().answers_only().model_copy(update={"max_completion_length": None})


class PreferenceCollator(SFTCollator):
    Keys = PairKeys
    branch_names = "chosen", "rejected"
    advice = "A pair needs two answers that differ within data.collator.max_length."

    def _content(self, row: Fields) -> list[Conversation]:
        is_bare = is_bare_text(row)
        return self._ended_once(read_pair(row), row, is_bare)

    def _teaches(self, notices: Counter[str]) -> bool:
        return not notices[IDENTICAL]

    def _examples(self, row: Fields, content: Any, notices: Counter[str]) -> list[Example]:
        return [pair_example(*self._prompt_and_answers(row, content, notices))]

    def _prompt_and_answers(
        self, row: Fields, pair: list[Conversation], notices: Counter[str]
    ) -> tuple[np.ndarray, list[_Sequence]]:
        """Cut to their limits. `pair` may lack its second conversation."""
        config = self.config
        for conversation in pair:
            answer = conversation.messages[conversation.completion_start :]
            if not any(message["content"].strip() or message.get("tool_calls") for message in answer):
                notices[EMPTY] += 1
        prompt, answers = _split_off_prompt(*self._tokenise(pair, row, notices))

        longest, length = config.longest_answer, max(len(tokens) for tokens, _ in answers)
        kept = len(prompt[-(config.max_prompt_length or 0) :]) + min(length, config.max_completion_length or length)
        refuse_past_context(kept, config, "the prompt with its answer")
        notices.update(CUT_ANSWER for tokens, _ in answers if len(tokens) > longest)
        answers = [(tokens[:longest], is_scored[:longest]) for tokens, is_scored in answers]
        room = min(config.max_prompt_length or len(prompt), config.length_limit - max(len(a) for a, _ in answers))
        if len(prompt) > room:
            notices[CUT_PROMPT] += 1
        if len(answers) == 2 and np.array_equal(answers[0][0], answers[1][0]):
            notices[IDENTICAL] += 1
        return prompt[-room:], answers

    def _tokenise(self, pair: list[Conversation], row: Fields, notices: Counter[str]) -> list[_Sequence]:
        if self.template is None or is_bare_text(row):
            return [self._joined(conversation) for conversation in pair]
        renderings = self._render_pair(list(map(self._with_weights, pair)), notices)
        if not all(each.assistant_spans for each in renderings):
            raise BadRow("an answer has no message of the assistant to score. Correct its role or its `weight`.")
        if len({each.text[: each.assistant_spans[0][0]] for each in renderings}) > 1:
            raise BadRow(
                "the chat template gives the two answers different prompts. If only one has reasoning, switch thinking "
                "on in data.collator.template_arguments; else set data.collator.chat_template."
            )
        return [self._encode(each) for each in renderings]

    def _render_pair(self, pair: list[Conversation], notices: Counter[str]) -> list[Rendering]:
        """Each answer as the model would write it after the one prompt."""
        assert self.template is not None
        own = Counter[str]()
        renderings = [self.template.render_as_served(conversation, own) for conversation in pair]
        if any(each[0].is_served for each in renderings):
            own.clear()
            renderings = [self.template.render_turns(conversation, own) for conversation in pair]
        if any(len(each) > 1 for each in renderings):
            raise BadRow(
                "an answer has several messages of the assistant, and the chat template rewrites the earlier ones or "
                "drops their reasoning. Put all but the last into the prompt, or set data.collator.chat_template."
            )
        notices.update(own)
        return [rendering for (rendering,) in renderings]


def pair_example(prompt: np.ndarray, answers: list[_Sequence], keeps_last_tokens: bool = True) -> Example:
    """All answers go on from the prompt's positions. Answer `n` is on branch `n + 1`, and its targets in group `n`."""
    parts, targets, start = [(prompt, np.arange(len(prompt)), np.zeros_like(prompt))], [], len(prompt)
    for side, (tokens, is_scored) in enumerate(answers):
        own = np.arange(len(tokens))
        sources = np.where(own == 0, len(prompt), start + own) - 1
        fields = sources, tokens, np.ones(len(tokens), np.float32), np.full(len(tokens), side)
        targets.append([field[is_scored] for field in fields])
        kept = own if keeps_last_tokens else own[:-1]
        parts.append((tokens[kept], len(prompt) + kept, np.full(len(kept), side + 1)))
        start += len(kept)
    tokens, positions, branches = map(np.concatenate, zip(*parts, strict=True))
    return Example(tokens, positions, branches, Targets(*map(np.concatenate, zip(*targets, strict=True))))


def _split_off_prompt(*sequences: _Sequence) -> tuple[np.ndarray, list[_Sequence]]:
    """Where one answer's first token swallows the prompt's last characters, those are scored in both answers."""
    starts = [int(is_scored.argmax()) for _, is_scored in sequences]
    first, last = (tokens[: min(starts)] for tokens, _ in (sequences[0], sequences[-1]))
    if (shared := int(np.append(first != last, True).argmax())) == 0:
        raise BadRow("the prompt is empty, so nothing predicts an answer's first token. Give it text.")
    answers = []
    for (tokens, is_scored), start in zip(sequences, starts, strict=True):
        own = slice(shared, np.flatnonzero(is_scored)[-1] + 1)  # without the separator after the end of the turn
        answers.append((tokens[own], (is_scored | (np.arange(len(tokens)) < start))[own]))
    return first[:shared], answers
