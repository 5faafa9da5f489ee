"""The interfaces of a layer's two blocks, the values that pass between layers, and projections and norms.

A new kind of block is one file with a `MixerSpec` or a `FeedForwardSpec`, and the `Block` that computes it.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from models.dropout import drop
from models.float8 import project_float8, token_scales
from models.kernels.attention import Backend
from models.kernels.grouped import GroupedProduct
from models.kernels.paged import PageTable
from models.matmul import project, project_quantized
from models.parameters import GAIN, LORA_A, LORA_B, Adapter, Table
from models.quantization import CODES, SCALES, dequantize
from models.rope import Rotation
from models.token_layout import CachingMix, Mix, TokenLayout, in_lanes
from sharding.platforms import Platform

SharedKV = dict[str, tuple[jax.Array, jax.Array]]
"""Keys and values that later layers reuse, by the name of their attention module."""


def before_gains(*projections: str) -> tuple[str, ...]:
    """Returns the `checkpoint_name`s of the products that DoRA's gains multiply, and that their gradient needs."""
    return tuple(f"{name}_before_gains" for name in projections)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """What follows from the token layout alone, and so is shared by all layers of one kind."""

    kind: Any = field(metadata={"static": True})  # a LayerKind
    mix: Mix
    rotation: Rotation | None
    segments: jax.Array  # [batch, length]


class Routing(NamedTuple):
    """The routers' statistics, summed over the layers so far."""

    loads: jax.Array
    """How many tokens chose each expert, `[layers with experts, experts]`. Each layer shifts its row in at the end."""
    imbalance: jax.Array
    """The load-balancing loss, summed over the tokens."""


class Stream(NamedTuple):
    """What a layer hands to the next one."""

    hidden: jax.Array  # [batch, length, hidden]
    shared: SharedKV
    routing: Routing | None = None


class Parallelism(NamedTuple):
    """The mesh axes that split a block, and the collectives on its input and output. The default is one device."""

    enter: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    leave: Callable[[jax.Array], jax.Array] = lambda hidden: hidden
    tensor_axis: str | None = None
    expert_axis: str | None = None
    sequence_axis: str | None = None


class RMSNorm(NamedTuple):
    epsilon: float
    is_centred: bool = False
    """Whether it multiplies by `1 + scale`."""

    def __call__(self, inputs: jax.Array, scale: Any, axis: str | None = None) -> jax.Array:
        """Normalises in float32. If the features are split over devices, `axis` names that mesh axis."""
        scale = 1 + scale.astype(jnp.float32) if self.is_centred else scale
        wide = inputs.astype(jnp.float32)
        mean_square = jnp.square(wide).mean(axis=-1, keepdims=True)
        if axis:
            mean_square = jax.lax.pmean(mean_square, axis)
        return (wide * (jax.lax.rsqrt(mean_square + self.epsilon) * scale)).astype(inputs.dtype)


@dataclass(frozen=True)
class BlockConfig:
    """What a block needs to know about the model and the devices."""

    platform: Platform
    parallelism: Parallelism
    norm: RMSNorm
    parameters: Table
    adapters: Mapping[str, Adapter]
    adapter_dropout: float
    dropout_keys: jax.Array | None = None
    """This layer's key for each token, `[batch, length]`. Without keys nothing is dropped."""
    keeps_mlp: bool = False
    """Whether the backward pass keeps the MLP's inner features, which the loop over experts must then store."""
    is_float8: bool = False
    """Whether the projections, except those of routed experts, multiply by their kernels in float8."""


class PackedRows:
    """A batch's token layout. It computes each mask and each rotation once, however many layers ask for it."""

    def __init__(
        self, layout: TokenLayout, lanes: int, attention: Backend, looks_ahead: Callable[[int | None], bool]
    ) -> None:
        """`looks_ahead` tells, by their window, which layers take `layout.ahead` into account."""
        self.layout, self.lanes = layout._replace(ahead=None, offsets=None), lanes

        def mix(window: int | None) -> Mix:
            own = self.layout._replace(ahead=layout.ahead if looks_ahead(window) else None)
            return in_lanes(attention, lanes)(own.within_window(window))

        self.attention = functools.cache(mix)
        self.rotation = functools.cache(lambda rotary: rotary and rotary.rotation(layout))


class CacheAccess(NamedTuple):
    """Where a mixer finds and stores its past while sampling."""

    pool: Any
    """Its arrays `[layers, pages, …]`, which it returns updated."""
    layer: Any
    layout: TokenLayout
    """Segment `n` has row `n - 1` of the table. Nothing is stored of segment 0."""
    table: PageTable
    platform: Platform


class MixerSpec(abc.ABC):
    """The block in which tokens exchange information, such as attention. Subclasses are frozen dataclasses."""

    name: str
    """The module's name in paths. Blocks of one name have parameters of one shape, which are stacked."""
    heads: int
    kv_heads: int
    is_always_recomputed = False

    @abc.abstractmethod
    def parameters(self, hidden: int, centred_norms: bool) -> Table: ...

    @abc.abstractmethod
    def prepare(self, rows: PackedRows) -> tuple[Mix, Rotation | None]:
        """Returns the kernel and the rotation that `forward` will find in its context."""

    @abc.abstractmethod
    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, shared: Any) -> tuple[jax.Array, Any]:
        """Returns the block's output, and the updated `Stream.shared`."""

    def initial_shared(self, config: BlockConfig, hidden: jax.Array) -> SharedKV:
        """Returns placeholders for what it will add to `Stream.shared`, since a scan's carry has a fixed structure."""
        return {}

    @abc.abstractmethod
    def multiplications(self, tokens: int, attended_pairs: int) -> int:
        """Counts the multiply-adds of the forward pass, without those of the projections."""

    @property
    @abc.abstractmethod
    def kept_features(self) -> int:
        """How many numbers of each token the backward pass keeps."""

    @abc.abstractmethod
    def sequence_parallel(self, mix: Mix) -> Mix:
        """Wraps the kernel for devices that each hold a part of the row's tokens."""

    @property
    @abc.abstractmethod
    def sequence_parallel_heads(self) -> tuple[str, int]:
        """The config key and the number of the heads that those devices divide among themselves."""

    @property
    def has_cache(self) -> bool:
        return True

    @property
    @abc.abstractmethod
    def remembers(self) -> float:
        """How many of the latest tokens it needs one by one, which may be `inf`. With 0, one state holds its past."""

    @abc.abstractmethod
    def page_types(self, platform: Platform, dtype: Any, parts: int) -> Any:
        """Returns the array types of one page or one state of a layer, on one of `parts` devices that split it."""

    def index_pages(self, platform: Platform, parts: int, pages: np.ndarray) -> Any:
        """Returns the `PageTable.index` that `decode` needs. It runs on the host."""
        return None

    @abc.abstractmethod
    def prefill(self, mix: Mix, cache: CacheAccess) -> CachingMix:
        """Returns the kernel for one row of packed texts, which have no past."""

    @abc.abstractmethod
    def decode(self, cache: CacheAccess) -> CachingMix:
        """Returns the kernel for rows of one token each."""


class FeedForwardSpec(abc.ABC):
    """The block that transforms each token by itself, such as an MLP. Subclasses are frozen dataclasses."""

    name: str
    width: int
    is_always_recomputed = False

    @abc.abstractmethod
    def parameters(self, hidden: int) -> Table: ...

    @abc.abstractmethod
    def forward(self, config: BlockConfig, hidden: jax.Array, context: Context, routing: Any) -> tuple[jax.Array, Any]:
        """Returns the block's output, and the updated `Routing`."""

    @property
    def widths(self) -> set[int]:
        """The widths that the devices along `tensor` divide among themselves."""
        return {self.width}

    def kept_width(self, expert_devices: int) -> int:
        """Returns how many inner features of each token the backward pass keeps."""
        return self.width


class Block(nn.Module):
    """A Flax module that reads its sizes from its weights, which may be one device's shard. It creates none."""

    config: BlockConfig

    @nn.nowrap
    def weights(self, name: str) -> Any:
        return self.get_variable("params", name)

    @nn.nowrap
    def linear(self, name: str, inputs: jax.Array) -> jax.Array:
        weights, rows = self.weights(name), inputs.reshape(-1, inputs.shape[-1])
        with jax.named_scope(name):
            outputs = self.apply_projection(name, weights, rows, self.config.dropout_keys)
        # The name lets training choose to keep the result for the backward pass or to compute it again.
        return (outputs if GAIN in weights else checkpoint_name(outputs, name)).reshape(*inputs.shape[:-1], -1)

    @nn.nowrap
    def apply_projection(
        self, name: str, weights: Any, rows: jax.Array, keys: jax.Array | None, grouped: GroupedProduct | None = None
    ) -> jax.Array:
        """Maps `[tokens, in]` to `[tokens, out]` by one projection's kernel, adapter and bias.

        With `grouped`, the weights are those of all experts, and it multiplies each row by its own expert's.
        """
        config, platform = self.config, self.config.platform
        # cuBLAS has no float8 product for experts, and an adapter's products are too thin to gain from one.
        is_float8 = config.is_float8 and not name.startswith("experts/")

        def times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return grouped(rows, matrix) if grouped else project(platform, rows, matrix.astype(rows.dtype))

        def by_kernel(rows: jax.Array) -> jax.Array:
            if is_float8:
                kernel = (weights[CODES], weights[SCALES]) if CODES in weights else weights["kernel"].astype(rows.dtype)
                return project_float8(platform, rows, kernel)
            if CODES not in weights:
                return times(rows, weights["kernel"])
            if grouped:
                return grouped(rows, dequantize(weights[CODES], weights[SCALES]))
            return project_quantized(platform, rows, weights[CODES], weights[SCALES])

        def dropped(rows: jax.Array, keys: jax.Array) -> jax.Array:
            module, axis = "/".join(("layers", *self.path, name)), config.parallelism.tensor_axis
            is_split = axis and config.parameters[f"{module}/{LORA_A}"].tensor_axis is not None
            first = jax.lax.axis_index(axis) * rows.shape[-1] if is_split else 0
            return drop(rows, keys.reshape(-1), config.adapter_dropout, module, first)

        def dropped_times(rows: jax.Array, matrix: jax.Array, keys: jax.Array) -> jax.Array:
            return times(dropped(rows, keys), matrix)

        def dropped_by_kernel(rows: jax.Array, keys: jax.Array) -> jax.Array:
            """What is kept is rescaled after the product, since it might exceed the range of float8."""
            return by_kernel(jnp.where(dropped(jnp.ones_like(rows), keys) > 0, rows, 0)) / (1 - config.adapter_dropout)

        if is_float8:
            # The adapter gets the scaled rows too, so that cuBLAS can add its product to the kernel's in place.
            scales = token_scales(rows)
            rows *= 1 / scales
        outputs = by_kernel(rows)
        if LORA_A in weights and (adapter := config.adapters.get(name.rpartition("/")[2])):
            if keys is None:
                low_rank = times(rows, weights[LORA_A])
            else:  # The backward pass draws the mask again, or each adapter would keep a copy of its inputs.
                low_rank = jax.checkpoint(dropped_times, prevent_cse=False)(rows, weights[LORA_A], keys)
            change = times(low_rank * adapter.scale, weights[LORA_B])
            outputs += change
            if GAIN in weights:
                outputs = adapted = checkpoint_name(outputs, *before_gains(name))
                if keys is not None:  # As in PEFT, all that the gains add comes from the dropped inputs.
                    adapted = jax.checkpoint(dropped_by_kernel, prevent_cse=False)(rows, keys) + change
                    adapted = checkpoint_name(adapted, *before_gains(name))
                excess = weights[GAIN] - 1  # bfloat16 holds this far more finely than a gain near 1.
                excess = grouped.by_row(excess.astype(rows.dtype), len(rows)) if grouped else excess
                outputs = (outputs + adapted * excess.astype(jnp.float32)).astype(rows.dtype)
        if is_float8:
            outputs *= scales
        if "bias" in weights:
            outputs = (outputs + weights["bias"].astype(jnp.float32)).astype(rows.dtype)
        return outputs

    @nn.nowrap
    def norm(self, name: str | None, inputs: jax.Array, axis: str | None = None) -> jax.Array:
        """Applies the RMS norm called `name`, or nothing if that is `None`."""
        if name is None:
            return inputs
        return self.config.norm(inputs, self.weights(name)["scale"], axis)
