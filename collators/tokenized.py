"""Rows that are tokenised already."""

import numpy as np

from collators.rows import MASKS, parsed
from collators.sources.base import BadRow, Row, TypedNumber

_NO_LABEL = -100


def read_tokenized(row: Row, vocabulary: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids without padding and, if the row has any mask, which of them all its masks select."""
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
    if isinstance(values, list) and set(map(type, values)) <= {int, bool, float, TypedNumber}:
        array = np.array(values)
        # pandas turns a column's integers into floats once any is missing.
        if array.dtype.kind in "bif" and (np.abs(array) < 2**31).all() and (array == array.astype(np.int64)).all():
            return array.astype(np.int64)
    raise BadRow(f"`{column}` must be a list of whole numbers.")
