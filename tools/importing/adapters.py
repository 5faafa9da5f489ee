"""LoRA's keys, by TRL's names."""

from configs.schema.model import LoraConfig
from tools.importing.ledger import CARRIED, DEAD, OTHERWISE, PRECISION, SAME, Ledger
from tools.importing.rollouts import GKD_KEYS

_WITHOUT_DROPOUT = tuple(f"trainers.{name}_trainer." for name in ("dpo", "kto", "orpo", "simpo", "reward"))
"""TRL's trainers for these switch it off by default, as does GKD's."""

_EVERY_PROJECTION = (["all-linear"], ["all"])
_BESIDE_THE_LAYERS = ("embed_tokens", "lm_head")


def carry_lora(ledger: Ledger, keys: str, modules: list[str]) -> None:
    """`keys` are those that turn it on."""
    ledger.set("model.lora.rank", ledger.count("lora_r", 16), f"{keys} lora_r")
    ledger.carry("lora_alpha", "model.lora.alpha", 32)
    projections = LoraConfig().modules
    if modules in _EVERY_PROJECTION:
        ledger.mark("lora_target_modules", CARRIED, "model.lora.modules")
    elif known := [module for module in modules if module in projections]:
        ledger.set("model.lora.modules", known, "lora_target_modules")
    if modules not in _EVERY_PROJECTION and not set(modules) <= set(projections):
        ledger.lack("lora_target_modules", f"adapters go only on {', '.join(projections)}, each named in full")
    if whole := [module for module in ledger.words("lora_modules_to_save") if module != "score"]:
        if set(whole) <= set(_BESIDE_THE_LAYERS):
            ledger.set("model.lora.also_train", [f"^({'|'.join(whole)})/"], "lora_modules_to_save")
        ledger.must_be("lora_modules_to_save", "give model.lora.also_train the patterns of these parameters yourself")
    ledger.mark("lora_modules_to_save", SAME, "a reward model's head is always trained")
    ledger.must_be("use_rslora use_dora lora_target_parameters", "only plain LoRA is trained")
    _carry_dropout(ledger)
    _carry_quantization(ledger)
    rounding = "bnb_4bit_* use_bnb_nested_quant double_quantization"
    if "model.quantize" in ledger.recipe:
        ledger.mark(rounding, OTHERWISE, PRECISION)
    ledger.mark(rounding, SAME, "nothing is quantised")


def _carry_dropout(ledger: Ledger) -> None:
    target = ledger.recipe.get("trainer._target_", "")
    is_gkd = target.startswith("trainers.distill_trainer.") and ledger.has(GKD_KEYS)
    if ledger.switch("disable_dropout", is_gkd or target.startswith(_WITHOUT_DROPOUT)):
        ledger.mark("lora_dropout", DEAD, "the trainer switches dropout off (disable_dropout)")
    elif ledger.get("lora_dropout") is not None:
        ledger.set("model.lora.dropout", ledger.number("lora_dropout"), "lora_dropout disable_dropout")


def _carry_quantization(ledger: Ledger) -> None:
    """Axolotl says it with its `adapter` too, and LLaMA-Factory with a number of bits."""
    bits, keys = ledger.number("quantization_bit", 0), "load_in_4bit load_in_8bit quantization_bit"
    if ledger.get("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        return ledger.must_be("quantization_bit", "only bitsandbytes' 4 and 8 bits have a counterpart")
    if ledger.switch("load_in_4bit") or ledger.get("adapter") == "qlora" or bits == 4:
        ledger.set("model.quantize", "nf4", keys)
        ledger.must_be("bnb_4bit_quant_type quantization_type", "4 bits are NF4 here", "nf4")
    elif ledger.switch("load_in_8bit") or bits == 8:
        ledger.set("model.quantize", "int8", keys, "in blocks, and with activations in the compute type")
    ledger.mark("quantization_method", SAME, "it is the method here")
