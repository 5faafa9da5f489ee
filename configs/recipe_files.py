"""Finding and reading a recipe: a shipped one, a YAML file, or a checkpoint's `metadata.json`."""

import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from horizonlm_base import limits
from horizonlm_base.errors import UserError, first_line, log, suggest
from configs.composition import Layer, plain_keys
from configs.keys import all_keys, flatten, generic_key, overlaps
from configs.overrides import FREE_TEXT_KEYS, clear_architecture, escape_interpolation
from configs.schema.run import Provenance
from configs.stored_run import DESTINATIONS, idle_keys, remove_key, shipped_keys

RECIPE_FOLDER = Path(__file__).parent / "recipes"
PROVENANCE = "_provenance_"
"""In the recipe that a launcher writes out in full for its workers: which of the keys the user set."""


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_FOLDER.glob("*.yaml"))


def is_metadata(recipe: str) -> bool:
    return Path(recipe).suffix == ".json"


class Recipe(NamedTuple):
    tree: DictConfig
    provenance: Provenance


def read_recipe(recipe: str, given: Mapping[str, Any], trainer: Any = None) -> Recipe:
    """`given` are the overrides that will be applied to it, and `trainer` the user's own class."""
    if recipe in shipped_recipes():
        return Recipe(_compose(recipe), Provenance(recipe))
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise UserError(
            f"recipe={recipe} is neither a file nor a shipped recipe ({', '.join(shipped_recipes())})."
            + suggest(recipe, shipped_recipes())
        )
    try:
        text = limits.read_file(path, limits.JSON_BYTES if is_metadata(recipe) else limits.RECIPE_BYTES)
        if is_metadata(recipe):
            return Recipe(_from_metadata(limits.parse_json(text, path), path, given, trainer), Provenance())
        return _from_yaml(text.decode("utf-8-sig"), path)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, HydraException) as error:
        reason = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise UserError(f"Cannot read the recipe {path}: {reason}") from error


def _compose(name: str) -> DictConfig:
    with initialize_config_dir(str(RECIPE_FOLDER), version_base="1.3"):
        config = compose(name)
    OmegaConf.set_struct(config, False)
    return config


def _from_yaml(text: str, path: Path) -> Recipe:
    if not isinstance(document := limits.compose_yaml(text, path), yaml.MappingNode):
        raise UserError(f"The recipe {path} must be a mapping of keys, like the output of --cfg job.")
    _tidy(document, "")
    own = OmegaConf.create(limits.check_references(yaml.serialize(document), path))
    assert isinstance(own, DictConfig)
    bases = own.pop("defaults", None) or []
    if isinstance(bases, str):
        bases = [bases]
    # Hydra would refuse to merge the word `auto` over a base recipe's mapping.
    model = own.pop("model") if own.get("model") == "auto" else None
    launched, keys = own.pop(PROVENANCE, None), plain_keys(own)
    for key in idle_keys(keys):
        section, _, name = key.rpartition(".")
        del OmegaConf.select(own, section)[name]
    below = plain_keys(_compose_own({"defaults": [*(base for base in bases if base != "_self_"), "_self_"]}))
    own.defaults = list(bases) if "_self_" in bases else [*bases, "_self_"]
    tree = _compose_own(own)
    if model:
        clear_architecture(tree)
    Layer(tree, below, keys).drop_outlived_values()
    if isinstance(launched, DictConfig):
        return Recipe(tree, Provenance(launched.recipe, tuple(launched.in_file), tuple(launched.in_command)))
    return Recipe(tree, Provenance("file", tuple(keys)))


def _compose_own(recipe: Any) -> DictConfig:
    ConfigStore.instance().store("users_recipe", recipe)
    return _compose("users_recipe")


def _tidy(node: yaml.Node, key: str) -> None:
    """Nest dotted keys, and keep `${…}` in free text from being resolved. What `--cfg job` has escaped stays so."""
    if isinstance(node, yaml.ScalarNode) and key in FREE_TEXT_KEYS:
        node.value = re.sub(r"\\*\$\{", lambda m: m[0] if len(m[0]) % 2 else escape_interpolation(m[0]), node.value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _tidy(item, key)
    elif isinstance(node, yaml.MappingNode):
        field = all_keys().get(generic_key(key))
        if not (field and typing.get_origin(field.annotation) is dict):  # the user's own names may hold dots
            _nest_dotted_keys(node)
        for name, value in node.value:
            _tidy(value, f"{key}.{name.value}".removeprefix("."))


def _nest_dotted_keys(mapping: yaml.MappingNode) -> None:
    dotted = [(name, value) for name, value in mapping.value if isinstance(name.value, str) and "." in name.value]
    mapping.value = [entry for entry in mapping.value if entry not in dotted]
    for name, value in dotted:
        parent, (*sections, last) = mapping, name.value.split(".")
        for section in sections:
            child = next((node for key, node in parent.value if key.value == section), None)
            if not isinstance(child, yaml.MappingNode):  # beside a scalar of that name, this is refused as a duplicate
                parent.value.append((yaml.ScalarNode(name.tag, section), child := yaml.MappingNode(mapping.tag, [])))
            parent = child
        parent.value.append((yaml.ScalarNode(name.tag, last), value))


def _from_metadata(metadata: Any, path: Path, given: Mapping[str, Any], trainer: Any) -> DictConfig:
    if not isinstance(metadata, dict) or not isinstance(stored := metadata.get("config"), dict):
        raise UserError(f"{path} has no `config` object, so it is not a checkpoint's metadata.json.")
    limits.check_recipe(stored, path)
    stored = shipped_keys(metadata if trainer is None else {"config": stored})
    shipped = str(flatten(stored).get("trainer._target_")).rpartition(".")[2]
    if (
        trainer is None
        and (own := metadata.get("trainer_class", shipped)) != shipped
        and "trainer._target_" not in given
    ):
        raise UserError(
            f"{path} is of a run by the class {own}, whose code it does not hold. Give that class to load_config as "
            f"trainer=…, or train with the shipped one: trainer._target_={stored['trainer']['_target_']}."
        )
    if left_out := [key for key, value in flatten(stored).items() if _is_a_destination(key, value, given)]:
        log.warning(f"Not taken from {path.name}, since only you choose where results go: {', '.join(left_out)}.")
    for key in DESTINATIONS:
        remove_key(stored, key)
    # The file may have been downloaded: `${oc.env:…}` in it must not read the user's environment.
    config: DictConfig = OmegaConf.create(limits.check_references(escape_interpolation(stored), path))
    step = metadata.get("origins", {}).get("initialization", {}).get("step")
    if step is not None and given.get("initialization", stored.get("initialization")) == stored.get("initialization"):
        config.initialization_step = step
    if OmegaConf.select(config, "data.collator.tokenizer_url") == stored.get("initialization", ""):
        del config.data.collator.tokenizer_url
    return config


def _is_a_destination(key: str, value: Any, given: Mapping[str, Any]) -> bool:
    field = all_keys().get(key)
    return overlaps(key, DESTINATIONS) and not overlaps(key, given) and value != (field and field.default)
