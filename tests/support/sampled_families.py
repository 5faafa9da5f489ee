"""What every family's sampler must do on any devices. Run as a module, it is one of two hosts that do it together."""

import sys
from pathlib import Path

import jax
import numpy as np

from models.sampling.settings import Sampling
from sharding.platforms import CPU
from tests.support import families, sampling, steps, tiny
from tests.support.models import load_folder

NAMES = [*families.CONFIGS, *tiny.VARIANTS]
STOPS = range(0, 264, 20)


def write_model(folder, name):
    return (
        families.write_model(folder, name)
        if name in families.CONFIGS
        else tiny.write_model(folder, **tiny.VARIANTS[name])
    )


def assert_is_sampled_exactly(name, folder, *mesh, devices, platform=CPU):
    """Groups pass through few slots and a tight pool, pause, and go on with more tokens."""
    model, params = load_folder(folder)
    params = jax.device_get(params)
    layout = steps.layout_of(model.architecture, *mesh, devices=devices, platform=platform)
    settings = Sampling(36, 1.0, n=4)
    engine = sampling.engine_for(layout, params, STOPS, settings, slots=3, is_tight=True)
    requests = sampling.answered(engine, sampling.requests_for(families.PROMPTS, settings, pauses=True))
    assert min(len(each.tokens) for each in requests) < 10 < 30 < max(len(each.tokens) for each in requests)
    sampling.assert_has_plain_log_probs(model, params, requests)

    for number, request in enumerate(requests):
        engine.scheduler.resume(request, np.arange(3, 3 + number).tolist(), 6)
    sampling.answered(engine, [])
    sampling.assert_has_plain_log_probs(model, params, requests)

    if name in families.CONFIGS:
        greedy = Sampling(families.NEW_TOKENS)
        engine = sampling.engine_for(layout, params, [], greedy, prompts=3)
        answers = sampling.answered(engine, sampling.requests_for(families.PROMPTS, greedy))
        assert [each.tokens for each in answers] == families.stored(f"answers/{name}").tolist()


def assert_timing_changes_no_bit(folder, *overrides, devices=1, platform=CPU):
    """Turns are resumed at once in ample pools, and then at random moments, in few slots and a tight pool."""
    model, params = load_folder(folder)
    layout = steps.layout_of(
        model.architecture, "trainer.deterministic=true", *overrides, devices=devices, platform=platform
    )
    settings, chance = Sampling(24, 1.0, n=4), np.random.default_rng(0)

    def play(is_random):
        limits = {"is_tight": True, "slots": 12} if is_random else {"slots": 12}
        engine = sampling.engine_for(layout, jax.device_get(params), STOPS, settings, is_timed=True, **limits)
        requests, paused = sampling.requests_for(families.PROMPTS, settings, pauses=True), []
        turns = {request: [] for request in requests}
        engine.scheduler.submit(requests)
        while engine.scheduler.has_work or paused:
            advanced = engine.advance(chance.integers(1, 9) if is_random else 32) if engine.scheduler.has_work else []
            for request in (each for each in advanced if each.has_ended):
                turns[request].append((request.tokens, request.log_probs))
                paused += [request] * (len(turns[request]) < 3)
            for request in [each for each in paused if not is_random or chance.random() < 0.2]:
                paused.remove(request)
                engine.scheduler.resume(request, list(range(3, 4 + request.number % 5)), 12)
        return list(turns.values()), engine.scheduler.counts

    (turns, counts), (expected, unhurried) = play(True), play(False)
    assert counts.steps > unhurried.steps
    assert turns == expected
    return counts.prefilled_tokens - unhurried.prefilled_tokens


if __name__ == "__main__":
    address, host, parent, *names = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(host), cluster_detection_method="deactivate")
    for each in names:
        assert_is_sampled_exactly(each, Path(parent, each), devices=2)
