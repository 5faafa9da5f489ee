"""A tiny random model that often calls tools, and GRPO runs with the tools and environments of a TRL user."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from horizonlm_base import ROOT
from tests.support import rollouts, tiny
from tools.benchmarks.byte_tokenizer import byte_tokenizer

TEMPLATE = (ROOT / "examples" / "calculator" / "chat_template.jinja").read_text()
LONGEST = 200
CALLS = [
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in [("divide", {"a": 6, "b": 3}), ("divide", {"a": 1, "b": 0}), ("add", {"amount": 2})]
]
CODE = '''
import asyncio, itertools, os, pathlib, random, time

calls = itertools.count(1)  # tools run in threads, and each call needs a number of its own

def pause():
    """A file beside this one switches on delays that differ from run to run, or kills the process at a call."""
    here = pathlib.Path(__file__)
    if here.with_suffix(".kill").exists() and next(calls) == int(here.with_suffix(".kill").read_text()):
        time.sleep(1)  # for the save before
        os.kill(os.getpid(), 9)
    return random.SystemRandom().choice([0, 0.01, 0.1]) * here.with_suffix(".slow").exists()

def divide(a: int, b: int) -> float:
    """Divide.

    Args:
        a: The dividend.
        b: The divisor.
    """
    time.sleep(pause())
    return a / b

async def add(amount: int) -> dict:
    """Add.

    Args:
        amount: How much.
    """
    await asyncio.sleep(pause())
    return {"added": amount}

class Counter:
    def reset(self, **row):
        self.total = len(row["kind"])
        return f" Start at {self.total}."

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        time.sleep(pause())
        self.total += amount
        return self.total

    def get_reward(self):
        return self.total / 10

class Echo:
    def reset(self, seed):
        self.turns = 0
        return "Say" + "!" * (seed % 3)

    async def step(self, text):
        self.turns += 1
        return f"{len(text)}<|im_end|>", len(text) % 4, self.turns == 3

def results(completions, **_):
    return [float(sum(len(m["content"]) for m in each if m["role"] == "tool")) / 10 for each in completions]

def is_even(environments, **_):
    return [float(each.total % 4 == 1) for each in environments]
'''


def write_model(folder, template=TEMPLATE, calls=CALLS, **changes):
    """Each of the `calls` is one ordinary token. A constant in the hidden state makes them and the end likely."""
    tiny.write_model(folder, vocab_size=264, eos_token_id=tiny.END, tie_word_embeddings=False, **changes)
    tokenizer, tensors = byte_tokenizer(), load_file(folder / "model.safetensors")
    tokenizer.add_tokens(calls)
    tokenizer.chat_template, tokenizer.pad_token = template, tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    tensors["model.embed_tokens.weight"][:, 0], tensors["model.norm.weight"][0] = 12, 1
    tensors["lm_head.weight"][:, 0] = np.r_[[0] * 128, [-9] * 130, 0.8, [0.6] * len(calls), [-9] * (5 - len(calls))]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


class EpisodeRun(rollouts.GrpoRun):
    @classmethod
    def within(cls, folder, model, count=12):
        (folder / "rewards.py").write_text(rollouts.REWARDS + CODE)
        return cls(folder / "run", model, tiny.write_rows(folder / "prompts.jsonl", rollouts.rows(count)))

    def sibling(self, name):
        return EpisodeRun(self.folder.with_name(name), self.model, self.data)

    def arguments(self, *overrides):
        """`@` stands for the file with the user's code."""
        sizes = f"data.collator.max_completion_length={LONGEST}", "data.collator.max_length=320"
        own = (each.replace("@", f"{self.rewards}:") for each in overrides)
        return super().arguments(*sizes, "trainer.micro_batch_tokens=512", *own)


WITH_TOOLS = "trainer.tools=[@divide,@add]", "trainer.rewards=[@results,@even]"
WITH_ENVIRONMENT = "trainer.tools=[@divide]", "trainer.environment=@Counter", "trainer.rewards=[@is_even]"
