"""Our parameters under llama.cpp's names, and in its layout."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from models.architecture import Architecture
from models.gguf.families import Target
from models.hf.names import Tensor as Part
from models.hf.names import list_tensors as list_parts
from models.layers.attention import AttentionSpec
from models.layers.delta_net import DeltaNetSpec
from models.parameters import Role
from models.weights import StoredArrays

_VALUES_AT_A_TIME = 2**22
_OUTSIDE_LAYERS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_IN_A_LAYER = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
_ATTENTION = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "sinks": "attn_sinks",
}
_DELTA_NET = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "attn_qkv"),
    **dict.fromkeys(("q_conv", "k_conv", "v_conv"), "ssm_conv1d"),
    "z_proj": "attn_gate",
    "in_proj_a": "ssm_alpha",
    "in_proj_b": "ssm_beta",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "o_proj": "ssm_out",
}
_MLP = {
    "gate": "ffn_gate_inp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "router_norm": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
} | {
    f"{ours}{name}_proj": f"ffn_{name}{theirs}"
    for ours, theirs in {"": "", "experts/": "_exps", "shared_expert/": "_shexp"}.items()
    for name in ("gate", "up", "down")
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role
    """Here `constant` marks every tensor that stays in float32."""
    blocks: Callable[[], Iterable[np.ndarray]]
    """Yields the rows in order, a few at a time, in float32."""


def list_tensors(shape: Architecture, target: Target, weights: StoredArrays) -> list[Tensor]:
    """Lists the file's tensors. Parts with one name, such as a layer's experts, are joined in the table's order."""
    groups: dict[str, list[Part]] = {}
    for part in sorted(list_parts(shape), key=lambda part: -1 if part.layer is None else part.layer):
        groups.setdefault(_name(part, shape, target), []).append(part)

    def blocks(group: list[Part]) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(_blocks(part, shape, target, weights) for part in group)

    def by_key_head(group: list[Part]) -> Iterator[np.ndarray]:
        """Each key head has its rows of `in_proj_b` and then those of `in_proj_a`."""
        heads = shape.layers[group[0].layer or 0].mixer.kv_heads
        parts = [part.read(weights).reshape(heads, -1, shape.hidden_size) for part in reversed(group)]
        yield np.concatenate(parts, axis=1, dtype=np.float32).reshape(-1, shape.hidden_size)

    def tensor(name: str, group: list[Part]) -> Tensor:
        spec, rest = group[0].spec, group[0].shape[1:]
        role = spec.role if spec.is_matrix and spec.role != "router" else "constant"
        rows = sum(_rows(part, shape) for part in group)
        leading = (len(group), rows // len(group)) if "expert" in spec.axes else (rows,)
        content = by_key_head if name.endswith(".ssm_ba.weight") else blocks
        return Tensor(name, (*leading, *rest[-1:]), role, functools.partial(content, group))

    return list(itertools.starmap(tensor, groups.items()))


def _modules(part: Part) -> list[str]:
    return [name for name in part.path.split("/") if name not in ("layers", "kernel", "scale", "embedding", "bias")]


def _name(part: Part, shape: Architecture, target: Target) -> str:
    first, *rest = _modules(part)
    if part.layer is None:
        return f"{_OUTSIDE_LAYERS[first]}.weight"
    kind = shape.layers[part.layer]
    tables = {kind.mixer.name: _MIXERS[type(kind.mixer)][0], kind.mlp.name: _MLP}
    others = _IN_A_LAYER | dict(zip(kind.norms, _NORMS, strict=True))
    module = tables[first]["/".join(rest)] if first in tables else others[first]
    module = next((fused for fused, own in target.fused.items() if module in own), target.renamed.get(module, module))
    suffix = "" if module == "ssm_a" or "." in module else ".bias" if part.path.endswith("/bias") else ".weight"
    return f"blk.{part.layer}.{module}{suffix}"


def _rows(part: Part, shape: Architecture) -> int:
    """Counts the rows to write. Per-layer embeddings may have more rows than there are tokens."""
    return shape.vocab_size if part.spec.role == "embedding" else part.shape[0]


def _blocks(part: Part, shape: Architecture, target: Target, weights: StoredArrays) -> Iterator[np.ndarray]:
    count, step = _rows(part, shape), max(1, _VALUES_AT_A_TIME // part.shape[-1])
    spans = [slice(first, min(first + step, count)) for first in range(0, count, step)]
    if part.spec.role == "embedding":  # the largest tensors, and stored by rows
        return (weights.read(part.path, (rows, slice(None))).astype(np.float32) for rows in spans)
    array = _converted(part.read(weights), part, shape, target)
    return (np.ascontiguousarray(array[rows], np.float32) for rows in spans)


def _converted(array: np.ndarray, part: Part, shape: Architecture, target: Target) -> np.ndarray:
    if part.spec.role == "scale":
        is_centred = part.spec.initializer == "zeros"
        return array.astype(np.float32) + is_centred
    mixer, module = None if part.layer is None else shape.layers[part.layer].mixer, _modules(part)[-1]
    if mixer is None or _modules(part)[0] != mixer.name:
        return array
    return _MIXERS[type(mixer)][1](array, module, mixer, target)


def _convert_attention(array: np.ndarray, module: str, spec: AttentionSpec, target: Target) -> np.ndarray:
    if target.interleaves_rope and module in ("q_proj", "k_proj"):
        return array.reshape(-1, 2, spec.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    return array


def _convert_delta_net(array: np.ndarray, module: str, spec: DeltaNetSpec, target: Target) -> np.ndarray:
    if target.cycles_value_heads and not module.startswith(("q_", "k_")):
        axis = 1 if module == "o_proj" else 0
        order = np.arange(array.shape[axis]).reshape(spec.kv_heads, spec.heads // spec.kv_heads, -1).swapaxes(0, 1)
        array = array.take(order.ravel(), axis)
    return -np.exp(array.astype(np.float32)) if module == "A_log" else array


_MIXERS: dict[type, tuple[dict[str, str], Callable[..., np.ndarray]]] = {
    AttentionSpec: (_ATTENTION, _convert_attention),
    DeltaNetSpec: (_DELTA_NET, _convert_delta_net),
}
