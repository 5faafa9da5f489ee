"""TRL's `SFTTrainer` and `DPOTrainer`. The settings are `precision` and `batching` (batch size, and packing)."""

import tempfile
from typing import Any

import datasets
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tools.benchmarks.systems import job as common


class Report(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            common.report_update(-float(logs["logps/chosen"]) if "logps/chosen" in logs else float(logs["loss"]))


class _TokenisedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def train(job: common.Job, scratch: str) -> None:
    # Sorting within each update is the best that grouping by length can do while every update keeps its rows.
    ordered = [episode for update in job.updates for episode in sorted(update, key=_padded_length, reverse=True)]
    settings, is_bfloat16 = _settings(job, scratch), job.setting["precision"] == "bfloat16"
    shared = {"processing_class": AutoTokenizer.from_pretrained(job.model), "callbacks": [Report()]}

    def load(is_frozen: bool) -> Any:
        dtype = torch.bfloat16 if is_frozen and is_bfloat16 else torch.float32
        return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)

    model = load(is_frozen=job.task == "lora")
    if job.task == "dpo":
        rows = [
            dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), each.pair_parts(), strict=True)) for each in ordered
        ]
        config, data = DPOConfig(**settings, beta=common.BETA), datasets.Dataset.from_list(rows)
        _TokenisedDPOTrainer(model, load(is_frozen=True), config, train_dataset=data, **shared).train()
        return
    if job.task == "horizon":
        for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
            matrix.weight.requires_grad_(False)
    if job.task == "lora":
        shared["peft_config"] = peft.LoraConfig(
            r=common.LORA_RANK, lora_alpha=common.LORA_ALPHA, target_modules="all-linear"
        )
    rows = [{"input_ids": each.tokens, "completion_mask": list(map(int, each.is_target))} for each in ordered]
    config = SFTConfig(**settings, completion_only_loss=True)
    SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), **shared).train()


def _padded_length(episode: common.Episode) -> int:
    if episode.rejected_start is None:
        return len(episode.tokens)
    prompt, *answers = map(len, episode.pair_parts())
    return prompt + max(answers)


def _settings(job: common.Job, scratch: str) -> dict[str, Any]:
    batch, packed = job.setting["batching"]
    own = {"padding_free": packed, "max_length": None, "train_sampling_strategy": "sequential"}
    return shared_settings(job, scratch, batch, len(job.updates[0])) | own


def shared_settings(job: common.Job, scratch: str, batch: int, episodes: int) -> dict[str, Any]:
    if episodes % batch:
        raise ValueError(f"{batch} rows at a time do not make an update of {episodes}")
    return {
        "output_dir": scratch,
        "use_cpu": True,
        "bf16": job.setting["precision"] == "bfloat16",
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": episodes // batch,
        "gradient_checkpointing": False,
        "max_steps": len(job.updates),
        "optim": "adamw_torch_fused",
        "learning_rate": common.LR,
        "lr_scheduler_type": "constant",
        "adam_beta1": common.B1,
        "adam_beta2": common.B2,
        "adam_epsilon": common.EPS,
        "max_grad_norm": common.MAX_GRAD_NORM,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(common.Job.from_command_line(), folder)
