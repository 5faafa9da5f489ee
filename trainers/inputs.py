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
from configs.errors import UserError, log
from configs.schema import DatasetConfig, RunConfig
from models.architecture import Architecture, resolve_architecture
from trainers.export.tokenizer_files import generation_settings
from trainers.guards import Watchdog
from trainers.objective import Collator, Objective
from trainers.step.state import StateLayout
from trainers.stored_model import StoredModel, find_tokenizer, open_model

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

    def fingerprints(self) -> dict[str, str]:
        commit = {"commit of initialization": self.origin.commit} if self.origin and self.origin.commit else {}
        return {"data": self.training.order.source.fingerprint} | fingerprint_tokenizer(self.tokenizer) | commit

    def tokens_per_row(self) -> float:
        """An estimate, from the source's first rows."""
        records, per_row = iter(self.training.order.source), self.training.records_per_row
        rows = list(filter(None, (list(itertools.islice(records, per_row)) for _ in range(_ROWS_SAMPLED))))
        return sum(len(example.tokens) for row in rows for example in self.collator(row, Counter())) / len(rows)


def open_inputs(objective: Objective, watchdog: Watchdog) -> Inputs:
    config = objective.config
    origin = None
    if config.initialization is not None:
        origin = open_model(config.initialization, config.initialization_step, config.initialization_revision)
    layout = StateLayout.from_config(
        config, resolve_architecture(config.model, origin.architecture if origin else None)
    )

    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url)
    _check_model_suits_data(layout.architecture, tokenizer, config)
    collator = objective.make_collator(tokenizer)
    generation = generation_settings(folder, tokenizer, collator.template.end_of_turn)

    with watchdog.watching("opening the data"):
        training = _training_pipeline(config, collator)
        held_out = _held_out_pipeline(config, dataset, collator) if (dataset := config.data.eval_dataset) else None
    return Inputs(origin, layout, tokenizer, generation, collator, training, held_out)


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
