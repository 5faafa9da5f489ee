"""One device's forward and backward pass over its packed row, inside `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from collators.examples import MicroBatch
from configs.schema import Recompute
from models.decoder import Decoder, Params
from models.dropout import DROPOUT_KEYS, layer_keys
from models.kernels.attention import Backend
from models.layers.base import Context, Parallelism, Stream
from models.parameters import FINAL_NORM
from models.token_layout import TokenLayout
from sharding.collectives import (
    Axes,
    add_embedding_gradient,
    gather,
    gather_own_part,
    gather_rows,
    look_up_embedding,
    own_part,
    scatter_rows,
    split_axes,
)
from sharding.mesh import EXPERT, SEQUENCE, TENSOR
from trainers.step.layer_loop import Backward, Layers, scan_layers, unroll_layers
from trainers.step.layout import ModelLayout
from trainers.step.predictions import Predictions, Sums

ROUTING_SUMS = "routing:loads", "routing:imbalance", "routing:tokens"
"""The keys of the routers' statistics among a micro-batch's sums. An objective never sees them."""
BALANCE_WEIGHT = "routing:weight"
"""The factor of the load-balancing loss travels under this key among the weights."""
IMAGE_GRADIENT = "images:gradient"
"""If a projector is trained, the gradient of the images' embeddings comes back under this key among the totals."""


class DevicePass:
    """Runs the decoder on one device's `shards` of the parameters and its `batch` `[1, row_tokens]`."""

    def __init__(self, layout: ModelLayout, attention: Backend, lanes: int, shards: Params, batch: MicroBatch) -> None:
        self._layout, self._shards, self._batch = layout, shards, batch
        self._specs = {path: sharding.spec for path, sharding in layout.shardings.items()}
        parallel = Parallelism(gather_rows, scatter_rows, TENSOR, EXPERT, SEQUENCE)
        self._model = Decoder(
            layout.architecture, layout.compute_dtype, attention, parallel, layout.platform, lanes, layout.is_float8
        )
        self._images = jax.tree.map(lambda field: own_part(field, 1, SEQUENCE), batch.images)
        self._tokens = self._model.text_tokens(own_part(batch.tokens, 1, SEQUENCE), self._images)
        self.top_paths = FINAL_NORM, layout.architecture.head_path
        """The paths of the parameters that are used after the last layer."""

    def forward(self, recompute: Recompute = "none") -> tuple[Stream, Callable[[jax.Array, Params], Params]]:
        """Returns the last layer's output, and a function that backpropagates its gradient into the totals."""
        shape, selection = self._layout.architecture, self._layout.selection
        rows = {path: self._look_up(path) for path in shape.embeddings}
        others = {path: self._shards[path] for path in shape.input_paths if path not in rows}
        (stream, inputs), begin_backward = jax.vjp(self._begin, others, rows, self._images and self._images.embeddings)
        wanted = inputs if selection.trains_inputs else {}
        keys = self._dropout_keys()
        layers = Layers(
            {path: self._shards[path] for path in shape.stacks} | inputs | keys,
            self._model.stacks | {path: tuple(range(len(stack))) for path, stack in keys.items()},
            selection.trained_layers | {path: self._model.stacks[path] for path in wanted},
            self._contexts(),
            selection.lowest_layer(shape.num_hidden_layers),
        )
        stream, layers_backward = self._run(layers, stream, recompute)

        def backward(d_hidden: jax.Array, totals: Params) -> Params:
            d_stream = jax.tree.map(jnp.zeros_like, stream)._replace(hidden=d_hidden)
            if BALANCE_WEIGHT in self._shards:
                d_stream = d_stream._replace(routing=d_stream.routing._replace(imbalance=self._shards[BALANCE_WEIGHT]))
            stacks = {path: totals[path] for path in selection.trained_layers}
            d_stream, stacks = layers_backward(
                d_stream, stacks | {path: jnp.zeros((1, *inputs[path].shape)) for path in wanted}
            )
            d_inputs = {path: stacks.pop(path)[0].astype(inputs[path].dtype) for path in wanted}
            if not selection.trains_inputs:
                return totals | stacks
            d_others, d_rows, d_images = begin_backward((d_stream, d_inputs))
            return (
                totals
                | ({IMAGE_GRADIENT: d_images} if self._layout.trains_vision else {})
                | stacks
                | {path: totals[path] + gradient for path, gradient in d_others.items() if path in totals}
                | {path: self._add_to_rows(path, totals[path], own) for path, own in d_rows.items() if path in totals}
            )

        return stream, backward

    def routing_sums(self, stream: Stream) -> Sums:
        """Returns the routers' statistics for this device's tokens."""
        if stream.routing is None:
            return {}
        tokens = (own_part(self._batch.segments, 1, SEQUENCE) > 0).sum()
        return dict(zip(ROUTING_SUMS, (*stream.routing, tokens), strict=True))

    def predictions(self, trainable: Params, hidden: jax.Array, chunk: int) -> Predictions:
        """Returns the predictions for the whole row, on each of the devices that share it."""
        shards, parts = self._shards | trainable, self._layout.mesh.shape[SEQUENCE]
        params = {path: gather(shards[path], self._specs[path]) for path in self.top_paths}
        whole_row = gather(self._model.final_norm(params, hidden)[0], [SEQUENCE])
        row, head = jax.tree.map(lambda field: field[0], self._batch), self._model.head(params)
        platform, cap = self._layout.platform, self._model.soft_cap
        own = Predictions(whole_row, head, row.targets, chunk, row.segments, {}, platform, parts, cap)
        companions = {}
        for name, (companion, model, _) in self._layout.companions.items():
            companions[name] = row.companions[name]
            if companion.outputs is None:
                path = model.architecture.head_path
                other = Decoder(model.architecture, model.compute_dtype, platform=platform)
                head = other.head({path: gather(self._shards[f"{name}:head"], model.shardings[path].spec)})
                companions[name] = dataclasses.replace(own, hidden=companions[name], head=head, adjust=other.soft_cap)
        return dataclasses.replace(own, companions=companions)

    def _dropout_keys(self) -> Params:
        if self._batch.dropout_keys is None:
            return {}
        keys = gather_rows(own_part(self._batch.dropout_keys, 1, SEQUENCE))
        return {DROPOUT_KEYS: layer_keys(keys, self._layout.architecture.num_hidden_layers)}

    def _begin(self, shards: Params, rows: Params, embeddings: jax.Array | None) -> tuple[Stream, Params]:
        params = {path: gather(shard, self._specs[path]) for path, shard in shards.items()}
        return self._model.begin(params, rows, self._images and self._images._replace(embeddings=embeddings))

    def _run(self, layers: Layers, stream: Stream, recompute: Recompute) -> tuple[Stream, Backward]:
        table = self._layout.architecture.parameters
        layer = functools.partial(self._model.layer, keeps_mlp=recompute == "none")

        def gather_layer(shards: Params) -> Params:
            return shards | {
                path: gather_own_part(shard, self._specs[path][1:], table[path].shared_axes)
                for path, shard in shards.items()
                if path in table
            }

        if self._layout.is_unrolled:
            return unroll_layers(layer, gather_layer, layers, stream, recompute)
        platform = self._layout.platform
        return scan_layers(
            lambda shards, *rest: layer(gather_layer(shards), *rest), layers, stream, recompute, platform
        )

    def _contexts(self) -> list[Context]:
        def of_own_part(whole: Context) -> Context:
            rotation = jax.tree.map(lambda array: own_part(array, 1, SEQUENCE), whole.rotation)
            mix = whole.kind.mixer.sequence_parallel(whole.mix)
            return Context(whole.kind, mix, rotation, own_part(self._batch.segments, 1, SEQUENCE))

        fields = self._batch.positions, self._batch.segments, self._batch.branches
        places = jax.tree.map(gather_rows, self._batch.images and self._batch.images._replace(embeddings=None))
        contexts = self._model.contexts(TokenLayout(*map(gather_rows, fields)), places)
        by_kind = {context.kind: context for context in contexts}
        by_kind = {kind: of_own_part(context) for kind, context in by_kind.items()}
        return [by_kind[context.kind] for context in contexts]

    def _look_up(self, path: str) -> jax.Array:
        if (axes := self._sparse_axes(path)) is None or path in self.top_paths:  # as the head, it is gathered anyway
            return self._look_up_whole(path, self._shards[path])
        return look_up_embedding(self._shards[path], axes, self._tokens, self._layout.compute_dtype)

    def _add_to_rows(self, path: str, total: jax.Array, d_rows: jax.Array) -> jax.Array:
        """Adds an embedding's gradient to its total, in float32 since a frequent token has many terms."""
        if (axes := self._sparse_axes(path)) is not None:
            return add_embedding_gradient(total, axes, self._tokens, d_rows)
        # The look-up is linear, so its gradient is the same at any table.
        return total + jax.vjp(functools.partial(self._look_up_whole, path), total[0])[1](d_rows)[0]

    def _look_up_whole(self, path: str, shard: jax.Array) -> jax.Array:
        return self._model.look_up({path: gather(shard, self._specs[path])}, self._tokens)[path]

    def _sparse_axes(self, path: str) -> Axes | None:
        """Returns the mesh axes that split an embedding's columns, or `None` if it must be gathered whole."""
        rows, columns, *_ = map(split_axes, (*self._specs[path], None, None))
        return columns if self._layout.platform.sparse_embedding and not rows else None
