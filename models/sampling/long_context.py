"""Sampling past the length at which LongRoPE switches a whole text to other frequencies."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from models.sampling.drawing import Drawn

Answering = Callable[[Sequence[Sequence[int]], np.ndarray], Iterator[dict[int, Drawn]]]
"""Takes prompts and random keys, and yields new tokens by the answer's index."""


def across_the_switch(
    answer: Answering,
    prompts: Sequence[Sequence[int]],
    keys: np.ndarray,
    switch: int,
    stop_ids: Collection[int],
    max_tokens: int,
) -> Iterator[dict[int, Drawn]]:
    """The cache is invalid once a text has more than `switch` tokens, so the text is prefilled again."""
    texts = [list(prompt) for prompt in prompts for _ in range(len(keys) // len(prompts))]
    limits = [len(text) + max_tokens for text in texts]

    def up_to(
        ends: Sequence[int], indices: Sequence[int], news: Iterator[dict[int, Drawn]]
    ) -> Iterator[dict[int, Drawn]]:
        for pieces in news:
            rooms = {indices[at]: (ends[indices[at]] - len(texts[indices[at]]), piece) for at, piece in pieces.items()}
            kept = {
                index: Drawn(*(each[:room] for each in piece)) for index, (room, piece) in rooms.items() if room > 0
            }
            for index, piece in kept.items():
                texts[index] += piece.tokens.tolist()
            yield kept

    ends = [limit if len(text) > switch else min(limit, switch + 1) for text, limit in zip(texts, limits, strict=True)]
    yield from up_to(ends, range(len(keys)), answer(prompts, keys))
    if cut := [index for index, text in enumerate(texts) if len(text) < limits[index] and text[-1] not in stop_ids]:
        # With other keys, since the steps count from 0 again.
        yield from up_to(limits, cut, answer([list(texts[index]) for index in cut], ~keys[cut]))
