"""The sampling engine on tiny models, and plain passes over the same texts to compare it with."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from models.sampling.drawing import random_keys
from models.sampling.engine import Engine
from models.sampling.scheduler import Request
from models.sampling.settings import Sampling
from models.token_layout import TokenLayout
from sharding.mesh import AXES
from tests.support.models import load_folder
from tests.support.steps import layout_of
from trainers.inference.model import InferenceModel
from trainers.step.engine_sizing import fit_engine
from trainers.step.kernel_choice import SamplingKernels
from trainers.step.layout import ModelLayout
from trainers.step.policy import Answering

PLAIN = SamplingKernels()
LONGEST = 128


def generate(model, params, prompts, stop_ids, sampling):
    mesh = Mesh(np.reshape(jax.devices()[:1], [1] * len(AXES)), AXES)
    shardings = dict.fromkeys(params, NamedSharding(mesh, PartitionSpec()))
    settings = {"platform": model.platform, "compute_dtype": np.dtype(model.dtype)}
    layout = ModelLayout(architecture=model.architecture, mesh=mesh, shardings=shardings, **settings)
    return InferenceModel(layout, lambda: placed(layout, params), stop_ids).answers(prompts, sampling)


def placed(layout, params):
    def place(array, to):
        return jax.make_array_from_callback(to.shape, to.sharding, np.asarray(array).astype(to.dtype).__getitem__)

    return {path: place(params[path], each) for path, each in layout.compute_params.items()}


def requests_for(prompts, sampling, **options):
    answers = [prompt for prompt in prompts for _ in range(sampling.n)]
    keys = random_keys([number] for number in range(len(answers)))
    return [Request(list(each), key, sampling.max_tokens, **options) for each, key in zip(answers, keys, strict=True)]


def engine_for(
    layout, params, stop_ids, sampling, prompts=4, slots=None, kernels=PLAIN, is_tight=False, is_timed=False, **capacity
):
    """Its pages are small, so that short texts have many. Tight pools have just the room for one longest text."""
    if kernels == PLAIN:
        layout = dataclasses.replace(layout, platform=dataclasses.replace(layout.platform, page_tokens=8))
    answering = Answering(prompts, LONGEST - sampling.max_tokens, sampling, slots, depends_on_time=is_timed)
    spec = fit_engine(layout, stop_ids, answering, 10**9, kernels).spec
    pools = {
        name: each._replace(pages=each.most_pages(LONGEST, spec.capacity.stride))
        if is_tight and each.remembers
        else each
        for name, each in spec.capacity.pools.items()
    }
    # Each width would be compiled, and a narrow one is tested well enough by the first.
    capacity = {"pools": pools, "widths": tuple(sorted({spec.capacity.widths[0], spec.capacity.widths[-1]}))} | capacity
    spec = dataclasses.replace(spec, capacity=dataclasses.replace(spec.capacity, **capacity))
    return Engine(spec, placed(layout, params))


def answered(engine, requests):
    for _ in engine.run(requests):
        pass
    return requests


def plain_log_probs(model, params, requests, temperature=1.0):
    """For each request's turn, `[its tokens, vocabulary]`, from passes over whole texts without a cache."""
    switch, forward = model.architecture.rope.long_from, jax.jit(model)

    def up_to(length):  # The padding is a segment of its own, so that LongRoPE sees the text's true length.
        texts = [each.text[:-1][:length] for each in requests]
        tokens = np.array([np.pad(text, (0, LONGEST - len(text))) for text in texts])
        layout = TokenLayout.unpacked(*tokens.shape)
        layout = layout._replace(segments=np.int32(layout.positions < np.array(list(map(len, texts)))[:, None]))
        return np.array(jax.nn.log_softmax(forward(params, tokens, layout) / temperature))

    whole = up_to(LONGEST)
    if switch:  # What was drawn before the switch came from a short text.
        whole[:, :switch] = up_to(switch)[:, :switch]
    return [row[: len(each.text) - 1][-len(each.tokens) :] for row, each in zip(whole, requests, strict=True)]


def assert_has_plain_log_probs(model, params, requests, atol=1e-3):
    for request, whole in zip(requests, plain_log_probs(model, params, requests), strict=True):
        np.testing.assert_allclose(request.log_probs, whole[np.arange(len(whole)), request.tokens], atol=atol)


def assert_samples_with(kernels, folder, platform, *overrides, devices=1, atol=0.2):
    """In bfloat16, as the fused kernels need, and across the end of a page."""
    model, params = load_folder(folder)
    layout = layout_of(
        model.architecture, "model.compute_dtype=bfloat16", *overrides, devices=devices, platform=platform
    )
    settings, prompts = Sampling(4, 1.0, n=2), [list(range(63)), [7, 8]]
    engine = engine_for(layout, params, [], settings, prompts=2, kernels=kernels, widths=(4,))
    assert_has_plain_log_probs(model, params, answered(engine, requests_for(prompts, settings)), atol)
