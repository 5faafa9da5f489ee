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


if __name__ == "__main__":
    address, host, parent, *names = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(host), cluster_detection_method="deactivate")
    for each in names:
        assert_is_sampled_exactly(each, Path(parent, each), devices=2)
