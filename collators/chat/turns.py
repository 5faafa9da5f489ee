"""Finding the assistant's turns in a rendered conversation.

A turn starts where the prompt for it ends, and ends with its end-of-turn token. Both places are found by rendering
prefixes of the conversation, so the template needs no generation tags and the text of a message cannot move them.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from collators.chat.jinja import Renderer
from collators.chat.messages import Conversation, Message
from collators.chat.reasoning import split_prefill
from collators.sources.base import BadRow


class Turn(NamedTuple):
    """The span of characters of an assistant's turn."""

    start: int
    end: int
    prefill: str
    """The start of the reasoning that the prompt writes from `start` on. The whole conversation may lack it."""


def text_of(render: Renderer, conversation: Conversation, prompt: bool = False) -> str:
    return render(conversation.messages, prompt, **{**(conversation.arguments or {}), "tools": conversation.tools})


@dataclass(frozen=True)
class TurnFinder:
    """What is known of a template's turns. It is pickled to the sandbox, where the search runs."""

    special: re.Pattern[str]
    """Matches any special token."""
    header: str
    """What the template writes to ask for an answer."""
    separator: str
    """What it writes after the end-of-turn token."""
    ends: tuple[str, str]
    """The token that ends the last answer, and the one that ends an earlier one."""
    defers_text: bool
    origin: str

    def render_and_find(
        self, render: Renderer, conversation: Conversation, turns: list[int]
    ) -> tuple[str, list[Turn] | None]:
        """Render the conversation and locate the messages with the indices `turns`, or give `None` for them.

        It runs in the sandbox, so that the many prefixes do not each travel there and back.
        """
        text = text_of(render, conversation)
        try:
            return text, self._find(render, conversation, turns, text)
        except BadRow:
            return text, None

    def checked(self, found: list[Turn] | None) -> list[Turn]:
        if found is None:
            raise self._cannot_find_turns()
        return found

    def _find(self, render: Renderer, conversation: Conversation, turns: list[int], text: str) -> list[Turn]:
        prefixes = self._prefixes(render, conversation, turns, text)
        found = [
            (len(each), prefill) for each, prefill in itertools.takewhile(lambda p: text.startswith(p[0]), prefixes)
        ]
        if len(found) < 2 * len(turns):
            found = self._align(render, conversation, turns, len(text))
        bounds = [bound for bound, _ in found]
        spans = [Turn(start, end, prefill) for (start, prefill), end in zip(found[::2], bounds[1::2], strict=True)]
        if bounds != sorted(bounds) or any(span.start == span.end for span in spans):
            raise self._cannot_find_turns()
        return spans

    def _prefixes(
        self, render: Renderer, conversation: Conversation, turns: list[int], text: str
    ) -> Iterator[tuple[str, str]]:
        """Yield two prefixes for each turn, up to its start and up to its end, each with its prefill."""
        messages = conversation.messages
        for turn in turns:
            if turn > 0:
                before = _without_deferred_text(messages[:turn]) if self.defers_text else messages[:turn]
                yield split_prefill(text_of(render, conversation._replace(messages=before), True))
            else:  # templates cannot render an empty conversation
                header, prefill = split_prefill(self.header)
                yield "".join(text.partition(header)[:2]) if header else "", prefill
            is_last = turn == len(messages) - 1
            through = text if is_last else text_of(render, conversation._replace(messages=messages[: turn + 1]), False)
            through = through.removesuffix(self.separator)
            if not is_last and through.endswith(self.ends[0]):
                through = through.removesuffix(self.ends[0]) + self.ends[1]
            yield through, ""

    def _align(
        self, render: Renderer, conversation: Conversation, turns: list[int], length: int
    ) -> list[tuple[int, str]]:
        """Locate prefixes that the template rewrites as the chat goes on, as Qwen3's does with reasoning.

        Special tokens serve as anchors: a prefix whose last one is the third `<|im_start|>` ends just after the third
        `<|im_start|>` of the whole. Their spellings inside messages are blanked out first, at equal length.
        """
        blanked = Conversation(*self._blank(list(conversation)))
        text = text_of(render, blanked, False)
        if len(text) != length:
            raise self._cannot_find_turns()
        bounds = []
        for prefix, prefill in self._prefixes(render, blanked, turns, text):
            specials = list(self.special.finditer(prefix))
            tokens = [match.group() for match in specials]
            same = [match for match in self.special.finditer(text) if [match.group()] == tokens[-1:]]
            if not specials or len(same) < tokens.count(tokens[-1]):
                raise self._cannot_find_turns()
            anchor, tail = same[tokens.count(tokens[-1]) - 1].end(), prefix[specials[-1].end() :]
            shared = shared_length(tail, text[anchor : anchor + len(tail)])
            if len(tail) - shared > len(self.header):  # the template has moved text that no special token follows
                raise self._cannot_find_turns()
            bounds.append((anchor + shared, prefill))
        return bounds

    def _blank(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._blank(key): self._blank(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._blank(item) for item in value]
        return self.special.sub(lambda match: "_" * len(match.group()), value) if isinstance(value, str) else value

    def _cannot_find_turns(self) -> BadRow:
        return BadRow(
            f"cannot find the assistant's turns in what the chat template of {self.origin} renders. "
            "Set another data.collator.chat_template."
        )


def shared_length(first: Any, second: Any) -> int:
    """Return the length of the common prefix of two sequences."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _without_deferred_text(messages: list[Message]) -> list[Message]:
    """Drop the last call's text, for a template that writes it after the replies, as the start of the next turn."""
    last = max((n for n, message in enumerate(messages) if message["role"] != "tool"), default=0)
    if messages[-1]["role"] != "tool" or not messages[last].get("tool_calls"):
        return messages
    return [*messages[:last], messages[last] | {"content": ""}, *messages[last + 1 :]]
