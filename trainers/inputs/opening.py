"""Everything that a run reads, opened and checked before any weight is downloaded or anything is compiled."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from horizonlm_base.errors import UserError, log
from horizonlm_base.watchdog import Watchdog
from collators.account import MODEL_FILE, Account
from collators.chat.borrowing import adapt_tokenizer
from collators.chat.tokenizer import fingerprint_tokenizer, load_tokenizer
from collators.data_record import DataRecord
from collators.order import DataOrder
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.splits import Split, describe_sources, open_splits
from configs.schema import RunConfig
from configs.schema.data import Sizes
from models.architecture import Architecture
from models.resolution import resolve_architecture
from trainers.inputs.companions import Models, fingerprint_weights
from trainers.inputs.data_workers import choose_workers
from trainers.inputs.sizes import held_to, size_keys
from trainers.objective import Objective, RowCollator
from trainers.step.layout import ModelLayout
from trainers.storage.adapters import with_adapters_of
from trainers.storage.checkpoints.checkpoint import COMMIT
from trainers.storage.export.tokenizer_files import generation_settings
from trainers.storage.stored_model import StoredModel, find_tokenizer

_LEAST_ROWS_SAMPLED, _MOST_ROWS_SAMPLED, _EXAMPLES_SAMPLED = 4, 64, 64
Layout = TypeVar("Layout", bound=ModelLayout)


@dataclass(frozen=True, kw_only=True)
class Inputs(Generic[Layout]):
    config: RunConfig
    models: Models
    layout: Layout
    tokenizer: Any
    generation: dict[str, Any]
    collator: RowCollator
    training: Pipeline
    held_out: Pipeline | None
    demand: Demand
    """An estimate, from the first rows."""
    data_record: DataRecord
    account: Account
    trainer_class: str
    objective_fingerprints: Mapping[str, str]

    @property
    def origin(self) -> StoredModel | None:
        return self.models.origin

    @property
    def stop_ids(self) -> list[int]:
        return self.generation.get("eos_token_id", [])

    def describe(self) -> dict[str, Any]:
        """What a checkpoint says of the inputs."""
        own = {
            "fingerprints": self._fingerprints(),
            "trainer_class": self.trainer_class,
            "own_keys": self.config.own_keys(),
            "recipe": self.config.provenance.recipe,
        }
        return own | self.data_record.to_dict()

    @functools.cached_property
    def companion_fingerprints(self) -> dict[str, str]:
        """Only of those that are precomputed. Any other is saved with the run."""
        names = (name for name, each in self.models.declared.items() if each.precomputing)
        return {name: fingerprint_weights(self.models.source_of(name)) for name in names}

    def _fingerprints(self) -> dict[str, str]:
        commit = {COMMIT: self.origin.commit} if self.origin and self.origin.commit else {}
        data = {"data": self.training.order.source.fingerprint}
        return (
            data
            | fingerprint_tokenizer(self.tokenizer)
            | commit
            | self.companion_fingerprints
            | dict(self.objective_fingerprints)
        )

    def describe_data(self) -> str:
        """One line for the start-up summary."""
        data, rows = self.config.data, self.config.trainer.global_batch_size
        parts = [
            describe_sources(data, self.training.order.source),
            f"an update takes {data.collator.describe_rows(rows)}",
        ]
        if data.collator.is_length_open:
            parts.append(f"room for examples of {data.collator.longest_example:,} tokens")
        if self.held_out and not data.eval_dataset:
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
    models: Models,
    lay_out: Callable[[Architecture], Layout],
    watchdog: Watchdog,
    record: DataRecord,
    in_memory: Mapping[str, Any] | None = None,
    larger: Sizes = (),
) -> Inputs[Layout]:
    """The objective's config gets the lengths that follow from the model and the data.

    `in_memory` has the rows given from Python, and `larger` the sizes of a row that the programs had no room for.
    """
    config, origin = objective.config, models.origin
    tokenizer, folder = open_tokenizer(config, origin)
    for key, (model, _) in models.by_key().items():
        model.require_language_model(f"be {key}")
    models.check_vocabularies(tokenizer)
    layout = lay_out(open_architecture(config, origin, tokenizer))
    if origin:
        _check_head_suits_objective(origin, layout.architecture, objective)
    layout = dataclasses.replace(layout, reserved=objective.reserved_bytes(layout.mesh))
    _check_model_suits_data(layout.architecture, tokenizer, config)
    config = objective.config = config.with_collator(config.data.collator.within(layout.architecture.context_length))
    collator = objective.make_collator(tokenizer)
    sources = [*(origin.settings_folders() if origin else []), folder]
    generation = generation_settings(sources, tokenizer, collator.template.end_of_turn if collator.template else None)

    with watchdog.watching("opening the data"):
        training, held_out, account = open_pipelines(
            config, collator, [origin, *models.others.values()], record, in_memory
        )
        demand = _sample_demand(training, config.trainer.global_batch_size)
        if (keys := config.data.collator).follows_data:
            answer = answering.sampling.max_tokens if (answering := objective.answering()) else 0
            keys = size_keys(config, (training, held_out), record.sizes, larger, answer, watchdog.note_progress)
    config, record.sizes = config.with_collator(keys), keys.sizes
    objective.config = config
    # The sample may hold a row that the measuring has not met, and that gets larger programs when it comes.
    demand = demand._replace(lengths=[min(length, keys.longest_example) for length in demand.lengths])
    if answering := objective.answering():
        demand = answering.demand(demand, config.data.collator.longest_example)
    workers = choose_workers(layout) if config.data.workers == "auto" else config.data.workers
    return Inputs(
        config=config,
        models=models,
        layout=layout,
        tokenizer=tokenizer,
        generation=generation,
        collator=collator,
        training=held_to(keys, dataclasses.replace(training, workers=workers)),
        held_out=held_out,
        demand=demand,
        data_record=record,
        account=account,
        trainer_class=type(objective).__qualname__,
        objective_fingerprints=objective.fingerprints(),
    )


def open_tokenizer(config: RunConfig, origin: StoredModel | None) -> tuple[Any, Path]:
    """The tokenizer as the run uses and saves it, and the folder that it came from."""
    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url, config.data.collator.chat_template)
    adapt_tokenizer(tokenizer, config.data.collator, find_tokenizer)
    if config.trainer.needs_reward_head and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # without one, transformers scores only one text at a time
    return tokenizer, folder


def open_pipelines(
    config: RunConfig,
    collator: RowCollator,
    models: list[StoredModel | None],
    record: DataRecord | None = None,
    in_memory: Mapping[str, Any] | None = None,
) -> tuple[Pipeline, Pipeline | None, Account]:
    """For training, for the held-out rows if there are any, and what they and the `models` leave unread."""
    data, account = config.data, getattr(collator, "account", None) or Account()  # a user's collator may keep none
    for model in filter(None, models):
        account.add(model.label, MODEL_FILE, model.unread_files)
    training, held_out = open_splits(data, collator.inspect, account, record, in_memory)

    def pipeline(split: Split, **options: Any) -> Pipeline:
        order = DataOrder(split.source, config.trainer.global_batch_size * split.records_per_row, **options)
        return Pipeline(order, collator, split.records_per_row, kept_out=split.kept_out)

    seed, epochs, cap = config.seed if data.shuffle else None, config.trainer.epoch_limit, data.max_eval_rows
    return (
        pipeline(training, seed=seed, window=data.shuffle_window, epochs=epochs, last_batch=data.last_batch),
        pipeline(held_out, max_records=cap and cap * held_out.records_per_row) if held_out else None,
        account,
    )


def open_architecture(run: RunConfig, origin: StoredModel | None, tokenizer: Any) -> Architecture:
    config = run.model
    if origin and config.extend_vocabulary and config.vocab_size is None:
        needed = max(tokenizer.get_vocab().values()) + 1
        config = config.model_copy(update={"vocab_size": max(needed, origin.architecture.vocab_size)})
    if run.trainer.needs_reward_head:
        config = config.model_copy(update={"pad_token_id": _reward_pad_token(config.pad_token_id, tokenizer)})
    return with_adapters_of(origin, resolve_architecture(config, origin.architecture if origin else None), config.lora)


def _reward_pad_token(given: int | None, tokenizer: Any) -> int:
    """transformers finds a text's end by the model's pad token, so that must be what the tokenizer pads with."""
    own = -1 if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if given not in (None, own):
        raise UserError(
            f"model.pad_token_id is {given}, and a reward model needs its tokenizer's, {own}. Leave it out."
        )
    return own


def _check_head_suits_objective(origin: StoredModel, architecture: Architecture, objective: Objective) -> None:
    """`architecture` has the reward head that training adds. An evaluation adds none."""
    if not objective.config.trainer.needs_reward_head:
        origin.require_language_model(f"be the model of {type(objective).__name__}")
    elif not architecture.has_reward_head:
        raise UserError(f"{origin.label} is a language model and gives no rewards. Train it with recipe=reward first.")


def _check_model_suits_data(architecture: Architecture, tokenizer: Any, config: RunConfig) -> None:
    if (needed := architecture.rows_needed(tokenizer.get_vocab())) > architecture.vocab_size:
        raise UserError(
            f"The tokenizer has {needed} tokens and the model's vocabulary only {architecture.vocab_size}. "
            "Set data.collator.tokenizer_url to the model's own tokenizer, or set model.extend_vocabulary=true."
        )
    if (config.data.collator.max_length or 0) > architecture.context_length:
        log.warning(
            f"data.collator.max_length ({config.data.collator.max_length}) is beyond the "
            f"{architecture.context_length} positions that the model is meant for."
        )


def _sample_demand(pipeline: Pipeline, rows_an_update: int) -> Demand:
    lengths: list[int] = []
    order = DataOrder(pipeline.order.source, pipeline.records_per_row, window=_MOST_ROWS_SAMPLED)
    for rows, batch in enumerate(order.batches(), 1):
        lengths += [len(example.tokens) for example in pipeline.collate(batch.records, Counter())]
        if rows == _MOST_ROWS_SAMPLED or (rows >= _LEAST_ROWS_SAMPLED and len(lengths) >= _EXAMPLES_SAMPLED):
            break
    return Demand(lengths or [1], rows_an_update * len(lengths) / rows)
