"""Expected values from PyTorch and `transformers`, with no HorizonLM code in the computation.

`python -m tests.support.peer` stores them in `tests/fixtures/peer.npz`, so that the standard tests need no PyTorch.
"""

import math
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tiny

STORED = Path(__file__).parents[1] / "fixtures" / "peer.npz"
TOKENS = np.random.RandomState(1).randint(0, 264, (2, 24))
# The second row spreads over the whole context, where llama3 scaling decides the result.
POSITIONS = np.stack([np.arange(24), np.arange(24) * 5501 + 3])


def positions_for(variant):
    """A sliding window counts tokens in transformers and positions here. They differ only where positions have gaps."""
    return np.stack([np.arange(24), np.arange(24) + 5501]) if variant == "mistral" else POSITIONS


UPDATES, ROWS, MAX_LENGTH, AUX_WEIGHT = 10, 4, 96, 0.1
LR, WARMUP, STABLE, DECAY, FLOOR, WEIGHT_DECAY, CLIP = 3e-3, 2, 3, 4, 0.1, 0.1, 1.0
SCHEDULE = (
    f"trainer.max_steps={UPDATES}",
    "data.shuffle=false",
    f"trainer.groups.slow={{stable_steps:{STABLE},decay_steps:{DECAY},min_lr_ratio:{FLOOR},weight_decay:{WEIGHT_DECAY}}}",
)
"""What a `TinyRun` needs on top to train as `padded_training` does."""
TRL_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": ROWS,
    "train_sampling_strategy": "sequential",
    "learning_rate": 3e-4,
    "adam_epsilon": 1e-6,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
"""For TRL's trainers on pairs."""


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logits(folder, tokens=TOKENS, positions=POSITIONS):
    import torch

    tokens = torch.tensor(tokens)
    with torch.no_grad():
        # Without a mask, transformers would take the gaps in the positions for packed sequences.
        return load(folder)(tokens, torch.ones_like(tokens), torch.tensor(positions)).logits.numpy()


def rate(done):
    if done < WARMUP:
        return LR * done / WARMUP
    fallen = min(max(done - WARMUP - STABLE, 0) / DECAY, 1)
    return LR * (FLOOR + (1 - FLOOR) * 0.5 * (1 + math.cos(math.pi * fallen)))


def padded_training(folder):
    """The horizon objective as its formula, on episodes padded to one length."""
    import torch

    model, rows = load(folder), tiny.horizons(20)
    model.model.embed_tokens.weight.requires_grad_(False)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, betas=(0.9, 0.95), eps=1e-6, weight_decay=WEIGHT_DECAY)
    history = []
    for update in range(UPDATES):
        tokens, kinds = torch.zeros(
            (2, 2 * ROWS, MAX_LENGTH), dtype=torch.long
        )  # kinds: 0 pad, 1 auxiliary, 2 assistant
        episodes = [rows[(update * ROWS + row) % 20][f"episode_0{e}"] for row in range(ROWS) for e in range(2)]
        for number, episode in enumerate(episodes):
            ids, is_assistant = (torch.tensor(part[:MAX_LENGTH]) for part in tiny.spell_out(episode))
            tokens[number, : len(ids)], kinds[number, : len(ids)] = ids, 1 + is_assistant
        predicted = model(tokens, kinds > 0).logits[:, :-1]
        nll = torch.nn.functional.cross_entropy(predicted.transpose(1, 2), tokens[:, 1:], reduction="none")
        assistant, auxiliary = kinds[:, 1:] == 2, kinds[:, 1:] == 1
        loss = (nll[assistant].sum() + AUX_WEIGHT * nll[auxiliary].sum()) / (
            assistant.sum() + AUX_WEIGHT * auxiliary.sum()
        )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable, CLIP)
        optimizer.param_groups[0]["lr"] = rate(update)
        optimizer.step()
        means = nll[assistant].mean(), nll[auxiliary].mean(), nll[1::2][assistant[1::2]].mean()
        history.append([value.item() for value in (loss, norm, *means, (kinds > 0).sum())])
    columns = ("loss", "grad_norm", "total_loss", "total_aux_loss", "lm_loss/episode_01", "atom_count")
    weights = {f"weights/{name}": tensor.detach().numpy() for name, tensor in model.named_parameters()}
    return {f"metrics/{name}": values for name, values in zip(columns, np.array(history).T, strict=True)} | weights


def compute():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: tiny.write_model(Path(scratch, name), **changes) for name, changes in tiny.VARIANTS.items()}
        training = padded_training(tiny.write_model(Path(scratch, "trained")))
        return {
            f"logits/{name}": logits(folder, positions=positions_for(name)) for name, folder in folders.items()
        } | training


if __name__ == "__main__":
    np.savez_compressed(STORED, **compute())
