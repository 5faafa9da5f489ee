"""Tiny random models in the Hugging Face format, and data for them. Nothing here uses the code under test's model."""

import json
import random
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tools.benchmarks.byte_tokenizer import byte_tokenizer

START, END = 257, 258
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 259,
}


def llama3_scaling(factor):
    return {
        "rope_type": "llama3",
        "factor": factor,
        "high_freq_factor": 4.0,
        "low_freq_factor": 1.0,
        "original_max_position_embeddings": 8192,
    }


VARIANTS = {
    "tied_llama3_32": {"rope_scaling": llama3_scaling(32.0)},
    "untied_llama3_8": {"rope_scaling": llama3_scaling(8.0), "tie_word_embeddings": False, "num_key_value_heads": 1},
    "untied_unscaled": {"rope_theta": 10000.0, "tie_word_embeddings": False, "num_key_value_heads": 4},
    "mistral": {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 7},
    "qwen2": {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
}


def random_tensors(config):
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    query, key = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    in_a_layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.o_proj": (hidden, query),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    shapes |= {
        f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in in_a_layer.items()
    }
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (vocabulary, hidden)}
    chance = np.random.RandomState(0)
    tensors = {f"{name}.weight": chance.normal(len(s) == 1, 0.2, s) for name, s in shapes.items()}
    for attention in (f"model.layers.{i}.self_attn" for i in range(config["num_hidden_layers"])):
        if config["model_type"] == "qwen2":
            widths = {"q": query, "k": key, "v": key}
            tensors |= {f"{attention}.{name}_proj.bias": chance.normal(0, 0.2, n) for name, n in widths.items()}
        if config["model_type"] == "qwen3":
            tensors |= {f"{attention}.{name}_norm.weight": chance.normal(1, 0.2, config["head_dim"]) for name in "qk"}
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_model(folder, dtype=np.float32, files=1, **changes):
    config = CONFIG | changes
    tensors = {name: tensor.astype(dtype) for name, tensor in random_tensors(config).items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = (
        ["model.safetensors"] if files == 1 else [f"model-{n + 1:05d}-of-{files:05d}.safetensors" for n in range(files)]
    )
    weight_map = {tensor: names[number % files] for number, tensor in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if weight_map[key] == name}, folder / name, {"format": "pt"})
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    byte_tokenizer().save_pretrained(folder)
    return folder


def write_changed_copy(model, folder, deviation):
    tensors, chance = load_file(shutil.copytree(model, folder) / "model.safetensors"), np.random.default_rng(0)
    changed = {name: (each + chance.normal(0, deviation, each.shape)).astype("f") for name, each in tensors.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def conversation(chance):
    def words(most):
        return " ".join(chance.choices(["red", "green", "blue", "up", "down", "é"], k=chance.randint(1, most)))

    turns = [("user", 3), ("assistant", 6)] * chance.randint(1, 2)
    return [{"role": role, "content": words(most), "tool_calls": None} for role, most in turns]


def horizons(count, episodes=2):
    chance = random.Random(0)
    return [
        {"latent": str(n)} | {f"episode_{e:02d}": conversation(chance) for e in range(episodes)} for n in range(count)
    ]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def spell_out(messages):
    """A conversation's ChatML tokens under the byte tokenizer, and which of them are the assistant's."""
    tokens, is_assistant = [], []
    for message in messages:
        header, body = [START, *f"{message['role']}\n".encode()], [*message["content"].encode(), END]
        tokens += [*header, *body, *b"\n"]
        is_assistant += [False] * len(header) + [message["role"] == "assistant"] * len(body) + [False]
    return tokens, is_assistant
