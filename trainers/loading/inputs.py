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
from collators.chat.tokenizer import adapt_tokenizer, fingerprint_tokenizer, load_tokenizer
from collators.held_out import DataRecord
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.splits import describe_sources
from collators.unused import UnusedInputs
from configs.schema import RunConfig
from configs.schema.data import Sizes
from horizonlm_store.checkpoints.checkpoint import COMMIT, VISION_TOWER
from horizonlm_store.lineage import with_inherited_adapters
from horizonlm_store.model_files import generation_settings
from horizonlm_store.stored_model import StoredModel, find_tokenizer
from models.architecture import Architecture, resolve_architecture
from sharding import hosts
from trainers.loading.data import choose_workers, fit_lengths_to_data, open_pipelines, sample_demand
from trainers.loading.images import Images
from trainers.loading.models import Models, fingerprint_weights
from trainers.objective import Objective, RowCollator
from trainers.step.layout import ModelLayout

Layout = TypeVar("Layout", bound=ModelLayout)


@dataclass(frozen=True, kw_only=True)
class Inputs(Generic[Layout]):
    objective: Objective
    config: RunConfig
    models: Models
    layout: Layout
    tokenizer: Any
    generation: dict[str, Any]
    collator: RowCollator
    training: Pipeline
    held_out: Pipeline | None
    demand: Demand
    """This estimate of an update's examples comes from the first rows."""
    data_record: DataRecord
    unused_inputs: UnusedInputs
    objective_fingerprints: Mapping[str, str]
    images: Images

    @property
    def origin(self) -> StoredModel | None:
        return self.models.origin

    @property
    def stop_ids(self) -> list[int]:
        return self.generation.get("eos_token_id", [])

    def describe(self) -> dict[str, Any]:
        """Return the entries about the inputs in a checkpoint's metadata."""
        own = {
            "fingerprints": self._fingerprints(),
            "trainer_class": type(self.objective).__qualname__,
            "own_keys": self.config.own_keys(),
            "recipe": self.config.provenance.recipe,
        }
        tower = self.layout.architecture.tower
        return own | self.data_record.to_dict() | ({VISION_TOWER: tower.model_dump(mode="json")} if tower else {})

    @functools.cached_property
    def companion_fingerprints(self) -> dict[str, str]:
        """Only precomputed companions need a fingerprint, since the others are saved with the run."""
        names = (name for name, each in self.models.declared.items() if each.precomputing)
        towers, settings = self.models.towers, self.images.processor.fingerprint if self.images.processor else ""
        return {
            name: fingerprint_weights(self.models.source_of(name), towers.get(name) or towers.get(None)) + settings
            for name in names
        }

    @functools.cached_property
    def _image_fingerprints(self) -> dict[str, str]:
        if not (self.images.rows and self.images.processor):
            return {}
        files = self.images.rows.fingerprint(len(self.config.data.sources))
        return {"images": files, "image processor": self.images.processor.fingerprint}

    def _fingerprints(self) -> dict[str, str]:
        commit = {COMMIT: self.origin.commit} if self.origin and self.origin.commit else {}
        data = {"data": self.training.order.source.fingerprint} | self._image_fingerprints
        tokenizer = fingerprint_tokenizer(self.tokenizer)
        return data | tokenizer | commit | self.companion_fingerprints | dict(self.objective_fingerprints)

    def report_unread(self, notices: Counter[str], place: str) -> None:
        """Take the notices about unread fields out of `notices`, and name the fields that were not known before."""
        self.unused_inputs.collect(notices, place)
        if hosts.is_leader() and (unread := self.unused_inputs.report()):
            log.info(f"Not read in {place}: {unread}.")

    def describe_data(self) -> str:
        """Return the line about the data in the start-up summary."""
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
        if self.images.tower:
            trained = {"none": "frozen", "projector": "frozen, and its projector trained", "all": "trained"}
            parts.append(f"images, with the vision tower {trained[self.config.model.train_vision]}")
        if self.training.workers:
            parts.append(f"{self.training.workers} workers prepare it")
        return "; ".join(parts)


def open_inputs(
    objective: Objective,
    models: Models,
    lay_out: Callable[[Architecture, Models], Layout],
    watchdog: Watchdog,
    record: DataRecord,
    in_memory: Mapping[str, Any] | None = None,
    larger: Sizes = (),
) -> Inputs[Layout]:
    """Open the tokenizer and the data, and give the objective's config the lengths that follow from them.

    `in_memory` has the rows given from Python, and `larger` the sizes of a row that the programs had no room for.
    """
    config, origin = objective.config, models.origin
    tokenizer, folder = open_tokenizer(config, origin)
    for key, (model, _) in models.by_key().items():
        model.require_language_model(f"be {key}")
    models.check_vocabularies(tokenizer)
    architecture = open_architecture(config, origin, tokenizer)
    config = objective.config = config.with_collator(config.data.collator.within(architecture.context_length))
    collator = objective.make_collator(tokenizer)
    images = Images.open(objective, models, collator, tokenizer, record)

    def laid_out(architecture: Architecture, models: Models) -> Layout:
        layout = lay_out(architecture, models)
        if origin:
            _check_head_suits_objective(origin, layout.architecture, objective)
        return dataclasses.replace(layout, reserved=objective.reserved_bytes(layout.mesh))

    # A wrong mesh is refused before the data is read, unless the data decides what there is to lay out.
    layout = None if images.tower else laid_out(architecture, models)
    _check_model_suits_data(architecture, tokenizer, config)
    sources = [*(origin.settings_folders() if origin else []), folder]
    generation = generation_settings(sources, tokenizer, collator.template.end_of_turn if collator.template else None)

    with watchdog.watching("opening the data"):
        training, held_out, unused_inputs = open_pipelines(
            config, collator, [origin, *models.others.values()], record, in_memory, images.rows
        )
        images = images.as_needed(objective, models, collator)
        architecture, models = images.added_to(architecture, models)
        layout = layout or laid_out(architecture, models)
        demand = sample_demand(training, config.trainer.global_batch_size)
        if (keys := config.data.collator).follows_data:
            keys = fit_lengths_to_data(objective, training, held_out, record.sizes, larger)
    config, record.sizes = config.with_collator(keys), keys.sizes
    objective.config = config
    # The sample may hold a longer row than any that was measured. That row gets larger programs when it comes.
    demand = demand._replace(lengths=[min(length, keys.longest_example) for length in demand.lengths])
    if answering := objective.answering():
        demand = answering.demand(demand, config.data.collator.longest_example)
    workers = choose_workers(layout) if config.data.workers == "auto" else config.data.workers
    return Inputs(
        objective=objective,
        config=config,
        models=models,
        layout=layout,
        tokenizer=tokenizer,
        generation=generation,
        collator=collator,
        training=dataclasses.replace(training, workers=workers, sized=keys if keys.sizes else None),
        held_out=held_out,
        demand=demand,
        data_record=record,
        unused_inputs=unused_inputs,
        objective_fingerprints=objective.fingerprints(),
        images=images,
    )


def open_tokenizer(config: RunConfig, origin: StoredModel | None) -> tuple[Any, Path]:
    """Return the tokenizer as the run uses and saves it, and the folder that it came from."""
    tokenizer_url = config.data.collator.tokenizer_url or config.initialization or ""
    follows_origin = origin is not None and tokenizer_url == config.initialization
    folder = origin.tokenizer_folder() if origin and follows_origin else find_tokenizer(tokenizer_url)
    tokenizer = load_tokenizer(folder, tokenizer_url, config.data.collator.chat_template)
    adapt_tokenizer(tokenizer, config.data.collator, find_tokenizer)
    if config.trainer.needs_reward_head and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # Without one, transformers scores only one text at a time.
    return tokenizer, folder


def open_architecture(run: RunConfig, origin: StoredModel | None, tokenizer: Any) -> Architecture:
    config = run.model
    if origin and config.extend_vocabulary and config.vocab_size is None:
        needed = max(tokenizer.get_vocab().values()) + 1
        config = config.model_copy(update={"vocab_size": max(needed, origin.architecture.vocab_size)})
    if run.trainer.needs_reward_head:
        config = config.model_copy(update={"pad_token_id": _reward_pad_token(config.pad_token_id, tokenizer)})
    return with_inherited_adapters(
        origin, resolve_architecture(config, origin.architecture if origin else None), config.lora
    )


def _reward_pad_token(given: int | None, tokenizer: Any) -> int:
    """transformers finds a text's end by the model's pad token, so that must be what the tokenizer pads with."""
    own = -1 if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    if given not in (None, own):
        raise UserError(
            f"model.pad_token_id is {given}, and a reward model needs its tokenizer's, {own}. Leave it out."
        )
    return own


def _check_head_suits_objective(origin: StoredModel, architecture: Architecture, objective: Objective) -> None:
    """`architecture` includes any reward head that training adds. An evaluation adds none, so it needs a stored one."""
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
