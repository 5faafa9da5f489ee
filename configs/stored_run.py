"""A stored run's config: what it may supply to another run, and what it keeps when it goes on."""

import copy
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

from horizonlm_base.errors import HIDDEN_SECRET
from configs import registry
from configs.keys import flatten, keys_of, overlaps
from configs.schema import RunConfig

DESTINATIONS = (
    "trainer.run_dir",
    "trainer.ref_cache_dir",
    "trainer.wandb",
    "trainer.huggingface",
    *(f"trainer.checkpoint.{key}" for key in ("persist_root", "remove_after_export", "accept_changes")),
    *(f"trainer.checkpoint.keep_{which}" for which in ("last", "every", "best")),
)
"""The keys that say where results go and what is deleted. Only the user sets them."""
_RUN_LENGTH = ("trainer.max_steps", "trainer.epochs")


def shipped_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's config, less the keys of a trainer from outside the package and those of other objectives."""
    config = copy.deepcopy(metadata["config"])
    for key in (*metadata.get("own_keys", ()), *idle_keys(flatten(config))):
        remove_key(config, key)
    return config


def idle_keys(flat: Mapping[str, Any]) -> list[str]:
    """What the first release printed or stored has the keys of all objectives, those of the others at fixed values."""
    target, released = flat.get("trainer._target_"), registry.FIRST_RELEASES_KEYS
    if not (flat.keys() >= released.keys() and target in registry.OBJECTIVES):
        return []
    own = keys_of(registry.objective_class(target))
    return [key for key, value in released.items() if key not in own and flat[key] == value]


def remove_key(config: dict[str, Any], key: str) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(config := config.get(section, {}), dict):
            return
    config.pop(name, None)


def values_as_begun(config: RunConfig, begun: RunConfig, metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """`config` as plain data, with the stored run's value for each key of the training that the user has not set.

    `None` if the command asks for another recipe or model, so that all differences count as changes.
    """
    recipe, values = config.provenance.recipe, config.to_dict()
    is_same_kind = (config.trainer.target, config.initialization) == (begun.trainer.target, begun.initialization)
    if recipe is None or not is_same_kind or metadata.get("recipe") not in (None, recipe):
        return None
    given = {*config.provenance.keys, *(f"trainer.{key}" for key in config.trainer.named_code())}
    for name, group in config.trainer.groups.items():
        before = begun.trainer.groups.get(name)
        if not before or (before.schedule, before.target) != (group.schedule, group.target):
            given.add(f"trainer.groups.{name}")
    kept, stored = begun.without_harmless_keys(), flatten(metadata["config"])
    further = [key for key, is_harmless in metadata.get("own_keys", {}).items() if not is_harmless]
    further = [key for key in further if key in stored and key in config.own_keys()]
    # Someone who leaves out the limit at which the run has ended means it to go on.
    if not any(key in given for key in _RUN_LENGTH) and metadata.get("step") != begun.trainer.max_steps:
        further += _RUN_LENGTH
    for key in (*further, "data.collator.chat_template"):
        *sections, name = key.split(".")
        functools.reduce(operator.getitem, sections, kept)[name] = stored.get(key)
    _keep(values, kept, given)
    return values


def _keep(values: dict[str, Any], stored: Mapping[str, Any], given: Collection[str], section: str = "") -> None:
    for name, value in stored.items():
        key = section + name
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _keep(values[name], value, given, f"{key}.")
        elif not overlaps(key, given) and HIDDEN_SECRET not in str(value):
            values[name] = value
