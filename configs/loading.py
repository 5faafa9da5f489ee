"""From `name=… key=value` arguments to a checked `RunConfig`."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from horizonlm_base.errors import UserError, first_line, redact_within, suggest
from horizonlm_base.limits import check_recipe, check_references
from configs.composition import Layer, plain_keys
from configs.foreign_keys import advise_on_key
from configs.keys import all_keys, flatten, generic_key, keys_of, learn_keys, names_an_input, overlaps
from configs.optimizers import resolve_optimizer
from configs.overrides import (
    Override,
    apply_override,
    clear_architecture,
    escape_interpolation,
    overrides_in,
    parse_override,
)
from configs.recipe_files import is_metadata, read_recipe, shipped_recipes
from configs.registry import OBJECTIVES, objective_class
from configs.schema import ArchitectureConfig, RunConfig
from configs.schema.data import IN_MEMORY
from configs.schema.run import Provenance
from configs.stored_run import idle_keys, shipped_keys, values_as_begun

_ONLY_IN_A_WHOLE_CONFIG = {"model._target_", "trainer._target_", "data.collator._target_", "mesh.data_axis_size"}
"""A dict with these, as `RunConfig.to_dict` gives one, needs no recipe."""
_MAY_HOLD_ANYTHING = ("notes", "trainer.sample_prompts", "trainer.tasks.system", "data.collator.template_arguments")
_SURROGATE = re.compile("[\ud800-\udfff]")


def load_config(
    arguments: Sequence[str] | Mapping[str, Any], fallbacks: Mapping[str, str] | None = None, trainer: Any = None
) -> RunConfig:
    """Compose the recipe with the overrides, and check every key. Nothing is downloaded.

    `arguments` are `key=value` texts, or a dict whose keys are dotted or nested. `fallbacks` gives values, by the start
    of their key, for what the recipe leaves open. `trainer` is a class of your own, if it has keys of its own.
    """
    if isinstance(arguments, str):
        raise UserError("load_config takes a list of key=value texts or a dict, and not one text. Split it.")
    check_recipe(arguments, "The config")
    if trainer is not None:
        learn_keys(trainer)
    try:
        if isinstance(arguments, Mapping):
            fallbacks = {"data.dataset.path": f"{IN_MEMORY}rows", **(fallbacks or {})}
            overrides = overrides_in(arguments)
        else:
            overrides = list(map(parse_override, arguments))
        values, provenance = _compose(overrides, fallbacks or {}, trainer)
    except RecursionError as error:
        raise UserError("The recipe or a value is nested too deeply, or refers to itself. Flatten it.") from error
    check_recipe(values, "The config")
    for key, value in flatten(values).items():
        if _SURROGATE.search(json.dumps([key, value], ensure_ascii=False, default=str)):
            raise UserError(f"{key!a} is given in bytes that are not UTF-8, so it cannot be saved. Type it anew.")
    config = parse_config(values, trainer).with_provenance(provenance)
    _refuse_stored_code(config, flatten({override.key: override.value for override in overrides}))
    for name, group in config.trainer.groups.items():
        resolve_optimizer(name, group)
    return config


def _compose(
    overrides: list[Override], fallbacks: Mapping[str, str], trainer: Any
) -> tuple[dict[str, Any], Provenance]:
    given = {override.key: override.value for override in overrides}
    is_whole = not given.get("recipe") and given.keys() >= _ONLY_IN_A_WHOLE_CONFIG
    tree, provenance = (
        (OmegaConf.create(), Provenance()) if is_whole else read_recipe(choose_recipe(given), given, trainer)
    )
    auto, below, idle = Override("model", "auto"), plain_keys(tree), idle_keys(given) if is_whole else []
    own = [override for override in overrides if override != auto and override.key not in ("recipe", *idle)]
    keys = [key for override in own for key in flatten({override.key: override.value})]
    if auto in overrides:
        clear_architecture(tree)
    for override in own:
        apply_override(tree, override)
    Layer(tree, below, keys, provenance.keys).drop_outlived_values()
    _fill_open_keys(tree, fallbacks)
    values = _resolve(tree)
    if values["initialization"] is None and isinstance(values["trainer"], dict):
        values["trainer"].setdefault("frozen", [])  # what an objective freezes by default would stay random
    keys += [f"model.{key}" for key in ArchitectureConfig.model_fields if auto in overrides]
    return values, dataclasses.replace(provenance, in_command=(*provenance.in_command, *keys))


def _refuse_stored_code(config: RunConfig, given: Mapping[str, Any]) -> None:
    """A checkpoint may come from anyone, so no code runs on its word."""
    for key, named in config.trainer.named_code().items() if is_metadata(str(given.get("recipe"))) else ():
        if named and f"trainer.{key}" not in given:
            raise UserError(
                f"The checkpoint's trainer.{key} names code ({', '.join(named)}), which runs only if you name it "
                f"yourself. If you trust it, give the whole list: 'trainer.{key}=[…]'."
            )


def stored_config(metadata: Mapping[str, Any]) -> RunConfig:
    """A checkpoint's, as the shipped objective sees it."""
    return parse_config(shipped_keys(metadata))


def config_as_begun(config: RunConfig, metadata: Mapping[str, Any], trainer: Any) -> RunConfig:
    """For a run that goes on: keys that the user has not set keep their stored values, whatever today's defaults."""
    try:
        values = values_as_begun(config, stored_config(metadata), metadata)
        return config if values is None else parse_config(values, trainer).with_provenance(config.provenance)
    except UserError:  # the user's keys do not go with the stored ones, which the comparison of the two will say
        return config


def parse_config(values: dict[str, Any], trainer: Any = None) -> RunConfig:
    try:
        return RunConfig.model_validate(values, context={"trainer": trainer})
    except ValidationError as error:
        # A union reports once for each of its members.
        by_key: dict[str, list[ErrorDetails]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_of(detail), []).append(detail)
        raise UserError("\n".join(_describe(key, details) for key, details in by_key.items())) from error


def public_config(config: RunConfig) -> dict[str, Any]:
    """The config as it may be printed, stored or sent: plain data without credentials."""
    free = (*_MAY_HOLD_ANYTHING, *(key for key in config.own_keys() if not names_an_input(key)))

    def public(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: public(item, f"{key}.{name}".removeprefix(".")) for name, item in value.items()}
        # A path or a column that happens to spell a password must still be found again.
        return redact_within(value, of_environment=overlaps(key, free))

    return public(config.to_dict(), "")


def config_as_yaml(config: RunConfig) -> str:
    return yaml.safe_dump(escape_interpolation(public_config(config)), sort_keys=False, allow_unicode=True)


def choose_recipe(given: dict[str, Any]) -> str:
    name, shipped = given.get("name"), shipped_recipes()
    if given.get("recipe"):
        return given["recipe"]
    if name in shipped:
        return name
    if name is None:
        raise UserError(f"Say what to run with name=…. The shipped recipes are {', '.join(shipped)}.")
    raise UserError(
        f"No shipped recipe is called {name}.{suggest(name, shipped)} To give a run a name of your own, "
        f"add recipe= with one of {', '.join(shipped)}, a YAML file or a checkpoint's metadata.json."
    )


def _fill_open_keys(tree: DictConfig, fallbacks: Mapping[str, str]) -> None:
    unresolved: Any = OmegaConf.to_container(tree)
    for key, value in flatten(unresolved).items():
        is_replaced = key == "data.dataset.path" and OmegaConf.select(tree, "data.mixture")
        for start, fallback in fallbacks.items():
            if value == "???" and key.startswith(start) and not is_replaced:
                OmegaConf.update(tree, key, escape_interpolation(fallback))


def _resolve(tree: DictConfig) -> dict[str, Any]:
    followers = {
        "trainer": {"run_dir": "local_data/runs/${name}"},
        "data": {"collator": {"tokenizer_url": "${initialization}"}},
    }
    try:
        merged = OmegaConf.merge({"name": "???", "initialization": "???"}, followers, tree)
        check_references(OmegaConf.to_container(merged), "The config")
        if OmegaConf.select(merged, "data.mixture") and merged.data.get("dataset") == {"path": "???"}:
            merged.data.dataset = None  # the recipe asks for data, and the mixture is that
        values: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"This recipe needs a value for {error.full_key}: add {error.full_key}=….") from error
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {first_line(error)}") from error
    return values


def _key_of(detail: ErrorDetails) -> str:
    """The dotted key of an error, without the names of union members that pydantic puts among its parts."""
    parts: list[str] = []
    for part in map(str, detail["loc"]):
        if part == "[key]":  # the name of a map's entry is wrong, not its value
            return ".".join(parts[:-1])
        generic = generic_key(".".join([*parts, part]))
        if generic in all_keys() or generic.endswith("*"):
            parts.append(part)
    is_unknown = detail["type"] == "extra_forbidden" and tuple(parts[-2:]) != detail["loc"][-2:]
    return ".".join([*parts, str(detail["loc"][-1])] if is_unknown else parts)


def _describe(key: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "extra_forbidden":
        owners = (each for each in map(objective_class, OBJECTIVES) if key in keys_of(each))
        if names := " and ".join(each.__name__ for each in owners):
            return f"{key} has no effect outside {names}; leave it out."
        full_key = next(iter(flatten({key: first["input"]})))
        return f"Unknown key {full_key}.{advise_on_key(full_key) or ' --cfg job lists the keys.'}"
    if first["type"] == "missing":
        return f"{key} is not set: add {key}=…."
    reason = ", or ".join(dict.fromkeys(_reason(detail) for detail in details))
    if isinstance(first["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} cannot be {first['input']!r}: {reason}."


def _reason(detail: ErrorDetails) -> str:
    if detail["type"] == "model_type":
        return "it is a section, so set the keys under it"
    return detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
