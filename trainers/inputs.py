"""Everything that a run reads, opened and checked before any weight is downloaded or anything is compiled."""

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from collators.chat.tokenizer import fingerprint_tokenizer, load_tokenizer
from collators.order import DataOrder
from collators.pipeline import Pipeline
from collators.sources.opening import open_source
from configs.errors import UserError, first_line, log
from configs.schema import DatasetConfig, RunConfig
from models.architecture import Architecture, resolve_architecture
from trainers.checkpoints.checkpoint import COMMIT
from trainers.checkpoints.resume import newest_intact_state
from trainers.export.tokenizer_files import generation_settings
from trainers.guards import Watchdog
from trainers.objective import Collator, Objective
from trainers.step.state import StateLayout
from trainers.storage.location import Location
from trainers.stored_model import StoredModel, find_tokenizer, from_checkpoint, open_model

_ROWS_SAMPLED = 4


@dataclass(frozen=True)
class Inputs:
    origin: StoredModel | None
    """`None` from scratch."""
    layout: StateLayout
    tokenizer: Any
    generation: dict[str, Any]
    collator: Collator
    training: Pipeline
    held_out: Pipeline | None
    tokens_per_row: float
    """An estimate, from the first rows."""

    def fingerprints(self) -> dict[str, str]:
        commit = {COMMIT: self.origin.commit} if self.origin and self.origin.commit else {}
        return {"data": self.training.order.source.fingerprint} | fingerprint_tokenizer(self.tokenizer) | commit


def open_inputs(objective: Objective, run_folders: list[Location], watchdog: Watchdog) -> Inputs:
    config = objective.config
    origin = _open_origin(config, run_folders)
    layout = StateLayout.from_config(
        config, resolve_architecture(config.model, origin.architecture if origin else None)
    )

    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url)
    _check_model_suits_data(layout.architecture, tokenizer, config)
    collator = objective.make_collator(tokenizer)
    sources = [*(origin.settings_folders() if origin else []), folder]
    generation = generation_settings(sources, tokenizer, collator.template.end_of_turn)

    with watchdog.watching("opening the data"):
        training = _training_pipeline(config, collator)
        tokens_per_row = _mean_tokens(training)
        held_out = _held_out_pipeline(config, dataset, collator) if (dataset := config.data.eval_dataset) else None
    if held_out and _are_the_same_rows(config, training, held_out):
        log.warning("data.eval_dataset is the training data, so its loss is not held out. Set its split, or its path.")
    return Inputs(origin, layout, tokenizer, generation, collator, training, held_out, tokens_per_row)


def _open_origin(config: RunConfig, run_folders: list[Location]) -> StoredModel | None:
    if config.initialization is None:
        return None
    try:
        return open_model(config.initialization, config.initialization_step, config.initialization_revision)
    except UserError as error:
        # Retention may have removed the checkpoint that this run started from. A saved state has all that it needs.
        if (state := newest_intact_state(run_folders)) is None:
            raise
        log.warning(
            f"Taking the model and tokenizer from the saved state, not from `initialization`: {first_line(error)}"
        )
        return dataclasses.replace(from_checkpoint(state), commit=state.metadata["fingerprints"].get(COMMIT))


def _check_model_suits_data(architecture: Architecture, tokenizer: Any, config: RunConfig) -> None:
    if (needed := max(tokenizer.get_vocab().values()) + 1) > architecture.vocab_size:
        raise UserError(
            f"The tokenizer has {needed} tokens and the model's vocabulary only {architecture.vocab_size}. "
            "Set data.collator.tokenizer_url to the model's own tokenizer."
        )
    if config.data.collator.max_length > architecture.max_position_embeddings:
        log.warning(
            f"data.collator.max_length ({config.data.collator.max_length}) is beyond the "
            f"{architecture.max_position_embeddings} positions that the model is meant for."
        )


def _are_the_same_rows(config: RunConfig, training: Pipeline, held_out: Pipeline) -> bool:
    first, second = (
        each.model_dump(include={"name", "data_files", "split"})
        for each in (config.data.dataset, config.data.eval_dataset)
        if each
    )
    return first == second and training.order.source.fingerprint == held_out.order.source.fingerprint


def _in_source_order(config: RunConfig, dataset: DatasetConfig, collator: Collator) -> Pipeline:
    source = open_source(dataset)
    records_per_row = collator.inspect(source, dataset.path)
    return Pipeline(DataOrder(source, config.trainer.global_batch_size * records_per_row), collator, records_per_row)


def _training_pipeline(config: RunConfig, collator: Collator) -> Pipeline:
    pipeline, data = _in_source_order(config, config.data.dataset, collator), config.data
    order = dataclasses.replace(
        pipeline.order,
        seed=config.seed if data.shuffle else None,
        window=data.shuffle_window,
        epochs=config.trainer.epoch_limit,
        last_batch=data.last_batch,
    )
    return dataclasses.replace(pipeline, order=order, workers=data.workers)


def _held_out_pipeline(config: RunConfig, dataset: DatasetConfig, collator: Collator) -> Pipeline:
    pipeline, rows = _in_source_order(config, dataset, collator), config.data.max_eval_rows
    order = dataclasses.replace(pipeline.order, max_records=rows and rows * pipeline.records_per_row)
    return dataclasses.replace(pipeline, order=order)


def _mean_tokens(pipeline: Pipeline) -> float:
    records = iter(pipeline.order.source)
    rows = list(filter(None, (list(itertools.islice(records, pipeline.records_per_row)) for _ in range(_ROWS_SAMPLED))))
    return sum(len(example.tokens) for row in rows for example in pipeline.collate(row, Counter())) / len(rows)
