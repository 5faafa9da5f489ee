"""The GGUF metadata of each family: its llama.cpp architecture, its keys, and checks of what llama.cpp hard-codes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.errors import UserError
from configs.schema import RopeConfig
from models.architecture import Architecture
from models.layers.delta_net import DeltaNetSpec
from models.rope import Rotary, amplitude, inverse_frequencies, yarn_amplitude

Keys = dict[str, Any]
"""The metadata of a GGUF file. The type of a value decides how it is stored."""
_UNROTATED = 1e30  # A frequency that is divided by this is as good as 0.


def require(holds: object, fact: str, fix: str = "Export it with --out, and serve that folder.") -> None:
    """Refuses the export unless `holds`. `fact` says what llama.cpp would do."""
    if not holds:
        raise UserError(f"llama.cpp would compute this model differently: {fact}. {fix}")


def _without_window(shape: Architecture) -> Keys:
    window = min(spec.window or shape.max_position_embeddings for spec in shape.attentions)
    require(
        window >= shape.max_position_embeddings,
        f"it ignores a {shape.model_type} model's sliding_window of {window}",
        f"To use it on texts up to that length, export it with --out, set max_position_embeddings to {window} in "
        "that config.json, and export that folder with --gguf.",
    )
    return {}


def _every(interval: int, marked: list[bool]) -> bool:
    return marked == [number % interval == 0 for number in range(1, len(marked) + 1)]


def _with_windows(shape: Architecture, interval: int) -> Keys:
    suffix = "nd" if interval == 2 else "th"
    require(
        _every(interval, [spec.window is None for spec in shape.attentions]),
        f"it gives full attention to every {interval}{suffix} layer, whatever layer_types says",
    )
    return {"attention.sliding_window": shape.sliding_window}


def _with_local_rope(shape: Architecture, interval: int) -> Keys:
    if not any(spec.window for spec in shape.attentions):
        return {}
    return _with_windows(shape, interval) | {"rope.freq_base_swa": shape.options.rope_local_base_freq}


def _smollm3(shape: Architecture) -> Keys:
    require(
        _every(4, [spec.rotary is None for spec in shape.attentions]),
        "it leaves out the rotation in every 4th layer, whatever no_rope_layers says",
    )
    return _without_window(shape)


def _olmo3(shape: Architecture) -> Keys:
    keys = _with_local_rope(shape, 4)
    require(
        not keys or shape.options.rope_local_base_freq == shape.rope.theta,
        "it takes rope_theta for the sliding layers too, in place of rope_local_base_freq",
    )
    return keys


def _phi3(shape: Architecture) -> Keys:
    require(
        shape.head_dim * shape.num_attention_heads == shape.hidden_size,
        "it takes head_dim to be hidden_size / num_attention_heads",
    )
    return _without_window(shape) | {"attention.sliding_window": 0}


def _gemma3(shape: Architecture) -> Keys:
    # llama.cpp recognises the 27B model, which has another scale, by its depth.
    scalar = shape.hidden_size // shape.num_attention_heads if shape.num_hidden_layers == 62 else shape.head_dim
    require(shape.options.query_pre_attn_scalar == scalar, f"it takes query_pre_attn_scalar to be {scalar}")
    return _with_local_rope(shape, 6) | {"rope.local.freq_base": shape.options.rope_local_base_freq}  # Ollama's name


def _gemma4(shape: Architecture) -> Keys:
    options, slides = shape.options, [spec.window is not None for spec in shape.attentions]
    lenders = slides[: len(slides) - options.num_kv_shared_layers]
    require(
        not options.num_kv_shared_layers or lenders[-2:] == [True, False],
        "it needs a sliding layer and then a full one just before the num_kv_shared_layers",
    )
    return {
        "attention.sliding_window": shape.sliding_window or 0,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": options.num_kv_shared_layers,
        "attention.head_count_kv": [spec.kv_heads for spec in shape.attentions],
        "attention.key_length_swa": shape.head_dim,
        "attention.value_length_swa": shape.head_dim,
        "rope.dimension_count_swa": shape.head_dim,
        "rope.freq_base_swa": options.rope_local_base_freq,
        "feed_forward_length": shape.intermediate_size if shape.experts else [kind.mlp.width for kind in shape.layers],
        "embedding_length_per_layer_input": shape.layer_input.width if shape.layer_input else 0,
    }


def _delta_net(shape: Architecture) -> Keys:
    is_full = [kind.mixer in shape.attentions for kind in shape.layers]
    interval = is_full.index(True) + 1 if any(is_full) else 0
    require(interval > 1 and _every(interval, is_full), "it needs layer_types with full attention at one interval")
    linear = shape.blocks(DeltaNetSpec)[0]
    require(linear.key_dim == linear.value_dim, "it takes linear_value_head_dim to be linear_key_head_dim")
    return {
        "full_attention_interval": interval,
        "ssm.conv_kernel": linear.taps,
        "ssm.state_size": linear.key_dim,
        "ssm.group_count": linear.kv_heads,
        "ssm.time_step_rank": linear.heads,
        "ssm.inner_size": linear.heads * linear.value_dim,
    }


def _qwen3_5(shape: Architecture) -> Keys:
    """Pairs take turns between an image's three axes, and one that gets no axis would stand still."""
    pairs = int(shape.head_dim * shape.options.partial_rotary_factor) // 2
    return _delta_net(shape) | {"rope.dimension_sections": [*(math.ceil((pairs - axis) / 3) for axis in range(3)), 0]}


def _qwen3_moe(shape: Architecture) -> Keys:
    require(
        len(shape.expert_layers) == shape.num_hidden_layers,
        "it has experts in every layer, whatever mlp_only_layers and decoder_sparse_step say",
    )
    require(shape.options.norm_topk_prob, "it takes norm_topk_prob to be true")
    return {}


def _gpt_oss(shape: Architecture) -> Keys:
    activation = shape.options.swiglu_alpha, shape.options.swiglu_limit
    require(activation == (1.702, 7), "it takes swiglu_alpha to be 1.702 and swiglu_limit to be 7")
    require(not shape.tie_word_embeddings, "it takes tie_word_embeddings to be false")
    return _with_windows(shape, 2)


def _granite(shape: Architecture) -> Keys:
    return {
        "attention.scale": float(shape.options.attention_multiplier),
        "embedding_scale": float(shape.options.embedding_multiplier),
        "residual_scale": float(shape.options.residual_multiplier),
        "logit_scale": float(shape.options.logits_scaling),
    }


def _ministral3(shape: Architecture) -> Keys:
    growth = float(shape.options.llama_4_scaling_beta)
    keys = _without_window(shape) | {"attention.temperature_scale": growth}
    # Ollama has its own keys. It takes YaRN's usual amplitude, or 1 if the last two are set.
    is_unscaled = float(amplitude(shape.rope) == 1)
    return keys | {
        "rope.scaling_beta": growth,
        "rope.scaling.mscale": is_unscaled,
        "rope.scaling.mscale_all_dim": is_unscaled,
    }


@dataclass(frozen=True)
class Target:
    """How llama.cpp runs one family."""

    name: str  # in llama.cpp
    keys: Callable[[Architecture], Keys] = _without_window
    """Gives the architecture's own keys, without `name` in front, and refuses a model that they cannot express."""
    rope_types: tuple[str, ...] = ("linear", "yarn")
    interleaves_rope: bool = False
    """Whether its rotary embedding pairs feature `2i` with `2i + 1`."""
    needs_divisors: bool = False
    """Whether it needs a tensor of divisors for the rotary frequencies, even without scaling."""
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The modules of a layer that it wants concatenated along their outputs."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The modules of a layer that it names differently from most architectures."""
    cycles_value_heads: bool = False
    """Whether DeltaNet's value heads cycle through the key heads, while ours of one key head lie together."""
    takes_merges: bool = False
    """Whether its SentencePiece tokenizer uses merges, and not scores."""
    shown_tokens: tuple[str, ...] = ()
    """Special tokens that a server must see in an answer, to find the reasoning and the tool calls."""
    has_ollamas_prompt: bool = False
    """Whether Ollama formats the prompt by itself, whatever the Modelfile says."""
    ollamas_amplitudes: Callable[[float], tuple[float, ...]] | None = None
    """If Ollama's own code takes all scaling to be YaRN, the only amplitudes that it has for a factor."""


_LLAMA = Target("llama", rope_types=("llama3", "linear", "yarn"), interleaves_rope=True)
_GRANITE = replace(_LLAMA, name="granite", keys=_granite)
_NORM_BEFORE_MLP = {"ffn_norm": "post_attention_norm"}
_QWEN3_5 = Target("qwen35", _qwen3_5, renamed=_NORM_BEFORE_MLP, cycles_value_heads=True)
_GEMMA4 = Target(
    "gemma4",
    _gemma4,
    ("linear",),
    needs_divisors=True,
    renamed={f"ffn_{name}_shexp": f"ffn_{name}" for name in ("gate", "up", "down")},
    takes_merges=True,
    has_ollamas_prompt=True,
    shown_tokens=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
)
TARGETS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "qwen2": Target("qwen2"),
    "qwen3": Target("qwen3"),
    "qwen3_moe": Target("qwen3moe", _qwen3_moe),
    "smollm3": Target("smollm3", _smollm3, interleaves_rope=True),
    "olmo2": Target("olmo2"),
    "olmo3": Target("olmo2", _olmo3),
    "phi3": Target(
        "phi3",
        _phi3,
        ("longrope",),
        fused={"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_up": ("ffn_gate", "ffn_up")},
    ),
    "gemma3_text": Target("gemma3", _gemma3, ("linear",)),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "ministral3": Target(
        "mistral3", _ministral3, interleaves_rope=True, ollamas_amplitudes=lambda factor: (yarn_amplitude(factor), 1)
    ),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "gpt_oss": Target(
        "gpt-oss", _gpt_oss, renamed=_NORM_BEFORE_MLP, ollamas_amplitudes=lambda factor: (yarn_amplitude(factor),)
    ),
    "qwen3_next": Target(
        "qwen3next",
        lambda shape: _delta_net(shape) | _qwen3_moe(shape),
        fused={"ssm_ba": ("ssm_beta", "ssm_alpha")},
        renamed=_NORM_BEFORE_MLP,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="qwen35moe"),
}


def target_of(shape: Architecture) -> Target:
    if shape.model_type not in TARGETS:
        raise UserError(
            f"A {shape.model_type} model cannot be written as GGUF, only {', '.join(TARGETS)}. Export it with --out."
        )
    return TARGETS[shape.model_type]


def check_for_ollama(rope: RopeConfig, target: Target) -> None:
    if not (target.ollamas_amplitudes and rope.factor):
        return
    known = target.ollamas_amplitudes(rope.factor)
    if rope.type != "yarn" or not any(math.isclose(amplitude(rope), each, rel_tol=1e-6) for each in known):
        raise UserError(
            "Ollama would compute this model differently: it takes the rotary scaling to be YaRN with an "
            f"attention_factor of {' or '.join(f'{each:g}' for each in known)}. Pass --no-modelfile for the GGUF file "
            "alone, which llama.cpp computes rightly."
        )


class Settings(NamedTuple):
    keys: Keys
    tensors: dict[str, np.ndarray]


def model_settings(shape: Architecture, target: Target) -> Settings:
    own = target.keys(shape)
    # llama.cpp's plain keys describe the layers with full attention.
    full = max(shape.attentions, key=lambda spec: (spec.rotary is not None, spec.window is None))
    rotation = _rope_settings(Rotary(shape.rope, shape.head_dim) if full.rotary is None else full.rotary, shape, target)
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


def _rope_settings(rotary: Rotary, shape: Architecture, target: Target) -> Settings:
    rope, keys = rotary.config, {"rope.dimension_count": rotary.width, "rope.freq_base": float(rotary.config.theta)}
    kind = rope.type if rope.factor else None
    require(kind in (None, *target.rope_types), f"it has no {kind} rotary scaling for a {shape.model_type} model")
    if kind == "llama3" or target.needs_divisors:
        plain = inverse_frequencies(RopeConfig(theta=rope.theta), rotary.width)
        divisors = plain / inverse_frequencies(rope, rotary.width)
        divisors[int(rotary.share * rotary.width // 2) :] = _UNROTATED
        return Settings(keys, {"rope_freqs.weight": divisors})
    if rope.factor is None:
        return Settings(keys, {})
    scaling = {"rope.scaling.type": kind, "rope.scaling.factor": float(rope.factor)}
    if kind == "linear":
        return Settings(keys | scaling, {})
    keys["rope.scaling.original_context_length"] = rope.original_context_len
    if kind == "yarn":
        require((rope.beta_fast, rope.beta_slow) == (32, 1), "it takes YaRN's beta_fast to be 32 and beta_slow to be 1")
        require(
            rope.truncate,
            "it rounds the bounds of YaRN's ramp, which this model's config does not, so some frequencies differ",
            "Pass --round-yarn to accept that, which holds for every GGUF file of such a model. A run with "
            "model.rope.truncate=true trains the very model that llama.cpp computes.",
        )
        beyond_its_own = amplitude(rope) / yarn_amplitude(rope.factor)
        return Settings(keys | scaling | {"rope.scaling.attn_factor": beyond_its_own}, {})
    factors = {"rope_factors_long.weight": rope.long_factor, "rope_factors_short.weight": rope.short_factor}
    keys["rope.scaling.attn_factor"] = float(amplitude(rope))
    return Settings(keys, {name: np.array(each) for name, each in factors.items()})
