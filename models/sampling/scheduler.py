"""The sampler's scheduler: which answers run on which device and in which pages. It is plain Python.

Older requests come first. So the oldest always gets its pages, if need be from younger ones, which are read again
later. No decision depends on time, so hosts that make the same calls take the same ones, and so does a resumed run.
"""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from horizonlm_base.pictures import Picture
from models.sampling.pages import Holding, Pool, PoolShape

BURST = 32
"""The most decoding steps between two decisions."""
_REFILL_SHARE = 1 / 8  # While requests wait, a burst ends once this share of its answers has.
_GROWTH, _LOOK_AHEAD = 1.25, 256
"""A request starts only if there is room for all texts on its device to grow by this factor and this many tokens."""


@dataclass(frozen=True)
class Capacity:
    """What one device holds."""

    slots: int
    """The most answers that decode at once."""
    widths: tuple[int, ...]
    """The sizes of batch that are compiled, in rising order."""
    pools: Mapping[str, PoolShape]
    longest: int
    """The most tokens in a text. Each pool has room for one such text."""
    longest_read: int
    """A prefill reads up to this many tokens of a text. The rest go through decoding steps, many at a time."""
    rope_switch: float = math.inf
    """LongRoPE gives all tokens of a longer text other frequencies, so it is read again. `longest_read` is above it."""
    rereads_by_steps: bool = False
    """Tokens after the prompt are read again by decoding steps, which round as they did the first time."""

    @property
    def state_pools(self) -> list[str]:
        return [name for name, shape in self.pools.items() if shape.is_state]

    @property
    def stride(self) -> int:
        """The most tokens that a text gains in one burst."""
        return max(BURST, self.widths[-1])


@dataclass(eq=False)
class Request:
    """One answer, of one turn or several."""

    text: list[int]
    """The prompt, and all tokens that were sampled or given since."""
    key: Any
    max_tokens: int
    """The limit of the current turn."""
    is_whole: Callable[[list[int]], bool] | None = None
    """This ends a turn at the first token that makes it true of the turn's tokens. It must then stay true."""
    pauses: bool = False
    """If true, it keeps its pages after each turn, until it is resumed or closed."""
    pictures: Sequence[Picture] = ()
    """These are the images in the prompt."""

    number: int = 0
    """Requests are numbered as they are submitted."""
    prompt_length: int = 0
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    """These two have an entry for each token of the current turn."""
    drawn: int = 0
    """The tokens that were sampled in all turns. With `key`, it gives the next one's random numbers."""
    has_ended: bool = False
    is_truncated: bool = False
    """Whether the turn was ended by its limit."""

    device: int | None = None
    holdings: dict[str, Holding] = field(default_factory=dict)
    cached: int = 0
    """This many of the text's first tokens are in its pages."""

    @property
    def tokens(self) -> list[int]:
        """The tokens of the current turn, with any stop token."""
        return self.text[len(self.text) - len(self.log_probs) :]

    def reads_as(self, other: "Request") -> bool:
        """The same tokens may stand for other images."""
        return self.text == other.text and tuple(self.pictures) == tuple(other.pictures)

    @property
    def room(self) -> int:
        return self.max_tokens - len(self.log_probs)


class Reading(NamedTuple):
    """A text to prefill. Its last token is not stored, since the first decoding step reads it."""

    tokens: list[int]
    holdings: dict[str, Holding]
    pictures: Sequence[Picture] = ()


class Row(NamedTuple):
    request: Request
    position: int
    steps: int

    @property
    def samples(self) -> bool:
        """Otherwise it only stores a token that was given."""
        return self.position == len(self.request.text) - 1


@dataclass
class Work:
    """What one device does in a burst, in this order."""

    readings: list[Reading] = field(default_factory=list)
    copies: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    """For each pool, the pages to copy from and to, one after the other."""
    rows: dict[int, Row] = field(default_factory=dict)


class Burst(NamedTuple):
    work: list[Work]
    width: int
    steps: int
    least_in_all: int
    least_on_one: int
    """It ends early once fewer rows are live on all devices together, or on the busiest one."""


class Sampled(NamedTuple):
    """What a row has drawn in a burst."""

    tokens: list[int]
    log_probs: list[float]
    entropies: list[float]


@dataclass
class Counts:
    steps: int = 0
    slot_steps: int = 0
    live_steps: int = 0
    """All devices' slots, and those of them that were live, each summed over the steps."""
    prefilled_tokens: int = 0


class _Device(NamedTuple):
    pools: dict[str, Pool]
    residents: list[Request]
    """The requests that hold pages here, the oldest first."""

    @property
    def unfinished(self) -> list[Request]:
        return [each for each in self.residents if not each.has_ended]


class Scheduler:
    def __init__(self, capacity: Capacity, devices: int, stop_ids: Collection[int] = ()) -> None:
        self.capacity, self.counts, self._stop_ids = capacity, Counts(), frozenset(stop_ids)
        pools = capacity.pools.items()
        self.devices = [_Device({name: Pool(shape) for name, shape in pools}, []) for _ in range(devices)]
        self.waiting: list[tuple[int, Request]] = []
        """A heap of the unfinished requests that hold no pages."""
        self._numbers = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(device.unfinished for device in self.devices)

    def submit(self, requests: Iterable[Request]) -> None:
        """Neighbours with the same text share its pages."""
        for request in requests:
            self._require_room(len(request.text), request.max_tokens)
            request.number, request.prompt_length = next(self._numbers), len(request.text)
            heapq.heappush(self.waiting, (request.number, request))

    def resume(self, request: Request, tokens: Sequence[int], max_tokens: int) -> None:
        """Appends tokens to a request whose turn has ended, and begins its next turn."""
        if not request.has_ended:
            raise ValueError("only a request whose turn has ended can be resumed")
        self._require_room(len(request.text) + len(tokens), max_tokens)
        if len(request.text) <= self.capacity.rope_switch < len(request.text) + len(tokens):
            self.close(request)
        request.text += tokens
        request.max_tokens, request.log_probs, request.entropies = max_tokens, [], []
        request.has_ended = request.is_truncated = False
        if request.device is None:
            heapq.heappush(self.waiting, (request.number, request))

    def close(self, request: Request) -> None:
        """Frees the pages of a request whose turn has ended."""
        if request.device is not None:
            device = self.devices[request.device]
            device.residents.remove(request)
            for name, holding in request.holdings.items():
                device.pools[name].release(holding.pages)
        request.device, request.holdings, request.cached = None, {}, 0

    def plan(self, most_steps: int = BURST) -> Burst:
        """Decides on the next burst. Its results must be recorded before anything else is called."""
        work = [Work() for _ in self.devices]
        self._admit(work)
        for device, own in zip(self.devices, work, strict=True):
            self._fill_rows(device, own)
        rows, widths = [row for own in work for row in own.rows.values()], self.capacity.widths
        narrower, width = [0, *widths][bisect.bisect_right(widths, max(max(own.rows, default=0) for own in work)) :][:2]
        is_wanted = self.waiting or sum(len(device.unfinished) for device in self.devices) > len(rows)
        return Burst(
            work,
            width,
            steps=min(most_steps, max(row.steps for row in rows)) if all(row.samples for row in rows) else 1,
            least_in_all=len(rows) + 1 - math.ceil(_REFILL_SHARE * len(rows)) if is_wanted else 1,
            least_on_one=narrower + 1 if max(len(own.rows) for own in work) > narrower else 1,
        )

    def record(self, burst: Burst, results: Callable[[int, int], Sampled]) -> list[Request]:
        """Takes the results by device and row, and returns the requests that have new tokens."""
        advanced, counts, steps = [], self.counts, 0
        for device, own in enumerate(burst.work):
            for index, row in own.rows.items():
                request, sampled = row.request, results(device, index)
                request.cached, steps = row.position + len(sampled.tokens), max(steps, len(sampled.tokens))
                counts.live_steps += len(sampled.tokens)
                if row.samples:
                    self._extend(request, sampled)
                    advanced.append(request)
        counts.steps += steps
        slots = (max(min(burst.width, self.capacity.slots), len(own.rows)) for own in burst.work)
        counts.slot_steps += steps * sum(slots)
        return advanced

    def _require_room(self, length: int, max_tokens: int) -> None:
        if not (length >= 1 and max_tokens >= 1 and length + max_tokens <= self.capacity.longest):
            raise ValueError(f"{length} and {max_tokens} more tokens do not suit an engine for {self.capacity.longest}")

    def _extend(self, request: Request, sampled: Sampled) -> None:
        count, was_short = len(sampled.tokens), len(request.text) <= self.capacity.rope_switch
        has_stopped = sampled.tokens[-1] in self._stop_ids
        if (is_whole := request.is_whole) and is_whole((earlier := request.tokens) + sampled.tokens):
            ends = range(1, count)
            count = 1 + bisect.bisect_left(ends, True, key=lambda end: is_whole(earlier + sampled.tokens[:end]))
            has_stopped = True
        request.text += sampled.tokens[:count]
        request.log_probs += sampled.log_probs[:count]
        request.entropies += sampled.entropies[:count]
        request.drawn, request.cached = request.drawn + count, len(request.text) - 1
        request.is_truncated = not has_stopped and not request.room
        request.has_ended = has_stopped or request.is_truncated
        # A state cannot forget the tokens that were drawn after the end.
        is_stale = count < len(sampled.tokens) and self.capacity.state_pools
        if is_stale or (was_short and len(request.text) > self.capacity.rope_switch):
            self._evict(request)
        elif request.has_ended and not request.pauses:
            self.close(request)

    def _evict(self, request: Request) -> None:
        self.close(request)
        if not request.has_ended:
            heapq.heappush(self.waiting, (request.number, request))

    def _admit(self, work: list[Work]) -> None:
        """Starts waiting requests in their order, each group on the device with the most free slots."""
        slots = self.capacity.slots
        busy = [(len(device.unfinished), index) for index, device in enumerate(self.devices)] if self.waiting else []
        heapq.heapify(busy)
        idle, promised = sum(max(0, slots - count) for count, _ in busy), dict[int, dict[str, int]]()
        while self.waiting and busy and busy[0][0] < slots:
            count, index = heapq.heappop(busy)
            device = self.devices[index]
            if index not in promised:
                growths = [self._growth(each, device) for each in device.unfinished]
                promised[index] = {name: sum(each[name] for each in growths) for name in device.pools}
            # Unless other devices would idle, a whole group gets its pages, so that its prompt is read only once.
            most = slots - count if len(self.waiting) <= idle else math.inf
            if started := self._start_group(index, work[index], promised[index], most):
                idle -= min(started, slots - count)
                heapq.heappush(busy, (count + started, index))

    def _start_group(self, index: int, work: Work, promised: dict[str, int], most: float) -> int:
        """Starts the oldest waiting request and those after it with the same text, as far as there is room."""
        device, group = self.devices[index], list[Request]()
        while self.waiting and len(group) < most and (not group or self.waiting[0][1].reads_as(group[0])):
            request = self.waiting[0][1]
            cached = self._prefill_length(request) - 1
            needed = {
                name: shape.pages_to_start(cached, self._projected(request), BURST, is_fork=bool(group))
                for name, shape in self.capacity.pools.items()
            }

            def fits(needed: dict[str, int] = needed) -> bool:
                return all(pool.free >= promised[name] + needed[name] for name, pool in device.pools.items())

            if not fits() and device.unfinished:
                break
            while not fits() and device.residents:  # They are all paused, and may stay so for long.
                self._evict(device.residents[-1])
            heapq.heappop(self.waiting)
            request.device, request.cached = index, cached
            bisect.insort(device.residents, request, key=lambda each: each.number)
            for name, pool in device.pools.items():
                free = pool.free
                if group:
                    request.holdings[name], copies = pool.fork(group[0].holdings[name], cached)
                    work.copies[name] += copies
                else:
                    request.holdings[name] = pool.cover(Holding(0, ()), cached, cached)
                promised[name] += max(0, needed[name] - (free - pool.free))
            if not group:
                work.readings.append(Reading(request.text[: cached + 1], dict(request.holdings), request.pictures))
                self.counts.prefilled_tokens += cached + 1
            group.append(request)
        return len(group)

    def _prefill_length(self, request: Request) -> int:
        capacity, length = self.capacity, len(request.text)
        if capacity.rereads_by_steps:
            length = int(max(request.prompt_length, capacity.rope_switch + 1 if length > capacity.rope_switch else 0))
        return min(length, capacity.longest_read)

    def _projected(self, request: Request) -> int:
        """Returns how many tokens the request may soon have in its pages."""
        return min(int(_GROWTH * len(request.text)) + _LOOK_AHEAD, len(request.text) + request.room - 1)

    def _growth(self, request: Request, device: _Device) -> dict[str, int]:
        length = self._projected(request)
        return {name: pool.growth(request.holdings[name], length, BURST) for name, pool in device.pools.items()}

    def _fill_rows(self, device: _Device, work: Work) -> None:
        """Tokens that were given take a row each, and up to half of the rows from the answers that decode."""
        capacity, rows, width = self.capacity, list[Row](), self.capacity.widths[-1]
        chosen = device.unfinished[: capacity.slots]
        at_once = 1 if capacity.state_pools else width  # A recurrent state takes its tokens one after the other.
        given = sum(min(len(each.text) - each.cached, at_once) - 1 for each in chosen)
        decoding = width - min(given, width // 2)
        for request in (each for each in chosen if each.device is not None):
            first, length = request.cached, len(request.text)
            if first < length - 1:
                own = [Row(request, at, 1) for at in range(first, length)[: min(at_once, width - len(rows))]]
            else:
                to_switch = capacity.rope_switch + 1 - length if length <= capacity.rope_switch else BURST
                own = [Row(request, first, int(min(BURST, request.room, to_switch)))] * (len(rows) < decoding)
            if own and self._cover(request, device, own[-1].position + own[-1].steps):
                rows += own
        work.rows = dict(enumerate(rows))
        for name in capacity.state_pools:
            self._compact(device, name, work)
            work.rows = {row.request.holdings[name].pages[0]: row for row in rows}

    def _cover(self, request: Request, device: _Device, length: int) -> bool:
        """Gives the request pages for `length` tokens, if younger or paused requests can make room."""
        for name, pool in device.pools.items():
            holding = request.holdings[name] = pool.trim(request.holdings[name], request.cached)
            while pool.free < pool.missing(holding, length):
                paused = [each for each in device.residents if each.has_ended]
                if not (victims := paused + [each for each in device.residents if each.number > request.number]):
                    return False
                self._evict(victims[-1])
            request.holdings[name] = pool.cover(holding, request.cached, length)
        return True

    def _compact(self, device: _Device, name: str, work: Work) -> None:
        """A row has the number of its state, so states move down into the gaps and the batch stays narrow."""
        pool = device.pools[name]
        for request in sorted(device.residents, key=lambda each: each.holdings[name].pages, reverse=True):
            if not pool.free or pool.lowest_free > (state := request.holdings[name].pages[0]):
                return
            request.holdings[name] = pool.cover(Holding(0, ()), 0, 0)
            pool.release([state])
            work.copies[name].append((state, request.holdings[name].pages[0]))
