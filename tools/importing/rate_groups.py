"""Translates the learning rates that Axolotl gives to parts of a model: `embedding_lr` and `lr_groups`."""

import re

from models.architecture import Architecture
from tools.importing import data, lora, training_arguments
from tools.importing.foreign import CARRIED, GROUP, SAME, ForeignConfig
from tools.importing.model import Parameter, as_fused_experts, is_frozen, list_parameters, names_with_towers, read_model

_EMBEDDINGS = "^(embed_tokens|lm_head)"
_ALWAYS_AT_THE_MAIN_RATE = re.compile("embed_tokens|lm_head|bias|norm")


def carry_rate_groups(config: ForeignConfig) -> None:
    """Add the groups. The main group, the adapters and the frozen parameters must be set."""
    is_grouped = any(config.get(key) is not None for key in ("embedding_lr", "embedding_lr_scale", "lr_groups"))
    if is_grouped or str(config.get("optim")).startswith("ao_"):  # Axolotl then forms the optimizer's groups itself.
        config.recipe[f"{GROUP}.no_weight_decay"] += f"|{_EMBEDDINGS}"
    rate = config.recipe[f"{GROUP}.lr"]
    ratio = config.number("embedding_lr_scale", 0) or (config.number("embedding_lr", 0) / rate if rate else 0)
    trains_them = re.search("embed_tokens|lm_head", str(config.recipe.get("model.lora.also_train")))
    if ratio and (not config.get("adapter") or trains_them):
        training_arguments.add_group(config, "embeddings", _EMBEDDINGS, ratio, "embedding_lr embedding_lr_scale")
    if config.get("lr_groups") and rate and not config.get("loraplus_lr_ratio") and (model := read_model(config)):
        _carry_lr_groups(config, names_with_towers(model, _trained(config, model.architecture)), rate)
    config.require_off("lr_groups", "it needs a readable model, a learning_rate above 0 and no LoRA+")


def _carry_lr_groups(config: ForeignConfig, trained: list[Parameter], main_rate: float) -> None:
    """Give each parameter the rate of the first module whose name is a part of its own, as Axolotl does."""
    rates_of_modules: dict[str, float] = {}
    for entry in data.expand_entries(config, "lr_groups"):
        rates_of_modules |= dict.fromkeys(config.words(f"{entry}.modules"), config.number(f"{entry}.lr"))
    paths: dict[float, set[str]] = {}
    for each in trained:
        matching = (rate for module, rate in rates_of_modules.items() if module in each.name)
        rate = main_rate if _ALWAYS_AT_THE_MAIN_RATE.search(each.name) else next(matching, main_rate)
        paths.setdefault(rate, set()).add(each.path)
    if sum(map(len, paths.values())) > len(set().union(*paths.values())):
        return config.require_equal("lr_groups", "a projection has the same rate in all layers")
    rest = paths.pop(main_rate, set())
    for number, (rate, own) in enumerate(paths.items(), start=1):
        pattern = f"^({'|'.join(sorted(own))})$"
        training_arguments.add_group(config, f"rate_{number}", pattern, rate / main_rate, "")
    config.mark("lr_groups", *((CARRIED, "trainer.groups") if paths else (SAME, "no trained parameter gets its rates")))
    if "trainer.groups.embeddings.pattern" in config.recipe:
        rest = {path for path in rest if not re.match(_EMBEDDINGS, path)}
    if paths and not rest and not config.flag("reward_model"):  # A group without parameters would stop the run.
        config.recipe = {key: value for key, value in config.recipe.items() if not key.startswith(f"{GROUP}.")}


def _trained(config: ForeignConfig, architecture: Architecture) -> list[Parameter]:
    """List what the recipe trains, under the names that transformers 5 and PEFT have for it in memory."""
    parameters = [
        each._replace(name=as_fused_experts(each.name.removesuffix(".weight"))) if ".experts." in each.name else each
        for each in list_parameters(architecture)
    ]
    if config.get("adapter"):
        whole = config.recipe.get("model.lora.also_train", [])
        parameters = [
            *(each for each in parameters if any(re.search(pattern, each.path) for pattern in whole)),
            *lora.list_adapters(parameters, config.recipe.get("model.lora.modules", []), config.flag("use_dora")),
        ]
    return [each for each in parameters if not is_frozen(each, config.recipe.get("trainer.frozen", []))]
