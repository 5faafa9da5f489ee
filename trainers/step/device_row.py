"""The model's stages on one device, inside `shard_map`: its shards of the parameters, and its packed row."""

import dataclasses

import jax
from jax.tree_util import Partial

from collators.examples import MicroBatch
from configs.schema import Recompute
from models.attention.layout import Backend, TokenLayout
from models.decoder import BlockEdges, Context, Decoder, Params
from models.parameters import EMBEDDING, FINAL_NORM
from sharding.collectives import (
    attend_to_whole_rows,
    gather,
    gather_rows,
    gather_tensor_part,
    own_part,
    scatter_rows,
    split_axes,
)
from sharding.embedding import Axes, add_to_rows, look_up
from sharding.mesh import SEQUENCE, TENSOR
from trainers.step.layer_loop import Backward
from trainers.step.layer_scan import scan_layers
from trainers.step.layer_unroll import unroll_layers
from trainers.step.layout import ModelLayout
from trainers.step.predictions import Predictions


class DeviceRow:
    """`batch` is `[1, row_tokens]`. Hidden states are `[1, this device's part of the row, hidden]`."""

    def __init__(self, layout: ModelLayout, attention: Backend, shards: Params, batch: MicroBatch) -> None:
        self._layout, self._shards, self._batch = layout, shards, batch
        self._specs = {path: sharding.spec for path, sharding in layout.shardings.items()}
        architecture = layout.architecture.part(layout.mesh.shape[TENSOR])
        self._model = Decoder(
            architecture, layout.compute_dtype, attention, BlockEdges(gather_rows, scatter_rows), layout.platform
        )
        self._tokens = own_part(batch.tokens, 1, SEQUENCE)
        self.top_paths = FINAL_NORM, architecture.head_path
        """The parameters that `predictions` uses."""

    def embed(self) -> jax.Array:
        axes, shard = self._sparse_axes(), self._shards[EMBEDDING]
        if axes is None or EMBEDDING in self.top_paths:  # as the head, it is gathered anyway
            return self._embed_whole(shard)
        return look_up(shard, axes, self._tokens, self._layout.compute_dtype)

    def add_embedding_gradient(self, total: jax.Array, d_hidden: jax.Array) -> jax.Array:
        """In float32, since a frequent token has many terms."""
        if (axes := self._sparse_axes()) is not None:
            return add_to_rows(total, axes, self._tokens, d_hidden)
        (gradient,) = jax.vjp(self._embed_whole, total[0])[1](d_hidden)  # it is linear, so any argument will do
        return total + gradient

    def layers(self, hidden: jax.Array, recompute: Recompute) -> tuple[jax.Array, Backward]:
        def gather_layer(shards: Params) -> Params:
            return {
                path: gather_tensor_part(
                    shard, self._specs[path][1:], self._layout.architecture.parameters[path].tensor_axis
                )
                for path, shard in shards.items()
            }

        layer = self._model.layer
        stacks = {path: self._shards[path] for path in sorted(self._layout.architecture.stacks)}
        arguments = stacks, hidden, self._contexts(), self._layout.selection, recompute
        if self._layout.is_unrolled:
            return unroll_layers(layer, gather_layer, *arguments)
        return scan_layers(lambda shards, *rest: layer(gather_layer(shards), *rest), *arguments, self._layout.platform)

    def forward(self) -> jax.Array:
        """The last layer's output, for no backward pass."""
        return self.layers(self.embed(), "none")[0]

    def predictions(self, trainable: Params, hidden: jax.Array, chunk: int) -> Predictions:
        """Of the whole row, on each of the devices that share it."""
        shards, parts = self._shards | trainable, self._layout.mesh.shape[SEQUENCE]
        params = {path: gather(shards[path], self._specs[path]) for path in self.top_paths}
        whole_row = gather(self._model.final_norm(params, hidden)[0], [SEQUENCE])
        row, head = jax.tree.map(lambda field: field[0], self._batch), self._model.head(params)
        own = Predictions(whole_row, head, row.targets, chunk, row.segments, {}, self._layout.platform, parts)
        companions = {}
        for name, (companion, model, _) in self._layout.companions.items():
            companions[name] = row.companions[name]
            if companion.outputs is None:
                path = model.architecture.head_path
                theirs = {path: gather(self._shards[f"{name}:head"], model.shardings[path].spec)}
                head = Decoder(model.architecture, model.compute_dtype, platform=model.platform).head(theirs)
                companions[name] = dataclasses.replace(own, hidden=row.companions[name], head=head)
        return dataclasses.replace(own, companions=companions)

    def _contexts(self) -> list[Context]:
        def of_own_part(whole: Context) -> Context:
            rotation = jax.tree.map(lambda array: own_part(array, 1, SEQUENCE), whole.rotation)
            return dataclasses.replace(whole, attend=Partial(attend_to_whole_rows, whole.attend), rotation=rotation)

        fields = self._batch.positions, self._batch.segments, self._batch.branches
        return list(map(of_own_part, self._model.contexts(TokenLayout(*map(gather_rows, fields)))))

    def _embed_whole(self, shard: jax.Array) -> jax.Array:
        return self._model.embed({EMBEDDING: gather(shard, self._specs[EMBEDDING])}, self._tokens)

    def _sparse_axes(self) -> Axes | None:
        """The mesh axes that split the embedding's columns, or `None` where it has to be handled whole."""
        rows, columns, *_ = map(split_axes, (*self._specs[EMBEDDING], None, None))
        return columns if self._layout.platform.sparse_embedding and not rows else None
