"""Keys under `trainer` that only DPO reads."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from configs.schema.base import Section

LossType = Literal[
    "sigmoid",
    "robust",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sigmoid_norm",
    "udpo",
]
_SMOOTHED = ("sigmoid", "robust", "exo_pair", "udpo")


class PreferenceKeys(Section):
    beta: PositiveFloat = 0.1
    """DPO: scales the log-ratios to the reference. A larger one keeps the model closer to it."""
    loss_type: LossType = "sigmoid"
    """DPO: the loss of a pair."""
    discopop_tau: PositiveFloat = 0.05
    """DPO: the temperature of `discopop`."""
    rpo_alpha: NonNegativeFloat | None = None
    """DPO: add this times the chosen answer's mean NLL to each pair's loss."""
    use_weighting: bool = False
    """DPO: weigh each pair by how likely the model is to give its answers (WPO)."""
    reference_free: bool = False
    """DPO: use no reference."""
    ref_model: str | None = None
    """DPO: another model as the reference, with the same tokenizer. By default it is `initialization`."""
    sync_ref_model: bool = False
    """DPO: let the reference follow the model (TR-DPO)."""
    ref_model_mixup_alpha: float = Field(default=0.6, gt=0, le=1)
    """DPO: the model's share in the following reference's new weights."""
    ref_model_sync_steps: PositiveInt = 512
    """DPO: updates between those mixes."""
    precompute_ref_log_probs: bool = False
    """DPO: score all pairs with the reference before training, and hold no reference afterwards."""
    ref_cache_dir: str | None = None
    """DPO: where those scores are kept, for any number of runs. By default `<run_dir>/reference_scores`."""

    def check_preference_keys(self, is_dpo: bool, label_smoothing: float) -> None:
        def refuse(keys: tuple[str, ...], reason: str) -> None:
            for key in keys:
                if getattr(self, key) != PreferenceKeys.model_fields[key].default:
                    raise ValueError(f"{key} has no effect {reason}; leave it out")

        if not is_dpo:
            return refuse(tuple(PreferenceKeys.model_fields), "outside DPOTrainer")
        if self.reference_free:
            refuse(("ref_model", "sync_ref_model", "precompute_ref_log_probs"), "with reference_free=true")
        if not self.sync_ref_model:
            refuse(("ref_model_mixup_alpha", "ref_model_sync_steps"), "without sync_ref_model=true")
        if not self.precompute_ref_log_probs:
            refuse(("ref_cache_dir",), "without precompute_ref_log_probs=true")
        elif self.sync_ref_model:
            raise ValueError("a reference that follows cannot be precomputed; set precompute_ref_log_probs=false")
        if self.loss_type != "discopop":
            refuse(("discopop_tau",), "without loss_type=discopop")
        if label_smoothing and self.loss_type not in _SMOOTHED:
            raise ValueError(f"label_smoothing has an effect only with loss_type {', '.join(_SMOOTHED)}; leave it out")
        if label_smoothing >= 0.5:
            raise ValueError("label_smoothing is the share of wrong labels in DPO, so it must be under 0.5")
        if self.loss_type == "exo_pair" and not label_smoothing:
            raise ValueError("loss_type=exo_pair needs a label_smoothing above 0, such as 0.001")
