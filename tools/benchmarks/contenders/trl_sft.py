"""TRL's `SFTTrainer`. Settings: `batching` (rows at a time, and whether they are packed) and `precision`."""

import tempfile
from typing import Any

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from tools.benchmarks.contenders import job as common


class _Report(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            common.report_update(float(logs["loss"]))


def train(job: common.Job, scratch: str) -> None:
    (batch, packed), episodes = job.setting["batching"], len(job.updates[0])
    if episodes % batch:
        raise ValueError(f"{batch} rows at a time do not make an update of {episodes}")
    # Sorted within each update: the best that grouping by length can do while every update keeps its rows.
    ordered = [
        episode for update in job.updates for episode in sorted(update, key=lambda episode: -len(episode.tokens))
    ]
    rows = [{"input_ids": tokens, "completion_mask": list(map(int, is_target))} for tokens, is_target in ordered]
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
        matrix.weight.requires_grad_(False)
    config = SFTConfig(
        scratch,
        use_cpu=True,
        bf16=job.setting["precision"] == "bfloat16",
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=episodes // batch,
        padding_free=packed,
        max_length=None,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        max_steps=len(job.updates),
        optim="adamw_torch_fused",
        learning_rate=common.LR,
        lr_scheduler_type="constant",
        adam_beta1=common.B1,
        adam_beta2=common.B2,
        adam_epsilon=common.EPS,
        max_grad_norm=common.MAX_GRAD_NORM,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained(job.model)
    SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[_Report()]).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(common.Job.from_command_line(), folder)
