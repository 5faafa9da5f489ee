"""The sampler's compiled programs, under `shard_map`.

Each device answers prompts of its own. Those along `tensor` answer the same ones, each with its share of the heads.
Shapes below are one device's. A cache is `KeysValues` with the layers as a further first axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from models.attention.cache import SLOT_AXES, Groups, KeysValues, cached_attention
from models.attention.layout import Attend, TokenLayout
from models.decoder import BlockEdges, Context, Decoder, Params
from models.matmul import contract
from models.sampling.drawing import Drawn, draw
from models.stacks import Stack, in_periods
from sharding.collectives import gather, gather_tensor_part
from sharding.mesh import AXES, TENSOR

PROMPT_AXES = tuple(axis for axis in AXES if axis != TENSOR)
OWN, CACHE, SHARED = PartitionSpec(PROMPT_AXES), PartitionSpec(None, PROMPT_AXES, TENSOR), PartitionSpec()
BURST = 32
"""The most tokens that one call adds to an answer."""


class Prompts(NamedTuple):
    cache: Any
    """`KeysValues`"""
    hidden: Any
    """`[prompts, hidden]`, at each one's last token."""


class Row(NamedTuple):
    """Packed prompts."""

    tokens: Any
    """`[tokens]`"""
    positions: Any
    segments: Any
    """The prompt's index plus 1, or 0 for padding."""


class Answers(NamedTuple):
    """`[answers, …]`"""

    newest: Any
    is_live: Any
    random_keys: Any


@dataclass(frozen=True)
class SamplerPrograms:
    """Each is compiled once for each shape that it meets."""

    model: Decoder
    mesh: Mesh
    weight_specs: tuple[tuple[str, PartitionSpec], ...]
    stop_ids: tuple[int, ...]
    temperature: float
    top_p: float
    options: tuple[tuple[str, Any], ...]

    @property
    def rows(self) -> int:
        """The devices that have prompts of their own."""
        return math.prod(self.mesh.shape[axis] for axis in PROMPT_AXES)

    @functools.cached_property
    def prefill(self) -> Any:
        """`(weights, row) -> (keys and values [layers, tokens, kv_heads, dim], hidden states [tokens, hidden])`"""

        def prefill(shards: Params, row: Row) -> tuple[KeysValues, jax.Array]:
            layout = TokenLayout(row.positions[None], row.segments[None], jnp.zeros_like(row.segments)[None])
            forward = self._forward(shards, self._top(shards), unroll=False)
            hidden, new = forward(row.tokens[None], layout, lambda own, *_: own)
            return jax.tree.map(lambda array: array[:, 0], new), hidden[0]

        return self._jit(prefill, (dict(self.weight_specs), OWN), (CACHE, OWN))

    @functools.cached_property
    def store(self) -> Any:
        """`(prompts, their lengths, row, what prefill gave) -> prompts`, in place."""

        def store(prompts: Prompts, lengths: jax.Array, row: Row, new: KeysValues, hidden: jax.Array) -> Prompts:
            owners = jnp.where(row.segments > 0, row.segments - 1, len(lengths))  # what is out of range is dropped
            keys = prompts.cache.keys.at[:, owners, :, :, row.positions].set(new.keys.swapaxes(0, 1), mode="drop")
            values = prompts.cache.values.at[:, owners, :, row.positions].set(new.values.swapaxes(0, 1), mode="drop")
            at_ends = jnp.where(row.positions == lengths[owners] - 1, owners, len(lengths))
            return Prompts(KeysValues(keys, values), prompts.hidden.at[at_ends].set(hidden, mode="drop"))

        specs = Prompts(CACHE, OWN)
        return self._jit(store, (specs, OWN, OWN, CACHE, OWN), specs, donate_argnums=0)

    @functools.cached_property
    def begin(self) -> Any:
        """`(weights, the prompts' hidden states, random keys [prompts * seats, 2]) -> all devices' first tokens`"""

        def begin(shards: Params, hidden: jax.Array, keys: jax.Array) -> Drawn:
            logits = self._logits(self._top(shards), hidden)
            drawn = draw(jnp.repeat(logits, len(keys) // len(logits), axis=0), keys, 0, self.temperature, self.top_p)
            return jax.tree.map(lambda array: gather(array, [PROMPT_AXES]), drawn)

        return self._jit(begin, (dict(self.weight_specs), OWN, OWN), SHARED)

    @functools.cached_property
    def decode(self) -> Any:
        """`(weights, prompts' cache, groups, answers' cache, answers, filled slots, steps, few) -> (answers' cache, in
        place; the new tokens of all devices [answers, BURST]; the steps taken)`

        It ends early once no device has more than `few` unfinished answers.
        """
        dtype, pattern = self.model.dtype, self.model.architecture.layer_pattern

        def decode(
            shards: Params,
            prompts: KeysValues,
            groups: Groups,
            cache: KeysValues,
            answers: Answers,
            filled: jax.Array,
            steps: jax.Array,
            few: jax.Array,
        ) -> tuple[KeysValues, Drawn, Any]:
            is_unrolled = self.model.architecture.num_hidden_layers <= self.model.platform.unrolled_layers
            top = self._top(shards)
            forward = self._forward(shards, top, is_unrolled)
            starts = groups.prompt_lengths[groups.seats // (len(groups.occupants) // len(groups.prompt_lengths))]

            def add_token(state: tuple) -> tuple:
                step, cache, (newest, is_live, keys), found, _ = state

                def attention(_: Attend, layer: Any, kind: int) -> Attend:
                    shared, own = jax.tree.map(lambda bits: Stack(bits, dtype)[layer], (prompts, cache))
                    return functools.partial(cached_attention, shared, own, groups, filled + step, pattern[kind].window)

                layout = TokenLayout.unpacked(len(newest), 1)._replace(positions=starts[:, None] + filled + step)
                hidden, new = forward(newest[:, None], layout, attention)
                cache = jax.tree.map(
                    lambda old, each, axis: _put(old, each[:, :, 0], filled + step, old.ndim + axis),
                    cache,
                    new,
                    SLOT_AXES,
                )
                logits = self._logits(top, hidden[:, 0])
                drawn = draw(logits, keys, filled + step + 1, self.temperature, self.top_p)
                found = jax.tree.map(lambda old, each: _put(old, each, step, 1), found, drawn)
                is_live &= ~jnp.isin(drawn.tokens, jnp.array(self.stop_ids, jnp.int32))
                goes_on = (step + 1 < steps) & (jax.lax.pmax(is_live.sum(), AXES) > few)
                return step + 1, cache, Answers(drawn.tokens, is_live, keys), found, goes_on

            found = Drawn(*(jnp.zeros((len(starts), BURST), each) for each in (jnp.int32, jnp.float32, jnp.float32)))
            step, cache, _, found, _ = jax.lax.while_loop(lambda s: s[-1], add_token, (0, cache, answers, found, True))
            return cache, jax.tree.map(lambda array: gather(array, [PROMPT_AXES]), found), step

        in_specs = dict(self.weight_specs), CACHE, OWN, CACHE, OWN, SHARED, SHARED, SHARED
        return self._jit(decode, in_specs, (CACHE, SHARED, SHARED), donate_argnums=3)

    @functools.cached_property
    def resize(self) -> Any:
        """`(keys or values, the answers to keep, slots, their axis) -> theirs, with that many slots`"""

        def resize(array: jax.Array, kept: jax.Array, slots: int, axis: int) -> jax.Array:
            def own(array: jax.Array, kept: jax.Array) -> jax.Array:
                padding = [(0, 0)] * array.ndim
                padding[axis] = 0, slots - array.shape[axis]
                return jnp.pad(array[:, kept], padding)

            return jax.shard_map(own, mesh=self.mesh, in_specs=(CACHE, OWN), out_specs=CACHE)(array, kept)

        return jax.jit(resize, static_argnums=(2, 3))

    def _top(self, shards: Params) -> Params:
        stacks = self.model.architecture.stacks
        return {path: gather(shards[path], spec) for path, spec in self.weight_specs if path not in stacks}

    def _logits(self, top: Params, hidden: jax.Array) -> jax.Array:
        """`[answers, hidden]` -> `[answers, vocabulary]`"""
        if not (self.model.platform.repacks_right_side and self.model.architecture.tie_word_embeddings):
            return contract("ah,vh->av", hidden, self.model.head(top))
        barrier = jax.lax.optimization_barrier  # or the compiler would swap the sides back
        return barrier(contract("vh,ha->va", self.model.head(top), barrier(hidden.T))).T

    def _forward(self, shards: Params, top: Params, unroll: bool) -> Callable[..., tuple[jax.Array, KeysValues]]:
        """`(tokens, layout, attention) -> (final hidden states, the tokens' keys and values in every layer)`

        `attention` gives a layer's from the model's own, the layer's index, and its place in the pattern.
        """
        whole, platform, specs = self.model.architecture, self.model.platform, dict(self.weight_specs)
        edges = BlockEdges(leave=lambda partial_sums: jax.lax.psum(partial_sums, TENSOR))
        model = self.model
        if (parts := self.mesh.shape[TENSOR]) > 1:
            model = dataclasses.replace(model, architecture=whole.part(parts), edges=edges)
        stacks = {path: Stack.of(platform, shards[path]) for path in whole.stacks}

        def layer(hidden: jax.Array, index: Any, context: Context, attend: Attend) -> tuple[jax.Array, KeysValues]:
            new = []

            def note_and_attend(query: jax.Array, key: jax.Array, value: jax.Array, scale: float) -> jax.Array:
                new.append(KeysValues(platform.as_bits(key), platform.as_bits(value)))
                return attend(query, key, value, scale)

            weights = {
                path: gather_tensor_part(stack[index], specs[path][1:], whole.parameters[path].tensor_axis)
                for path, stack in stacks.items()
            }
            return model.layer(weights, hidden, dataclasses.replace(context, attend=note_and_attend)), new[0]

        def forward(tokens: jax.Array, layout: TokenLayout, attention: Callable[..., Attend]) -> tuple[Any, Any]:
            contexts, hidden, blocks = model.contexts(layout), model.embed(top, tokens), []

            def period(hidden: jax.Array, layers: Any) -> tuple[jax.Array, KeysValues]:
                news = []
                for kind, (index, context) in enumerate(zip(layers, contexts, strict=False)):
                    hidden, new = layer(hidden, index, context, attention(context.attend, index, kind))
                    news.append(new)
                return hidden, jax.tree.map(lambda *each: jnp.stack(each), *news)

            for block in in_periods(range(whole.num_hidden_layers), len(contexts)):
                for layers in block.tolist() if unroll else [None]:
                    hidden, new = period(hidden, layers) if unroll else jax.lax.scan(period, hidden, block)
                    blocks.append(jax.tree.map(lambda array: array.reshape(-1, *array.shape[-4:]), new))
            return model.final_norm(top, hidden), jax.tree.map(lambda *each: jnp.concatenate(each), *blocks)

        return forward

    def _jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return jax.jit(mapped, compiler_options=dict(self.options), **options)


_put = jax.lax.dynamic_update_index_in_dim
