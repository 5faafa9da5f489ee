"""Sizing a sampling engine: its prepared weights, its slots and its pools, in the memory that is free."""

import bisect
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax

from models.decoder import Decoder
from models.kernels.backends import BACKENDS, backend_for
from models.sampling.caches import pool_kinds
from models.sampling.engine import EngineSpec, count_request_devices
from models.sampling.pages import PoolShape
from models.sampling.preparation import Preparation
from models.sampling.scheduler import BURST, Capacity
from sharding.mesh import TENSOR
from sharding.platforms import Platform
from trainers.step.image_encoder import tower_programs
from trainers.step.kernel_choice import SamplingKernels
from trainers.step.layout import ModelLayout, shard_bytes
from trainers.step.planning import DoesNotFit, describe_memory, gigabytes
from trainers.step.policy import Answering
from trainers.step.programs import temporary_bytes

_SHARE_FOR_COPIES = 0.6  # Copies of the weights may take this share of the free memory. The pools need the rest.
_SHARE_FOR_MERGING = 0.15  # Merged adapters only save small kernels, which is not worth a much smaller pool.
_SHARE_FOR_SCRATCH = 0.1
_TOKENS_A_SLOT = 256  # A slot is worth having if the pool holds a prompt and an answer of this length for it.
_VECTOR_ROWS = 16
_LONGEST_READ, _FEWEST_ROWS, _MOST_TOKENS = 8192, 32, 2**20


class FittedEngine(NamedTuple):
    spec: EngineSpec
    size: int
    """It takes this many bytes on each device."""

    def describe(self) -> str:
        spec, source = self.spec, self.spec.preparation.source
        tokens = max(shape.pages * shape.page_tokens * (not shape.is_state) for shape in spec.capacity.pools.values())
        notes = [f"{spec.model.platform.paged_kernel} attention over {tokens:,} tokens in pages"] * bool(tokens)
        if not spec.preparation.gathers:
            notes.append("no copy of the weights fits, so they are gathered for each token")
        notes += ["the base is dequantised for each token"] * bool(spec.model.architecture.quantization)
        notes += ["adapters merged"] * bool(source.adapters and spec.preparation.merges)
        notes += ["one width of batch, so that timing changes no answer"] * spec.model.platform.is_batch_invariant
        slots = f"{spec.capacity.slots:,} answers a device at a time"
        return "; ".join([f"{slots}, in {gigabytes(self.size)} in place of the activations", *notes])


def fit_engine(
    layout: ModelLayout,
    stop_ids: Collection[int],
    answering: Answering,
    budget: int,
    kernels: SamplingKernels = SamplingKernels(),  # noqa: B008 (a tuple)
    compiles: bool = True,
    is_for_rollouts: bool = False,
    most_bytes: float = math.inf,
) -> FittedEngine:
    """`budget` is a device's memory. The weights and pools stay within `most_bytes` if they can.

    An accelerator's memory is set aside for a run anyway, so the pool for its rollouts takes all that is free.
    Otherwise a pool is no larger than its answers could fill.
    """
    resident = layout.bytes_per_device()
    if compiles and (of_tower := tower_programs(layout, answering.prompt_tokens)):  # It runs beside the pools.
        resident["vision tower"] = temporary_bytes(of_tower[0])
    free = budget - sum(resident.values())
    preparation = _preparation(layout, min(free, most_bytes))
    must_repeat = layout.is_deterministic or not layout.platform.deterministic_options
    model = _decoder(layout, preparation, kernels, is_batch_invariant=answering.depends_on_time and must_repeat)
    copies = _size(preparation.copies)
    fills = is_for_rollouts and not (layout.platform.runs_on_a_cpu or answering.slots or most_bytes < math.inf)
    pools, scratch = _Pools(model, layout, answering), int(max(0, _SHARE_FOR_SCRATCH * (free - copies)))
    while True:
        capacity, logits = pools.capacity_within(min(free - scratch, most_bytes) - copies, fills)
        spec = EngineSpec(
            model, layout.mesh, preparation, stop_ids, answering.sampling.filters, capacity, layout.is_deterministic
        )
        held, measured = copies + pools.size(capacity.pools), logits
        if compiles and free / 2 < held <= free:
            measured = max(map(temporary_bytes, spec.largest_programs().values()))
        if held + measured <= free or capacity == pools.capacity_within(0, fills)[0]:
            break
        scratch = max(measured - logits, 2 * scratch, 1)
    if sum((needed := resident | {"sampling": held + measured}).values()) > budget:
        raise DoesNotFit(
            f"Sampling does not fit: each device has {gigabytes(budget)} and needs {describe_memory(needed)} for "
            "one answer. Lower data.collator.max_length, or shard the model over more devices.",
            needed,
        )
    return FittedEngine(spec, needed["sampling"])


def _preparation(layout: ModelLayout, free: float) -> Preparation:
    none = Preparation(layout.architecture, layout.compute_params, layout.compute_dtype)
    gathered, plain, merged = none.steps()[1:]
    is_cheap = _size(merged.copies) - _size(plain.copies) <= _SHARE_FOR_MERGING * free
    choices = *[merged] * is_cheap, plain, gathered
    return next((each for each in choices if _size(each.copies) <= _SHARE_FOR_COPIES * max(0, free)), none)


def _decoder(
    layout: ModelLayout, preparation: Preparation, kernels: SamplingKernels, is_batch_invariant: bool
) -> Decoder:
    """Prompts are read with the run's attention kernel, if it is fused and takes rows of any length."""
    platform = dataclasses.replace(
        layout.platform,
        expert_kernel=kernels.experts,
        paged_kernel=kernels.paged,
        is_batch_invariant=is_batch_invariant,
    )
    model = Decoder(preparation.architecture, layout.compute_dtype, platform=platform)
    if BACKENDS[kernels.prefill].is_fused and BACKENDS[kernels.prefill].longest_lane == math.inf:
        return dataclasses.replace(model, attention=backend_for(kernels.prefill, layout.platform))
    return model


class _Pools:
    """Works out the pools of one device."""

    def __init__(self, model: Decoder, layout: ModelLayout, answering: Answering) -> None:
        self._model, self._answering, self._kinds = model, answering, pool_kinds(model.architecture)
        self._page_bytes = {
            name: kind.page_bytes(model, layout.mesh.shape[TENSOR]) for name, kind in self._kinds.items()
        }
        self._share = math.ceil(answering.prompts * answering.sampling.n / count_request_devices(layout.mesh))

    def size(self, pools: Mapping[str, PoolShape]) -> int:
        return sum(shape.pages * self._page_bytes[name] for name, shape in pools.items())

    def capacity_within(self, room: float, fills: bool) -> tuple[Capacity, int]:
        """Returns the largest capacity that fits, or else the smallest, and the bytes that its logits take."""
        answering, limit = self._answering, self._answering.sampling.max_tokens

        def logits(slots: int) -> int:
            return 3 * 4 * slots * self._model.architecture.vocab_size

        def sized(slots: int, tokens: int) -> Capacity:
            return self._capacity(slots, min(tokens, answering.prompt_tokens), tokens if fills else min(tokens, limit))

        def is_too_large(slots: int, tokens: int) -> bool:
            return self.size(sized(slots, tokens).pools) + logits(slots) > room

        most = min(self._share, answering.slots or self._model.platform.most_slots)
        slots = 1 + bisect.bisect_left(range(2, most + 1), True, key=lambda n: is_too_large(n, _TOKENS_A_SLOT))
        lengths = range(_TOKENS_A_SLOT + 1, 1 + (_MOST_TOKENS if fills else max(limit, answering.prompt_tokens)))
        tokens = _TOKENS_A_SLOT + bisect.bisect_left(lengths, True, key=lambda n: is_too_large(slots, n))
        return sized(slots, tokens), logits(slots)

    def _capacity(self, slots: int, prompt: int, answer: int) -> Capacity:
        """Every slot has pages for a prompt and an answer of these lengths, and one text for the greatest."""
        answering, platform = self._answering, self._model.platform
        # The rest of a group that has begun holds its pages too.
        residents = min(slots + min(answering.sampling.n, slots) - 1, max(slots, self._share))
        is_recurrent = not all(kind.mixer.remembers for kind in self._kinds.values())
        widths = _widths(residents if is_recurrent else slots, platform)
        widths += [_FEWEST_ROWS] * (widths[-1] < _FEWEST_ROWS and not is_recurrent)  # Given tokens take a row each.
        if platform.is_batch_invariant:  # Each width rounds in its own way, and so do rows that fill no whole vector.
            widths = [widths[-1] + -widths[-1] % _VECTOR_ROWS]
            residents = widths[0] if is_recurrent else residents
        longest = answering.prompt_tokens + answering.sampling.max_tokens
        switch = self._model.architecture.rope.long_from
        longest_read = min(longest, max(answering.prompt_tokens, _LONGEST_READ, (switch or 0) + 1))
        capacity = Capacity(
            slots, tuple(widths), {}, longest, longest_read, switch or math.inf, platform.is_batch_invariant
        )
        pools = {}
        for name, kind in self._kinds.items():
            shape = PoolShape(residents, platform.page_tokens, kind.mixer.remembers)
            prompts = min(answering.prompts, residents) * shape.most_pages(prompt, 0)
            pages = prompts + residents * shape.most_pages(answer + shape.page_tokens, BURST)
            least = shape.most_pages(longest, capacity.stride)
            pools[name] = shape if shape.is_state else shape._replace(pages=least if slots == 1 else max(least, pages))
        return dataclasses.replace(capacity, pools=pools)


def _widths(most: int, platform: Platform) -> list[int]:
    step, widths = platform.answer_block, [most]
    while (narrower := step * math.floor(widths[0] * platform.answers_kept / step)) > 0:
        widths.insert(0, narrower)
    return widths


def _size(types: object) -> int:
    return sum(map(shard_bytes, jax.tree.leaves(types)))
