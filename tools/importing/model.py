"""Translates the settings whose meaning depends on the model: its tokens, and patterns of its parameters' names.

Only the model's small files are read, and only for a config that has such a setting.
"""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import regex

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.limits import parse_json, read_file
from collators.chat.tokenizer import load_tokenizer
from horizonlm_store.stored_model import StoredModel, find_tokenizer, open_model
from models.architecture import Architecture
from models.hf.names import list_file_tensors, module_naming
from tools.importing.foreign import CARRIED, MISSING, SAME, ForeignConfig

NEW_TOKENS = "the tokenizer is not changed; save a changed one, and give it as data.collator.tokenizer_url"
_SECONDS_A_MATCH = 0.1


class Parameter(NamedTuple):
    """One layer's part of our parameter `path`, with the name that it has in transformers."""

    name: str
    path: str
    layer: int | None


def read_model(config: ForeignConfig) -> StoredModel | None:
    revision = config.recipe.get("initialization_revision")
    return _read(config, "model", config.recipe["initialization"], lambda name: open_model(name, revision=revision))


def read_tokenizer(config: ForeignConfig) -> Any:
    def load(name: str) -> Any:
        model = read_model(config) if name == config.recipe["initialization"] else None
        return load_tokenizer(model.tokenizer_folder() if model else find_tokenizer(name), name)

    name = config.recipe.get("data.collator.tokenizer_url", config.recipe["initialization"])
    return _read(config, "tokenizer", name, load)


def _read(config: ForeignConfig, what: str, name: object, load: Callable[[str], Any]) -> Any:
    """Load something once, or note why that fails and return `None`. No other host than the Hub is asked."""
    if what not in config.opened:
        try:
            if name == MISSING or "://" in str(name):
                raise UserError("It is not on this machine or the Hub.")
            config.opened[what] = load(str(name))
        except UserError as error:
            config.opened[what] = None
            config.notes.append(
                f"The {what} could not be read, to check the file's keys against it. {first_line(error)}"
            )
    return config.opened[what]


def check_added_tokens(config: ForeignConfig, keys: str) -> None:
    """Accept lists of tokens to add if the tokenizer has them all as added tokens already."""
    for key in keys.split():
        listed = value if isinstance(value := config.get(key, []), list) else map(str.strip, str(value).split(","))
        tokens = set(map(str, listed))
        if tokens and (tokenizer := read_tokenizer(config)) and tokens <= tokenizer.get_added_vocab().keys():
            config.mark(key, SAME, "the tokenizer has these tokens")
    config.require_off(keys, NEW_TOKENS)


def matcher(key: str, pattern: str, is_whole: bool) -> Callable[[str], bool]:
    """Compile one of the file's regular expressions, which may be faulty or take for ever."""

    def matches(name: str) -> bool:
        try:
            return bool((regex.fullmatch if is_whole else regex.match)(pattern, name, timeout=_SECONDS_A_MATCH))
        except (regex.error, TimeoutError) as error:
            raise UserError(f"{key} is no usable regular expression: {error}. Correct the file.") from error

    return matches


def list_parameters(architecture: Architecture) -> list[Parameter]:
    """List a text model's parameters. The first of a layer's experts stands for all."""
    tensors = (each for each in list_file_tensors(architecture) if not re.search(r"\.experts\.[1-9]", each.name))
    return [Parameter(tensor.name, part.path, part.layer) for tensor in tensors for part in tensor.parts]


def as_fused_experts(name: str) -> str:
    """Return the name of the parameter in which transformers 5 holds this projection of all experts."""
    fused = "down_proj" if name.endswith(("down_proj", "w2")) else "gate_up_proj"
    return re.sub(r"\w+\.experts\.\d.*", f"mlp.experts.{fused}", name)


def names_with_towers(model: StoredModel, parameters: list[Parameter]) -> list[Parameter]:
    """Rename the text model's parameters if it lies within a vision-language model."""
    decoder = module_naming(model.architecture, _has_towers(model)).decoder
    return [each._replace(name=re.sub(r"^model\.", decoder, each.name)) for each in parameters]


def freeze(chosen: Collection[Parameter], among: Iterable[Parameter], pattern: Callable[[str], str]) -> list[Any]:
    """Return the entries of `trainer.frozen` for what is not chosen. `pattern` makes a regex of a parameter's path."""
    left_out: dict[str, list[int | None]] = {}
    for each in among:
        if each not in chosen:
            left_out.setdefault(each.path, []).append(each.layer)
    partly = {each.path for each in chosen}
    return [
        {"pattern": pattern(path), "layers": layers} if path in partly else pattern(path)
        for path, layers in left_out.items()
    ]


def is_frozen(parameter: Parameter, entries: list[Any]) -> bool:
    """Tell whether one of the entries that `freeze` returned covers the parameter."""
    return any(
        re.search(each, parameter.path)
        if isinstance(each, str)
        else parameter.layer in each["layers"] and re.search(each["pattern"], parameter.path)
        for each in entries
    )


def carry_unfrozen(config: ForeignConfig, key: str) -> None:
    """Carry Axolotl's patterns of the parameters to train, in which a dot is literal unless a plus follows."""
    patterns = config.words(key)
    has_rows = any(re.search(r"\[\d*:?\d*\]$", each) for each in patterns)
    if patterns and not has_rows and not config.get("adapter") and (model := read_model(config)):
        tests = [matcher(key, re.sub(r"\.(?!\+)", r"\\.", each), is_whole=False) for each in patterns]
        parameters = names_with_towers(model, list_parameters(model.architecture))
        if chosen := {each for each in parameters if any(test(each.name) for test in tests)}:
            config.emit("trainer.frozen", freeze(chosen, parameters, "^{}$".format), key)
    config.require_off(key, "it must name whole parameters of a readable model with no adapter; see trainer.frozen")


def _has_towers(model: StoredModel) -> bool:
    files = (file for folder in model.settings_folders() if (file := folder / "config.json").exists())
    return any("text_config" in parse_json(read_file(file), file) for file in files)


def carry_padded_vocabulary(config: ForeignConfig, key: str, multiple: int) -> None:
    """Carry a switch that gives the embedding the tokenizer's size, rounded up to `multiple`, if it is smaller."""
    if config.flag(key) and (model := read_model(config)) and (tokenizer := read_tokenizer(config)):
        if (rows := -(-len(tokenizer) // multiple) * multiple) > model.architecture.vocab_size:
            config.recipe |= {"model.extend_vocabulary": True, "model.vocab_size": rows}
            config.mark(key, CARRIED, "model.vocab_size")
        config.mark(key, SAME, "the embedding has that many rows")
    config.require_off(key, "the model and its tokenizer must be readable to tell how many rows this adds")


def carry_fresh_weights(config: ForeignConfig, key: str) -> None:
    """Carry a switch that takes only the model's shape and tokenizer. It comes last, as it clears `initialization`."""
    if config.flag(key) and (model := read_model(config)):
        config.recipe.setdefault("data.collator.tokenizer_url", config.recipe["initialization"])
        config.recipe.pop("initialization_revision", None)
        shape = model.architecture.keys | {"rope": model.architecture.rope.model_dump(exclude_defaults=True)}
        config.recipe = {f"model.{name}": value for name, value in shape.items() if value is not None} | config.recipe
        config.emit("initialization", None, key)
    config.require_off(key, "the model must be readable, to write its shape into the recipe")
