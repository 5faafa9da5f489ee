"""A `MODEL`: a run folder, a checkpoint folder, a Hugging Face folder or a Hub id."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from pydantic import ValidationError

from horizonlm_base import hub
from horizonlm_base.errors import UserError
from horizonlm_base.parallel import in_parallel
from collators.account import MODEL_FILE, Account
from collators.chat.tokenizer import TOKENIZER_FILES
from configs.schema import ArchitectureConfig, LoraConfig
from models.architecture import Adapter, Architecture, resolve_architecture
from models.hf.config import architecture_from_hf, read_json
from models.hf.reader import INDEX_FILE, SafetensorsWeights, weight_files
from models.lora import PEFT_CONFIG, MergedWeights
from models.parameters import HEAD
from models.weights import StoredArrays, check_shapes
from trainers.storage.checkpoints.checkpoint import (
    METADATA,
    NUMBERED,
    RESUME,
    REWARD_MODEL,
    Checkpoint,
    list_checkpoints,
    step_name,
)
from trainers.storage.hub_location import HubLocation, is_cached, place_of_weights
from trainers.storage.location import Location, locate
from trainers.storage.scratch import Scratch

_SMALL_FILES = (*TOKENIZER_FILES, "generation_config.json", INDEX_FILE)
_BEARS_ON_THE_MODEL = re.compile(
    r"(?!training_args|optimizer|scheduler|rng_state|scaler)[^/]*\.(safetensors|bin|pth?|gguf|onnx|h5|msgpack)|"
    r"(modeling|tokenization|configuration)_[^/]*\.py|adapter_config\.json|chat_template\.json|(?!chat_template\.)[^/]*\.jinja"
)


@dataclass(frozen=True)
class StoredModel:
    """Opening one reads only its config. The rest is fetched when it is asked for."""

    label: str
    architecture: Architecture
    weights: Callable[[], StoredArrays]
    tokenizer_folder: Callable[[], Path]
    settings_folders: Callable[[], list[Path]]
    """Where the model's own `generation_config.json` is, if it has one."""
    commit: str | None = None
    checkpoint: Checkpoint | None = None
    adapters: tuple[Adapter, ...] = ()
    """Those that the checkpoint holds. `weights` has them merged."""
    unread_files: tuple[str, ...] = ()
    """Those of a Hugging Face folder that hold weights, a template or code, and have no effect here."""

    def warn_of_unread_files(self) -> None:
        account = Account()
        account.add(self.label, MODEL_FILE, self.unread_files)
        account.report()

    def require_language_model(self, use: str) -> None:
        """`use` completes "it cannot …"."""
        if self.architecture.has_reward_head:
            raise UserError(
                f"{self.label} is a reward model, which scores a text and predicts no tokens, so it cannot {use}. "
                "Take a language model; the recipe `reward` trains and evaluates a reward model."
            )

    def natural_dtype(self) -> Any:
        """What an export is written in by default."""
        if self.checkpoint and "export_dtype" in (metadata := self.checkpoint.metadata):
            return jnp.dtype("float32" if metadata["compute_dtype"] == "float32" else metadata["export_dtype"])
        return jnp.result_type(*(array.dtype for array in self.weights().types.values()))


def open_model(reference: str | Path, step: int | None = None, revision: str | None = None) -> StoredModel:
    if isinstance(reference, str) and hub.is_hub_id(reference):
        return _open_hub(reference, step, revision)
    reference = str(reference)
    if revision is not None:
        raise UserError(f"A revision selects within a Hub repository, and {reference} is a folder. Leave it out.")
    location = locate(reference)
    names = location.children()
    if "config.json" in names and step is None:
        return _open_hf_folder(reference, location)
    if checkpoint := _find_checkpoint(location, names, step):
        return from_checkpoint(checkpoint)
    if "export" in names:
        return _open_hf_folder(reference, location / "export")
    if PEFT_CONFIG in names:
        raise _only_an_adapter(reference)
    raise UserError(
        f"There is no model in {reference}. Give a Hub id, a folder with config.json and safetensors weights, "
        "a run folder with a complete checkpoint, or a checkpoint's folder."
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


def _only_an_adapter(reference: str) -> UserError:
    return UserError(
        f"{reference} holds a PEFT adapter and no model. Merge it into its base with PEFT's merge_and_unload(), and "
        "give the folder that you save that to."
    )


def _open_hf_folder(label: str, location: Location, place: Callable[[], Location] | None = None) -> StoredModel:
    """`place` finds the weights, where they are not in `location`."""
    scratch = None if location.path else Scratch()

    def fetch(patterns: Iterable[str]) -> Path:
        if scratch is None:
            return Path(location.url)
        wanted = [name for name in location.files() if any(fnmatch.fnmatchcase(name, each) for each in patterns)]
        in_parallel(lambda name: (location / name).download(scratch.path / name), wanted)
        return scratch.path

    architecture = architecture_from_hf(read_json(fetch(["config.json"]) / "config.json"), label)
    folder = functools.cache(lambda: fetch(_SMALL_FILES))
    weights = functools.cache(lambda: SafetensorsWeights(place() if place else location, architecture))
    unread = _unread_files(location.children(), location)
    return StoredModel(label, architecture, weights, folder, lambda: [folder()], unread_files=unread)


def _unread_files(names: Iterable[str], folder: Location) -> tuple[str, ...]:
    return tuple(sorted(set(filter(_BEARS_ON_THE_MODEL.fullmatch, names)) - set(weight_files(folder))))


def _open_hub(repo_id: str, step: int | None, revision: str | None) -> StoredModel:
    folder = hub.download(repo_id, _SMALL_FILES, revision)
    commit, cached = folder.name, locate(folder)
    if step is None and (folder / "config.json").exists():
        model = _open_hf_folder(repo_id, cached, lambda: place_of_weights(repo_id, folder, weight_files(cached)))
        names = hub.cached_listing(repo_id, commit) or {}
        return dataclasses.replace(
            model, commit=commit, unread_files=_unread_files(names, cached) or model.unread_files
        )
    parts = [name.partition("/") for name in hub.list_files(repo_id, commit)]
    if (PEFT_CONFIG, "", "") in parts:
        raise _only_an_adapter(repo_id)
    steps = {int(name): name for name, _, rest in parts if name.isdecimal() and rest == METADATA}
    if not steps and step is None:
        raise UserError(f"{repo_id} has neither a config.json nor folders of checkpoints. Check the name.")
    name = steps[_choose_step(list(steps), step, repo_id)]
    is_here = is_cached(repo_id, commit, ("".join(part) for part in parts if part[0] == name))
    model = from_checkpoint(Checkpoint((cached if is_here else HubLocation.of(repo_id, commit)) / name))
    return dataclasses.replace(model, label=f"{repo_id}/{name}")


def _find_checkpoint(location: Location, names: list[str], step: int | None) -> Checkpoint | None:
    if METADATA in names or "state" in names:
        found = [Checkpoint(location)]
    else:
        parents = (location / RESUME, location / NUMBERED, location)
        found = [each for parent in parents for each in list_checkpoints(parent) if each.is_committed()]
    by_step = {checkpoint.step: checkpoint for checkpoint in found}
    return by_step[_choose_step(list(by_step), step, location)] if found or step is not None else None


def _choose_step(steps: list[int], step: int | None, place: object) -> int:
    if step is not None and step not in steps:
        saved = ", ".join(map(str, sorted(steps)[-20:])) or "none"
        raise UserError(f"{place} has no complete checkpoint {step_name(step)}. The newest steps it has: {saved}.")
    return max(steps) if step is None else step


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
    except (KeyError, ValidationError) as error:
        raise UserError(f"The {METADATA} of {label} does not describe a model: {error}") from error

    @functools.cache
    def weights() -> StoredArrays:
        arrays = checkpoint.arrays("params")
        check_shapes(arrays, adapted, label)
        return MergedWeights(arrays, adapted)

    def own_files() -> list[Path]:
        return [checkpoint.fetch("tokenizer")] if "format_version" in checkpoint.metadata else []

    def tokenizer_folder() -> Path:
        return next(iter(own_files()), None) or find_tokenizer(config["data"]["collator"]["tokenizer_url"])

    return StoredModel(label, architecture, weights, tokenizer_folder, own_files, None, checkpoint, adapted.adapters)
