"""transformers' forward and backward pass of a mixture of experts, on sequences of one length."""

import torch
from transformers import AutoModelForCausalLM

from tools.benchmarks.contenders import job as common


def run(job: common.Job) -> None:
    options = {"dtype": getattr(torch, job.setting["precision"]), "experts_implementation": job.setting["experts"]}
    model = AutoModelForCausalLM.from_pretrained(job.model, **options).train()
    for update in job.updates:
        total = 0.0
        for tokens in torch.tensor([episode.tokens for episode in update]).split(job.setting["sequences"]):
            loss = model(tokens, labels=tokens, use_cache=False).loss * len(tokens) / len(update)
            loss.backward()
            total += loss.item()
        common.report_update(total)


if __name__ == "__main__":
    run(common.Job.from_command_line())
