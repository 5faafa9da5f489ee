"""Suite `episodes`: how long a rollout takes when some tool calls are slow, compared with TRL.

The model is tiny, and calls a tool in every turn. So the time is that of the waiting, and of the loop around it.
"""

import argparse
import asyncio
import importlib.util
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

from horizonlm_base.errors import UserError
from configs.loading import load_config
from models.hf.safetensors_header import encode_header, raw_bytes
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from tools.benchmarks.synthetic import read_metrics
from trainers.grpo_trainer import GRPOTrainer

_GROUP, _WIDTH, _SLOW_EVERY, _TOKENS_A_TURN = 8, 16, 16, 48
_CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    episodes = options.prompts * _GROUP
    is_slow = np.random.default_rng(0).permutation(episodes * options.calls) % _SLOW_EVERY == 0
    delays = np.where(is_slow, options.slow, options.fast).reshape(episodes, options.calls)
    model, rows = _write_model(scratch / "model"), [{"prompt": [{"role": "user", "content": "Go."}]}] * options.prompts
    seconds = {"horizonlm": _time_ours(model, rows, delays, options.updates, scratch)}
    if importlib.util.find_spec("torch") and importlib.util.find_spec("trl"):
        from tools.benchmarks.systems.trl_episodes import time_rollouts

        sizes = {"group": _GROUP, "calls": options.calls, "max_tokens": _TOKENS_A_TURN * (options.calls + 1)}
        rollouts = time_rollouts(model, rows, _environment(delays), 1 + options.updates, scratch / "trl", **sizes)
        seconds["trl"] = statistics.median(rollouts[1:])
    bounds = {"slowest episode": delays.sum(axis=1).max(), "sum of each turn's slowest": delays.max(axis=0).sum()}
    for name, value in (seconds | bounds).items():
        print(f"{name:<28}{value:7.2f} s{value / bounds['slowest episode']:7.2f}x")
    if "trl" not in seconds:
        print("TRL is left out, since it is not installed. The extra `peer` has it.")
    return {"seconds": seconds, "bounds": {name: float(value) for name, value in bounds.items()}}


def _environment(delays: np.ndarray) -> type:
    """Every rollout has the same delays. The tool is `async`, since TRL runs plain ones one after the other."""
    by_episode = itertools.cycle(delays)

    class Waiting:
        async def wait(self) -> str:
            """Wait."""
            await asyncio.sleep(self._delays.pop(0))
            return "done"

        def reset(self, **row: object) -> None:
            self._delays = next(by_episode).tolist()

        def get_reward(self) -> float:
            if self._delays:
                raise UserError("An episode has not made all its calls, so the work differs.")
            return 1.0

    return Waiting


def _time_ours(model: Path, rows: list[Any], delays: np.ndarray, updates: int, scratch: Path) -> float:
    turns = delays.shape[1] + 1
    trainer = {"global_batch_size": len(rows), "num_generations": _GROUP, "max_steps": 1 + updates, "max_turns": turns}
    keys = {
        "name": "grpo",
        "initialization": str(model),
        "model.compute_dtype": "float32",
        "trainer.groups.slow.lr": 0,
        "data.collator": {"max_completion_length": _TOKENS_A_TURN * turns},
        "trainer": trainer | {"run_dir": str(scratch / "run"), "tool_concurrency": len(delays), "tool_timeout": None},
    }
    GRPOTrainer(load_config(keys), rows, environment_factory=_environment(delays)).train()
    return statistics.median(line["time/sampling_s"] for line in read_metrics(scratch / "run")[1:])


def _write_model(folder: Path) -> Path:
    """Write a Llama whose layer adds nothing. One token is a whole call, and it follows all but itself."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([_CALL])
    tokenizer.chat_template, tokenizer.pad_token = _TEMPLATE, tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    call, end = tokenizer.convert_tokens_to_ids([_CALL, "<|im_end|>"])
    embedding, head = np.zeros((2, len(tokenizer), _WIDTH), np.float32)
    embedding[:, 0], embedding[call], head[call, 0], head[end, 1] = 1, np.eye(_WIDTH)[1], 10, 10
    matrices = [*(f"self_attn.{name}" for name in "qkvo"), *(f"mlp.{name}" for name in ("gate", "up", "down"))]
    norms = "model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"
    tensors = {"model.embed_tokens": embedding, "lm_head": head} | {name: np.ones(_WIDTH, "f") for name in norms}
    tensors |= {f"model.layers.0.{name}_proj": np.zeros((_WIDTH, _WIDTH), "f") for name in matrices}
    header = encode_header({f"{name}.weight": jax.ShapeDtypeStruct(t.shape, t.dtype) for name, t in tensors.items()})
    (folder / "model.safetensors").write_bytes(b"".join([header, *map(raw_bytes, tensors.values())]))
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": len(tokenizer), **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": end, "max_position_embeddings": 8192}))
    return folder
