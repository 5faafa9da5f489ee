"""A tuned `transformers` loop: packed rows, logits only for targets, autocast and fused AdamW.

Settings: `row_tokens`, `attention` and `compiled`.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tools.benchmarks.contenders import job as common


def train(job: common.Job) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model: Any = AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, attn_implementation=job.setting["attention"]
    )
    model.to(device).train()
    for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
        matrix.weight.requires_grad_(False)
    head = model.get_output_embeddings().weight.bfloat16()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        trainable, common.LR, (common.B1, common.B2), common.EPS, weight_decay=0.0, fused=True
    )

    def nll(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy((hidden @ head.T).float(), targets, reduction="sum")

    summed_nll = torch.compile(nll, dynamic=True) if job.setting["compiled"] else nll
    for layer in model.model.layers if job.setting["compiled"] else []:
        layer.compile()
    updates = [common.packed_rows(update, job.setting["row_tokens"]) for update in job.updates]
    for rows in updates:
        count, total = sum(sum(row["is_target"]) for row in rows), torch.zeros((), device=device)
        for row in rows:
            tokens, positions = (torch.tensor([row[name]], device=device) for name in ("tokens", "positions"))
            targets = torch.tensor(row["is_target"]).nonzero()[:, 0].to(device)
            with torch.autocast(device.type, torch.bfloat16):
                # Positions that start again tell transformers where the packed episodes end.
                hidden = model.model(tokens, position_ids=positions, use_cache=False).last_hidden_state[0]
                loss = summed_nll(hidden[targets - 1], tokens[0, targets]) / count
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trainable, common.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        memory = {"device_bytes": torch.cuda.max_memory_allocated()} if device.type == "cuda" else {}
        common.report_update(total.item(), **memory)


if __name__ == "__main__":
    train(common.Job.from_command_line())
