"""Reading a turn in harmony, the chat format of gpt-oss.

A turn is a row of messages such as `<|start|>assistant<|channel|>analysis<|message|>text<|end|>`. The answer is the
message in the channel `final`, and a call is a message with a recipient, as in `to=functions.search`.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
FUNCTIONS = "functions."
_RECIPIENT = re.compile(r"(?:^|\s)to=([^\s<]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")


class HarmonyMessage(NamedTuple):
    header: str
    """It is empty if the prompt has written it, or if the model writes plain text."""
    tokens: list[int]
    end: str
    """This token closes the message. It is empty if none does."""

    @property
    def channel(self) -> str:
        return found[1] if (found := _CHANNEL_NAME.search(self.header)) else ""

    @property
    def recipient(self) -> str:
        """It may stand after the role or after the channel."""
        return found[1] if (found := _RECIPIENT.search(self.header)) else ""

    @property
    def is_answer(self) -> bool:
        """Without a header, it continues a prefill. That was a thought if the turn goes on after it."""
        return self.channel == "final" if self.header else self.end != END


@functools.lru_cache(4)
def control_tokens(tokenizer: Any) -> dict[int, str]:
    """Map the ids of harmony's tokens to their names. The result is empty for any other family's tokenizer."""
    needed, added = {START, CHANNEL, MESSAGE, END, CALL, RETURN}, tokenizer.added_tokens_decoder.items()
    found = {number: token.content for number, token in added if token.content in {*needed, CONSTRAIN}}
    return found if needed <= set(found.values()) else {}


def split_messages(tokenizer: Any, turn: Sequence[int]) -> list[HarmonyMessage]:
    """Split a turn by its ids, so that a mark that is only spelt out stays text. A cut header has no tokens."""
    controls, messages = control_tokens(tokenizer), []
    header: list[int] = []
    text: list[int] = []
    is_in_header = False
    for token in turn:
        name = controls.get(token)
        if name in (END, CALL, RETURN):
            messages.append(HarmonyMessage(tokenizer.decode(header), text, name))
            header, text, is_in_header = [], [], False
            continue
        if name and not is_in_header:
            if not header and _RECIPIENT.match(tokenizer.decode(text)):  # The prompt ends within the first header.
                header, text = text, []
            elif header or text:
                messages.append(HarmonyMessage(tokenizer.decode(header), text, ""))
                header, text = [], []
        is_in_header = name != MESSAGE if name else is_in_header
        (header if name or is_in_header else text).append(token)
    return messages + [HarmonyMessage(tokenizer.decode(header), text, "")] * bool(header or text)
