"""Everything that a run reads, opened and checked before any weight is downloaded or anything is compiled."""

import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collators.account import MODEL_FILE, Account
from collators.chat.borrowing import adapt_tokenizer
from collators.chat.tokenizer import fingerprint_tokenizer, load_tokenizer
from collators.order import DataOrder
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.splits import DataRecord, Split, describe_sources, open_splits
from configs.errors import UserError, first_line, log
from configs.schema import RunConfig
from models.architecture import Architecture, resolve_architecture
from sharding.mesh import make_mesh
from sharding.platforms import Platform
from trainers.checkpoints.checkpoint import COMMIT
from trainers.checkpoints.resume import newest_intact_state
from trainers.export.tokenizer_files import generation_settings
from trainers.objective import Collator, Objective
from trainers.origins import INITIALIZATION, REF_MODEL, open_origin, reference_of
from trainers.preference.reference import check_vocabulary, fingerprint_weights
from trainers.running.watchdog import Watchdog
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
    data_record: DataRecord
    account: Account
    trainer_class: str

    def describe(self) -> dict[str, Any]:
        """What a checkpoint says of the inputs."""
        own = {"fingerprints": self._fingerprints(), "trainer_class": self.trainer_class}
        return own | dataclasses.asdict(self.data_record)

    @functools.cached_property
    def reference_fingerprint(self) -> str | None:
        """Only of a precomputed reference. Any other is saved with the run."""
        model = self.other_reference or self.origin
        return fingerprint_weights(model) if model and self.config.trainer.precompute_ref_log_probs else None

    def _fingerprints(self) -> dict[str, str]:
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
    objective: Objective,
    run_folders: list[Location],
    watchdog: Watchdog,
    platform: Platform | None = None,
    earlier: dict[str, Any] | None = None,
    other: StoredModel | None = None,
) -> Inputs:
    """`earlier` is the metadata of the run that goes on, and `other` the model of `trainer.ref_model` if it is open."""
    config = objective.config
    record = DataRecord.of(earlier, takes_mended=config.trainer.checkpoint.accept_changes)
    origin = _open_origin(config, run_folders, earlier)
    tokenizer, folder = open_tokenizer(config, origin)
    if config.trainer.ref_model:
        other = other or _as_first_opened(config, REF_MODEL, earlier) or open_model(config.trainer.ref_model)
        check_vocabulary(other, tokenizer)
    architecture = _architecture(config, origin, tokenizer, earlier if record.reading == 1 else None)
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
        training, held_out, account = open_pipelines(config, collator, [origin, other], record)
        demand = _sample_demand(training, config.trainer.global_batch_size)
    workers = choose_workers(layout) if config.data.workers == "auto" else config.data.workers
    training = dataclasses.replace(training, workers=workers)
    data, name = (collator, training, held_out, demand), type(objective).__qualname__
    return Inputs(config, origin, layout, tokenizer, generation, *data, other, record, account, name)


def open_tokenizer(config: RunConfig, origin: StoredModel | None) -> tuple[Any, Path]:
    """The tokenizer as the run uses and saves it, and the folder that it came from."""
    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url)
    adapt_tokenizer(tokenizer, config.data.collator, find_tokenizer)
    return tokenizer, folder


def open_pipelines(
    config: RunConfig, collator: Collator, models: list[StoredModel | None], record: DataRecord | None = None
) -> tuple[Pipeline, Pipeline | None, Account]:
    """For training, for the held-out rows if there are any, and what they and the `models` leave unread."""
    data, account = config.data, getattr(collator, "account", None) or Account()  # a user's collator may keep none
    for model in filter(None, models):
        account.add(model.label, MODEL_FILE, model.unread_files)
    training, held_out = open_splits(data, collator.inspect, account, record)

    def pipeline(split: Split, **options: Any) -> Pipeline:
        order = DataOrder(split.source, config.trainer.global_batch_size * split.records_per_row, **options)
        return Pipeline(order, collator, split.records_per_row)

    seed, epochs, cap = config.seed if data.shuffle else None, config.trainer.epoch_limit, data.max_eval_rows
    return (
        pipeline(training, seed=seed, window=data.shuffle_window, epochs=epochs, last_batch=data.last_batch),
        pipeline(held_out, max_records=cap and cap * held_out.records_per_row) if held_out else None,
        account,
    )


def _as_first_opened(config: RunConfig, key: str, earlier: dict[str, Any] | None) -> StoredModel | None:
    """A precomputed reference is in no saved state, so a run that goes on needs the very model that it began with."""
    is_the_reference = (key == REF_MODEL) == bool(config.trainer.ref_model) and config.trainer.precompute_ref_log_probs
    if not (earlier and is_the_reference) or reference_of(earlier["config"], key) != reference_of(
        config.to_dict(), key
    ):
        return None
    is_named = key == INITIALIZATION and (config.initialization_step is not None or config.initialization_revision)
    return None if is_named or key not in earlier.get("origins", {}) else open_origin(earlier, key, check_weights=False)


def _open_origin(config: RunConfig, run_folders: list[Location], earlier: dict[str, Any] | None) -> StoredModel | None:
    if config.initialization is None:
        return None
    try:
        named = config.initialization, config.initialization_step, config.initialization_revision
        return _as_first_opened(config, INITIALIZATION, earlier) or open_model(*named)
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


def _architecture(
    run: RunConfig, origin: StoredModel | None, tokenizer: Any, under_first_reading: dict[str, Any] | None
) -> Architecture:
    config = run.model
    if under_first_reading and config.rope and under_first_reading["config"]["model"]["rope"] == dict(config.rope):
        # Such a run took the defaults, and not the weights' values, for the keys of `model.rope` that it left out.
        config = config.model_copy(update={"rope": config.rope.over(config.rope)})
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
