"""Settings that several trainers spell alike."""

from typing import Any, get_args

from tools.importing.ledger import DEAD, UNSUPPORTED, Ledger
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
    needs = {"discopop_tau": loss == "discopop"}
    needs |= dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), ledger.switch("sync_ref_model"))
    for key, is_read in needs.items():
        if is_read and ledger.prefix + key not in ledger.fates:
            ledger.carry(key, f"trainer.{key}")
        ledger.mark(key, DEAD, "what it belongs to is off")


def set_epochs(ledger: Ledger, key: str, default: int) -> None:
    if isinstance(epochs := ledger.number(key, default), int):
        ledger.set("trainer.epochs", epochs, key)
    elif ledger.rows:
        updates = -(-ledger.rows // ledger.recipe["trainer.global_batch_size"])
        ledger.set(
            "trainer.max_steps",
            int(-(-round(epochs * updates, 9) // 1)),
            key,
            f"{epochs} epochs of {updates:,} updates",
        )
    else:
        ledger.leave_open("trainer.max_steps", f"the updates in {epochs} epochs; --rows works them out", key)


def push_final_model(ledger: Ledger, key: str, private: bool) -> None:
    ledger.set("trainer.export_final", True)
    ledger.set("trainer.huggingface.push_final", True, key)
    ledger.set("trainer.huggingface.private", private, "hub_private_repo")
    ledger.notes.append(
        f"As the original did, the run pushes its final model to a {'private' if private else 'PUBLIC'} Hub repository."
    )
