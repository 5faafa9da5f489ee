"""Opening a stored model: a run folder, a checkpoint, a Hugging Face folder, a PEFT adapter or a Hub id.

`open_model` finds out which of these a name stands for, and returns each as the same lazy `StoredModel`.
"""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from pydantic import ValidationError

from horizonlm_base import hub
from horizonlm_base.errors import UserError, first_few, log
from horizonlm_base.limits import parse_json, read_stored
from horizonlm_base.location import Location, in_parallel, locate
from collators.chat.tokenizer import TOKENIZER_FILES, has_tokenizer
from configs.schema import CollatorConfig
from configs.schema.model import Quantization
from configs.schema.run import Step
from horizonlm_store.checkpoints.checkpoint import (
    METADATA,
    NUMBERED,
    RESUME,
    REWARD_MODEL,
    VISION_TOWER,
    Checkpoint,
    list_checkpoints,
    newest_metadata,
    step_name,
)
from horizonlm_store.checkpoints.retention import best_step, defaults_to_best
from horizonlm_store.hub_location import HubLocation, is_cached, place_of_weights
from horizonlm_store.run_folder import EXPORT, read_finished
from horizonlm_store.scratch import Scratch
from horizonlm_store.stored_tower import StoredTower
from models.architecture import Architecture, checkpoint_architecture
from models.hf.config import TEXT_CONFIG, VISION_CONFIG, architecture_from_hf, read_json
from models.hf.names import Naming
from models.hf.peft import MERGE_IN_PEFT, PEFT_CONFIG, PEFT_WEIGHTS, PeftSettings, PeftWeights
from models.hf.peft_modules import WholeModules
from models.hf.safetensors_header import StoredTensor, read_header
from models.hf.schemes import Scheme, read_scheme, without_scheme
from models.hf.tower import tower_from_values
from models.hf.weights import INDEX_FILE, SINGLE_FILE, SafetensorsWeights, weight_files
from models.parameters import HEAD, Adapter
from models.vision.tower import is_of_vision
from models.weight_views import DequantizedWeights, MergedWeights
from models.weights import CombinedArrays, StoredArrays, check_shapes
from sharding.memory import claim_gpu_memory

NO_ADAPTER = "none"
_PROCESSOR_FILES, _PROCESSOR_TEMPLATE = "*processor_config.json", "chat_template.json"
_SMALL_FILES = (*TOKENIZER_FILES, "generation_config.json", INDEX_FILE, _PROCESSOR_FILES, PEFT_CONFIG)
_WEIGHTS_TEMPLATE_OR_CODE = re.compile(
    r"(?!training_args|optimizer|scheduler|rng_state|scaler)[^/]*\.(safetensors|bin|pth?|gguf|onnx|h5|msgpack)|"
    r"(modeling|tokenization|configuration)_[^/]*\.py|adapter_config\.json|chat_template\.json|(?!chat_template\.)[^/]*\.jinja"
)


class HfExtras(NamedTuple):
    """What a Hugging Face folder holds besides the text decoder, such as a vision tower. An export puts it back."""

    config: dict[str, Any] | None  # the whole config.json of a vision-language model
    naming: Naming
    tensors: dict[str, StoredTensor]
    files: list[Path]
    tower: StoredTower | None = None
    """A run on images holds this tower, which replaces the folder's own and its image processor's settings."""


class Unmerged(NamedTuple):
    """A model as training holds it: its LoRA adapters are separate from the base, which may be quantised."""

    architecture: Architecture
    weights: Callable[[], StoredArrays]
    dequantized_weights: Callable[[], StoredArrays]


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model in storage, of which only the config has been read. The callable fields fetch the rest on demand.

    `architecture` and `weights` describe a plain model, with any adapters merged into dequantised kernels.
    """

    label: str
    architecture: Architecture
    weights: Callable[[], StoredArrays]
    tokenizer_folder: Callable[[], Path]
    settings_folders: Callable[[], list[Path]]
    """These are the local folders that may hold the model's `generation_config.json`."""
    commit: str | None = None
    checkpoint: Checkpoint | None = None
    unmerged: Unmerged | None = None
    unread_files: tuple[str, ...] = ()
    """These files of a Hugging Face folder hold weights, a template or code, but are ignored."""
    extras: Callable[[], HfExtras | None] = lambda: None
    tower: Callable[[], StoredTower | None] = lambda: None
    """This is the vision tower that it holds itself. `lineage.find_tower` also finds that of a run on text."""
    scheme: Scheme | None = None
    """The files of a Hugging Face folder are quantised in this way. `weights` widens them."""
    is_adapter: bool = False
    base: "StoredModel | None" = None
    """A PEFT adapter is applied to this model."""
    note: str | None = None
    """An export says this about the model's base, in the log and in the model card."""
    exported_by: Location | None = None
    """The model is the `export/` of this run folder."""
    opened_as: tuple[str, dict[str, Any]] | None = None
    """These are the name and the other arguments for `open_model`, where the label alone would open another model."""

    def __str__(self) -> str:
        """This makes `f"initialization={model}"` open the same model, or fail if a name alone cannot."""
        name, selection = self.reference()
        return name + "".join(f" with {key}={value}" for key, value in selection.items())

    def reference(self) -> tuple[str, dict[str, Any]]:
        """Return the name and the other arguments with which `open_model` opens this very model again."""
        return self.opened_as or (self.label, {})

    @property
    def run_metadata(self) -> dict[str, Any] | None:
        """The metadata of the model's run is known for a checkpoint, and for an export that is in its run folder."""
        if self.checkpoint:
            return self.checkpoint.metadata
        return (newest_metadata([self.exported_by]) or read_finished(self.exported_by)) if self.exported_by else None

    @property
    def unmerged_architecture(self) -> Architecture:
        return self.unmerged.architecture if self.unmerged else self.architecture

    def unmerged_weights(self) -> StoredArrays:
        return self.unmerged.weights() if self.unmerged else self.weights()

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.unmerged_architecture.adapters

    @property
    def quantization(self) -> Quantization | None:
        return self.unmerged_architecture.quantization

    @property
    def template_date(self) -> date:
        """The chat template printed this date in training. A model that is no checkpoint gets the default."""
        trained = self.checkpoint.metadata["config"]["data"]["collator"] if self.checkpoint else {}
        return CollatorConfig(**{key: trained[key] for key in trained.keys() & {"template_date"}}).template_date

    def with_unmerged(self, architecture: Architecture, weights: Callable[[], StoredArrays], dtype: Any = None) -> Self:
        """Replace the unmerged weights, and derive the merged ones from them. Kernels are dequantised to `dtype`."""

        def dequantized() -> StoredArrays:
            return (
                DequantizedWeights(weights(), architecture, jnp.dtype(dtype))
                if architecture.quantization
                else weights()
            )

        merged = functools.cache(lambda: MergedWeights(dequantized(), architecture.unquantized))
        return dataclasses.replace(self, weights=merged, unmerged=Unmerged(architecture, weights, dequantized))

    def as_trained(self) -> Self:
        """Return the unmerged form for inference. A merge could round the adapters away, and dequantises the base."""
        if not self.adapters and not self.quantization:
            return self
        return dataclasses.replace(self, architecture=self.unmerged_architecture, weights=self.unmerged_weights)

    def warn_of_unread_files(self) -> None:
        if self.unread_files:
            log.warning(
                f"Not read in {self.label}, nor by transformers: {first_few(self.unread_files, separator=', ')}."
            )

    def require_language_model(self, use: str) -> None:
        """Raise for a reward model. `use` completes the message's "so it cannot …"."""
        if self.architecture.has_reward_head:
            raise UserError(
                f"{self.label} is a reward model, which scores a text and predicts no tokens, so it cannot {use}. "
                "Take a language model; the recipe `reward` trains and evaluates a reward model."
            )

    def default_export_dtype(self) -> Any:
        """Return the dtype that the model first came in, or float32 if its run computed in that."""
        if self.checkpoint and "export_dtype" in (metadata := self.checkpoint.metadata):
            return jnp.dtype("float32" if metadata["compute_dtype"] == "float32" else metadata["export_dtype"])
        if self.base:
            return self.base.default_export_dtype()
        specs, types = self.architecture.parameters, self.weights().types
        return jnp.result_type(*(array.dtype for path, array in types.items() if not specs[path].is_precise))


class _FoundAdapter(NamedTuple):
    """A PEFT adapter whose base is not open yet."""

    label: str
    location: Location
    weights_folder: Callable[[], Location]
    commit: str | None = None


def open_model(
    reference: str | Path, step: Step | None = None, revision: str | None = None, base: str | None = None
) -> StoredModel:
    """Open a run folder, a checkpoint, a Hugging Face folder, a PEFT adapter or a Hub id, without reading its weights.

    `step` is a number, `best` or `last`. The default is the best step of a run with `keep_best`, and else the last.
    `revision` selects a commit on the Hub. `base` replaces the base model that a PEFT adapter's config names; for a
    folder that holds both an adapter and a whole model, `base="none"` takes the whole model.
    """
    claim_gpu_memory()  # Whatever uses a device, other than training, opens a model first.
    if not (step in (None, "best", "last") or (isinstance(step, int) and step >= 0)):
        raise UserError(f"A step is a whole number, `best` or `last`, not {step!r}.")
    if isinstance(model := _find(reference, step, revision, base), _FoundAdapter):
        model = _open_adapter(model, base)
    elif base not in (None, NO_ADAPTER):
        raise UserError(f"{reference} is no PEFT adapter, so it goes on no base. Leave {base} out.")
    if model.checkpoint and model.label == str(model.checkpoint.location):
        return model
    selection = {"step": model.checkpoint and model.checkpoint.step, "revision": revision, "base": base}
    selection = {key: value for key, value in selection.items() if value is not None}
    return dataclasses.replace(model, opened_as=(str(reference), selection))


def find_tokenizer(reference: str) -> Path:
    """Return a local folder with the tokenizer of a stored model, or of a folder or Hub repository without weights."""
    if hub.is_hub_id(reference):
        return hub.download(reference, _SMALL_FILES)
    location = locate(reference)
    if not (names := set(location.children())):
        raise UserError(f"There is no tokenizer in {reference}. Give a Hub id, or a folder with tokenizer.json.")
    if location.path and not names & {METADATA, NUMBERED, RESUME}:
        return location.path
    return open_model(reference).tokenizer_folder()


def _find(
    reference: str | Path, step: Step | None, revision: str | None, base: str | None
) -> StoredModel | _FoundAdapter:
    if isinstance(reference, str) and hub.is_hub_id(reference):
        return _find_on_hub(reference, step, revision, base)
    reference = str(reference)
    if revision is not None:
        raise UserError(f"A revision selects within a Hub repository, and {reference} is a folder. Leave it out.")
    location = locate(reference)
    names = location.children()
    if step is None and _is_an_adapter(reference, names, base):
        return _FoundAdapter(reference, location, lambda: location)
    if "config.json" in names and step is None:
        run = locate(location.url.removesuffix(f"/{EXPORT}")) if location.name == EXPORT else None
        return dataclasses.replace(_open_hf_folder(reference, location), exported_by=run)
    if checkpoint := _find_checkpoint(location, names, step):
        return from_checkpoint(checkpoint)
    if EXPORT in names:
        return dataclasses.replace(_open_hf_folder(reference, location / EXPORT), exported_by=location)
    raise UserError(
        f"There is no model in {reference}. Give a Hub id, a folder with config.json and safetensors weights, "
        "a PEFT adapter, a run folder with a complete checkpoint, or a checkpoint's folder."
    )


def _find_on_hub(
    repo_id: str, step: Step | None, revision: str | None, base: str | None
) -> StoredModel | _FoundAdapter:
    folder = hub.download(repo_id, _SMALL_FILES, revision)
    commit, cached = folder.name, locate(folder)
    may_be_adapter = step is None and (folder / PEFT_CONFIG).exists()
    if may_be_adapter and _is_an_adapter(repo_id, hub.list_files(repo_id, commit), base):
        return _FoundAdapter(repo_id, cached, lambda: place_of_weights(repo_id, folder, [PEFT_WEIGHTS]), commit)
    if step is None and (folder / "config.json").exists():
        model = _open_hf_folder(repo_id, cached, lambda: place_of_weights(repo_id, folder, weight_files(cached)))
        unread = _unread_files(hub.cached_listing(repo_id, commit) or {}, cached) or model.unread_files
        return dataclasses.replace(model, commit=commit, unread_files=unread)
    paths = [name.partition("/") for name in hub.list_files(repo_id, commit)]
    steps = {int(name): name for name, _, rest in paths if name.isdecimal() and rest == METADATA}
    if not steps and step is None:
        raise UserError(f"{repo_id} has neither a config.json nor folders of checkpoints. Check the name.")

    def checkpoint(name: str) -> Checkpoint:
        is_local = is_cached(repo_id, commit, ("".join(path) for path in paths if path[0] == name))
        return Checkpoint((cached if is_local else HubLocation.of(repo_id, commit)) / name)

    chosen = _choose_step(list(map(checkpoint, steps.values())), step, repo_id)
    return dataclasses.replace(from_checkpoint(chosen), label=f"{repo_id}/{chosen.location.name}")


def _find_checkpoint(location: Location, names: list[str], step: Step | None) -> Checkpoint | None:
    if METADATA in names or "state" in names:
        found = [Checkpoint(location)]
    else:
        parents = (location / RESUME, location / NUMBERED, location)
        found = [each for parent in parents for each in list_checkpoints(parent) if each.is_committed()]
    if METADATA in names and step is None:
        return found[0]
    return _choose_step(found, step, location) if found or step is not None else None


def _choose_step(checkpoints: list[Checkpoint], step: Step | None, label: object) -> Checkpoint:
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    if by_step and not isinstance(step, int):
        found = list(by_step.values())
        takes_best = step == "best" or (step is None and defaults_to_best(found))
        return by_step[best_step(found, label) if takes_best else max(by_step)]
    if not isinstance(step, int) or step not in by_step:
        saved, wanted = ", ".join(map(str, sorted(by_step)[-20:])), step_name(step) if isinstance(step, int) else step
        raise UserError(f"{label} has no complete checkpoint {wanted}. The newest steps it has: {saved or 'none'}.")
    return by_step[step]


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    config, label = checkpoint.metadata["config"], str(checkpoint.location)
    try:
        section = dict(config["model"])
        if section.get("tie_word_embeddings") is None:  # Metadata without a format version does not say.
            section["tie_word_embeddings"] = HEAD not in checkpoint.arrays("params").types
        unmerged = checkpoint_architecture(section, checkpoint.metadata.get(REWARD_MODEL, False))
    except (KeyError, ValidationError) as error:
        raise UserError(f"The {METADATA} of {label} does not describe a model: {error}") from error
    architecture = unmerged.unquantized.with_adapters(None)

    @functools.cache
    def weights() -> StoredArrays:
        arrays = checkpoint.arrays("params")
        if VISION_TOWER in checkpoint.metadata:
            arrays = CombinedArrays([path for path in arrays.types if not is_of_vision(path)], arrays)
        check_shapes(arrays, unmerged, label)
        return arrays

    def settings_folders() -> list[Path]:
        return [checkpoint.fetch("tokenizer")] if checkpoint.metadata["format_version"] else []

    def tokenizer_folder() -> Path:
        return next(iter(settings_folders()), None) or find_tokenizer(config["data"]["collator"]["tokenizer_url"])

    def tower() -> StoredTower | None:
        if not (values := checkpoint.metadata.get(VISION_TOWER)):
            return None
        return StoredTower(
            label, tower_from_values(values, label), lambda: checkpoint.arrays("params"), tokenizer_folder
        )

    codec = unmerged.quantization
    note = codec and f"The adapters are merged into the {codec} base that training saw, widened, not into the original."
    model = StoredModel(label, architecture, weights, tokenizer_folder, settings_folders, None, checkpoint, note=note)
    return dataclasses.replace(model, tower=tower).with_unmerged(
        unmerged, weights, checkpoint.metadata["compute_dtype"]
    )


def _open_hf_folder(label: str, location: Location, find_weights: Callable[[], Location] | None = None) -> StoredModel:
    """Open a Hugging Face folder. Its weights are in `location` too, unless `find_weights` gives another folder."""
    fetch = _fetcher(location)
    architecture = architecture_from_hf(config := read_json(fetch(["config.json"]) / "config.json"), label)
    scheme, folder = read_scheme(config, label), functools.cache(lambda: fetch(_SMALL_FILES))
    place = find_weights or (lambda: location)
    weights = functools.cache(lambda: SafetensorsWeights(place(), architecture, scheme))
    unread = _unread_files(location.children(), location)

    def extras() -> HfExtras | None:
        if TEXT_CONFIG not in config and not weights().spare and not weights().naming.fuses_experts:
            return None
        whole = without_scheme(config) if TEXT_CONFIG in config else None
        return HfExtras(whole, weights().naming, weights().spare, sorted(folder().glob(_PROCESSOR_FILES)))

    def tower() -> StoredTower | None:
        if not isinstance(config.get(VISION_CONFIG), dict):
            return None
        return StoredTower.of_folder(label, config, architecture, lambda: weights().spare, folder)

    model = StoredModel(label, architecture, weights, folder, lambda: [folder()], unread_files=unread, extras=extras)
    return dataclasses.replace(
        model, tower=tower, scheme=scheme, note=scheme and f"The weights are widened from {scheme.name}."
    )


def _unread_files(names: Iterable[str], folder: Location) -> tuple[str, ...]:
    unread = set(filter(_WEIGHTS_TEMPLATE_OR_CODE.fullmatch, names)) - set(weight_files(folder))
    of_processor, of_tokenizer = folder / _PROCESSOR_TEMPLATE, folder / "tokenizer_config.json"
    if _PROCESSOR_TEMPLATE in unread and _template_in(of_processor) == _template_in(of_tokenizer):
        unread.remove(_PROCESSOR_TEMPLATE)
    return tuple(sorted(unread))


def _template_in(file: Location) -> object:
    """Return a file's chat template, or else the file itself, which equals no other's."""
    try:
        return parse_json(read_stored(file) or b"", file)["chat_template"]
    except (ValueError, LookupError, TypeError):
        return file


def _is_an_adapter(label: str, names: Collection[str], base: str | None) -> bool:
    """Tell whether to open a folder as a PEFT adapter. A copy of the base's config.json alone is no whole model."""
    if PEFT_CONFIG not in names or not ("config.json" in names and {SINGLE_FILE, INDEX_FILE} & set(names)):
        return PEFT_CONFIG in names
    if base is None:
        raise UserError(
            f"{label} holds both a whole model and a PEFT adapter, which may or may not be merged into it. Say which "
            f"you mean with initialization_base=…, or with --base-model: `{NO_ADAPTER}` takes the whole model alone, "
            f"and {label} or another model takes the adapter on that."
        )
    return base != NO_ADAPTER


def _open_adapter(adapter: _FoundAdapter, other_base: str | None) -> StoredModel:
    label, fetch = adapter.label, _fetcher(adapter.location)
    settings = PeftSettings.of(read_json(fetch([PEFT_CONFIG]) / PEFT_CONFIG), label)
    base = _open_base(label, other_base or settings.base_model_name_or_path, None if other_base else settings.revision)
    if PEFT_WEIGHTS not in (weights_folder := adapter.weights_folder()).children():
        raise UserError(
            f"The PEFT adapter {label} has no {PEFT_WEIGHTS}. Save it again with a newer PEFT. Or: {MERGE_IN_PEFT}"
        )
    whole = WholeModules(settings, read_header(weights_folder / PEFT_WEIGHTS), base.architecture, label)
    factors = PeftWeights(settings, whole.others, whole.architecture, label)
    adapted = dataclasses.replace(factors.architecture, adapter_dropout=settings.lora_dropout or 0.0)
    folder = functools.cache(lambda: fetch(_SMALL_FILES))
    model = StoredModel(
        label,
        adapted.with_adapters(None),
        base.weights,
        lambda: folder() if has_tokenizer(folder()) else base.tokenizer_folder(),
        lambda: [folder(), *base.settings_folders()],
        adapter.commit,
        unread_files=base.unread_files,
        extras=base.extras,
        tower=lambda: (own := base.tower()) and own.with_settings_in(folder()),
        is_adapter=True,
        base=base,
        note=f"The adapter {label} is merged into {base.label}.",
    )
    return model.with_unmerged(
        adapted, functools.cache(lambda: CombinedArrays(adapted.parameters, factors, whole.over(base.weights())))
    )


def _open_base(adapter: str, name: str | None, revision: str | None) -> StoredModel:
    advice = "Name its base with initialization_base=…, or with --base-model in a command that takes a MODEL."
    if not name:
        raise UserError(f"The PEFT adapter {adapter} does not say which model it goes on. {advice}")
    try:
        base = _find(name, None, revision if hub.is_hub_id(name) else None, NO_ADAPTER)
    except UserError as error:
        raise UserError(
            f"The PEFT adapter {adapter} goes on {name}, which cannot be opened: {error} {advice}"
        ) from error
    if isinstance(base, _FoundAdapter):
        raise UserError(f"The PEFT adapter {adapter} goes on {name}, which is an adapter too. {advice}")
    return base


def _fetcher(location: Location) -> Callable[[Iterable[str]], Path]:
    """Make a function that takes glob patterns and returns a local folder with those files, downloaded if need be."""
    scratch = None if location.path else Scratch()

    def fetch(patterns: Iterable[str]) -> Path:
        if scratch is None:
            return Path(location.url)
        wanted = [name for name in location.files() if any(fnmatch.fnmatchcase(name, each) for each in patterns)]
        in_parallel(lambda name: (location / name).download(scratch.path / name), wanted)
        return scratch.path

    return fetch
