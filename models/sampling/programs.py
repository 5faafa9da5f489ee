"""The sampler's compiled programs, under `shard_map`.

Each device answers requests of its own. Those along `tensor` answer the same ones, each with its share of the heads.
Shapes below are one device's.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from horizonlm_base.activity import doing
from horizonlm_base.errors import TO_STDERR, log
from models.decoder import Decoder, Params
from models.kernels.attention import plain_attention
from models.kernels.paged import PageTable
from models.layers.base import CacheAccess, Context, Parallelism
from models.matmul import contract
from models.sampling.caches import Cache, pool_name
from models.sampling.caching_pass import CachingPass
from models.sampling.drawing import Drawn, Filters, draw
from models.sampling.scheduler import BURST
from models.token_layout import CachingMix, TokenLayout
from models.vision.placement import ImageInputs
from sharding.collectives import gather
from sharding.mesh import AXES, EXPERT, TENSOR

REQUEST_AXES = tuple(axis for axis in AXES if axis != TENSOR)
OWN, CACHE, SHARED = PartitionSpec(REQUEST_AXES), PartitionSpec(AXES), PartitionSpec()
_NOTICEABLE_SECONDS = 10


class Texts(NamedTuple):
    """A row of packed texts to prefill, with arrays `[tokens]`."""

    tokens: Any
    positions: Any
    segments: Any
    """The text's row in the tables plus 1, or 0 for padding."""
    is_stored: Any
    tables: dict[str, PageTable]
    images: ImageInputs | None = None


class Batch(NamedTuple):
    """The rows of a burst of decoding steps, with arrays `[rows]`."""

    tokens: Any
    positions: Any
    steps: Any
    """A row is live for this many steps, or until it draws a stop token."""
    drawn: Any
    keys: Any  # [rows, 2]
    tables: dict[str, PageTable]
    offsets: Any = None
    """What each text's images add to its rotary positions, `[rows, 1, 3]`."""


@dataclass(frozen=True)
class SamplerPrograms:
    model: Decoder
    mesh: Mesh
    weight_specs: tuple[tuple[str, PartitionSpec], ...]
    stop_ids: tuple[int, ...]
    filters: Filters
    options: tuple[tuple[str, Any], ...]
    _compiled: dict[tuple, Any] = field(default_factory=dict, compare=False)

    def compiled(self, program: Any, purpose: str, *arguments: Any) -> Any:
        """Compiles a program once for each shape of its arguments, and tells the user if that takes long."""
        shapes = program, *((each.shape, each.dtype) for each in jax.tree.leaves(arguments))
        if shapes not in self._compiled:
            started = time.monotonic()
            with doing(f"compiling the sampler {purpose}"):
                self._compiled[shapes] = program.lower(*arguments).compile()
            if (seconds := time.monotonic() - started) > _NOTICEABLE_SECONDS:
                log.info(f"Compiled the sampler {purpose} in {seconds:.0f} s.", extra={TO_STDERR: True})
        return self._compiled[shapes]

    @functools.cached_property
    def prefill(self) -> Any:
        """`(weights, cache, texts) -> cache`, in place."""

        def prefill(shards: Params, cache: Cache, texts: Texts) -> Cache:
            layout = TokenLayout(texts.positions[None], texts.segments[None], jnp.zeros_like(texts.segments)[None])
            stored = layout._replace(segments=layout.segments * texts.is_stored)

            def mixing(context: Context, pool: Any, layer: Any) -> CachingMix:
                mixer, table = context.kind.mixer, texts.tables[pool_name(context.kind.mixer)]
                return mixer.prefill(context.mix, CacheAccess(pool, layer, stored, table, self.model.platform))

            forward = self._forward(self.model, shards, self._top(shards), unroll=False)
            return forward(texts.tokens[None], layout, mixing, cache, texts.images)[1]

        return self._jit(prefill, (dict(self.weight_specs), CACHE, OWN), CACHE, donate_argnums=1)

    @functools.cached_property
    def copy(self) -> Any:
        """`(pool, sources and targets [pages, 2], their count [1]) -> pool`, in place and one after the other."""

        def copy(pool: Any, pairs: jax.Array, count: jax.Array) -> Any:
            def copy_one(number: jax.Array, pool: Any) -> Any:
                source, target = pairs[number]
                return jax.tree.map(lambda array: _put(array, array[:, source], target, 1), pool)

            return jax.lax.fori_loop(0, count[0], copy_one, pool)

        return self._jit(copy, (CACHE, OWN, OWN), CACHE, donate_argnums=0)

    @functools.cached_property
    def decode(self) -> Any:
        """`(weights, cache, batch, limits) -> (cache, in place; all devices' new tokens [rows, BURST]; their counts)`

        The limits are a `Burst`'s `steps`, `least_in_all` and `least_on_one`.
        """

        def decode(shards: Params, cache: Cache, batch: Batch, limits: jax.Array) -> tuple[Cache, Drawn, jax.Array]:
            is_unrolled = self.model.architecture.num_hidden_layers <= self.model.platform.unrolled_layers
            # A step attends to the pages, so a kernel for training would prepare its tables for nothing.
            model, top = dataclasses.replace(self.model, attention=plain_attention), self._top(shards)
            forward, rows = self._forward(model, shards, top, is_unrolled), len(batch.tokens)

            def add_token(state: tuple) -> tuple:
                step, cache, newest, is_live, found, counts, _ = state
                segments = jnp.where(is_live, 1 + jnp.arange(rows), 0)[:, None]
                stored = TokenLayout((batch.positions + step)[:, None], segments, jnp.zeros_like(segments))

                def mixing(context: Context, pool: Any, layer: Any) -> CachingMix:
                    mixer, table = context.kind.mixer, batch.tables[pool_name(context.kind.mixer)]
                    return mixer.decode(CacheAccess(pool, layer, stored, table, model.platform))

                layout = stored._replace(segments=jnp.sign(segments), offsets=batch.offsets)
                hidden, cache = forward(newest[:, None], layout, mixing, cache)
                drawn = draw(self._logits(top, hidden[:, 0]), batch.keys, batch.drawn + step, self.filters)
                found, counts = jax.tree.map(lambda old, new: _put(old, new, step, 1), found, drawn), counts + is_live
                is_live &= (step + 1 < batch.steps) & ~jnp.isin(drawn.tokens, jnp.array(self.stop_ids, jnp.int32))
                live = gather(is_live.sum()[None], [REQUEST_AXES])
                goes_on = (step + 1 < limits[0]) & (live.sum() >= limits[1]) & (live.max() >= limits[2])
                # The devices along `tensor` must leave the loop together, even if rounding has set them apart.
                return step + 1, cache, drawn.tokens, is_live, found, counts, gather(goes_on[None], [TENSOR])[0]

            found = Drawn(*(jnp.zeros((rows, BURST), each) for each in (jnp.int32, jnp.float32, jnp.float32)))
            start = 0, cache, batch.tokens, batch.steps > 0, found, jnp.zeros(rows, jnp.int32), True
            _, cache, _, _, found, counts, _ = jax.lax.while_loop(lambda state: state[-1], add_token, start)
            found, counts = jax.tree.map(lambda array: gather(array, [REQUEST_AXES]), (found, counts))
            return cache, found, counts

        in_specs = dict(self.weight_specs), CACHE, OWN, SHARED
        return self._jit(decode, in_specs, (CACHE, SHARED, SHARED), donate_argnums=1)

    def _top(self, shards: Params) -> Params:
        stacks = self.model.architecture.stacks
        return {path: gather(shards[path], spec) for path, spec in self.weight_specs if path not in stacks}

    def _logits(self, top: Params, hidden: jax.Array) -> jax.Array:
        if self.model.platform.repacks_right_side and self.model.architecture.tie_word_embeddings:
            barrier = jax.lax.optimization_barrier  # or the compiler would swap the sides back
            logits = barrier(contract("vh,ha->va", self.model.head(top), barrier(hidden.T))).T
        else:
            logits = contract("ah,vh->av", hidden, self.model.head(top))
        return self.model.soft_cap(logits) if self.model.soft_cap else logits

    def _forward(self, model: Decoder, shards: Params, top: Params, unroll: bool) -> CachingPass:
        def leave(partial_sums: jax.Array) -> jax.Array:
            return jax.lax.psum(partial_sums, TENSOR) if self.mesh.shape[TENSOR] > 1 else partial_sums

        parallelism = Parallelism(leave=leave, tensor_axis=TENSOR, expert_axis=EXPERT)
        model = dataclasses.replace(model, parallelism=parallelism)
        return CachingPass(model, shards, dict(self.weight_specs), top, unroll)

    def _jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any, **options: Any) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return jax.jit(mapped, compiler_options=dict(self.options), **options)


_put = jax.lax.dynamic_update_index_in_dim
