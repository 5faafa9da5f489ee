"""A tiny random model of each family, and what `transformers` makes of it. No HorizonLM model takes part.

`python -m tests.support.families` stores the tensors' shapes, logits and greedy answers in `tests/fixtures`, so that
the standard tests need no PyTorch.
"""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import peer
from tools.benchmarks.byte_tokenizer import byte_tokenizer

SHAPES, VALUES = peer.STORED.with_name("family_shapes.json"), peer.STORED.with_name("family_values.npz")
TOKENS = np.random.RandomState(2).randint(3, 256, (1, 150))  # beyond each window, and two chunks of the delta rule
SCORED = np.s_[:, 5::12, ::4]
"""The part of the logits that is stored."""
PROMPTS, NEW_TOKENS = [TOKENS[0, :70].tolist(), TOKENS[0, 70:96].tolist(), TOKENS[0, 100:102].tolist()], 12

COMMON = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 256,
    "bos_token_id": None,
    "eos_token_id": 259,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.2, 3.0, 9.0]}
_GEMMA = {"head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 3.0}
_HYBRID = {
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
_LOCAL, _FULL = "sliding_attention", "full_attention"
_GEMMA4_LARGE = _GEMMA | {
    "num_hidden_layers": 2,
    "layer_types": [_LOCAL, _FULL],
    "attention_k_eq_v": True,
    "global_head_dim": 24,
    "num_global_key_value_heads": 2,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5}
DENSE_GRANITE_4 = {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "mamba_n_heads": 2,
}
CONFIGS = {
    name: COMMON | own
    for name, own in {
        "yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": _YARN | {"beta_fast": 8}},
        "linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}},
        "gemma3": _GEMMA
        | {
            "model_type": "gemma3_text",
            "num_hidden_layers": 5,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 24,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "gemma4": _GEMMA
        | {
            "model_type": "gemma4_text",
            "num_hidden_layers": 6,
            "layer_types": [_LOCAL, _LOCAL, _FULL, _LOCAL, _LOCAL, _FULL],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 264,
        },
        "gemma4_keys_as_values": _GEMMA
        | {
            "model_type": "gemma4_text",
            "attention_k_eq_v": True,
            "global_head_dim": 24,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
        },
        "smollm3": {
            "model_type": "smollm3",
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
        "olmo2": {"model_type": "olmo2"},
        "olmo3": {
            "model_type": "olmo3",
            "layer_types": [_LOCAL, _FULL, _LOCAL],
            "sliding_window": 9,
            "rope_scaling": _YARN | {"attention_factor": 1.3},
        },
        "phi3": {
            "model_type": "phi3",
            "sliding_window": 40,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "rope_scaling": _LONGROPE,
        },
        "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text", "num_hidden_layers": 5},
        "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 40, "num_hidden_layers": 2},
        "qwen3_moe": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 16, "mlp_only_layers": [0]},
        "qwen3_5_moe": _EXPERTS
        | _HYBRID
        | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "shared_expert_intermediate_size": 12},
        "qwen3_next": _EXPERTS
        | _HYBRID
        | {
            "model_type": "qwen3_next",
            "shared_expert_intermediate_size": 12,
            "mlp_only_layers": [0],
            "norm_topk_prob": False,
            "num_hidden_layers": 2,
        },
        "gemma4_unified": _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
        "gemma4_moe": _GEMMA4_LARGE
        | {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 16,
        },
        "gpt_oss": {
            "model_type": "gpt_oss",
            "num_hidden_layers": 2,
            "head_dim": 16,
            "intermediate_size": 64,
            "sliding_window": 9,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
            "rope_scaling": _YARN | {"truncate": False},
        },
        "ministral3": {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": _YARN
            | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4},
        },
        "granite": _GRANITE | {"model_type": "granite", "tie_word_embeddings": True},
        "granite4": _GRANITE | DENSE_GRANITE_4 | {"layer_types": ["attention"] * 3, "shared_intermediate_size": 40},
    }.items()
}
TRAINED = (
    "gemma3",
    "gemma4",
    "smollm3",
    "olmo3",
    "phi3",
    "qwen3_5",
    "gemma4_unified",
    "ministral3",
    "granite",
    "granite4",
)
"""Between them they have every kind of layer but experts."""
MIXTURES = ("mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_next", "gemma4_moe", "gpt_oss")


def random_tensor(name, shape):
    chance = np.random.RandomState(zlib.crc32(name.encode()))
    # Slow decays, so that a state counts for many tokens.
    mean = -3 if name.endswith("A_log") else len(shape) == 1 and not name.endswith("bias")
    return chance.normal(mean, 0.2, shape).astype(np.float32)


def write_model(folder, name, shapes=None):
    shapes = shapes or json.loads(SHAPES.read_text())[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    tensors = {tensor: random_tensor(tensor, shape) for tensor, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def stored(key):
    return np.load(VALUES)[key]


def shapes_of(name):
    """As transformers writes the model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        config = AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name])))
        AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        return {tensor: list(array.shape) for tensor, array in load_file(f"{scratch}/model.safetensors").items()}


def logits(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def greedy_answers(model):
    """With no cache, so each token follows from a plain pass over the whole text."""
    import torch

    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "use_cache": False}
    prompts = (torch.tensor([prompt]) for prompt in PROMPTS)
    return np.array([model.generate(each, **options)[0, each.shape[1] :].tolist() for each in prompts])


def compute():
    shapes, values = {name: shapes_of(name) for name in CONFIGS}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in CONFIGS:
            model = peer.load(write_model(Path(scratch, name), name, shapes[name]))
            values |= {f"logits/{name}": logits(model)[SCORED], f"answers/{name}": greedy_answers(model)}
    return shapes, values


if __name__ == "__main__":
    shapes, values = compute()
    lines = (f"{json.dumps(name)}: {json.dumps(own, separators=(',', ':'))}" for name, own in shapes.items())
    SHAPES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(VALUES, **values)
