"""Tokenising a rendered conversation whole, and carrying its assistant spans over to the tokens."""

import copy
from typing import Any

import numpy as np

from collators.chat.template import Rendering
from collators.sources.base import BadRow


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # the template writes its own start token, and offsets must stay whole

    def __call__(self, rendering: Rendering) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and for each whether it holds any of the assistant's text."""
        # The batch call releases the interpreter lock, so the training thread is not held up.
        (encoding,) = self._backend.encode_batch([_checked(rendering.text)], add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_assistant = np.zeros(len(starts), bool)
        for start, end in rendering.assistant_spans:
            is_assistant |= (ends > start) & (starts < end)
        return np.array(encoding.ids, np.int32), is_assistant

    def ids(self, text: str) -> np.ndarray:
        """For text that needs no mask."""
        (encoding,) = self._backend.encode_batch_fast([_checked(text)], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow("the text holds half of a surrogate pair, such as a cut-off emoji. Remove it.") from error
    return text
