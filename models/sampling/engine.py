"""The sampling engine, which carries out the scheduler's decisions on the devices.

Every host submits the same requests and gets all answers. An answer depends on its text and its random key, and all
else changes only speed, memory and rounding. On a batch-invariant platform, it does not change rounding either.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from horizonlm_base.pictures import Picture
from models.decoder import Decoder, Params
from models.kernels.paged import NO_PAGE, PageTable
from models.sampling.caches import Cache, PoolKind, pool_kinds
from models.sampling.drawing import Filters, require_finite
from models.sampling.pages import Holding
from models.sampling.preparation import Preparation
from models.sampling.programs import CACHE, OWN, REQUEST_AXES, SHARED, Batch, SamplerPrograms, Texts
from models.sampling.scheduler import BURST, Burst, Capacity, Reading, Request, Row, Sampled, Scheduler
from models.vision.placement import ImageInputs, offset_after
from sharding.mesh import TENSOR

_TEXTS_IN_A_ROW = 16
_FINEST_STEP = 128
_FIRST_POOL_BYTES, _POOL_GROWTH = 2**29, 4
"""A CPU's memory is not set aside for us, so there a large pool starts at this size and grows as it is used."""
_shared_programs = functools.lru_cache(16)(SamplerPrograms)  # They hold what has been compiled.
T = TypeVar("T")
Encode = Callable[[Iterable[Picture]], Mapping[str, np.ndarray]]
"""Gives the embeddings of pictures, by their keys."""


@dataclass(frozen=True)
class EngineSpec:
    """An engine without its weights and its pool: what it computes, and the shapes of its arrays."""

    model: Decoder
    """Its architecture is that of the prepared weights."""
    mesh: Mesh
    preparation: Preparation
    stop_ids: Collection[int]
    filters: Filters
    capacity: Capacity
    is_deterministic: bool = False

    @functools.cached_property
    def programs(self) -> SamplerPrograms:
        specs = tuple((path, array.sharding.spec) for path, array in sorted(self.preparation.types.items()))
        options = tuple(self.model.platform.compiler_options(self.is_deterministic, sampling=True).items())
        return _shared_programs(self.model, self.mesh, specs, tuple(self.stop_ids), self.filters, options)

    @functools.cached_property
    def kinds(self) -> Mapping[str, PoolKind]:
        return pool_kinds(self.model.architecture)

    def pool_types(self, name: str, used: int = 0) -> Any:
        """Returns the types of a pool's arrays while its first `used` pages are needed."""
        kind, pages, parts = self.kinds[name], self.capacity.pools[name].pages, self.mesh.shape[TENSOR]
        if self.model.platform.runs_on_a_cpu and kind.mixer.remembers:
            size = math.ceil(_FIRST_POOL_BYTES / kind.page_bytes(self.model, parts))
            while size < used:
                size *= _POOL_GROWTH
            pages = min(pages, size)
        return jax.tree.map(lambda each: self._typed(each, CACHE), kind.types(self.model, pages, parts))

    def largest_programs(self) -> dict[str, Any]:
        """Compiles the programs that run the model, for the most tokens and rows."""
        given = self.preparation.types, {name: self.pool_types(name) for name in self.kinds}
        tokens, rows = self.row_tokens(math.inf, self.capacity.longest_read), self.capacity.widths[-1]
        texts, batch = jax.tree.map(lambda each: self._typed(each, OWN), (self.texts([], tokens), self.batch({}, rows)))
        limits = self._typed(np.zeros(3, np.int32), SHARED)
        return {"prefill": self.prefill(tokens, *given, texts), "decode": self.decode(rows, *given, batch, limits)}

    def prefill(self, tokens: int, *arguments: Any) -> Any:
        return self.programs.compiled(self.programs.prefill, f"for prompts of {tokens:,} tokens", *arguments)

    def decode(self, rows: int, *arguments: Any) -> Any:
        return self.programs.compiled(self.programs.decode, f"for {rows:,} answers at a time", *arguments)

    def row_tokens(self, total: float, longest: int) -> int:
        """Returns the length of a row to prefill, for texts of `total` tokens."""
        return rounded_up(int(max(longest, min(total, self.model.platform.efficient_row))))

    def texts(self, readings: Sequence[Reading], tokens: int, encoded: Mapping[str, np.ndarray] = {}) -> Texts:
        fields, start, shape = np.zeros((4, tokens), np.int32), 0, self.model.architecture
        images = ImageInputs.empty(1, tokens, shape.hidden_size, self.model.dtype) if shape.tower else None
        for segment, (ids, _, pictures) in enumerate(readings, 1):
            positions, span = np.arange(len(ids)), slice(start, start + len(ids))
            fields[:, span] = np.broadcast_arrays(ids, positions, segment, positions < len(ids) - 1)
            if images:
                images.write(0, span, fields[0, span], pictures, encoded)
            start = span.stop
        holdings = dict(enumerate(each.holdings for each in readings))
        tables = {name: self._table(name, holdings, _TEXTS_IN_A_ROW) for name in self.kinds}
        return Texts._make((*fields, tables, images))

    def batch(self, rows: Mapping[int, Row], width: int) -> Batch:
        fields, keys, tables = np.zeros((4, width), np.int32), np.zeros((width, 2), np.uint32), {}
        for index, (request, position, steps) in rows.items():
            fields[:, index], keys[index] = (request.text[position], position, steps, request.drawn), request.key
        for name, kind in self.kinds.items():
            table = self._table(name, {index: row.request.holdings for index, row in rows.items()}, width)
            index = kind.mixer.index_pages(self.model.platform, self.mesh.shape[TENSOR], table.pages)
            tables[name] = table._replace(index=index)
        if not self.model.architecture.tower:
            return Batch._make((*fields, keys, tables, None))
        offsets = np.zeros((width, 1, 3), np.int32)
        for index, row in rows.items():
            offsets[index] = offset_after(row.request.pictures)
        return Batch._make((*fields, keys, tables, offsets))

    def _table(self, name: str, holdings: Mapping[int, Mapping[str, Holding]], rows: int) -> PageTable:
        shape = self.capacity.pools[name]
        pages = np.full((rows, shape.most_pages(self.capacity.longest, self.capacity.stride)), NO_PAGE, np.int32)
        offsets = np.zeros(rows, np.int32)
        for row, own in holdings.items():
            pages[row, : len(own[name].pages)], offsets[row] = own[name].pages, own[name].first * shape.page_tokens
        return PageTable(pages, offsets)

    def _typed(self, own: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        """Returns the type of the array of which a device has the part `own`."""
        devices = math.prod(self.mesh.shape[axis] for axis in spec[0]) if spec else 1
        shape = devices * own.shape[0], *own.shape[1:]
        return jax.ShapeDtypeStruct(shape, own.dtype, sharding=NamedSharding(self.mesh, spec))


class Engine:
    """It holds its prepared weights and its pool until it is dropped."""

    def __init__(self, spec: EngineSpec, params: Params, encode: Encode = lambda _: {}) -> None:
        self.spec, self._weights, self._encode = spec, spec.preparation(params), encode
        self.scheduler = Scheduler(spec.capacity, count_request_devices(spec.mesh), spec.stop_ids)
        self._cache: Cache = {name: jax.tree.map(_zeros, spec.pool_types(name)) for name in spec.kinds}

    def run(self, requests: Iterable[Request] = (), most_steps: int = BURST) -> Iterator[list[Request]]:
        """Submits the requests, and yields those that have new tokens, until every turn has ended.

        Between two results, the caller may submit, resume and close requests through `scheduler`.
        """
        self.scheduler.submit(requests)
        while self.scheduler.has_work:
            yield self.advance(most_steps)

    def advance(self, most_steps: int = BURST) -> list[Request]:
        """Runs one burst of the scheduler's work, and returns the requests that have new tokens."""
        burst = self.scheduler.plan(most_steps)
        self._grow_pools()
        self._prefill([own.readings for own in burst.work])
        for name in self._cache:
            self._copy(name, [own.copies[name] for own in burst.work])
        return self.scheduler.record(burst, self._decode(burst))

    def _grow_pools(self) -> None:
        for name, pool in self._cache.items():
            wanted = self.spec.pool_types(name, max(device.pools[name].high_water for device in self.scheduler.devices))
            self._cache[name] = jax.tree.map(
                lambda old, to: old if old.shape == to.shape else _grown(old, to), pool, wanted
            )

    def _prefill(self, readings: list[list[Reading]]) -> None:
        in_rounds = _one_to_a_row if self.spec.model.platform.is_batch_invariant else self._packed
        for rows in in_rounds(readings) if any(readings) else ():
            tokens = rounded_up(max(sum(len(each.tokens) for each in row) for row in rows))
            own = (each for number in self._own_devices().values() for each in rows[number])
            encoded = self._encode(picture for each in own for picture in each.pictures)
            texts = self._place(functools.partial(self.spec.texts, tokens=tokens, encoded=encoded), rows)
            arguments = self._weights, self._cache, texts
            self._cache = self.spec.prefill(tokens, *arguments)(*arguments)

    def _packed(self, readings: list[list[Reading]]) -> Iterator[Sequence[list[Reading]]]:
        """Yields a row of texts for each device, until all are read."""
        lengths = [[len(each.tokens) for each in own] for own in readings]
        room = self.spec.row_tokens(max(map(sum, lengths)), max(max(own, default=0) for own in lengths))
        return itertools.zip_longest(*(_in_rows(own, room) for own in readings), fillvalue=[])

    def _copy(self, name: str, pairs: list[list[tuple[int, int]]]) -> None:
        size = self.spec.capacity.widths[-1]

        def padded(own: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
            return np.array(own + [(0, 0)] * (size - len(own)), np.int32), np.array([len(own)], np.int32)

        for first in range(0, max(map(len, pairs)), size):
            arguments = self._place(padded, [own[first : first + size] for own in pairs])
            self._cache[name] = self.spec.programs.copy(self._cache[name], *arguments)

    def _decode(self, burst: Burst) -> Callable[[int, int], Sampled]:
        batch = self._place(functools.partial(self.spec.batch, width=burst.width), [own.rows for own in burst.work])
        limits = np.array([burst.steps, burst.least_in_all, burst.least_on_one], np.int32)
        shared = jax.make_array_from_callback((3,), NamedSharding(self.spec.mesh, SHARED), limits.__getitem__)
        arguments = self._weights, self._cache, batch, shared
        self._cache, *results = self.spec.decode(burst.width, *arguments)(*arguments)
        drawn, counts = jax.device_get(results)
        require_finite(drawn.log_probs[np.arange(BURST) < counts[:, None]])

        def sampled(device: int, index: int) -> Sampled:
            row = device * burst.width + index
            return Sampled(*(each[row, : counts[row]].tolist() for each in drawn))

        return sampled

    def _own_devices(self) -> dict[Any, int]:
        """Maps each of this host's devices to its number in the scheduler."""
        places = NamedSharding(self.spec.mesh, OWN).addressable_devices_indices_map((len(self.scheduler.devices),))
        return {device: part.start or 0 for device, (part,) in places.items()}  # type: ignore[misc]

    def _place(self, build: Callable[[T], Any], by_device: Sequence[T]) -> Any:
        """Shards the arrays that `build` makes for each device. A host builds only those of its own."""
        sharding, places = NamedSharding(self.spec.mesh, OWN), self._own_devices()
        numbers = list(places.values())
        built = {number: build(by_device[number]) for number in set(numbers)}

        def joined(*parts: np.ndarray) -> jax.Array:
            shape = len(by_device) * len(parts[0]), *parts[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(list(parts), list(places)))

        return jax.tree.map(joined, *(built[number] for number in numbers))


def count_request_devices(mesh: Mesh) -> int:
    """Counts the devices that have requests of their own."""
    return math.prod(mesh.shape[axis] for axis in REQUEST_AXES)


def rounded_up(tokens: int) -> int:
    """Rounds a length up to one of four sizes an octave, since each is compiled."""
    return tokens + -tokens % max(_FINEST_STEP, (1 << (tokens - 1).bit_length()) // 8)


def _in_rows(readings: list[Reading], room: int) -> list[list[Reading]]:
    """Packs texts longest first, each into the first row that has room."""
    rows: list[list[Reading]] = []
    for reading in sorted(readings, key=lambda each: -len(each.tokens)):
        left = room - len(reading.tokens)
        fitting = (row for row in rows if len(row) < _TEXTS_IN_A_ROW and sum(len(each.tokens) for each in row) <= left)
        if row := next(fitting, None):
            row.append(reading)
        else:
            rows.append([reading])
    return rows


def _one_to_a_row(readings: list[list[Reading]]) -> Iterator[Sequence[list[Reading]]]:
    """Gives each text a row whose length depends on that text alone."""
    for size in sorted({rounded_up(len(each.tokens)) for own in readings for each in own}):
        rows = ([[each] for each in own if rounded_up(len(each.tokens)) == size] for own in readings)
        yield from itertools.zip_longest(*rows, fillvalue=[])


def _zeros(array: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros(array.shape, array.dtype, device=array.sharding)


@functools.partial(jax.jit, static_argnums=1)
def _grown(array: jax.Array, to: jax.ShapeDtypeStruct) -> jax.Array:
    padding = [(0, new - old) for old, new in zip(array.shape, to.shape, strict=True)]
    return jax.lax.with_sharding_constraint(jnp.pad(array, padding), to.sharding)
