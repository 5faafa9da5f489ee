"""Translates PEFT's LoRA settings, under TRL's names, and the quantisation of the base model."""

import math
import re
from collections.abc import Callable

from configs.schema import LoraConfig
from models.hf.names import NAMINGS
from models.parameters import EMBEDDING, HEAD, LORA_A, LORA_B, MAGNITUDE, sibling_path
from tools.importing import training_arguments
from tools.importing.foreign import CARRIED, DIFFERENT, IGNORED, OFF, PRECISION, SAME, ForeignConfig
from tools.importing.model import Parameter, as_fused_experts, freeze, list_parameters, matcher, read_model

_PROJECTIONS = LoraConfig().modules
_ALL_LINEAR = ("all-linear", ["all-linear"])
_NOT_LINEAR = re.compile(r"/experts/|/gate/|_conv/|/embedding$|^(lm_head|score)/")
"""In transformers 5 these are no linear layers, apart from the heads, which get no adapter, and Gemma's router."""
_ONCE_LINEAR_EXPERTS = ("mixtral", "qwen3_moe", "qwen3_next")
"""In these families PEFT still matches the experts and the router as the linear layers that they used to be."""
_UNCHECKED = (
    "All linear layers are taken to be Llama's seven projections. They are not in Qwen3.5, Gemma 4 or a model with "
    "experts, so for one of those import again where the model can be read."
)
_OUTSIDE_THE_LAYERS = ("embed_tokens", "lm_head")
_TARGET_KEYS = "lora_target_modules lora_target_parameters layers_to_transform"
_SECOND_FACTORS_AND_VECTORS = "(/lora_b|/lora_magnitude|scale|bias|/A_log|/sinks)$"
_FUSED = "each part of a fused projection has its own adapter"


def carry_lora(config: ForeignConfig, keys: str, targets: str | list[str], linear_key: str = "") -> None:
    """Carry LoRA's settings. `keys` turned it on, and `targets` is PEFT's `target_modules`: names, or one regex.

    `linear_key` is the key, if any, that has the trainer add the names of the model's linear layers to these.
    """
    config.emit("model.lora.rank", rank := config.count("lora_r", 16), f"{keys} lora_r")
    config.carry("lora_alpha", "model.lora.alpha", 32)
    if config.flag("use_rslora"):
        alpha = config.number("lora_alpha", 32) * math.sqrt(rank)
        config.emit("model.lora.alpha", alpha, "use_rslora", "rsLoRA's alpha times the root of the rank")
    if config.flag("use_dora"):
        config.emit("model.lora.dora", True, "use_dora")
    config.mark("use_rslora use_dora", SAME, OFF)
    _carry_targets(config, targets, linear_key)
    _carry_whole_modules(config)
    if ratio := config.number("loraplus_lr_ratio", 0):
        # LoRA+ gives the higher rate to every vector too.
        has_vectors = config.flag("use_dora") or set(_whole_modules(config)) - set(_OUTSIDE_THE_LAYERS)
        pattern = _SECOND_FACTORS_AND_VECTORS if has_vectors else "/lora_b$"
        training_arguments.add_group(config, "lora_b", pattern, ratio, "loraplus_lr_ratio")
    config.mark("loraplus_lr_embedding", SAME, "the embedding has no adapter")
    _carry_dropout(config)
    _carry_quantization(config)
    rounding = "bnb_4bit_* use_bnb_nested_quant double_quantization"
    if "model.quantize" in config.recipe:
        config.mark(rounding, DIFFERENT, PRECISION)
    config.mark(rounding, SAME, "nothing is quantised")


def read_targets(config: ForeignConfig, default: str) -> str | list[str]:
    """Read `lora_target_modules`, of which a single entry is a regex unless it is made of plain names."""
    only = config.single("lora_target_modules")
    is_regex = isinstance(only, str) and not re.fullmatch(r"[\w., ]+", only)
    return only if is_regex else config.words("lora_target_modules", default)


def list_adapters(parameters: list[Parameter], projections: list[str], has_dora: bool) -> list[Parameter]:
    """List the parameters of these projections' adapters, under PEFT's names."""
    leaves = {LORA_A: "lora_A", LORA_B: "lora_B"} | ({MAGNITUDE: "lora_magnitude_vector"} if has_dora else {})
    return [
        each._replace(
            name=re.sub(r"(?<=\.experts)\.\w+$", "", each.name) + f".{theirs}.default.weight",
            path=sibling_path(each.path, ours),
        )
        for each in _modules(parameters)
        if _projection(each) in projections
        for ours, theirs in leaves.items()
    ]


def _whole_modules(config: ForeignConfig) -> list[str]:
    return [module for module in config.words("lora_modules_to_save") if module != "score"]


def _is_within(parameter: Parameter, modules: list[str]) -> bool:
    """Tell whether the parameter, or the module, lies in one that PEFT matches by the end of its name."""
    name = as_fused_experts(parameter.name) if ".experts." in parameter.name else parameter.name
    names = (re.sub(r"^model\.", naming.decoder, name).replace("block_sparse_moe", "mlp") for naming in NAMINGS)
    return any(f".{module}." in f".{each}." for each in names for module in modules)


def _carry_whole_modules(config: ForeignConfig) -> None:
    """Carry `modules_to_save`. PEFT trains a copy of each, which unties the head unless it is told otherwise."""
    whole, model = _whole_modules(config), read_model(config)
    tables = [name for name in _OUTSIDE_THE_LAYERS if any(f".{each}".endswith(f".{name}") for each in whole)]
    keeps_tie = config.flag("ensure_weight_tying")
    if tables and keeps_tie and (model.architecture.tie_word_embeddings if model else len(tables) > 1):
        tables = list(_OUTSIDE_THE_LAYERS)
    elif tables and keeps_tie and not model:
        config.reject("ensure_weight_tying", "the model must be readable, to tell whether its head is tied")
    elif tables and (not model or model.architecture.tie_word_embeddings):
        config.emit("model.tie_word_embeddings", False, comment="PEFT trains the embedding and the head apart")
    patterns = [f"^({'|'.join(tables)})/"] * bool(tables)
    if model:
        others = [each for each in list_parameters(model.architecture) if each.path not in (EMBEDDING, HEAD)]
        others = [each for each in others if model.architecture.parameters[each.path].role != "constant"]
        chosen = {each for each in others if _is_within(each, whole)}
        paths = list(dict.fromkeys(each.path for each in others if each in chosen))
        patterns += [f"^{path}$" for path in paths]
        if frozen := freeze(chosen, (each for each in others if each.path in paths), "^{}$".format):
            config.emit("trainer.frozen", config.recipe.get("trainer.frozen", []) + frozen)
    elif any(each.rpartition(".")[2] not in _OUTSIDE_THE_LAYERS for each in whole):
        config.reject("lora_modules_to_save", "it names more than the embedding and the head of an unreadable model")
    if patterns:
        config.emit("model.lora.also_train", patterns, "lora_modules_to_save ensure_weight_tying")
    config.mark("lora_modules_to_save ensure_weight_tying", SAME, "it adds nothing to what is trained")


def _carry_targets(config: ForeignConfig, targets: str | list[str], linear_key: str) -> None:
    """Match the targets as PEFT does. An adapter that ours add beyond them is frozen, and so stays without effect."""
    layers, parameters = config.words("layers_to_transform"), config.words("lora_target_parameters")
    model, is_all = read_model(config), targets in _ALL_LINEAR
    if not model and (is_all or linear_key):
        config.notes.append(_UNCHECKED)
        targets, is_all = list(_PROJECTIONS), False
    modules = _modules(list_parameters(model.architecture) if model else _llama_parameters())
    matches_experts = bool(model and model.architecture.keys["model_type"] in _ONCE_LINEAR_EXPERTS)
    if model and (is_all or linear_key):
        linear = [each for each in modules if not _NOT_LINEAR.search(each.path) or each.name.endswith(".router.proj")]
        linear += [each for each in modules if is_all and matches_experts and "/mlp/" in each.path]
        targets = [*([] if is_all else targets), *(each.name.rpartition(".")[2] for each in linear)]
    tests = _target_tests(config, targets, matches_experts)
    chosen = {each for each in modules if any(test(each.name) for test in tests)}
    chosen = {each for each in chosen if not layers or str(each.layer) in layers}
    chosen = {each for each in chosen if not _is_within(each, _whole_modules(config))}
    if ours := [name for name in _PROJECTIONS if name in map(_projection, chosen)]:
        config.emit("model.lora.modules", ours)
    adapted = [each for each in modules if _projection(each) in ours]
    frozen = freeze(chosen, adapted, lambda path: f"^{path.removesuffix('kernel')}lora_")
    # PEFT passes over a name that the model lacks. But without the model, such a name may well be one of its own.
    if not model and (frozen or not all(any(test(each.name) for each in modules) for test in tests)):
        key = "lora_target_parameters" if parameters else "layers_to_transform" if layers else "lora_target_modules"
        config.reject(key, "it names more than Llama's projections in all layers, so the model must be readable")
    elif frozen:
        config.emit("trainer.frozen", frozen, comment="the original had no adapters here")
    if lacking := sorted({each.name.rpartition(".")[2] for each in chosen.difference(adapted)}):
        config.reject(linear_key or "lora_target_modules", f"no adapter goes on {', '.join(lacking)} here")
    elif model and not chosen:
        config.reject("lora_target_modules", "it names no layer of the text model")
    is_fused = len({each.name for each in chosen}) < len(chosen) or parameters
    config.mark(f"{_TARGET_KEYS} {linear_key}", *((DIFFERENT, _FUSED) if is_fused else (CARRIED, "model.lora.modules")))


def _target_tests(
    config: ForeignConfig, targets: str | list[str], matches_experts: bool
) -> list[Callable[[str], bool]]:
    """Return a test of a module's name for each target. The text model may lie within a vision-language model."""

    def in_any_naming(test: Callable[[str], bool]) -> Callable[[str], bool]:
        return lambda name: any(test(re.sub(r"^model\.", naming.decoder, name)) for naming in NAMINGS)

    def ends_with(target: str) -> Callable[[str], bool]:
        return in_any_naming(lambda name: f".{name}".endswith(f".{target}"))

    def is_in_fused_experts(target: str) -> Callable[[str], bool]:
        return lambda name: ".experts." in name and ends_with(target)(as_fused_experts(name))

    def as_module(test: Callable[[str], bool]) -> Callable[[str], bool]:
        return lambda name: (matches_experts or ".experts." not in name) and test(name)

    tests = [is_in_fused_experts(target) for target in config.words("lora_target_parameters")]
    if isinstance(targets, str):
        matches = matcher(config.source_key("lora_target_modules"), targets, True)
        return [as_module(in_any_naming(matches)), *tests]
    return [as_module(ends_with(target)) for target in dict.fromkeys(targets)] + tests


def _modules(parameters: list[Parameter]) -> list[Parameter]:
    matrices = (each for each in parameters if each.path.endswith(("/kernel", "/embedding")))
    return [each._replace(name=each.name.removesuffix(".weight")) for each in matrices]


def _projection(module: Parameter) -> str:
    return module.path.split("/")[-2]


def _llama_parameters() -> list[Parameter]:
    """Stand in for a model that cannot be read, with more layers than a pattern of single ones would cover."""
    blocks = [("mlp" if name.startswith(("gate", "up", "down")) else "self_attn", name) for name in _PROJECTIONS]
    return [
        Parameter("model.embed_tokens", "embed_tokens/embedding", None),
        Parameter("lm_head", "lm_head/kernel", None),
        *(Parameter(f"model.layers.{n}.{a}.{b}", f"layers/{a}/{b}/kernel", n) for a, b in blocks for n in range(100)),
    ]


def _carry_dropout(config: ForeignConfig) -> None:
    if config.flag("disable_dropout"):
        config.mark("lora_dropout", IGNORED, "the trainer switches dropout off (disable_dropout)")
    elif config.get("lora_dropout") is not None:
        config.emit("model.lora.dropout", config.number("lora_dropout"), "lora_dropout disable_dropout")


def _carry_quantization(config: ForeignConfig) -> None:
    """Carry 4 or 8 bits, which Axolotl also sets with `adapter`, and LLaMA-Factory with `quantization_bit`."""
    bits, keys = config.number("quantization_bit", 0), "load_in_4bit load_in_8bit quantization_bit"
    if config.get("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        return config.require_off("quantization_bit", "only bitsandbytes' 4 and 8 bits have a counterpart")
    if config.flag("load_in_4bit") or config.get("adapter") == "qlora" or bits == 4:
        config.emit("model.quantize", "nf4", keys)
        config.require_off("bnb_4bit_quant_type quantization_type", "4 bits are NF4 here", "nf4")
    elif config.flag("load_in_8bit") or bits == 8:
        config.emit("model.quantize", "int8", keys, "in blocks, and with activations in the compute type")
    config.mark("quantization_method", SAME, "it is the method here")
