"""TRL's `SFTTrainer` on rows with images, which it cannot pack. The tower and the projector are frozen."""

import json
import tempfile

import datasets
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from tools.benchmarks.systems import job as common
from tools.benchmarks.systems.trl_trainers import Report, shared_settings


def train(job: common.Job, scratch: str) -> None:
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32).requires_grad_(False)
    for module in (model.get_decoder(), model.get_output_embeddings()):
        module.requires_grad_(True)
    rows = datasets.Dataset.from_list(list(map(json.loads, common.image_rows().read_text().splitlines())))
    settings = shared_settings(job, scratch, job.setting["batching"][0], len(job.updates[0]))
    processor = AutoProcessor.from_pretrained(job.model, **common.IMAGE_SETTINGS)
    # TRL would also train on the line break after an answer's end, and the losses could not be compared.
    trimmed = "{% endset %}{{ text if add_generation_prompt else text | trim }}"
    processor.chat_template = "{% set text %}" + processor.chat_template + trimmed
    SFTTrainer(
        model,
        SFTConfig(**settings, max_length=None, train_sampling_strategy="sequential", completion_only_loss=True),
        train_dataset=rows.cast_column("images", datasets.List(datasets.Image())),
        processing_class=processor,
        callbacks=[Report()],
    ).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(common.Job.from_command_line(), folder)
