"""Settings that several trainers spell alike."""

import math
from typing import Any, get_args

from horizonlm_base.errors import UserError
from tools.importing.ledger import CARRIED, DEAD, OFF, OTHERWISE, SAME, UNSUPPORTED, Ledger
from trainers.dpo_trainer import LossType


def single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def carry_preference_keys(ledger: Ledger) -> None:
    ledger.carry("beta", "trainer.beta", 0.1)
    if (loss := single(ledger.get("loss_type", "sigmoid"))) in get_args(LossType):
        ledger.set("trainer.loss_type", loss, "loss_type")
    ledger.mark("loss_type", UNSUPPORTED, "only one loss of a single pair can be used")
    for key in ("max_prompt_length", "max_completion_length"):
        ledger.carry(key, f"data.collator.{key}")
    for key in (
        "label_smoothing",
        "rpo_alpha",
        "use_weighting",
        "reference_free",
        "precompute_ref_log_probs",
        "sync_ref_model",
    ):
        if ledger.get(key) and ledger.prefix + key not in ledger.fates:
            ledger.carry(key, f"trainer.{key}")
        ledger.mark(key, SAME, OFF)
    needs = {"discopop_tau": loss == "discopop"}
    needs |= dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), ledger.switch("sync_ref_model"))
    for key, is_read in needs.items():
        if is_read and ledger.prefix + key not in ledger.fates:
            ledger.carry(key, f"trainer.{key}")
        ledger.mark(key, *((SAME, OFF) if is_read else (DEAD, "what it belongs to is off")))


def carry_template_arguments(ledger: Ledger) -> None:
    start = f"{ledger.name('chat_template_kwargs')}."
    for key in [key for key in ledger.source if key.startswith(start)]:
        target = f"data.collator.template_arguments.{key.removeprefix(start)}"
        ledger.recipe[target], ledger.fates[key] = ledger.source[key], (CARRIED, target)


def count_sharing_devices_once(ledger: Ledger, keys: str) -> None:
    """`keys` give the numbers of devices that work on one row together."""
    if ledger.devices and (each := math.prod(ledger.count(key, 1) for key in keys.split())) > 1:
        if ledger.devices % each:
            raise UserError(f"In this config {each} devices share a row, so --devices must be a multiple of that.")
        ledger.devices //= each
    ledger.mark(keys, CARRIED, "trainer.global_batch_size")


def set_epochs(ledger: Ledger, key: str, default: int) -> None:
    if isinstance(epochs := ledger.number(key, default), int):
        ledger.set("trainer.epochs", epochs, key)
    elif updates := ledger.updates_in_an_epoch:
        steps = math.ceil(round(epochs * updates, 9))
        ledger.set("trainer.max_steps", steps, key, f"{epochs} epochs of {updates:,} updates")
    else:
        ledger.leave_open("trainer.max_steps", f"the updates in {epochs} epochs; --rows works them out", key)


def count_examples_in_packed_batch(ledger: Ledger, keys: str) -> None:
    """The original's batch is of sequences that are filled with examples, and ours is of the examples."""
    sequences, length = ledger.recipe["trainer.global_batch_size"], ledger.recipe.get("data.collator.max_length")
    packed = f"{sequences} packed sequences of {length} tokens"
    if ledger.example_tokens and length:
        examples = round(sequences * max(1, length / ledger.example_tokens))
        ledger.set("trainer.global_batch_size", examples, keys, f"{packed}, at {ledger.example_tokens} an example")
    else:
        ledger.leave_open(
            "trainer.global_batch_size", f"the examples in {packed}; --example-tokens works them out", keys
        )


def note_own_template(ledger: Ledger, template: str, keys: str) -> None:
    ledger.mark(keys, OTHERWISE, "the model's own chat template is used")
    note = (
        f"The original wrote its rows in its own template, {template}. Here they get the model's, so compare with "
        "tools.preview. A base model has none, and needs data.collator.chat_template."
    )
    ledger.notes += [note] * (note not in ledger.notes)


def push_final_model(ledger: Ledger, key: str, private: bool) -> None:
    ledger.set("trainer.export_final", True)
    ledger.set("trainer.huggingface.push_final", True, key)
    ledger.set("trainer.huggingface.private", private, "hub_private_repo")
