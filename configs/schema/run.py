"""The top of the config, and the rules that span its sections."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from configs.schema.base import Section
from configs.schema.data import HORIZON_COLLATOR, PREFERENCE_COLLATOR, PRETRAIN_COLLATOR, SFT_COLLATOR, DataConfig
from configs.schema.devices import DistributedConfig, MeshConfig
from configs.schema.model import ModelConfig
from configs.schema.trainer import DPO_TRAINER, HORIZON_TRAINER, TrainerConfig

_COLLATORS = {
    HORIZON_TRAINER: HORIZON_COLLATOR,
    "trainers.sft_trainer.SFTTrainer": SFT_COLLATOR,
    "trainers.pretrain_trainer.PretrainTrainer": PRETRAIN_COLLATOR,
    DPO_TRAINER: PREFERENCE_COLLATOR,
}


class RunConfig(Section):
    name: str
    """Names the run and, where a recipe of that name ships, selects it."""
    notes: str | None = None
    """Free text, kept with the run and shown in wandb."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds the data order and a model trained from scratch."""
    initialization: str | None
    """A Hub id, a Hugging Face folder, a run folder or a checkpoint folder; `null` trains from scratch."""
    initialization_revision: str | None = None
    """A branch, tag or commit of `initialization` on the Hub."""
    initialization_step: NonNegativeInt | None = None
    """The step to take from a run folder or a Hub repository of checkpoints; by default the newest."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    trainer: TrainerConfig
    mesh: MeshConfig = MeshConfig()
    distributed: DistributedConfig = DistributedConfig()

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name.strip(". ") == "" or "/" in name or not name.isprintable():
            raise ValueError("the name becomes a folder, so it needs letters or digits and no slash")
        return name

    @model_validator(mode="before")
    @classmethod
    def _add_the_trainers_collator(cls, values: Any) -> Any:
        match values:
            case {"trainer": {"_target_": str(trainer)}, "data": dict(data)} if trainer in _COLLATORS:
                if isinstance(collator := data.get("collator", {}), dict):
                    return values | {"data": data | {"collator": {"_target_": _COLLATORS[trainer]} | collator}}
        return values

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        trainer, data = self.trainer, self.data
        if data.collator.target != (collator := _COLLATORS[trainer.target]):
            raise ValueError(f"{trainer.target} needs data.collator._target_={collator}")
        tokens, longest = trainer.micro_batch_tokens, data.collator.longest_example
        if tokens != "auto" and tokens < longest:
            raise ValueError(
                f"trainer.micro_batch_tokens ({tokens}) must be at least {longest}, the longest example that "
                "data.collator.max_length allows, because an example is never spread over two micro-batches"
            )
        if trainer.has_reference and self.initialization is None and trainer.ref_model is None:
            raise ValueError("DPO from scratch has no reference: set trainer.ref_model, or trainer.reference_free=true")
        if trainer.precompute_ref_log_probs and any(source.streaming for source in data.sources):
            raise ValueError("trainer.precompute_ref_log_probs reads all rows first; set data.dataset.streaming=false")
        if trainer.precompute_ref_log_probs and trainer.checkpoint.load_state and trainer.ref_model is None:
            raise ValueError(
                "with load_state, `initialization` is the trained model; name the original in trainer.ref_model"
            )
        if trainer.sync_ref_model and self.model.lora:
            raise ValueError(
                "a reference cannot follow LoRA, whose factors do not mix; set trainer.sync_ref_model=false"
            )
        if self.initialization is None:
            if data.collator.tokenizer_url is None:
                raise ValueError("training from scratch needs a tokenizer: set data.collator.tokenizer_url")
            _refuse_set_keys(
                "initialization",
                {
                    "initialization_step": self.initialization_step,
                    "initialization_revision": self.initialization_revision,
                    "trainer.checkpoint.load_state": trainer.checkpoint.load_state or None,
                    "model.lora": self.model.lora,
                    "model.extend_vocabulary": self.model.extend_vocabulary or None,
                },
            )
        if data.eval_dataset is None and data.held_out is None:
            _refuse_set_keys(
                "data.eval_dataset.path or data.held_out",
                {
                    "trainer.eval_interval": trainer.eval_interval,
                    "data.max_eval_rows": data.max_eval_rows,
                    "trainer.checkpoint.keep_best": trainer.checkpoint.keep_best,
                },
            )
        if not data.shuffle:
            _refuse_set_keys("data.shuffle=true", {"data.shuffle_window": data.shuffle_window})
        if not any(source.streaming for source in data.sources):
            _refuse_set_keys("data.dataset.streaming=true", {"data.num_rows": data.num_rows})
        return self

    def to_dict(self) -> dict[str, Any]:
        """Plain data with the keys as users write them."""
        return self.model_dump(mode="json")


def _refuse_set_keys(needed: str, values: dict[str, object]) -> None:
    for key, value in values.items():
        if value is not None:
            raise ValueError(f"{key} has no effect without {needed}; set that, or leave {key} out")
