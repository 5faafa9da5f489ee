"""A checkpoint's `metadata.json`. Its config has our keys, and the schema admits only our own `_target_`s."""

from configs.keys import all_keys, generic_key
from tools.importing.ledger import CARRIED, SAME, UNNEEDED, UNSUPPORTED, Ledger


def translate(ledger: Ledger) -> None:
    if ledger.get("config.data.collator.tokenizer_url") == ledger.get("config.initialization"):
        ledger.mark("config.data.collator.tokenizer_url", SAME, "the tokenizer follows initialization")
    for key, value in ledger.source.items():
        own = key.removeprefix("config.")
        if own == key:
            ledger.fates[key] = UNNEEDED, "it describes the checkpoint, and not the training"
        elif ledger.source.get(f"own_keys.{own}") is not None:
            ledger.fates[key] = UNSUPPORTED, "it is a key of a class from outside HorizonLM"
        elif key not in ledger.fates and (generic_key(own) in all_keys() or "*" in generic_key(own)):
            ledger.recipe[own], ledger.fates[key] = value, (CARRIED, own)
    if (step := ledger.get(key := "origins.initialization.step")) is not None:
        ledger.recipe["initialization_step"], ledger.fates[key] = step, (CARRIED, "initialization_step")
