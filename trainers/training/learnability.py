"""Finding target tokens that a frozen head cannot tell from other tokens, as in a base model's unused rows."""

import dataclasses
from collections import Counter

import numpy as np

from horizonlm_base.errors import UserError, log
from collators.pipeline import Pipeline
from models.parameters import HEAD
from models.weights import StoredArrays
from trainers.inputs.opening import Inputs

_FEATURES, _ALIKE = 64, 0.05
"""Rows are compared in their first features, and are alike within this share of the median row's norm. In SmolLM2,
the row of `<|im_end|>` is 0.013 from the nearest in the base model, and 0.14 once it has been trained."""
_TOKENS_SAMPLED, _ROWS_SAMPLED, _TOKENS_AT_A_TIME, _TOKENS_NAMED = 200_000, 1000, 256, 5


def warn_of_unlearnable_targets(inputs: Inputs, weights: StoredArrays) -> None:
    shape, tokenizer = inputs.layout.architecture, inputs.tokenizer
    if (path := shape.head_path) in inputs.layout.selection:
        return
    index = slice(None), slice(min(_FEATURES, shape.hidden_size))
    head = np.asarray(weights.read(path, index[::-1]).T if path == HEAD else weights.read(path, index), np.float32)
    twins = count_twins(head, _sample_targets(inputs.training))
    if not (stuck := sorted((token for token in twins if twins[token]), key=lambda token: -twins[token])):
        return
    names = ", ".join(tokenizer.convert_ids_to_tokens(stuck[:_TOKENS_NAMED])) + ", …" * (len(stuck) > _TOKENS_NAMED)
    module = path.partition("/")[0]
    remedy = f"Take {module} out of trainer.frozen"
    if inputs.config.model.lora:
        remedy = f"Train it with 'model.lora.also_train=[{module}]'"
    if (template := inputs.collator.template) and tokenizer.convert_tokens_to_ids(template.end_of_turn) in stuck:
        remedy = f"So the model will not learn to stop. {remedy}, or set data.collator.end_of_turn to a trained token"
    log.warning(
        f"The targets hold tokens that this run cannot learn: {names}. In {module}, which is frozen, their rows are "
        f"untrained: the first is like {twins[stuck[0]]:,} others, and shares its probability with them. {remedy}."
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


def _sample_targets(pipeline: Pipeline) -> list[int]:
    order = dataclasses.replace(
        pipeline.order, batch_records=pipeline.records_per_row, window=None, epochs=1, last_batch="short"
    )
    found, tokens = set[int](), 0
    try:
        for rows, batch in enumerate(order.batches(), 1):
            for example in pipeline.collate(batch.records, Counter()):
                found.update(example.targets.ids.tolist())
                tokens += len(example.tokens)
            if rows == _ROWS_SAMPLED or tokens >= _TOKENS_SAMPLED:
                break
    except UserError:
        pass  # training stops at that row, once it has saved what comes before
    return sorted(found)
