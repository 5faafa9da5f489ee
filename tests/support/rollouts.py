"""Tiny GRPO runs, and the loss of their logged answers as its formula, on plain padded sequences."""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np

from collators.prompts import Prompt
from configs.schema.rewards import RewardConfig
from tests.support import tiny
from tests.support.models import load_folder
from tests.support.runs import SftRun, read_checkpoint
from trainers.rollouts.rewards import score_built_in
from trainers.rollouts.types import Completion

STOPS = [tiny.END, 256, tiny.CONFIG["eos_token_id"], *range(200, 230)]
"""So many that a random model's answers differ in length. The first three are the template's, the tokenizer's and
the model's own."""
GROUP, LONGEST, RATE = 4, 12, 0.05
SGD = "~trainer.groups.slow", f"trainer.groups.all={{_target_:optax.sgd,lr:{RATE}}}", "trainer.max_grad_norm=null"
TRL_SETTINGS = {
    "gradient_accumulation_steps": 2,
    "shuffle_dataset": False,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
REWARDS = """
def even(completion_ids, kind, **_):
    '''The share of even tokens. Rows of one kind give no signal.'''
    shares = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return [0.1 if own == "flat" else share for share, own in zip(shares, kind)]

def short(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else float(len(ids) < 6) for ids in completion_ids]
"""


def write_model(folder, **changes):
    tiny.write_model(folder, **changes)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return folder


def rows(count):
    chance = random.Random(0)
    return [{"prompt": tiny.conversation(chance)[:1], "kind": "flat" if n % 4 == 2 else "other"} for n in range(count)]


def built_in(entry, text, reference, question="", opening=""):
    completion = Completion(Prompt([], question, {}, {None: reference}, ""), [], [], text, False, opening)
    return score_built_in(RewardConfig.model_validate(entry), [completion])[0]


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


class GrpoRun(SftRun):
    @classmethod
    def within(cls, folder, model, count=12):
        (folder / "rewards.py").write_text(REWARDS)
        return cls(folder / "run", model, tiny.write_rows(folder / "prompts.jsonl", rows(count)))

    @property
    def rewards(self):
        return self.data.with_name("rewards.py")

    def sibling(self, name):
        return GrpoRun(self.folder.with_name(name), self.model, self.data)

    def arguments(self, *overrides):
        return super().arguments(
            "recipe=grpo",
            f"data.collator.max_completion_length={LONGEST}",
            "data.collator.max_length=64",
            f"trainer.num_generations={GROUP}",
            f"trainer.rewards=[{self.rewards}:even]",
            "trainer.log_rollouts=true",
            *overrides,
        )

    def rollouts(self, step=None):
        return [line for line in read_lines(self.folder / "rollouts.jsonl") if step in (None, line["step"])]

    def weights(self, step):
        return {path.removeprefix("params/"): array for path, array in read_checkpoint(self.saved(step)).items()}


def padded(lines):
    """Tokens `[answers, 64 or more]`, and which of them were sampled."""
    shape = len(lines), max(64, *(len(line["prompt_ids"] + line["completion_ids"]) for line in lines))
    tokens, is_answer = np.zeros(shape, int), np.zeros(shape, bool)
    for row, line in enumerate(lines):
        start, end = len(line["prompt_ids"]), len(line["prompt_ids"] + line["completion_ids"])
        tokens[row, :end] = line["prompt_ids"] + line["completion_ids"]
        is_answer[row, start:end] = line.get("completion_mask", True)
    return tokens, is_answer


def advantages(rewards, scale="group"):
    rewards = np.array(rewards, float).reshape(-1, GROUP)
    spread = {
        "group": np.nanstd(rewards, 1, ddof=1, keepdims=True),
        "batch": np.nanstd(rewards, ddof=1),
        "none": 1 - 1e-4,
    }
    return np.nan_to_num((rewards - np.nanmean(rewards, 1, keepdims=True)) / (spread[scale] + 1e-4)).ravel()


def train_by_formula(folder, lines, reference=None, **keys):
    """Each update's loss and share of clipped tokens, and the weights after `num_iterations` of SGD."""
    (model, params), (tokens, is_answer) = load_folder(folder), padded(lines)
    advantage = advantages([line["reward"] for line in lines], keys.get("scale_rewards", "group"))[:, None]
    is_whole = np.array([[line["completion_ids"][-1] in STOPS] for line in lines])
    mask = is_answer[:, 1:] & (is_whole | (not keys.get("mask_truncated_completions")))
    lengths, epsilon = np.maximum(mask.sum(1, keepdims=True), 1), keys.get("epsilon", 0.2)

    @jax.jit
    def log_probs(params):
        whole = jax.nn.log_softmax(model(params, tokens)[:, :-1] / keys.get("temperature", 1))
        return jnp.take_along_axis(whole, tokens[:, 1:, None], -1)[..., 0]

    old, frozen = log_probs(params), log_probs(load_folder(reference or folder)[1])

    def loss(params):
        new = log_probs(params)
        ratio = by_token = jnp.exp(new - old)
        if keys.get("importance_sampling_level") == "sequence":
            ratio = jnp.exp(((new - old) * mask).sum(1, keepdims=True) / lengths)
        clipped = jnp.clip(ratio, 1 - epsilon, 1 + keys.get("epsilon_high", epsilon))
        each = -jnp.minimum(ratio * advantage, clipped * advantage)
        is_clipped = clipped * advantage < ratio * advantage
        if keys.get("loss_type") == "cispo":
            each = -jax.lax.stop_gradient(jnp.minimum(ratio, keys.get("epsilon_high", 5))) * advantage * new
            is_clipped = (ratio > keys.get("epsilon_high", 5)) & (advantage > 0)
        each = (each + keys.get("beta", 0) * by_token * (jnp.exp(frozen - new) - (frozen - new) - 1)) * mask
        losses = {
            "dapo": each.sum() / mask.sum(),
            "cispo": each.sum() / mask.sum(),
            "grpo": (each / lengths).sum(1).mean(),
            "dr_grpo": each.sum(1).mean() / LONGEST,
        }
        return losses[keys.get("loss_type", "dapo")], (is_clipped * mask).sum() / mask.sum()

    history, step = [], jax.jit(jax.value_and_grad(loss, has_aux=True))
    for _ in range(keys.get("num_iterations", 1)):
        values, gradients = step(params)
        history.append(tuple(map(float, values)))
        params = jax.tree.map(lambda weight, gradient: weight - RATE * gradient, params, gradients)
    return history, params


def assert_same_change(found, expected, before, within=1e-3):
    for path, weight in before.items():
        change = np.asarray(expected[path] - weight)
        np.testing.assert_allclose(
            found[path] - weight, change, atol=3e-7 + within * np.abs(change).max(), err_msg=path
        )
