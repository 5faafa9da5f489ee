"""Tokenising a rendered conversation whole, and carrying its assistant spans over to the tokens."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from collators.chat.template import Rendering
from collators.sources.base import BadRow

_WINDOW, _MARGIN, _MOST_WINDOWS = 2**17, 2**10, 8
"""In characters. The tokenizer needs some 200 bytes for each, so a longer text goes through it in windows."""


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None  # the template writes its own start token, and offsets must stay whole

    def __call__(self, rendering: Rendering) -> tuple[np.ndarray, np.ndarray]:
        """Token ids, and for each whether it holds any of the assistant's text."""
        return self._after_prompt(rendering) if rendering.is_served else self._whole(rendering)

    def _whole(self, rendering: Rendering) -> tuple[np.ndarray, np.ndarray]:
        ids, masks = [], []
        for tokens, starts, ends in self._in_windows(_checked(rendering.text)):
            ids.append(tokens.astype(np.int32))
            masks.append(np.zeros(len(tokens), bool))
            for start, end in rendering.assistant_spans:
                masks[-1] |= (ends > start) & (starts < end)
        return np.concatenate(ids), np.concatenate(masks)

    def _after_prompt(self, rendering: Rendering) -> tuple[np.ndarray, np.ndarray]:
        """For one span at the end. A server tokenises the prompt alone, so no token may reach across its end."""
        tokens, mask = self._whole(rendering)
        for start, _ in rendering.assistant_spans:
            prompt = self.ids(rendering.text[:start])
            if not np.array_equal(tokens[: len(prompt)], prompt):
                tokens = np.concatenate([prompt, self.ids(rendering.text[start:])])
            mask = np.arange(len(tokens)) >= len(prompt)
        return tokens, mask

    def ids(self, text: str) -> np.ndarray:
        """For text that needs no mask."""
        if len(text) > _WINDOW:
            return self(Rendering(text, []))[0]
        (encoding,) = self._backend.encode_batch_fast([_checked(text)], add_special_tokens=False)
        return np.array(encoding.ids, np.int32)

    def _in_windows(self, text: str) -> Iterator[np.ndarray]:
        """`[3, tokens]` for each: ids, starts and ends. Windows overlap, and are joined where both give the same."""
        first, end, done = 0, _WINDOW, 0
        current = self._encode(text, first, end)
        while end < len(text):
            restart = int(current[1][current[1] <= end - 3 * _MARGIN].max(initial=first))
            following = self._encode(text, restart, restart + _WINDOW)
            joint = end - 2 * _MARGIN
            ours, theirs = (_between(each, joint, joint + _MARGIN) for each in (current, following))
            if ours.size and np.array_equal(ours, theirs) and restart + _WINDOW > end + _MARGIN:
                yield _between(current, done, joint)
                current, first, end, done = following, restart, restart + _WINDOW, joint
            elif (end := end + _WINDOW // 2) - first > _MOST_WINDOWS * _WINDOW:
                raise BadRow(f"the text goes on for {end - first:,} characters without a break. Split the row.")
            else:
                current = self._encode(text, first, end)
        yield _between(current, done, len(text) + 1)

    def _encode(self, text: str, first: int, end: int) -> np.ndarray:
        # The batch call releases the interpreter lock, so the training thread is not held up.
        (encoding,) = self._backend.encode_batch([text[first:end]], add_special_tokens=False)
        offsets = first + np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return np.vstack([np.array(encoding.ids, np.int64), offsets])


def _between(tokens: np.ndarray, first: int, end: int) -> np.ndarray:
    return tokens[:, (first <= tokens[1]) & (tokens[1] < end)]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow("the text holds half of a surrogate pair, such as a cut-off emoji. Remove it.") from error
    return text
