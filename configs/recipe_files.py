"""Finding and reading a recipe: a shipped one, a YAML file, or a checkpoint's `metadata.json`."""

import json
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.errors import UserError, first_line, suggest
from configs.overrides import clear_architecture, escape_interpolation

RECIPE_FOLDER = Path(__file__).parent / "recipes"


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_FOLDER.glob("*.yaml"))


def read_recipe(recipe: str, run_name: str | None) -> DictConfig:
    if recipe in shipped_recipes():
        return _compose(recipe)
    path = Path(recipe).expanduser()
    if not path.is_file():
        raise UserError(
            f"recipe={recipe} is neither a file nor a shipped recipe ({', '.join(shipped_recipes())})."
            + suggest(recipe, shipped_recipes())
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".json":
            return _from_metadata(json.loads(text), path, run_name)
        return _from_yaml(text, path)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, HydraException) as error:
        reason = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise UserError(f"Cannot read the recipe {path}: {reason}") from error


def _compose(name: str) -> DictConfig:
    with initialize_config_dir(str(RECIPE_FOLDER), version_base="1.3"):
        config = compose(name)
    OmegaConf.set_struct(config, False)
    return config


def _from_yaml(text: str, path: Path) -> DictConfig:
    if not isinstance(yaml.safe_load(text), dict):
        raise UserError(f"The recipe {path} must be a mapping of keys, like the output of --cfg job.")
    own = OmegaConf.create(text)
    assert isinstance(own, DictConfig)
    bases = own.pop("defaults", None) or []
    if isinstance(bases, str):
        bases = [bases]
    # Hydra would refuse to merge the word `auto` over a base recipe's mapping.
    model = own.pop("model") if own.get("model") == "auto" else None
    own.defaults = list(bases) if "_self_" in bases else [*bases, "_self_"]
    ConfigStore.instance().store("users_recipe", own)
    config = _compose("users_recipe")
    if model:
        clear_architecture(config)
    return config


def _from_metadata(metadata: Any, path: Path, run_name: str | None) -> DictConfig:
    if not isinstance(metadata, dict) or not isinstance(stored := metadata.get("config"), dict):
        raise UserError(f"{path} has no `config` object, so it is not a checkpoint's metadata.json.")
    # The file may have been downloaded: `${oc.env:…}` in it must not read the user's environment.
    config: DictConfig = OmegaConf.create(escape_interpolation(stored))
    if run_name not in (None, stored.get("name")) and "trainer" in config:
        config.trainer.pop("run_dir", None)
    if OmegaConf.select(config, "data.collator.tokenizer_url") == stored.get("initialization", ""):
        del config.data.collator.tokenizer_url
    return config
