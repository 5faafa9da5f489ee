"""The config that a run stores: what is written, how a resumed run keeps it, and what another run may take from it."""

import functools
import operator
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from horizonlm_base.errors import HIDDEN_SECRET, UserError, log, redact_within
from horizonlm_base.limits import check_recipe
from configs.keys import all_keys, flatten, names_an_input, overlaps, without_keys
from configs.migrations import migrate_metadata
from configs.schema import RunConfig
from configs.validation import parse_config

DESTINATIONS = (
    "trainer.run_dir",
    "trainer.ref_cache_dir",
    "trainer.wandb",
    "trainer.huggingface",
    *(f"trainer.checkpoint.{key}" for key in ("persist_root", "remove_after_export", "accept_changes")),
    *(f"trainer.checkpoint.keep_{which}" for which in ("last", "every", "best")),
)
"""These keys say where results go and what is deleted. A stored or imported config never supplies them."""
_MAY_HOLD_SECRETS = (
    "notes",
    "trainer.sample_prompts",
    "trainer.tasks.system",
    "trainer.rewards.kwargs",
    "data.collator.template_arguments",
)
RUN_LENGTH = ("trainer.max_steps", "trainer.epochs")


def public_config(config: RunConfig) -> dict[str, Any]:
    """Return the config as it may be printed, stored or uploaded: as plain data, with credentials hidden."""
    free_form = (*_MAY_HOLD_SECRETS, *(key for key in config.own_keys() if not names_an_input(key)))

    def redacted(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: redacted(item, f"{key}.{name}".removeprefix(".")) for name, item in value.items()}
        if isinstance(value, list):
            return [redacted(item, key) for item in value]
        # A path or a column that happens to spell a password from the environment must stay usable.
        return redact_within(value, of_environment=overlaps(key, free_form))

    return redacted(config.to_dict(), "")


def stored_values(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's config as plain data, without the keys that a user's trainer class added."""
    return without_keys(metadata["config"], metadata.get("own_keys", ()))


def stored_config(metadata: Mapping[str, Any]) -> RunConfig:
    """Parse a checkpoint's config with the schema of its shipped objective."""
    return parse_config(stored_values(metadata))


def config_for_resume(config: RunConfig, metadata: Mapping[str, Any], trainer: Any) -> RunConfig:
    """Give each key that the user has not set its stored value, so that a changed default never stops a resume.

    If the command asks for another recipe, objective or model, `config` comes back as it is.
    """
    try:
        stored, recipe = stored_config(metadata), config.provenance.recipe
        is_same = (config.trainer.target, config.initialization) == (stored.trainer.target, stored.initialization)
        if recipe is None or not is_same or metadata["recipe"] not in (None, recipe):
            return config
        return parse_config(_values_for_resume(config, stored, metadata), trainer).with_provenance(config.provenance)
    except UserError:
        return config  # The user's keys do not fit the stored ones. Comparing the two configs will report that.


def _values_for_resume(config: RunConfig, stored: RunConfig, metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = {*config.provenance.keys, *(f"trainer.{key}" for key in config.trainer.named_code())}
    for name, group in config.trainer.groups.items():
        before = stored.trainer.groups.get(name)
        if not before or (before.schedule, before.target) != (group.schedule, group.target):
            given.add(f"trainer.groups.{name}")
    kept, flat = stored.without_harmless_keys(), flatten(metadata["config"])
    also_kept = [key for key, is_harmless in metadata["own_keys"].items() if not is_harmless]
    also_kept = [key for key in also_kept if key in flat and key in config.own_keys()]
    # A user who leaves out the limit at which the run has ended means it to go on.
    if not any(key in given for key in RUN_LENGTH) and metadata.get("step") != stored.trainer.max_steps:
        also_kept += RUN_LENGTH
    for key in (*also_kept, "data.collator.chat_template"):
        *sections, name = key.split(".")
        functools.reduce(operator.getitem, sections, kept)[name] = flat.get(key)
    values = config.to_dict()
    _overwrite_unless_given(values, kept, given)
    return values


def _overwrite_unless_given(values: dict, stored: Mapping[str, Any], given: Collection[str], prefix: str = "") -> None:
    for name, value in stored.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _overwrite_unless_given(values[name], value, given, f"{prefix}{name}.")
        elif not overlaps(prefix + name, given) and HIDDEN_SECRET not in str(value):
            values[name] = value


def recipe_from_metadata(metadata: Any, path: Path, given: Mapping[str, Any], trainer: Any) -> dict[str, Any]:
    """Return what `recipe=…/metadata.json` supplies: the training, but no destinations.

    `given` holds the overrides that will be applied, and `trainer` is the user's own class, if there is one.
    """
    if not isinstance(metadata, dict) or not isinstance(metadata.get("config"), dict):
        raise UserError(f"{path} has no `config` object, so it is not a checkpoint's metadata.json.")
    check_recipe(metadata["config"], path)
    metadata = migrate_metadata(metadata)
    values = stored_values(metadata) if trainer is None else metadata["config"]
    flat = flatten(values)
    shipped = str(flat.get("trainer._target_")).rpartition(".")[2]
    if trainer is None and metadata["trainer_class"] not in (None, shipped) and "trainer._target_" not in given:
        raise UserError(
            f"{path} is of a run by the class {metadata['trainer_class']}, whose code it does not hold. Give that "
            f"class to load_config as trainer=…, or train with the shipped one: "
            f"trainer._target_={flat.get('trainer._target_')}."
        )
    if left_out := [key for key, value in flat.items() if _sets_a_destination(key, value) and not overlaps(key, given)]:
        log.warning(f"Not taken from {path.name}, since only you choose where results go: {', '.join(left_out)}.")
    initialization = values.get("initialization")
    step = metadata["origins"].get("initialization", {}).get("step")
    if step is not None and given.get("initialization", initialization) == initialization:
        values["initialization_step"] = step
    # A tokenizer that followed `initialization` goes on following it, also to another model.
    follows = ["data.collator.tokenizer_url"] if flat.get("data.collator.tokenizer_url") == initialization else []
    return without_keys(values, [*DESTINATIONS, *follows])


def _sets_a_destination(key: str, value: Any) -> bool:
    field = all_keys().get(key)
    return overlaps(key, DESTINATIONS) and value != (field and field.default)


def refuse_stored_code(config: RunConfig, given: Collection[str]) -> None:
    """Refuse code that only a `metadata.json` names, and not the `given` keys, since that file may come from anyone."""
    for key, named in config.trainer.named_code().items():
        if named and f"trainer.{key}" not in given:
            raise UserError(
                f"The checkpoint's trainer.{key} names code ({', '.join(named)}), which runs only if you name it "
                f"yourself. If you trust it, give the whole of it: 'trainer.{key}=…'."
            )
