"""Finding out what a name stands for, and opening that."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from horizonlm_base import hub
from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from collators.chat.tokenizer import TOKENIZER_FILES, has_tokenizer
from configs.schema import ArchitectureConfig, LoraConfig
from configs.schema.run import Step
from models.hf.config import TEXT_CONFIG, architecture_from_hf, read_json
from models.hf.peft import PEFT_CONFIG, PEFT_WEIGHTS
from models.hf.peft_reader import MERGE_IN_PEFT, PeftSettings, PeftWeights
from models.hf.reader import INDEX_FILE, SINGLE_FILE, SafetensorsWeights, weight_files
from models.hf.safetensors_header import read_header
from models.parameters import HEAD
from models.resolution import resolve_architecture
from models.weights import Combined, StoredArrays, check_shapes
from trainers.storage.checkpoints.checkpoint import (
    METADATA,
    NUMBERED,
    RESUME,
    REWARD_MODEL,
    Checkpoint,
    list_checkpoints,
    step_name,
)
from trainers.storage.checkpoints.ranking import best_step, stands_for_its_best
from trainers.storage.hub_location import HubLocation, is_cached, place_of_weights
from trainers.storage.location import Location, locate
from trainers.storage.scratch import Scratch
from trainers.storage.stored_model.model import StoredModel, Surroundings

NO_ADAPTER = "none"
PROCESSOR_FILES = "*processor_config.json"
_SMALL_FILES = (*TOKENIZER_FILES, "generation_config.json", INDEX_FILE, PROCESSOR_FILES, PEFT_CONFIG)
_BEARS_ON_THE_MODEL = re.compile(
    r"(?!training_args|optimizer|scheduler|rng_state|scaler)[^/]*\.(safetensors|bin|pth?|gguf|onnx|h5|msgpack)|"
    r"(modeling|tokenization|configuration)_[^/]*\.py|adapter_config\.json|chat_template\.json|(?!chat_template\.)[^/]*\.jinja"
)


class _Adapter(NamedTuple):
    """A PEFT adapter whose base is not open yet."""

    label: str
    location: Location
    weights: Callable[[], Location]
    """The folder that has them."""
    commit: str | None = None


def open_model(
    reference: str | Path, step: Step | None = None, revision: str | None = None, base: str | None = None
) -> StoredModel:
    """`step` is a number, `best` or `last`; by default the best of a run with `keep_best`, and else the last.

    `base` is what a PEFT adapter goes on, in place of the model that its config names. Of a folder that has both an
    adapter and a whole model, `none` takes the model.
    """
    if not (step in (None, "best", "last") or (isinstance(step, int) and step >= 0)):
        raise UserError(f"A step is a whole number, `best` or `last`, not {step!r}.")
    if isinstance(found := _find(reference, step, revision, base), _Adapter):
        return _open_adapter(found, base)
    if base not in (None, NO_ADAPTER):
        raise UserError(f"{reference} is no PEFT adapter, so it goes on no base. Leave {base} out.")
    return found


def _find(reference: str | Path, step: Step | None, revision: str | None, base: str | None) -> StoredModel | _Adapter:
    if isinstance(reference, str) and hub.is_hub_id(reference):
        return _open_hub(reference, step, revision, base)
    reference = str(reference)
    if revision is not None:
        raise UserError(f"A revision selects within a Hub repository, and {reference} is a folder. Leave it out.")
    location = locate(reference)
    names = location.children()
    if step is None and _is_an_adapter(reference, names, base):
        return _Adapter(reference, location, lambda: location)
    if "config.json" in names and step is None:
        run = locate(location.url.removesuffix("/export")) if location.name == "export" else None
        return dataclasses.replace(_open_hf_folder(reference, location), exported_by=run)
    if checkpoint := _find_checkpoint(location, names, step):
        return from_checkpoint(checkpoint)
    if "export" in names:
        return dataclasses.replace(_open_hf_folder(reference, location / "export"), exported_by=location)
    raise UserError(
        f"There is no model in {reference}. Give a Hub id, a folder with config.json and safetensors weights, "
        "a PEFT adapter, a run folder with a complete checkpoint, or a checkpoint's folder."
    )


def find_tokenizer(reference: str) -> Path:
    """A local folder with the tokenizer of a `MODEL`, or of a folder or Hub repository that has no weights."""
    if hub.is_hub_id(reference):
        return hub.download(reference, _SMALL_FILES)
    location = locate(reference)
    if not (names := set(location.children())):
        raise UserError(f"There is no tokenizer in {reference}. Give a Hub id, or a folder with tokenizer.json.")
    if location.path and not names & {METADATA, NUMBERED, RESUME}:
        return location.path
    return open_model(reference).tokenizer_folder()


def _is_an_adapter(label: str, names: Collection[str], base: str | None) -> bool:
    """Some have a copy of their base's config.json, which makes no model without its weights."""
    if PEFT_CONFIG not in names or not ("config.json" in names and {SINGLE_FILE, INDEX_FILE} & set(names)):
        return PEFT_CONFIG in names
    if base is None:
        raise UserError(
            f"{label} holds both a whole model and a PEFT adapter, which may or may not be merged into it. Say which "
            f"you mean with initialization_base=…, or with --base-model: `{NO_ADAPTER}` takes the whole model alone, "
            f"and {label} or another model takes the adapter on that."
        )
    return base != NO_ADAPTER


def _open_adapter(adapter: _Adapter, other_base: str | None) -> StoredModel:
    label, fetch = adapter.label, _fetcher(adapter.location)
    settings = PeftSettings.of(read_json(fetch([PEFT_CONFIG]) / PEFT_CONFIG), label)
    base = _open_base(
        label, *((other_base, None) if other_base else (settings.base_model_name_or_path, settings.revision))
    )
    if PEFT_WEIGHTS not in (place := adapter.weights()).children():
        raise UserError(
            f"The PEFT adapter {label} has no {PEFT_WEIGHTS}. Save it again with a newer PEFT. Or: {MERGE_IN_PEFT}"
        )
    own = PeftWeights(settings, read_header(place / PEFT_WEIGHTS), base.architecture, label)
    held = dataclasses.replace(own.architecture, adapter_dropout=settings.lora_dropout or 0.0)
    folder = functools.cache(lambda: fetch(_SMALL_FILES))
    model = StoredModel(
        label,
        held.with_adapters(None),
        base.weights,
        lambda: folder() if has_tokenizer(folder()) else base.tokenizer_folder(),
        lambda: [folder(), *base.settings_folders()],
        adapter.commit,
        unread_files=base.unread_files,
        surroundings=base.surroundings,
        is_adapter=True,
        base=base,
        note=f"The adapter {label} is merged into {base.label}.",
    )
    return model.holding(held, functools.cache(lambda: Combined(held.parameters, own, base.weights())))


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
    if isinstance(base, _Adapter):
        raise UserError(f"The PEFT adapter {adapter} goes on {name}, which is an adapter too. {advice}")
    return base


def _fetcher(location: Location) -> Callable[[Iterable[str]], Path]:
    """From patterns of names to a local folder that has those files."""
    scratch = None if location.path else Scratch()

    def fetch(patterns: Iterable[str]) -> Path:
        if scratch is None:
            return Path(location.url)
        wanted = [name for name in location.files() if any(fnmatch.fnmatchcase(name, each) for each in patterns)]
        in_parallel(lambda name: (location / name).download(scratch.path / name), wanted)
        return scratch.path

    return fetch


def _open_hf_folder(label: str, location: Location, place: Callable[[], Location] | None = None) -> StoredModel:
    """`place` finds the weights, where they are not in `location`."""
    fetch = _fetcher(location)
    architecture = architecture_from_hf(config := read_json(fetch(["config.json"]) / "config.json"), label)
    folder = functools.cache(lambda: fetch(_SMALL_FILES))
    weights = functools.cache(lambda: SafetensorsWeights(place() if place else location, architecture))
    unread = _unread_files(location.children(), location)

    def surroundings() -> Surroundings | None:
        if TEXT_CONFIG not in config and not weights().spare and not weights().naming.fuses_experts:
            return None
        whole = config if TEXT_CONFIG in config else None
        return Surroundings(whole, weights().naming, weights().spare, sorted(folder().glob(PROCESSOR_FILES)))

    return StoredModel(
        label, architecture, weights, folder, lambda: [folder()], unread_files=unread, surroundings=surroundings
    )


def _unread_files(names: Iterable[str], folder: Location) -> tuple[str, ...]:
    return tuple(sorted(set(filter(_BEARS_ON_THE_MODEL.fullmatch, names)) - set(weight_files(folder))))


def _open_hub(repo_id: str, step: Step | None, revision: str | None, base: str | None) -> StoredModel | _Adapter:
    folder = hub.download(repo_id, _SMALL_FILES, revision)
    commit, cached = folder.name, locate(folder)
    if (
        step is None
        and (folder / PEFT_CONFIG).exists()
        and _is_an_adapter(repo_id, hub.list_files(repo_id, commit), base)
    ):
        return _Adapter(repo_id, cached, lambda: place_of_weights(repo_id, folder, [PEFT_WEIGHTS]), commit)
    if step is None and (folder / "config.json").exists():
        model = _open_hf_folder(repo_id, cached, lambda: place_of_weights(repo_id, folder, weight_files(cached)))
        names = hub.cached_listing(repo_id, commit) or {}
        return dataclasses.replace(
            model, commit=commit, unread_files=_unread_files(names, cached) or model.unread_files
        )
    parts = [name.partition("/") for name in hub.list_files(repo_id, commit)]
    steps = {int(name): name for name, _, rest in parts if name.isdecimal() and rest == METADATA}
    if not steps and step is None:
        raise UserError(f"{repo_id} has neither a config.json nor folders of checkpoints. Check the name.")

    def checkpoint(name: str) -> Checkpoint:
        is_here = is_cached(repo_id, commit, ("".join(part) for part in parts if part[0] == name))
        return Checkpoint((cached if is_here else HubLocation.of(repo_id, commit)) / name)

    chosen = _choose(list(map(checkpoint, steps.values())), step, repo_id)
    return dataclasses.replace(from_checkpoint(chosen), label=f"{repo_id}/{chosen.location.name}")


def _find_checkpoint(location: Location, names: list[str], step: Step | None) -> Checkpoint | None:
    if METADATA in names or "state" in names:
        found = [Checkpoint(location)]
    else:
        parents = (location / RESUME, location / NUMBERED, location)
        found = [each for parent in parents for each in list_checkpoints(parent) if each.is_committed()]
    if METADATA in names and step is None:
        return found[0]
    return _choose(found, step, location) if found or step is not None else None


def _choose(checkpoints: list[Checkpoint], step: Step | None, place: object) -> Checkpoint:
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    if by_step and not isinstance(step, int):
        found = list(by_step.values())
        is_best = step == "best" or (step is None and stands_for_its_best(found))
        return by_step[best_step(found, place) if is_best else max(by_step)]
    if not isinstance(step, int) or step not in by_step:
        saved, wanted = ", ".join(map(str, sorted(by_step)[-20:])), step_name(step) if isinstance(step, int) else step
        raise UserError(f"{place} has no complete checkpoint {wanted}. The newest steps it has: {saved or 'none'}.")
    return by_step[step]


def from_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    config, label = checkpoint.metadata["config"], str(checkpoint.location)
    try:
        keys = {key: value for key, value in config["model"].items() if key in ArchitectureConfig.model_fields}
        if keys.get("tie_word_embeddings") is None:  # metadata without a format version does not say
            keys["tie_word_embeddings"] = HEAD not in checkpoint.arrays("params").types
        architecture = resolve_architecture(ArchitectureConfig.model_validate(keys))
        architecture = dataclasses.replace(architecture, has_reward_head=checkpoint.metadata.get(REWARD_MODEL, False))
        lora = config["model"].get("lora")
        adapted = architecture.with_adapters(LoraConfig.model_validate(lora) if lora else None)
        adapted = dataclasses.replace(adapted, quantization=config["model"].get("quantize"))
    except (KeyError, ValidationError) as error:
        raise UserError(f"The {METADATA} of {label} does not describe a model: {error}") from error

    @functools.cache
    def parts() -> StoredArrays:
        arrays = checkpoint.arrays("params")
        check_shapes(arrays, adapted, label)
        return arrays

    def own_files() -> list[Path]:
        return [checkpoint.fetch("tokenizer")] if "format_version" in checkpoint.metadata else []

    def tokenizer_folder() -> Path:
        return next(iter(own_files()), None) or find_tokenizer(config["data"]["collator"]["tokenizer_url"])

    codec = adapted.quantization
    note = codec and f"The adapters are merged into the {codec} base that training saw, widened, not into the original."
    model = StoredModel(label, architecture, parts, tokenizer_folder, own_files, None, checkpoint, note=note)
    return model.holding(adapted, parts, checkpoint.metadata.get("compute_dtype"))
