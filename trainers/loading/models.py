"""Opening a run's first model and its companions, such as a reference, which stay the same at every resume."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError, first_few, first_line, log
from horizonlm_base.location import Location
from collators.chat.tokenizer import has_tokenizer, load_tokenizer, tokens_of_one_only
from configs.schema import RunConfig
from configs.schema.model import Quantization
from horizonlm_store.checkpoints.checkpoint import COMMIT, VISION_TOWER, Checkpoint
from horizonlm_store.checkpoints.resume import newest_intact_state
from horizonlm_store.lineage import BEGAN_WITH_ADAPTER, INITIALIZATION, open_origin, recorded_model_name
from horizonlm_store.stored_model import StoredModel, from_checkpoint, open_model
from horizonlm_store.stored_tower import StoredTower
from models.decoder import Params
from models.hf.names import list_tensors
from models.weight_views import ExtendedWeights
from models.weights import StoredArrays, load_arrays
from trainers.step.layout import CompanionLayout, ModelLayout
from trainers.step.predictions import Companion


class Models(NamedTuple):
    origin: StoredModel | None
    """This is the model that the run starts from, or `None` for a run from scratch."""
    declared: Mapping[str, Companion]
    others: Mapping[str, StoredModel]
    """These are the models of the companions that do not simply take the weights of `origin`."""
    has_begun_with_images: bool = False
    towers: Mapping[str | None, StoredTower] = {}
    """In a run on images, these are the vision towers of `others`, and under `None` that of `origin`."""

    @property
    def companions(self) -> dict[str, Companion]:
        """Return the declared companions, with the architectures of their models filled in."""
        specs = {name: tower.spec for name, tower in self.towers.items()}
        opened = {
            name: dataclasses.replace(model.architecture, tower=specs.get(name)) for name, model in self.others.items()
        }
        return {name: dataclasses.replace(each, architecture=opened.get(name)) for name, each in self.declared.items()}

    def by_key(self) -> dict[str, tuple[StoredModel, str | None]]:
        """Map the config key of each separate companion to its model and the key's value."""
        return {
            self.declared[name].key or name: (each, self.declared[name].model) for name, each in self.others.items()
        }

    def source_of(self, name: str) -> StoredModel:
        model = self.others.get(name) or self.origin
        assert model is not None
        return model

    def with_tower(self, weights: StoredArrays, companion: str | None = None) -> StoredArrays:
        """In a run on images, add the tower of the first model, or of a companion, to its decoder's weights."""
        tower = self.towers.get(companion) or self.towers.get(None)
        return tower.beside(weights) if tower else weights

    def original_weights(self, name: str, layout: CompanionLayout) -> StoredArrays:
        """Open a companion's weights, as they were before training."""
        wanted, model = layout.model.architecture, self.source_of(name)
        stored = self.with_tower(model.unmerged_weights() if wanted.adapters else model.weights(), name)
        return ExtendedWeights(stored, wanted, seed=0)  # No adapter is drawn.

    def check_vocabularies(self, tokenizer: Any) -> None:
        for key, (model, _) in self.by_key().items():
            folder, shape = model.tokenizer_folder(), model.architecture
            extra = tokens_of_one_only(tokenizer, load_tokenizer(folder, model.label)) if has_tokenizer(folder) else {}
            if extra is None or shape.rows_needed(tokenizer.get_vocab()) > shape.vocab_size:
                raise UserError(f"{key}={model.label} has another vocabulary. Take a model with this tokenizer.")
            if extra:
                names = first_few(list(extra), separator=", ")
                log.warning(f"Of the run's tokenizer and that of {key}={model.label}, only one has {names}.")


def open_models(
    config: RunConfig, companions: Mapping[str, Companion], run_folders: list[Location], earlier: dict[str, Any] | None
) -> Models:
    """Open the models without reading their weights. `earlier` is the saved metadata of a run that resumes."""

    def as_first_opened(key: str, named: str | None) -> StoredModel | None:
        """A precomputed companion is in no saved state, so it needs the very model that the run began with."""
        is_recorded = earlier and key in earlier["origins"] and recorded_model_name(earlier, key) == named
        return open_origin(earlier, key, check_weights=False) if earlier and is_recorded else None

    others = {}
    for name, each in companions.items():
        if not name.isidentifier() or name in ("params", "optimizer") or (each.precomputing and not each.outputs):
            raise UserError(f"The companion {name!r} needs another name, or `outputs` if it is precomputed.")
        if each.model:
            first = as_first_opened(each.key or name, each.model) if each.precomputing else None
            others[name] = first or open_model(each.model)
        elif config.initialization is None:
            raise UserError(f"A run from scratch has no first weights for its {name}. Set {each.key or 'its model'}.")
    if config.initialization is None:
        return Models(None, companions, others)
    needed_by = next((name for name, each in companions.items() if each.precomputing and not each.model), None)
    is_open_ended = not isinstance(config.initialization_step, int) and not config.initialization_revision
    is_continued = config.trainer.checkpoint.load_state
    try:
        first = as_first_opened(INITIALIZATION, config.initialization) if needed_by and is_open_ended else None
        origin = first or open_model(*config.origin)
    except UserError as error:
        if needed_by:
            raise UserError(f"{error} It is the {needed_by}, so no saved state can stand in for it.") from error
        # Retention may have removed the checkpoint that this run started from. A saved state has all that it needs.
        if (state := newest_intact_state(run_folders)) is None:
            raise
        log.warning(
            f"Taking the model and tokenizer from the saved state, not from `initialization`: {first_line(error)}"
        )
        origin = dataclasses.replace(from_checkpoint(state), commit=state.metadata["fingerprints"].get(COMMIT))
        is_continued = True
    if is_continued and origin.checkpoint and origin.checkpoint.metadata.get(BEGAN_WITH_ADAPTER):
        origin = dataclasses.replace(origin, is_adapter=True)  # The reference then keeps the first adapter.
    if not earlier:
        _announce_widening(origin.base or origin, config.model.quantize)
    return Models(origin, companions, others, has_begun_with_images=VISION_TOWER in (earlier or ()))


def _announce_widening(model: StoredModel, codec: Quantization | None) -> None:
    """Quantised files take more memory than their size suggests, or else are rounded a second time."""
    if model.scheme is None:
        return
    lossless = model.scheme.codec
    if codec and codec == lossless:
        fate = "Their codes are kept."
    else:
        fate = f"They are rounded again, to {codec}." if codec else "Widened, they take the memory of plain ones."
        fate += f" With LoRA, model.quantize={lossless} keeps their codes." * bool(lossless)
    log.info(f"The weights of {model.label} are in {model.scheme.name}. {fate}")


def fingerprint_weights(model: StoredModel, tower: StoredTower | None = None) -> str:
    """Identify a model by its Hub commit, or else by a hash of all its tensors."""
    if model.commit:
        return f"{model.label}@{model.commit}" + (f" on {fingerprint_weights(model.base)}" if model.base else "")
    digest, weights = hashlib.sha256(), model.weights()
    for tensor in list_tensors(model.architecture, weights.types):
        array = np.ascontiguousarray(weights.read(tensor.path, tensor.selection))
        digest.update(json.dumps([tensor.name, array.dtype.name]).encode())
        digest.update(array.view(np.uint8).data)
    if tower:
        for path, spec in tower.spec.parameters(model.architecture.hidden_size).items():
            digest.update(tower.weights().read(path, (slice(None),) * len(spec.shape)).tobytes())
    return digest.hexdigest()[:32]


def load_companions(
    layout: ModelLayout, models: Models, main: Any, continued: Checkpoint | None = None
) -> dict[str, Params]:
    """Load each companion from the saved state. What that lacks comes from its own model, or else from `main`."""

    def load(name: str, own: CompanionLayout) -> Params:
        companion, other, arrays = own.companion, models.others.get(name), {}
        if own.own and continued:
            is_same = recorded_model_name(continued.metadata, companion.key or name) == companion.model
            if name in continued.metadata["checkpoint_items"] and is_same:
                saved = continued.arrays(name)
                arrays = load_arrays(saved, {path: array for path, array in own.own.items() if path in saved.types})
            elif other is None:
                log.warning(f"{continued.location} holds no {name} for this run, so its weights become the {name}.")
        if missing := {path: array for path, array in own.own.items() if path not in arrays}:
            arrays |= load_arrays(models.original_weights(name, own) if other else main, missing)
        return arrays

    return {name: load(name, each) for name, each in layout.running_companions.items()}
