"""The places that a config or a stored model depends on, as the guard takes them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from horizonlm_base import hub
from horizonlm_base.errors import UserError
from configs.keys import names_an_input
from models.hf.peft import PEFT_CONFIG
from trainers.storage.guard import Input
from trainers.storage.location import locate
from trainers.storage.stored_model import StoredModel, open_model


def input_keys(values: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each key that names a model or data: its full name, its section, and its name there."""
    for name, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(value, dict | list):
            yield from input_keys(value, f"{prefix}{name}.")
        elif isinstance(value, str) and names_an_input(key := f"{prefix}{name}") and value != "none":
            yield key, values, name


def inputs_of_config(config: dict[str, Any]) -> list[str]:
    """The models, data, templates and code that it names."""
    return [section[name] for _, section, name in input_keys(config)]


def inputs_of_model(model: StoredModel, seen: frozenset[str] = frozenset()) -> Iterator[Input]:
    """Its own files, its base, and all that its run and the runs before that were given."""
    if model.label in seen:
        return
    seen |= {model.label}
    if model.base:
        yield from inputs_of_model(model.base, seen)
    if not model.checkpoint:
        yield from _folder_of(model)
        return
    yield model.checkpoint.location
    config = model.checkpoint.metadata["config"]
    for name in inputs_of_config(config):
        yield from _as_the_run_found(name, model)
    for origin in _as_the_run_found(config.get("initialization") or "", model):
        if origin and not hub.is_hub_id(origin):
            with contextlib.suppress(UserError):  # it is gone
                yield from inputs_of_model(open_model(origin, base=config.get("initialization_base")), seen)


def _folder_of(model: StoredModel) -> Iterator[Input]:
    yield (place := model.label)
    yield from model.settings_folders()
    # The name of a run without checkpoints stands for its export.
    if "://" in place and not {"config.json", PEFT_CONFIG} & set(locate(place).children()):
        yield locate(place) / "export"


def _as_the_run_found(name: str, model: StoredModel) -> list[str]:
    """A relative path began at the run's working folder, which is not recorded but usually lies above the run's own."""
    saved = model.checkpoint and model.checkpoint.location.path
    if not (name and saved) or os.path.exists(name):
        return [name]
    return [name, *filter(os.path.exists, (os.path.join(folder, name) for folder in saved.parents[2:]))]
