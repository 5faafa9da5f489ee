"""The decoder as a Flax module, for running a checkpoint's parameters without the trainer."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from horizonlm_base.errors import UserError
from models.architecture import Architecture, checkpoint_architecture
from models.decoder import Decoder, Params
from models.parameters import HEAD, REWARD_HEAD, sibling_path
from models.quantization import CODES, SCALES, quantize
from models.token_layout import TokenLayout
from models.vision.tower import is_of_vision

_FIXES = {
    REWARD_HEAD: "Give from_config has_reward_head=True for a reward model, and only for one.",
    HEAD: "Set tie_word_embeddings in the config to whether the checkpoint lacks that array.",
}


class LlamaForCausalLM(nn.Module):
    """A model of any family, with its LoRA adapters and quantised kernels if it has them.

    Its `params` are a checkpoint's: nested by path, with each layer parameter stacked over the layers.
    """

    architecture: Architecture
    dtype: Any = jnp.float32

    @classmethod
    def from_config(cls, section: Mapping[str, Any], dtype: Any = jnp.float32, has_reward_head: bool = False) -> Self:
        """Builds the model that `metadata["config"]["model"]` of a checkpoint describes, computing in `dtype`."""
        return cls(checkpoint_architecture(section, has_reward_head), dtype)

    @nn.compact
    def __call__(self, input_ids: jax.Array, layout: TokenLayout | None = None) -> jax.Array:
        """Returns float32 logits `[batch, tokens, vocabulary]`. Without a `layout`, each row is one sequence."""
        if self.is_initializing():
            for name, tree in unflatten_dict(_random_params(self.architecture, self.make_rng("params")), "/").items():
                self.put_variable("params", name, tree)
        stored = flatten_dict(self.variables.get("params", {}), sep="/")
        params = {path: array for path, array in stored.items() if not is_of_vision(path)}  # This reads only text.
        _check_shapes(params, self.architecture)
        return Decoder(self.architecture, self.dtype)(params, jnp.asarray(input_ids), layout)


def _random_params(architecture: Architecture, key: jax.Array) -> Params:
    params = Decoder(architecture.unquantized).initial_params(key)
    if (codec := architecture.quantization) is None:
        return params
    for kernel in architecture.quantized_kernels:
        specs = {path: architecture.parameters[path] for path in (sibling_path(kernel, n) for n in (CODES, SCALES))}
        codes, scales = (jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs.values())
        block = params[kernel].shape[-2] // scales.shape[-2]
        on_host = functools.partial(quantize, codec=codec, block=block)
        params |= zip(specs, jax.pure_callback(on_host, (codes, scales), params.pop(kernel)), strict=True)
    return params


def _check_shapes(params: Params, architecture: Architecture) -> None:
    """An array that the model would pass over, such as an adapter, would silently change the logits."""
    expected, found = architecture.parameter_shapes(), {path: jnp.shape(array) for path, array in params.items()}
    if wrong := [path for path in (*expected, *found) if expected.get(path) != found.get(path)]:
        path = REWARD_HEAD if REWARD_HEAD in wrong else wrong[0]
        fix = _FIXES.get(path, 'Pass {"params": the checkpoint\'s params}, with the config of that same checkpoint.')
        raise UserError(f"{path} should be {expected.get(path, 'absent')} and is {found.get(path, 'absent')}. {fix}")
