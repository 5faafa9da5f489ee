"""An architecture's sizes and rotation, as the keys and the small tensors of a GGUF file."""

from typing import NamedTuple

import numpy as np

from configs.schema import RopeConfig
from models.architecture import Architecture
from models.gguf.families import Keys, Target, require
from models.rope import Rotary, amplitude, inverse_frequencies, yarn_amplitude

_STANDING_STILL = 1e30


class Settings(NamedTuple):
    keys: Keys
    tensors: dict[str, np.ndarray]


def model_settings(shape: Architecture, target: Target) -> Settings:
    own = target.keys(shape)
    # llama.cpp's plain keys describe the layers with full attention.
    full = max(shape.attentions, key=lambda spec: (spec.rotary is not None, spec.window is None))
    rotation = _rotation(Rotary(shape.rope, shape.head_dim) if full.rotary is None else full.rotary, shape, target)
    keys = {
        "vocab_size": shape.vocab_size,
        # llama.cpp takes this much context by default, and chooses LongRoPE's factors by that, not by a text's length.
        "context_length": shape.rope.long_from or shape.max_position_embeddings,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.intermediate_size,
        "block_count": shape.num_hidden_layers,
        "attention.head_count": shape.num_attention_heads,
        "attention.head_count_kv": shape.num_key_value_heads,
        "attention.key_length": full.head_dim,
        "attention.value_length": full.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.rms_norm_eps),
        "final_logit_softcapping": float(shape.family.logit_cap(shape) or 0),
    }
    if experts := shape.experts:
        keys |= {
            "expert_count": experts.count,
            "expert_used_count": experts.chosen,
            "expert_feed_forward_length": experts.width,
            "expert_shared_feed_forward_length": experts.shared.width if experts.shared else 0,
        }
    named = {f"{target.name}.{key}": value for key, value in (keys | rotation.keys | own).items()}
    return Settings(named, rotation.tensors)


def _rotation(rotary: Rotary, shape: Architecture, target: Target) -> Settings:
    rope, keys = rotary.config, {"rope.dimension_count": rotary.width, "rope.freq_base": float(rotary.config.theta)}
    kind = rope.type if rope.factor else None
    require(kind in (None, *target.rope_types), f"it has no {kind} rotary scaling for a {shape.model_type} model")
    if kind == "llama3" or target.needs_divisors:
        plain = inverse_frequencies(RopeConfig(theta=rope.theta), rotary.width)
        divisors = plain / inverse_frequencies(rope, rotary.width)
        divisors[int(rotary.share * rotary.width // 2) :] = _STANDING_STILL
        return Settings(keys, {"rope_freqs.weight": divisors})
    if rope.factor is None:
        return Settings(keys, {})
    scaling = {"rope.scaling.type": kind, "rope.scaling.factor": float(rope.factor)}
    if kind == "linear":
        return Settings(keys | scaling, {})
    keys["rope.scaling.original_context_length"] = rope.original_context_len
    if kind == "yarn":
        require((rope.beta_fast, rope.beta_slow) == (32, 1), "it takes YaRN's beta_fast to be 32 and beta_slow to be 1")
        beyond_its_own = amplitude(rope) / yarn_amplitude(rope.factor)
        return Settings(keys | scaling | {"rope.scaling.attn_factor": beyond_its_own}, {})
    factors = {"rope_factors_long.weight": rope.long_factor, "rope_factors_short.weight": rope.short_factor}
    keys["rope.scaling.attn_factor"] = float(amplitude(rope))
    return Settings(keys, {name: np.array(each) for name, each in factors.items()})
