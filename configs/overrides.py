"""`key=value` arguments, in Hydra's grammar."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import PurePath
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from horizonlm_base.errors import UserError, first_line, suggest
from configs.keys import all_keys, flatten, takes_text
from configs.schema import ArchitectureConfig

_ARGUMENT = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[\w.-]+)(=(?P<text>.*))?", re.DOTALL)
FREE_TEXT_KEYS = ("name", "notes", "trainer.sample_prompts")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any = None
    delete: bool = False


def parse_override(argument: str) -> Override:
    """Read `key=value` or `~key`. Hydra's `+` is allowed and not needed, since the schema decides what is a key."""
    match = _ARGUMENT.fullmatch(argument)
    if match and match["prefix"] == "~":
        return Override(match["key"], delete=True)
    if not match or match["text"] is None:
        raise UserError(f"Cannot read the argument {argument!r}. Write key=value, such as trainer.max_steps=100.")
    key, text = match["key"], match["text"]
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    # A path or a note may hold commas, brackets or any script, all of which Hydra's grammar would trip on.
    if (key == "recipe" or takes_text(key)) and text != "null" and not is_quoted:
        return Override(key, text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(
            f"Cannot read the value of {key}: {first_line(error)}. Put text in quotes, as in key='[\"a, b\"]'."
        ) from error
    if parsed.is_sweep_override():
        raise UserError(f"{key}={text} gives several values. Start one run for each, or write a list as [a,b].")
    return Override(key, parsed.value())


def overrides_in(settings: Mapping[str, Any]) -> list[Override]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return str(value) if isinstance(value, PurePath | date) else getattr(value, "tolist", lambda: value)()

    return [Override(key, value) for key, value in flatten(plain(settings)).items()]


def escape_interpolation(value: Any) -> Any:
    """Make `${…}` plain text in every string of a nested value."""
    if isinstance(value, dict):
        return {key: escape_interpolation(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolation(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def clear_architecture(config: DictConfig) -> None:
    """`model=auto`: forget the shape, and keep the sharding, compute type and attention back end."""
    model = config.get("model")
    kept = (
        {key: model[key] for key in model if key not in ArchitectureConfig.model_fields}
        if isinstance(model, DictConfig)
        else {}
    )
    config.model = kept


def apply_override(config: DictConfig, override: Override) -> None:
    try:
        if override.delete:
            _delete(config, override.key)
        else:
            value = escape_interpolation(override.value) if override.key in FREE_TEXT_KEYS else override.value
            OmegaConf.update(config, override.key, value, merge=True)
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise UserError(f"Cannot set {override.key}: {first_line(error)}") from error


def _delete(config: DictConfig, key: str) -> None:
    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(config, parent_key)
    if not isinstance(parent, DictConfig) or name not in parent.keys():  # noqa: SIM118 (`in` skips missing values)
        raise UserError(f"Cannot remove {key}: the recipe does not set it.{suggest(key, all_keys())}")
    del parent[name]
