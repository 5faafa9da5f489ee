"""The model's stages on one device, inside `shard_map`: its shards of the parameters, and its packed row."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from collators.examples import MicroBatch
from configs.schema import Recompute
from models.architecture import inner_axis, is_stacked
from models.attention.layout import Backend, TokenLayout
from models.llama import BlockEdges, Context, LlamaForCausalLM, Params
from sharding.collectives import attend_to_whole_rows, gather, gather_rows, gather_tensor_part, own_part, scatter_rows
from sharding.mesh import SEQUENCE, TENSOR
from trainers.step.cross_entropy import Predictions
from trainers.step.layer_scan import scan_layers
from trainers.step.state import StateLayout


class DeviceRow:
    """`batch` is `[1, row_tokens]`. Hidden states are `[1, this device's part of the row, hidden]`."""

    def __init__(self, layout: StateLayout, attention: Backend, shards: Params, batch: MicroBatch) -> None:
        self._layout, self._shards, self._batch = layout, shards, batch
        self._specs = {path: sharding.spec for path, sharding in layout.shardings.items()}
        architecture = layout.architecture.part(layout.mesh.shape[TENSOR])
        self._model = LlamaForCausalLM(
            architecture, layout.compute_dtype, attention, BlockEdges(gather_rows, scatter_rows)
        )

    def embed(self, trainable: Params) -> jax.Array:
        return self._model.embed(self._gather_ends(trainable), own_part(self._batch.tokens, 1, SEQUENCE))

    def layers(
        self, hidden: jax.Array, recompute: Recompute
    ) -> tuple[jax.Array, Callable[..., tuple[jax.Array, Params]]]:
        def layer(shards: Params, hidden: jax.Array, context: Context) -> jax.Array:
            weights = {
                path: gather_tensor_part(shard, self._specs[path][1:], inner_axis(path))
                for path, shard in shards.items()
            }
            return self._model.layer(weights, hidden, context)[0]

        stacks = {path: shard for path, shard in self._shards.items() if is_stacked(path)}
        return scan_layers(layer, stacks, hidden, self._context(), self._layout.selection, recompute)

    def predictions(self, trainable: Params, hidden: jax.Array, chunk: int) -> Predictions:
        """The devices that share a row take its targets in turn, so each has as many, and those with weight first."""
        params, parts = self._gather_ends(trainable), self._layout.mesh.shape[SEQUENCE]

        def own_turns(field: jax.Array) -> jax.Array:
            return jnp.ravel(own_part(field.reshape(-1, parts), 1, SEQUENCE))

        whole_row = gather(self._model.final_norm(params, hidden)[0], [SEQUENCE])
        segments, reference = jax.tree.map(jnp.ravel, (self._batch.segments, self._batch.reference))
        targets = jax.tree.map(own_turns, self._batch.targets)
        return Predictions(whole_row, self._model.head(params), targets, chunk, segments, reference)

    def _context(self) -> Context:
        batch = self._batch
        whole = self._model.context(TokenLayout(*map(gather_rows, (batch.positions, batch.segments, batch.branches))))
        rotation = jax.tree.map(lambda array: own_part(array, 1, SEQUENCE), whole.rotation)
        return whole._replace(attend=Partial(attend_to_whole_rows, whole.attend), rotation=rotation)

    def _gather_ends(self, trainable: Params) -> Params:
        """The parameters outside the layers, whole. Those in `trainable` are the ones being differentiated."""
        shards = self._shards | trainable
        return {path: gather(shard, self._specs[path]) for path, shard in shards.items() if not is_stacked(path)}
