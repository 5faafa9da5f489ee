"""The scheduler, with a stand-in for the devices that keeps in each page what a model would have stored there."""

import math
import random

import numpy as np
import pytest

from configs.loading import load_config
from models.architecture import resolve_architecture
from models.sampling.pages import PoolShape
from models.sampling.scheduler import BURST, Capacity, Request, Sampled, Scheduler
from models.sampling.settings import Sampling
from models.sampling.simulation import simulate
from sharding.platforms import GPU
from tests.support.gpu import SHAPE_8B, with_shape
from tests.support.steps import layout_of
from trainers.step.engine_sizing import fit_engine
from trainers.step.policy import Answering

STOP, LONGEST = 0, 160


def next_token(text, key):
    return hash((*text, key)) % 23


class Devices:
    """A token is stored as all the text up to it, so a page of another text or an older one is found out."""

    def __init__(self, capacity):
        self.capacity, self.memory = capacity, {}

    def places(self, device, holdings, name, positions):
        shape, (first, pages) = self.capacity.pools[name], holdings[name]
        assert len(pages) <= shape.most_pages(LONGEST, self.capacity.stride)
        assert all(0 <= page < shape.pages for page in pages)
        if shape.is_state:
            return [(device, name, pages[0], 0)]
        assert not positions or positions[0] // shape.page_tokens >= first
        return [(device, name, pages[at // shape.page_tokens - first], at % shape.page_tokens) for at in positions]

    def entry(self, text, position, length):
        return tuple(text[: position + 1]), length > self.capacity.rope_switch

    def prepare(self, device, work):
        for tokens, holdings, _ in work.readings:
            for name, shape in self.capacity.pools.items():
                kept = range(holdings[name].first * shape.page_tokens, len(tokens) - 1)
                kept = [len(tokens) - 2] if shape.is_state else kept
                for place, at in zip(self.places(device, holdings, name, kept), kept, strict=True):
                    self.memory[place] = self.entry(tokens, at, len(tokens))
        for name, pairs in work.copies.items():
            for source, target in pairs:
                for at in range(self.capacity.pools[name].page_tokens):
                    self.memory[device, name, target, at] = self.memory.get((device, name, source, at))

    def step(self, device, rows):
        """`rows` has each live row's request, text and position. All are stored before any is read."""
        for name, shape in self.capacity.pools.items():
            for index, (request, text, position) in rows.items():
                (place,) = self.places(device, request.holdings, name, [position])
                if shape.is_state:
                    assert place[2] == index
                    assert self.memory[place] == self.entry(text, position - 1, len(text))
                self.memory[place] = self.entry(text, position, len(text))
            for request, text, position in () if shape.is_state else rows.values():
                seen = range(int(max(0, position + 1 - shape.remembers)), position + 1)
                found = [self.memory[place] for place in self.places(device, request.holdings, name, seen)]
                assert found == [self.entry(text, at, len(text)) for at in seen]

    def run(self, burst):
        drawn = {}
        for device, work in enumerate(burst.work):
            self.prepare(device, work)
            assert max(work.rows, default=0) < burst.width
            assert len({row.request for row in work.rows.values()}) <= self.capacity.slots
            drawn |= {(device, index): [] for index in work.rows}
        for step in range(burst.steps):
            live = [
                {
                    index: (row.request, row.request.text + drawn[device, index], row.position + step)
                    for index, row in work.rows.items()
                    if step < row.steps and STOP not in drawn[device, index]
                }
                for device, work in enumerate(burst.work)
            ]
            if step and (sum(map(len, live)) < burst.least_in_all or max(map(len, live)) < burst.least_on_one):
                break
            for device, rows in enumerate(live):
                self.step(device, rows)
                for index, (request, text, position) in rows.items():
                    drawn[device, index].append(next_token(text[: position + 1], request.key))
        return lambda *row: Sampled(drawn[row], [0.0] * len(drawn[row]), [0.0] * len(drawn[row]))


def random_capacity(chance):
    slots, page = chance.choice([1, 2, 5, 8]), chance.choice([1, 4, 16])
    kinds = chance.choice([[math.inf], [7], [math.inf, 20], [math.inf, 0], [0], [math.inf, 1, 0]])
    width = slots + chance.randrange(4) if 0 in kinds else chance.choice([slots, 40])
    switch = chance.choice([math.inf, math.inf, 30])
    longest_read = LONGEST if switch < math.inf else chance.choice([LONGEST, 10])
    pools = {}
    for remembers in kinds:
        shape = PoolShape(width, page, remembers)
        least = shape.most_pages(LONGEST, max(BURST, width))
        pools[str(remembers)] = shape._replace(pages=int(least * chance.choice([1, 1, 1.5, 4]))) if remembers else shape
    return Capacity(slots, tuple(sorted({1, (width + 1) // 2, width})), pools, LONGEST, longest_read, switch)


def alone(request):
    """The turn that a request would have by itself."""
    tokens = []
    while (
        len(tokens) < request.max_tokens and STOP not in tokens and not (request.is_whole and request.is_whole(tokens))
    ):
        tokens.append(next_token(request.text + tokens, request.key))
    return tokens


@pytest.mark.parametrize("seed", range(30))
def test_in_pools_that_are_too_small_no_page_leaks_no_request_starves_and_no_answer_changes(seed):
    chance = random.Random(seed)
    capacity = random_capacity(chance)
    scheduler, devices = Scheduler(capacity, chance.choice([1, 1, 3]), [STOP]), Devices(capacity)
    expected, paused, groups = {}, [], 10

    def submit_group():
        prompt = [chance.randrange(1, 23) for _ in range(chance.choice([1, 4, 16, 33, 60]))]
        options = {"is_whole": chance.choice([None, lambda tokens: 7 in tokens]), "pauses": chance.random() < 0.5}
        size = chance.choice([1, 4, 9])
        requests = [Request(list(prompt), len(expected) + n, chance.randint(1, 70), **options) for n in range(size)]
        expected.update({each: alone(each) for each in requests})
        scheduler.submit(requests)

    while scheduler.has_work or paused or groups:
        if groups and chance.random() < 0.3:
            groups -= 1
            submit_group()
        if paused and chance.random() < 0.5:
            request = paused.pop(chance.randrange(len(paused)))
            if (room := LONGEST - len(request.text)) > 50:
                scheduler.resume(request, [5] * chance.choice([0, 1, 3, 45]), chance.randint(1, room - 45))
                expected[request] = alone(request)
            else:
                scheduler.close(request)
        if not scheduler.has_work:
            continue
        residents = [device.unfinished[0] for device in scheduler.devices if device.unfinished]
        burst = scheduler.plan()
        running = {row.request for work in burst.work for row in work.rows.values()}
        assert running
        assert not residents or min(each.number for each in running) <= min(each.number for each in residents)
        for request in scheduler.record(burst, devices.run(burst)):
            if request.has_ended:
                assert request.tokens == expected[request]
                paused += [request] * request.pauses
        for device in scheduler.devices:
            for name, pool in device.pools.items():
                assert sorted(pool.users.elements()) == sorted(
                    page for each in device.residents for page in each.holdings[name].pages
                )
    assert all(each.has_ended and each.tokens == tokens for each, tokens in expected.items())
    assert all(pool.free == pool.shape.pages for device in scheduler.devices for pool in device.pools.values())


def roomy(slots, remembers=math.inf, page=16):
    return Capacity(slots, (slots,), {"pool": PoolShape(10**6, page, remembers)}, 10**4, 10**4)


@pytest.mark.parametrize(("devices", "median"), [(1, 12), (1, 400), (4, 60)])
def test_while_answers_wait_four_slots_in_five_are_live(devices, median):
    slots = 32
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(median), 0.8, 8 * slots * devices)).astype(int)
    scheduler = Scheduler(roomy(slots), devices, [STOP])
    scheduler.submit(Request([1 + n // 8] * 50, None, 9000) for n in range(len(lengths)))
    for _ in simulate(scheduler, lambda request: lengths[request.number]):
        if scheduler.waiting:
            steps, live = scheduler.counts.steps, scheduler.counts.live_steps
    assert live >= 0.8 * steps * slots * devices > 0
    assert scheduler.counts.live_steps == lengths.sum()
    assert scheduler.counts.prefilled_tokens == 50 * len(lengths) // 8  # Each group's prompt is read once.


def test_a_group_shares_its_prompts_pages_and_a_window_frees_its_old_ones():
    def most_pages(remembers):
        scheduler = Scheduler(roomy(8, remembers), 1, [STOP])
        scheduler.submit(Request([1] * 1601, None, 800) for _ in range(8))
        return max(len(scheduler.devices[0].pools["pool"].users) for _ in simulate(scheduler, lambda _: 800))

    assert most_pages(math.inf) == (1600 + 8 * 800) // 16
    assert most_pages(64) == 8 * (64 + BURST) // 16


def test_at_8k_an_h100_takes_little_more_steps_for_llama_8b_than_the_longest_answer_has_tokens():
    random = np.random.default_rng(0)
    spread = np.exp(random.normal(0, 0.5, (32, 1)) + random.normal(0, 0.4, (32, 8)))
    lengths = np.minimum(8192, 2400 * spread).astype(int).ravel()
    keys = *with_shape("sft", SHAPE_8B)[1:], "model.lora.rank=16", "model.compute_dtype=bfloat16"
    config = load_config(["name=sft", "initialization=x", "data.dataset.path=x", *keys])
    architecture = resolve_architecture(config.model).with_adapters(config.model.lora)
    layout = layout_of(architecture, *keys, devices=1, platform=GPU)
    engine = fit_engine(layout, [STOP], Answering(32, 512, Sampling(8192, 1.0, n=8)), 72.6e9, compiles=False)
    scheduler = Scheduler(engine.spec.capacity, 1, [STOP])
    scheduler.submit(Request([1 + n // 8] * 200, None, 8192) for n in range(256))
    steps = sum(simulate(scheduler, lambda request: lengths[request.number]))
    assert lengths.max() == 8192 <= steps <= 1.3 * 8192
    assert scheduler.counts.prefilled_tokens < 0.1 * lengths.sum()
