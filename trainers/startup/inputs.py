"""Everything that a run reads, opened and checked before any weight is downloaded or anything is compiled."""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collators.chat.borrowing import adapt_tokenizer
from collators.chat.tokenizer import fingerprint_tokenizer, load_tokenizer
from collators.order import DataOrder
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.splits import Split, describe_sources, open_splits
from configs.errors import UserError, first_line, log
from configs.schema import ModelConfig, RunConfig
from models.architecture import Architecture, resolve_architecture
from sharding.mesh import make_mesh
from sharding.platforms import Platform
from trainers.checkpoints.checkpoint import COMMIT
from trainers.checkpoints.resume import newest_intact_state
from trainers.export.tokenizer_files import generation_settings
from trainers.objective import Collator, Objective
from trainers.preference.reference import fingerprint_weights, open_other_reference
from trainers.running.guards import Watchdog
from trainers.startup.data_workers import choose_workers
from trainers.step.state import StateLayout
from trainers.storage.location import Location
from trainers.stored_model import StoredModel, find_tokenizer, from_checkpoint, open_model
from trainers.tracking.weight_stats import watched_paths

_LEAST_ROWS_SAMPLED, _MOST_ROWS_SAMPLED, _EXAMPLES_SAMPLED = 4, 64, 64


@dataclass(frozen=True)
class Inputs:
    config: RunConfig
    origin: StoredModel | None
    """`None` from scratch."""
    layout: StateLayout
    tokenizer: Any
    generation: dict[str, Any]
    collator: Collator
    training: Pipeline
    held_out: Pipeline | None
    demand: Demand
    """An estimate, from the first rows."""
    other_reference: StoredModel | None
    """`trainer.ref_model`"""

    @functools.cached_property
    def reference_fingerprint(self) -> str | None:
        """Only of a precomputed reference. Any other is saved with the run."""
        model = self.other_reference or self.origin
        return fingerprint_weights(model) if model and self.config.trainer.precompute_ref_log_probs else None

    def fingerprints(self) -> dict[str, str]:
        commit = {COMMIT: self.origin.commit} if self.origin and self.origin.commit else {}
        reference = {"reference": self.reference_fingerprint} if self.reference_fingerprint else {}
        data = {"data": self.training.order.source.fingerprint}
        return data | fingerprint_tokenizer(self.tokenizer) | commit | reference

    def describe_data(self) -> str:
        """One line for the start-up summary."""
        data, rows = self.config.data, self.config.trainer.global_batch_size
        episodes = data.collator.cluster_length
        parts = [
            describe_sources(data, self.training.order.source),
            f"an update takes {rows:,} " + (f"x {episodes} episodes" if episodes > 1 else "rows"),
        ]
        if self.held_out and data.held_out:
            parts.append(f"{self.held_out.order.source.num_rows:,} more are held out")
        if (template := self.collator.template) is None:
            parts.append("no chat template")
        elif data.collator.chat_template or data.collator.end_of_turn:
            origin = data.collator.chat_template or data.collator.tokenizer_url
            parts.append(f"the chat template of {origin}, ending turns with {template.end_of_turn}")
        if self.training.workers:
            parts.append(f"{self.training.workers} workers prepare it")
        return "; ".join(parts)


def open_inputs(
    objective: Objective, run_folders: list[Location], watchdog: Watchdog, platform: Platform | None = None
) -> Inputs:
    config = objective.config
    origin = _open_origin(config, run_folders)
    tokenizer, folder = open_tokenizer(config, origin)
    other, architecture = open_other_reference(config, tokenizer), _architecture(config.model, origin, tokenizer)
    mesh, reference = make_mesh(config.mesh), other.architecture if other else None
    layout = StateLayout.from_config(
        config, architecture, mesh, reference, platform and platform.on(mesh.devices.flat[0])
    )
    _check_model_suits_data(layout.architecture, tokenizer, config)
    watched_paths(config.trainer.weight_stats, layout.params)  # refuses a pattern that matches nothing
    collator = objective.make_collator(tokenizer)
    sources = [*(origin.settings_folders() if origin else []), folder]
    generation = generation_settings(sources, tokenizer, collator.template.end_of_turn if collator.template else None)

    with watchdog.watching("opening the data"):
        training, held_out = open_pipelines(config, collator)
        demand = _sample_demand(training, config.trainer.global_batch_size)
    workers = choose_workers(layout) if config.data.workers == "auto" else config.data.workers
    training = dataclasses.replace(training, workers=workers)
    return Inputs(config, origin, layout, tokenizer, generation, collator, training, held_out, demand, other)


def open_tokenizer(config: RunConfig, origin: StoredModel | None) -> tuple[Any, Path]:
    """The tokenizer as the run uses and saves it, and the folder that it came from."""
    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url)
    adapt_tokenizer(tokenizer, config.data.collator, find_tokenizer)
    return tokenizer, folder


def open_pipelines(config: RunConfig, collator: Collator) -> tuple[Pipeline, Pipeline | None]:
    """For training, and for the held-out rows if there are any."""
    data = config.data
    training, held_out = open_splits(data, collator.inspect)

    def pipeline(split: Split, **options: Any) -> Pipeline:
        order = DataOrder(split.source, config.trainer.global_batch_size * split.records_per_row, **options)
        return Pipeline(order, collator, split.records_per_row)

    seed, epochs, cap = config.seed if data.shuffle else None, config.trainer.epoch_limit, data.max_eval_rows
    return (
        pipeline(training, seed=seed, window=data.shuffle_window, epochs=epochs, last_batch=data.last_batch),
        pipeline(held_out, max_records=cap and cap * held_out.records_per_row) if held_out else None,
    )


def _open_origin(config: RunConfig, run_folders: list[Location]) -> StoredModel | None:
    if config.initialization is None:
        return None
    try:
        return open_model(config.initialization, config.initialization_step, config.initialization_revision)
    except UserError as error:
        # Retention may have removed the checkpoint that this run started from. A saved state has all that it needs.
        is_the_reference = config.trainer.precompute_ref_log_probs and config.trainer.ref_model is None
        if is_the_reference:
            raise UserError(f"{error} It is the reference, so no saved state can stand in for it.") from error
        if (state := newest_intact_state(run_folders)) is None:
            raise
        log.warning(
            f"Taking the model and tokenizer from the saved state, not from `initialization`: {first_line(error)}"
        )
        return dataclasses.replace(from_checkpoint(state), commit=state.metadata["fingerprints"].get(COMMIT))


def _architecture(config: ModelConfig, origin: StoredModel | None, tokenizer: Any) -> Architecture:
    if origin and config.extend_vocabulary and config.vocab_size is None:
        needed = max(tokenizer.get_vocab().values()) + 1
        config = config.model_copy(update={"vocab_size": max(needed, origin.architecture.vocab_size)})
    return resolve_architecture(config, origin.architecture if origin else None)


def _check_model_suits_data(architecture: Architecture, tokenizer: Any, config: RunConfig) -> None:
    if (needed := max(tokenizer.get_vocab().values()) + 1) > architecture.vocab_size:
        raise UserError(
            f"The tokenizer has {needed} tokens and the model's vocabulary only {architecture.vocab_size}. "
            "Set data.collator.tokenizer_url to the model's own tokenizer, or set model.extend_vocabulary=true."
        )
    if config.data.collator.max_length > architecture.max_position_embeddings:
        log.warning(
            f"data.collator.max_length ({config.data.collator.max_length}) is beyond the "
            f"{architecture.max_position_embeddings} positions that the model is meant for."
        )


def _sample_demand(pipeline: Pipeline, rows_an_update: int) -> Demand:
    lengths: list[int] = []
    order = DataOrder(pipeline.order.source, pipeline.records_per_row, window=_MOST_ROWS_SAMPLED)
    for rows, batch in enumerate(order.batches(), 1):
        lengths += [len(example.tokens) for example in pipeline.collate(batch.records, Counter())]
        if rows == _MOST_ROWS_SAMPLED or (rows >= _LEAST_ROWS_SAMPLED and len(lengths) >= _EXAMPLES_SAMPLED):
            break
    return Demand(lengths or [1], rows_an_update * len(lengths) / rows)
