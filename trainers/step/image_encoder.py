"""Running a vision tower on a host's images, apart from the decoder's programs.

Every device holds the whole tower, so each host encodes its own images on its own devices, and waits for no other.
A tile has a lane to itself, whose length depends on that tile alone. So its embeddings do not depend on its
neighbours, may be remembered, and take one of a few compiled shapes.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.activity import doing
from horizonlm_base.errors import log
from horizonlm_base.pictures import Picture, find_tiles
from collators.examples import MicroBatch, pictures_in
from models.decoder import Params
from models.kernels.checks import find_patch_mismatch
from models.kernels.cudnn import HEAD_MULTIPLE
from models.vision.placement import ImageInputs
from models.vision.tiles import Tile, lane_tokens, patches_of
from models.vision.tower import TOWER, Encoder, Patches
from trainers.step.layout import ModelLayout

_AXIS = "tiles"
_SPLIT, _WHOLE = PartitionSpec(_AXIS), PartitionSpec()
_BYTES_REMEMBERED = 2**30


@dataclass(frozen=True)
class TowerPrograms:
    """Each program's docstring is its signature. Batches are split over the host's devices."""

    encoder: Encoder
    mesh: Mesh
    trained: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, layout: ModelLayout, is_checked: bool = True) -> "TowerPrograms":
        """Without `is_checked`, nothing is run on the devices."""
        shape, platform, dtype = layout.architecture, layout.platform, layout.compute_dtype
        assert shape.tower
        options = tuple(layout.compiler_options.items())
        heads, head_dim = shape.tower.num_attention_heads, shape.tower.head_width
        has_cudnn = platform.kernel == "cudnn" and not platform.is_simulated
        suits_cudnn = dtype == jnp.bfloat16 and head_dim % HEAD_MULTIPLE == 0
        is_fused = has_cudnn and suits_cudnn and (not is_checked or _passes(heads, head_dim, options))
        trained = tuple(path for path in shape.vision_parameters if path in layout.selection)
        mesh = Mesh(layout.mesh.local_devices, (_AXIS,))
        return _shared(cls(Encoder(shape.tower, dtype, platform, is_fused), mesh, trained, options))

    @property
    def keeps_features(self) -> bool:
        """If only the projector is trained, its backward pass starts from the tower's output and not from pixels."""
        return bool(self.trained) and not any(path.startswith(TOWER) for path in self.trained)

    def lanes(self, tokens: int) -> int:
        """Returns how many tiles of this lane length a batch has, over all devices."""
        return self.mesh.size * max(1, self.encoder.platform.efficient_row // (tokens * self.encoder.tower.merge**2))

    @functools.cached_property
    def encode(self) -> Any:
        """`(weights, patches) -> (embeddings, the projector's input if that is kept)`"""

        def encode(params: Params, patches: Patches) -> tuple[jax.Array, jax.Array | None]:
            features = self.encoder.features(params, patches)
            return self.encoder.embeddings(params, features), features if self.keeps_features else None

        return self._jit(encode, (_WHOLE, _SPLIT))

    @functools.cached_property
    def backpropagate(self) -> Any:
        """`(weights, gradient totals, patches or the projector's input, the embeddings' gradient) -> totals`"""

        def backpropagate(params: Params, totals: Params, inputs: Any, d_embeddings: jax.Array) -> Params:
            def embeddings(trained: Params) -> jax.Array:
                features = inputs if self.keeps_features else self.encoder.features(params | trained, inputs)
                return self.encoder.embeddings(params | trained, features)

            outputs, pullback = jax.vjp(embeddings, {path: params[path] for path in totals})
            (gradients,) = pullback(d_embeddings.astype(outputs.dtype))
            return {path: total + gradients[path] for path, total in totals.items()}

        return self._jit(backpropagate, (_WHOLE, _SPLIT, _SPLIT, _SPLIT), donate_argnums=1)

    def compiled(self, types: Mapping[str, Any], tokens: int) -> list[Any]:
        """Compiles the programs for weights of these `types`, and for the tiles of up to so many tokens."""

        def typed(tree: Any, spec: PartitionSpec) -> Any:
            sharding = NamedSharding(self.mesh, spec)
            return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), tree)

        length = lane_tokens(self.encoder.tower, tokens)
        params, patches = (
            typed(types, _WHOLE),
            typed(patches_of(self.encoder.tower, [], self.lanes(length), length), _SPLIT),
        )
        with doing("compiling the vision tower"):
            programs = [self.encode.lower(params, patches).compile()]
            if self.trained:
                embeddings, features = typed(jax.eval_shape(self.encode, params, patches), _SPLIT)
                totals = {
                    path: jax.ShapeDtypeStruct((self.mesh.size, *types[path].shape), "f4") for path in self.trained
                }
                inputs = features if self.keeps_features else patches, embeddings.update(dtype=jnp.float32)
                programs.append(self.backpropagate.lower(params, typed(totals, _SPLIT), *inputs).compile())
        return programs

    def _jit(self, function: Callable[..., Any], in_specs: tuple, **options: Any) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=_SPLIT, check_vma=False)
        return jax.jit(mapped, compiler_options=dict(self.options), **options)


@functools.lru_cache(8)
def _shared(programs: TowerPrograms) -> TowerPrograms:
    """Equal ones share what has been compiled."""
    return programs


@functools.cache
def _passes(heads: int, head_dim: int, options: tuple[tuple[str, Any], ...]) -> bool:
    if problem := find_patch_mismatch(heads, head_dim, dict(options)):
        log.warning(f"The vision tower falls back from cuDNN to plain attention, which is slower: {problem}.")
    return not problem


def tower_programs(layout: ModelLayout, tokens: int) -> list[Any]:
    """Compiles a model's tower, if it has one, for the largest tile that a text of so many tokens can hold."""
    if not (paths := layout.architecture.vision_parameters):
        return []
    return TowerPrograms.of(layout, is_checked=False).compiled(
        {path: layout.compute_params[path] for path in paths}, tokens
    )


class _Encoded(NamedTuple):
    embeddings: np.ndarray  # [the picture's tokens, hidden]
    features: np.ndarray | None

    @property
    def size(self) -> int:
        return self.embeddings.nbytes + (0 if self.features is None else self.features.nbytes)


class ImageEncoder:
    """It remembers the latest pictures' embeddings for as long as the weights that they depend on stay the same."""

    def __init__(
        self, layout: ModelLayout, changing: Container[str] = (), on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """`changing` are the paths of further weights that may change, beside the layout's trained ones."""
        self._layout, self._on_progress = layout, on_progress
        self._changing = [
            path for path in layout.architecture.vision_parameters if path in layout.selection or path in changing
        ]
        self._known: OrderedDict[str, _Encoded] = OrderedDict()
        self._known_for: list[jax.Array] = []

    def __call__(self, weights: Params, pictures: Iterable[Picture]) -> dict[str, np.ndarray]:
        """Returns the embeddings of each picture, by its key."""
        return {key: each.embeddings for key, each in self._encoded(weights, pictures).items()}

    def inputs(self, weights: Params, batch: MicroBatch) -> ImageInputs | None:
        """Lays the embeddings out along this host's rows of a micro-batch, if the model has a tower."""
        if not self._layout.architecture.tower:
            return None
        encoded, (rows, length) = self(weights, pictures_in([batch])), batch.tokens.shape
        images = ImageInputs.empty(rows, length, self._layout.architecture.hidden_size, self._layout.compute_dtype)
        for row, span, pictures in batch.examples_with_pictures():
            images.write(row, span, batch.tokens[row, span], pictures, encoded)
        return images

    def backpropagate(self, gradients: "ImageGradients", weights: Params, totals: Params) -> Params:
        """Adds the gradients of the tower's trained parameters to their totals, and returns all totals."""
        programs, params = self._programs, self._local(weights)
        own = {path: self._on_this_host(totals[path], _SPLIT) for path in programs.trained}
        for tiles, lanes, length in self._batches(gradients.pictures.values()):
            if programs.keeps_features:
                inputs: Any = _in_lanes(
                    [tile.part(gradients.features[tile.picture.key]) for tile in tiles], lanes, length
                )
            else:
                inputs = patches_of(programs.encoder.tower, tiles, lanes, length)
            d_embeddings = _in_lanes([tile.part(gradients.sums[tile.picture.key]) for tile in tiles], lanes, length)
            arguments = self._split((inputs, d_embeddings))
            own = programs.backpropagate(params, jax.block_until_ready(own), *arguments)
            self._on_progress()
        return totals | {
            path: _regrouped(array, totals[path].shape, totals[path].sharding) for path, array in own.items()
        }

    def gradients(self, weights: Params, pictures: Iterable[Picture]) -> "ImageGradients":
        """Returns zero gradients for the embeddings of these pictures."""
        by_key = {picture.key: picture for picture in pictures}
        encoded = self._encoded(weights, by_key.values())
        sums = {key: np.zeros(each.embeddings.shape, np.float32) for key, each in encoded.items()}
        return ImageGradients(by_key, sums, {key: each.features for key, each in encoded.items()})

    @functools.cached_property
    def _programs(self) -> TowerPrograms:
        return TowerPrograms.of(self._layout)

    def _encoded(self, weights: Params, pictures: Iterable[Picture]) -> dict[str, _Encoded]:
        if not (wanted := {picture.key: picture for picture in pictures}):
            return {}
        current = [weights[path] for path in self._changing]
        if list(map(id, current)) != list(map(id, self._known_for)):
            self._known, self._known_for = OrderedDict(), current
        for key in wanted.keys() & self._known.keys():
            self._known.move_to_end(key)
        if new := [each for key, each in wanted.items() if key not in self._known]:
            size = sum(each.size for each in self._known.values())
            while size > _BYTES_REMEMBERED and len(self._known) > len(wanted) - len(new):
                size -= self._known.popitem(last=False)[1].size
            self._known.update(self._encode(new, weights))
        return {key: self._known[key] for key in wanted}

    def _encode(self, pictures: Sequence[Picture], weights: Params) -> dict[str, _Encoded]:
        programs, params = self._programs, self._local(weights)
        parts: dict[str, dict[int, _Encoded]] = defaultdict(dict)
        running: deque[tuple[list[Tile], Any]] = deque()

        def collect() -> None:
            tiles, outputs = running.popleft()
            fetched = _Encoded(*jax.device_get(outputs))
            for lane, tile in enumerate(tiles):
                parts[tile.picture.key][tile.number] = jax.tree.map(
                    lambda each, at=np.s_[lane, : tile.tokens]: each[at], fetched
                )
            encoding.done += len(tiles)
            self._on_progress()

        with doing("encoding images", "tiles", sum(len(each.grids) for each in pictures)) as encoding:
            for tiles, lanes, length in self._batches(pictures):
                patches = self._split(patches_of(programs.encoder.tower, tiles, lanes, length))
                running.append((tiles, programs.encode(params, patches)))
                if len(running) > 1:  # The devices work on one batch while the next is put together.
                    collect()
            collect()
        return {
            key: jax.tree.map(lambda *each: np.concatenate(each), *map(own.get, sorted(own)))
            for key, own in parts.items()
        }

    def _batches(self, pictures: Iterable[Picture]) -> Iterator[tuple[list[Tile], int, int]]:
        """Yields each batch's tiles, with its number of lanes and the tokens in a lane."""
        by_length = defaultdict(list)
        for picture in map(Picture.decoded, pictures):
            for tile in (Tile(picture, number) for number in range(len(picture.grids))):
                by_length[lane_tokens(self._programs.encoder.tower, tile.tokens)].append(tile)
        for length, tiles in sorted(by_length.items()):
            lanes = self._programs.lanes(length)
            yield from ((tiles[first : first + lanes], lanes, length) for first in range(0, len(tiles), lanes))

    def _local(self, weights: Params) -> Params:
        return {path: self._on_this_host(weights[path], _WHOLE) for path in self._layout.architecture.vision_parameters}

    def _on_this_host(self, array: jax.Array, spec: PartitionSpec) -> jax.Array:
        mesh, (first, *rest) = self._programs.mesh, array.shape
        return _regrouped(array, (mesh.size if spec else first, *rest), NamedSharding(mesh, spec))

    def _split(self, arrays: Any) -> Any:
        return jax.device_put(arrays, NamedSharding(self._programs.mesh, _SPLIT))


class ImageGradients(NamedTuple):
    """The gradients of an update's image embeddings, by their pictures' keys, as far as this host has computed them."""

    pictures: dict[str, Picture]
    sums: dict[str, np.ndarray]
    features: dict[str, Any]

    def add(self, batch: MicroBatch, by_token: jax.Array) -> None:
        """Takes a micro-batch's gradient, `[rows, tokens, hidden]`. Another host may hold a part of each row."""
        shards, own = by_token.addressable_shards, np.zeros((len(batch.tokens), *by_token.shape[1:]), by_token.dtype)
        rows = sorted({shard.index[0].start or 0 for shard in shards})
        for shard in shards:
            own[rows.index(shard.index[0].start or 0), shard.index[1]] = np.asarray(shard.data)[0]
        for row, span, pictures in batch.examples_with_pictures():
            for picture, starts in zip(pictures, find_tiles(batch.tokens[row, span], pictures), strict=True):
                self.sums[picture.key] += own[row, span][picture.places(starts)].astype(np.float32)


def _regrouped(array: jax.Array, shape: tuple[int, ...], sharding: Any) -> jax.Array:
    """Returns this host's shards of an array as those of another, without a copy."""
    by_device = {shard.device: shard.data for shard in array.addressable_shards}
    return jax.make_array_from_single_device_arrays(
        shape, sharding, [by_device[each] for each in sharding.mesh.local_devices]
    )


def _in_lanes(parts: Sequence[np.ndarray], lanes: int, length: int) -> np.ndarray:
    padded = np.zeros((lanes, length, *parts[0].shape[1:]), parts[0].dtype)
    for lane, part in enumerate(parts):
        padded[lane, : len(part)] = part
    return padded
