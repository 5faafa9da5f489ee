"""Start-up checks for faults that training would not show: hosts that disagree, and tokens that cannot be learnt."""

import contextlib
import hashlib
import itertools
import json
import secrets
import time
from collections import Counter
from typing import Any

import numpy as np

from horizonlm_base.errors import UserError, first_few
from horizonlm_base.location import Location
from collators.lengths import LargerRow
from collators.pipeline import Pipeline
from configs.keys import flatten
from models.parameters import EMBEDDING, HEAD
from models.weights import StoredArrays
from sharding import hosts
from trainers.loading.inputs import Inputs

_SECONDS_TO_APPEAR = 10  # A network file system may take a while to show a new file.
_FEATURES, _ALIKE = 64, 0.05
"""Two rows of the head count as alike if, in their first features, they differ by less than this share of the median
norm. In SmolLM2, the row of `<|im_end|>` is 0.013 from the nearest in the base model, and 0.14 once it is trained."""
_TOKENS_SAMPLED, _ROWS_SAMPLED, _TOKENS_AT_A_TIME, _TOKENS_NAMED = 200_000, 1000, 256, 5


def check_folder_is_shared(folder: Location) -> None:
    """Refuse a run folder in which some host cannot see a file that the leader writes."""
    if hosts.count() == 1:
        return
    file = folder / f".shared-{hosts.from_leader('the run folder', lambda: secrets.token_hex(8))}"
    hosts.from_leader("the run folder", lambda: file.write(b""))
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (is_seen := file.name in folder.children()) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [number for number, sees in enumerate(hosts.exchange("the run folder", is_seen)) if not sees]
    if hosts.is_leader():
        file.remove()
    if blind:
        raise UserError(
            f"Host {blind[0]} does not see what host 0 writes to its run folder. All hosts save their shards there: "
            "set trainer.run_dir to a bucket, or to a folder that all of them mount."
        )


def check_same_training(description: dict[str, Any], step: int) -> None:
    """Refuse hosts that differ in their config, inputs or step. `description` is this host's checkpoint metadata."""
    own = {key: value for key, value in flatten(description["config"]).items() if not key.startswith("distributed.")}
    own |= {f"the {name}": value for name, value in description["fingerprints"].items()}
    own |= {"the step to resume from": step, "model.compute_dtype": description["compute_dtype"]}
    digests = {key: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8] for key, value in own.items()}
    first, *others = hosts.exchange("the training", digests)
    for number, other in enumerate(others, 1):
        if differences := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(
                f"Host {number} and host 0 differ in {', '.join(differences)}. Give all the same command and files."
            )


def refuse_unlearnable_tokens(inputs: Inputs, weights: StoredArrays) -> None:
    """Refuse data with tokens whose frozen rows are new, or untrained and so alike that they cannot be told apart.

    Only added tokens, such as the one that ends a turn, are tested for likeness. A rare word is no reason to stop.
    """
    shape, tokenizer, trained = inputs.layout.architecture, inputs.tokenizer, inputs.layout.selection
    stored_vocab_size = inputs.origin.architecture.vocab_size if inputs.origin else shape.vocab_size
    head_path = None if shape.has_reward_head or shape.head_path in trained else shape.head_path
    if not head_path and (EMBEDDING in trained or shape.vocab_size == stored_vocab_size):
        return
    read, targets = _sample_tokens(inputs.training)
    unlearnable = {} if EMBEDDING in trained else {EMBEDDING: [token for token in read if token >= stored_vocab_size]}
    if head_path:
        index = slice(None), slice(min(_FEATURES, shape.hidden_size))
        head = weights.read(HEAD, index[::-1]).T if head_path == HEAD else weights.read(head_path, index)
        added = [token for token in targets if token in tokenizer.added_tokens_decoder or token in inputs.stop_ids]
        alike = _count_alike_rows(np.asarray(head, np.float32), added)
        unlearnable[head_path] = unlearnable.get(head_path, []) + [
            token for token in targets if alike.get(token) or token >= stored_vocab_size
        ]
    if not (tokens := list(dict.fromkeys(token for each in unlearnable.values() for token in each))):
        return
    modules = [path.partition("/")[0] for path, each in unlearnable.items() if each]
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


def _count_alike_rows(head: np.ndarray, tokens: list[int]) -> dict[int, int]:
    """Count, for each of `tokens`, the other rows of `head` (`[vocabulary, features]`) that are like its own."""
    squares, counts = np.square(head).sum(axis=1), list[int]()
    limit = _ALIKE**2 * np.median(squares)
    for first in range(0, len(tokens), _TOKENS_AT_A_TIME):
        own = tokens[first : first + _TOKENS_AT_A_TIME]
        squared_distances = squares[own, None] + squares - 2 * head[own] @ head.T  # [own, vocabulary]
        counts += ((squared_distances <= limit).sum(axis=1) - 1).tolist()
    return dict(zip(tokens, counts, strict=True))


def _sample_tokens(pipeline: Pipeline) -> tuple[list[int], list[int]]:
    """Return the token ids in the first examples, and those among them that are targets."""
    read, targets, count = set[int](), set[int](), 0
    # A bad row is left for training to report, after it has saved the updates before that row.
    with contextlib.suppress(UserError, LargerRow):
        for *_, examples in itertools.islice(pipeline.rows(Counter()), _ROWS_SAMPLED):
            for example in examples:
                read.update(example.tokens.tolist())
                targets.update(example.targets.ids.tolist())
                count += len(example.tokens)
            if count >= _TOKENS_SAMPLED:
                break
    return sorted(read), sorted(targets)
