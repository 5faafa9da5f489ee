"""The keys of the objectives that train on the data's own answers, by TRL's names."""

from configs.registry import OBJECTIVES
from tools.importing.common import carry_preference_keys
from tools.importing.ledger import UNNEEDED, Ledger


def choose(ledger: Ledger, objective: str, keys: str = "") -> None:
    ledger.set("trainer._target_", next(each for each in OBJECTIVES if f".{objective}_trainer." in each), keys)


def carry_sft(ledger: Ledger) -> None:
    choose(ledger, "sft")
    if ledger.number("label_smoothing_factor", 0):
        ledger.carry("label_smoothing_factor", "trainer.label_smoothing")


def carry_dpo(ledger: Ledger) -> None:
    choose(ledger, "dpo")
    carry_preference_keys(ledger)
    ledger.must_be("f_divergence_type loss_weights", "there is one loss, on plain log-ratios", "reverse_kl", [1.0])
    ledger.belong_to(
        "f_alpha_divergence_coef", "that divergence", ledger.get("f_divergence_type") == "alpha_divergence"
    )
    ledger.must_be("truncation_mode", "an over-long pair loses the start of its prompt, not its answers", "keep_end")


def carry_kto(ledger: Ledger) -> None:
    _carry_answers(ledger, "kto")
    for key in ("loss_type", "desirable_weight", "undesirable_weight"):
        ledger.carry(key, f"trainer.{key}")
    ledger.mark("precompute_ref_log_probs", UNNEEDED, "the reference scores each update as it comes")
    refuse_following_reference(ledger)


def carry_orpo(ledger: Ledger) -> None:
    _carry_answers(ledger, "orpo")


def carry_simpo(ledger: Ledger) -> None:
    _carry_answers(ledger, "simpo")
    ledger.carry("simpo_gamma", "trainer.simpo_gamma", 0.5)


def carry_reward(ledger: Ledger) -> None:
    choose(ledger, "reward")
    ledger.carry("center_rewards_coefficient", "trainer.center_rewards_coefficient")


def refuse_following_reference(ledger: Ledger) -> None:
    ledger.must_be("sync_ref_model", "only DPO's reference can follow the model")
    ledger.belong_to("ref_model_mixup_alpha ref_model_sync_steps", "sync_ref_model", ledger.switch("sync_ref_model"))


def _carry_answers(ledger: Ledger, objective: str) -> None:
    choose(ledger, objective)
    ledger.carry("beta", "trainer.beta", 0.1)
    for key in ("max_prompt_length", "max_completion_length"):
        ledger.carry(key, f"data.collator.{key}")
    ledger.must_be("truncation_mode", "an over-long row loses the start of its prompt, not its answer", "keep_end")
