"""Refusing tokens that frozen rows cannot tell from others: new ones, and a base model's unused ones."""

import contextlib
import itertools
from collections import Counter

import numpy as np

from horizonlm_base.errors import UserError, first_few
from collators.pipeline import Pipeline
from collators.sizing import LargerRow
from models.parameters import EMBEDDING, HEAD
from models.weights import StoredArrays
from trainers.inputs.opening import Inputs

_FEATURES, _ALIKE = 64, 0.05
"""Rows are compared in their first features, and are alike within this share of the median row's norm. In SmolLM2,
the row of `<|im_end|>` is 0.013 from the nearest in the base model, and 0.14 once it has been trained."""
_TOKENS_SAMPLED, _ROWS_SAMPLED, _TOKENS_AT_A_TIME, _TOKENS_NAMED = 200_000, 1000, 256, 5


def refuse_unlearnable_tokens(inputs: Inputs, weights: StoredArrays) -> None:
    """Those that were added to the tokenizer, such as the one that ends a turn. A rare word's row stays as it came."""
    shape, tokenizer, trained = inputs.layout.architecture, inputs.tokenizer, inputs.layout.selection
    known = inputs.origin.architecture.vocab_size if inputs.origin else shape.vocab_size
    head_path = None if shape.has_reward_head or shape.head_path in trained else shape.head_path
    if not head_path and (EMBEDDING in trained or shape.vocab_size == known):
        return
    read, targets = _sample_tokens(inputs.training)
    stuck = {} if EMBEDDING in trained else {EMBEDDING: [token for token in read if token >= known]}
    if head_path:
        index = slice(None), slice(min(_FEATURES, shape.hidden_size))
        head = weights.read(HEAD, index[::-1]).T if head_path == HEAD else weights.read(head_path, index)
        added = [token for token in targets if token in tokenizer.added_tokens_decoder or token in inputs.stop_ids]
        twins = count_twins(np.asarray(head, np.float32), added)
        stuck[head_path] = stuck.get(head_path, []) + [token for token in targets if twins.get(token) or token >= known]
    if not (tokens := list(dict.fromkeys(token for each in stuck.values() for token in each))):
        return
    modules = [path.partition("/")[0] for path, each in stuck.items() if each]
    remedy = f"Take {' and '.join(modules)} out of trainer.frozen"
    if inputs.config.model.lora:
        remedy = f"Train them with 'model.lora.also_train=[{','.join(modules)}]'"
    if set(tokens) & set(inputs.stop_ids):
        remedy = f"So the model would not learn to stop. {remedy}, or set data.collator.end_of_turn to a trained token"
    names = first_few(list(map(str, tokenizer.convert_ids_to_tokens(tokens))), _TOKENS_NAMED, ", ")
    raise UserError(
        f"The data holds tokens that this run cannot learn: {names}. Their rows in {' and '.join(modules)} are "
        f"untrained, alike and frozen. {remedy}."
    )


def count_twins(head: np.ndarray, tokens: list[int]) -> dict[int, int]:
    """For each of `tokens`, how many other rows of `head`, `[vocabulary, features]`, are like its own."""
    squares, counts = np.square(head).sum(axis=1), list[int]()
    limit = _ALIKE**2 * np.median(squares)
    for first in range(0, len(tokens), _TOKENS_AT_A_TIME):
        own = tokens[first : first + _TOKENS_AT_A_TIME]
        distances = squares[own, None] + squares - 2 * head[own] @ head.T  # squared, [own, vocabulary]
        counts += ((distances <= limit).sum(axis=1) - 1).tolist()
    return dict(zip(tokens, counts, strict=True))


def _sample_tokens(pipeline: Pipeline) -> tuple[list[int], list[int]]:
    """Those that the first examples hold, and those among them that are targets."""
    read, targets, count = set[int](), set[int](), 0
    # At a bad row training stops, once it has saved what comes before.
    with contextlib.suppress(UserError, LargerRow):
        for *_, examples in itertools.islice(pipeline.rows(Counter()), _ROWS_SAMPLED):
            for example in examples:
                read.update(example.tokens.tolist())
                targets.update(example.targets.ids.tolist())
                count += len(example.tokens)
            if count >= _TOKENS_SAMPLED:
                break
    return sorted(read), sorted(targets)
