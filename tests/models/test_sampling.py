import dataclasses
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.stats import chisquare

import tools.generate
from configs.schema.model import LoraConfig
from horizonlm import Sampler, Sampling, UserError, open_model
from models.decoder import Decoder
from models.sampling import engine as engine_module
from models.sampling.drawing import Filters, draw, random_keys
from models.sampling.preparation import Preparation
from models.weight_views import ExtendedWeights
from sharding.platforms import CPU, GPU, TPU
from tests.support import families, jobs, peer, sampled_families, tiny
from tests.support.buckets import free_port
from tests.support.models import load_folder
from tests.support.runs import call, on_devices
from tests.support.sampling import (
    answered,
    assert_has_plain_log_probs,
    assert_samples_with,
    engine_for,
    generate,
    placed,
    plain_log_probs,
    requests_for,
)
from tests.support.steps import layout_of
from trainers.step import engine_sizing
from trainers.step.engine_sizing import fit_engine
from trainers.step.kernel_choice import SamplingKernels
from trainers.step.planning import DoesNotFit
from trainers.step.policy import Answering

PROMPTS = [[5, 17, 200, 3], list(range(40)), [9], list(range(100, 111))]
STOPS = list(range(20, 32))
GROUPS = Sampling(40, 0.7, n=4)


def sample(folder, sampling, *overrides, devices=1, platform=CPU, order=slice(None), **options):
    model, params = load_folder(folder)
    layout = layout_of(model.architecture, *overrides, devices=devices, platform=platform)
    requests = requests_for(PROMPTS, sampling)
    answered(engine := engine_for(layout, params, STOPS, sampling, **options), requests[order])
    return requests, engine.scheduler.counts


@pytest.fixture(scope="module")
def plain_answers(tiny_model):
    return sample(tiny_model, GROUPS)[0]


def assert_same_answers(answers, expected):
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    for found, each in zip(answers, expected, strict=True):
        np.testing.assert_allclose(found.log_probs, each.log_probs, atol=1e-4)


def test_log_probabilities_are_the_whole_distributions_at_the_temperature(tmp_path):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS["mistral"])
    answers, _ = sample(folder, GROUPS._replace(top_p=0.8, top_k=30), platform=TPU)
    for answer, whole in zip(answers, plain_log_probs(*load_folder(folder), answers, 0.7), strict=True):
        np.testing.assert_allclose(answer.log_probs, whole[np.arange(len(whole)), answer.tokens], atol=1e-4)
        np.testing.assert_allclose(answer.entropies, -(np.exp(whole) * whole).sum(axis=-1), atol=1e-4)
        is_likelier = whole > np.array(answer.log_probs)[:, None] + 1e-3
        assert (np.where(is_likelier, np.exp(whole), 0).sum(axis=-1) < 0.8).all()
        assert is_likelier.sum(axis=-1).max() < 30


def test_an_answer_ends_at_its_first_stop_token_or_at_the_limit(plain_answers):
    lengths = [len(answer.tokens) for answer in plain_answers]
    assert min(lengths) < 8
    assert max(lengths) == 40
    for answer in plain_answers:
        assert not np.isin(answer.tokens[:-1], STOPS).any()
        assert answer.is_truncated == (answer.tokens[-1] not in STOPS)
        assert len(answer.tokens) == 40 or not answer.is_truncated


@pytest.mark.long_except("in another order, in parts", "on a mesh")
@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ([], {"slots": 3, "order": slice(None, None, -1), "longest_read": 16, "platform": GPU}),
        (["mesh={sequence_axis_size:2,tensor_axis_size:2}"], {"devices": 8, "platform": TPU}),
        ([], {"devices": 8, "slots": 1}),
    ],
    ids=["in another order, in parts", "on a mesh", "one slot each"],
)
def test_answers_depend_on_no_mesh_platform_slots_or_order(overrides, options, tiny_model, plain_answers):
    assert_same_answers(sample(tiny_model, GROUPS, *overrides, **options)[0], plain_answers)


def test_in_a_full_pool_answers_are_read_again_and_stay_the_same(tiny_model, plain_answers, monkeypatch):
    monkeypatch.setattr("models.sampling.scheduler._LOOK_AHEAD", 0)
    monkeypatch.setattr(engine_module, "_FIRST_POOL_BYTES", 1)  # It also grows from one page.
    monkeypatch.setattr(engine_module, "_POOL_GROWTH", 12)
    answers, counts = sample(tiny_model, GROUPS, is_tight=True, widths=(32,))
    assert counts.prefilled_tokens > 2 * sum(map(len, PROMPTS))
    assert_same_answers(answers, plain_answers)


def test_a_prompt_is_computed_once_and_a_paused_answer_goes_on_from_its_pages(tiny_model):
    model, params = load_folder(tiny_model)
    engine = engine_for(layout_of(model.architecture, devices=1), params, STOPS, GROUPS)
    first_pool = jax.tree.leaves(engine._cache)[0]
    requests, counts = answered(engine, requests_for(PROMPTS, GROUPS, pauses=True)), engine.scheduler.counts
    assert first_pool.is_deleted()  # It is updated in place.
    assert (counts.steps, counts.live_steps) == (40, sampled := sum(len(each.tokens) for each in requests))
    for request in requests:
        engine.scheduler.resume(request, list(range(50, 80)), 1)
    answered(engine, [])
    assert (counts.prefilled_tokens, counts.live_steps) == (sum(map(len, PROMPTS)), sampled + 16 * 31)
    assert counts.steps <= 40 + 16  # Given tokens fill all 32 rows.
    for answer, whole in zip(requests, plain_log_probs(model, params, requests, 0.7), strict=True):
        np.testing.assert_allclose(answer.log_probs, whole[0, answer.tokens], atol=1e-4)


@pytest.mark.slow
@pytest.mark.long_except("1-phi3", "8-qwen3_5_moe")
@pytest.mark.parametrize("name", sampled_families.NAMES)
@pytest.mark.parametrize("devices", [1, 8])
def test_every_family_is_sampled_exactly(name, devices, tmp_path):
    shape = load_folder(sampled_families.write_model(tmp_path, name))[0].architecture
    can_split = all(kind.mixer.kv_heads % 2 == 0 for kind in shape.layers)
    mesh = ["mesh.tensor_axis_size=2"] * can_split + ["mesh.expert_axis_size=2"] * bool(shape.experts)
    options = {"devices": devices, "platform": GPU if devices > 1 else CPU}  # unrolled, or in a scan
    sampled_families.assert_is_sampled_exactly(name, tmp_path, *mesh * (devices > 1), **options)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("part", range(3))
def test_every_family_is_sampled_exactly_by_two_hosts(part, tmp_path, monkeypatch):
    for name in (names := sampled_families.NAMES[part::3]):
        sampled_families.write_model(tmp_path / name, name)
    monkeypatch.setenv("XLA_FLAGS", on_devices(1)["XLA_FLAGS"])
    command = [sys.executable, "-m", sampled_families.__name__, f"127.0.0.1:{free_port()}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen([*command, str(host), str(tmp_path), *names], **options) for host in range(2)]
    try:
        for outcome in jobs.outcomes(hosts):
            outcome.succeeded()
    finally:
        for process in hosts:
            process.kill()


def test_in_bfloat16_log_probabilities_are_close(tiny_model):
    answers, _ = sample(tiny_model, Sampling(3, 1.0), "model.compute_dtype=bfloat16")
    assert_has_plain_log_probs(*load_folder(tiny_model), answers, atol=0.2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_merging_keeps_an_adapter_that_is_too_small_for_bfloat16s_spacing(dtype, tiny_model):
    architecture = load_folder(tiny_model)[0].architecture.with_adapters(LoraConfig(rank=2, alpha=4))
    layout = layout_of(architecture, f"model.compute_dtype={dtype}", "model.lora.rank=2", devices=2)
    params = dict(Decoder(architecture).initial_params(jax.random.key(0)))
    module = "layers/mlp/up_proj/"
    for name, value in {"kernel": 1.0, "lora_a": 2**-6, "lora_b": 2**-6}.items():
        params[module + name] = jnp.full_like(params[module + name], value)
    merging = Preparation(architecture, layout.compute_params, layout.compute_dtype).steps()[-1]
    merged = merging(placed(layout, params))
    assert module + "lora_a" not in merged
    assert np.mean(np.asarray(merged[module + "kernel"], float) - 1) == pytest.approx(2 * 2 * 2**-12, rel=0.1)


def test_another_seed_compiles_nothing(tiny_model):
    sampler = Sampler(open_model(str(tiny_model)))
    first = sampler.answer("red", Sampling(4, 1.0, seed=1))
    with jax.no_tracing():
        assert sampler.answer("red", Sampling(4, 1.0, seed=2)) != first


FILTERS = [
    Filters(1.0),
    Filters(0.6),
    Filters(1.3, top_p=0.7),
    Filters(1.0, 2),
    Filters(1.0, 90, 0.8),
    Filters(0.8, 300, 0.9, 0.2),
]


def filtered_shares(logits, temperature, top_k, top_p, min_p):
    shares, order = np.exp(logits.astype("d") / temperature), np.argsort(-logits)
    shares[order[top_k or len(order) :]] = 0
    shares[order[(np.cumsum(shares[order]) - shares[order]) / shares.sum() >= top_p]] = 0
    shares[shares < min_p * shares.max()] = 0
    return shares / shares.sum()


@pytest.mark.parametrize("filters", FILTERS)
def test_frequencies_follow_the_probabilities_across_blocks_of_the_vocabulary(filters):
    logits, draws = np.random.default_rng(0).normal(0, 0.7, 600).astype("f"), 10_000
    shares, keys = filtered_shares(logits, *filters), random_keys((7, number) for number in range(draws))
    one_step = jax.jit(lambda keys, steps: draw(jnp.tile(logits, (draws, 1)), keys, steps, filters).tokens)
    by_step = np.array([one_step(keys, np.full(draws, step)) for step in range(4)])
    counts = np.bincount(by_step.ravel(), minlength=600)
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], by_step.size * shares[shares > 0]).pvalue > 0.01
    assert (by_step[0] == by_step[1]).mean() < 1.5 * (shares**2).sum()


@pytest.mark.peer
def test_those_probabilities_are_filtered_as_by_transformers():
    import torch
    import transformers as hf

    logits = np.random.default_rng(0).normal(0, 0.7, 600).astype("f")
    for temperature, top_k, top_p, min_p in FILTERS:
        warpers = hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or 600), hf.TopPLogitsWarper(top_p)
        theirs = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(min_p)])(None, torch.tensor(logits)[None])
        np.testing.assert_allclose(
            filtered_shares(logits, temperature, top_k, top_p, min_p), theirs.softmax(-1)[0], atol=1e-6
        )


def test_the_pool_follows_the_memory_and_not_the_limit(tiny_model):
    layout = layout_of(load_folder(tiny_model)[0].architecture, devices=1)
    layout = dataclasses.replace(layout, platform=GPU)
    resident, a_token = sum(layout.bytes_per_device().values()), 2 * 3 * 2 * 16 * 4  # layers, heads, features, bytes

    def fit(free, limit, **options):
        answering = Answering(8, 64, Sampling(limit, 1.0, n=4), options.pop("slots", None))
        engine = fit_engine(layout, STOPS, answering, resident + free, compiles=False, **options)
        (pool,) = engine.spec.capacity.pools.values()
        assert pool.pages * pool.page_tokens * a_token < engine.size <= free
        return engine.spec.capacity.slots, pool.pages * pool.page_tokens

    slots, tokens = fit(10**8, 1024, is_for_rollouts=True)
    assert (slots, tokens) == fit(10**8, 32768, is_for_rollouts=True) == fit(10**8, 32768)
    assert (slots, tokens * a_token) == (32, pytest.approx(0.9e8, rel=0.03))
    assert fit(10**8, 1024) == (32, 8 * 64 + 32 * (1024 + 64))  # No answers could fill more.
    assert fit(10**8, 1024, is_for_rollouts=True, slots=5)[0] == 5
    assert 1 < fit(a_token * 4000, 1024)[0] < 12
    assert fit(a_token * 1200, 1024)[1] == 64 + 1024
    with pytest.raises(DoesNotFit, match="Sampling does not fit"):
        fit(a_token * 1000, 1024)


@pytest.mark.long_except("qwen3")
@pytest.mark.peer
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_greedy_tokens_are_those_of_transformers(variant, tmp_path):
    import torch

    folder = tiny.write_model(tmp_path, **tiny.VARIANTS[variant] | {"tie_word_embeddings": False})
    theirs, settings = peer.load(folder), {"do_sample": False, "max_new_tokens": 30, "eos_token_id": STOPS}
    expected = [
        theirs.generate(ids := torch.tensor([each]), attention_mask=torch.ones_like(ids), **settings)[
            0, len(each) :
        ].tolist()
        for each in PROMPTS
    ]
    for devices in (1, 8):
        assert [each.tokens for each in sample(folder, Sampling(30), devices=devices)[0]] == expected


def test_weights_that_are_not_finite_give_no_answer(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "broken") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_file(tensors, file, {"format": "pt"})
    sampler = Sampler(open_model(str(file.parent)))
    for sampling in (Sampling(4), Sampling(4, 1.0, 0.9, top_k=5)):
        with pytest.raises(UserError, match="not finite"):
            sampler.answer("red", sampling)
    assert call(tools.generate.main, [file.parent, "red", "--max-tokens", 4]).failed_with("not finite").out == ""


def test_an_answer_ends_at_the_models_last_position_and_a_longer_prompt_is_refused(tiny_model, tmp_path):
    short = Sampler(open_model(str(tiny.write_model(tmp_path / "short", max_position_embeddings=12))), raw=True)
    prompts = [list(range(10)), list(range(50, 58))]
    whole = generate(*load_folder(tiny_model), prompts, [], Sampling(6))
    assert short.model.answers(prompts, Sampling(6)) == [whole[0][:3], whole[1][:5]]  # The last token is not read.
    with pytest.raises(UserError, match="13 tokens, and the model reads 12"):
        short.answer("a" * 13)
    wrong = {"max_tokens": 0, "temperature": -1.0, "top_p": 0.0, "top_k": 1.5, "min_p": 2, "n": 0, "stop": ["a", ""]}
    for name, value in wrong.items():
        with pytest.raises(UserError, match=f"Sampling's {name} must be"):
            short.answer("a", Sampling(**{name: value}))


@pytest.mark.long_except("mosaic")
@pytest.mark.parametrize("kernel", ["mosaic", "megablox"])
def test_experts_decode_as_grouped_products(kernel, tmp_path):
    folder, platform = families.write_model(tmp_path, "mixtral"), GPU if kernel == "mosaic" else TPU
    keys = "mesh.expert_axis_size=2", "model.compute_dtype=float32"  # Rounding could choose another expert.
    assert_samples_with(SamplingKernels(experts=kernel), folder, platform, *keys, devices=2, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("step", range(4), ids=["as stored", "gathered", "dequantised", "merged"])
@pytest.mark.parametrize("kernel", ["loop", "mosaic"])
def test_every_preparation_of_a_quantised_mixture_with_adapters_gives_its_probabilities(
    step, kernel, tmp_path, monkeypatch
):
    stored = open_model(str(families.write_model(tmp_path, "qwen3_moe")))
    shape = dataclasses.replace(stored.architecture, quantization="int8").with_adapters(LoraConfig(rank=2))
    weights, random = ExtendedWeights(stored.weights(), shape, 0), np.random.default_rng(0)
    params = {path: weights.read(path, (slice(None),) * len(each.shape)) for path, each in weights.types.items()}
    params |= {
        path: random.normal(0, 0.02, each.shape).astype("f") for path, each in params.items() if "lora_b" in path
    }
    layout = layout_of(shape, "model.lora.rank=2", "model.quantize=int8", devices=2, platform=GPU)
    chosen = Preparation(shape, layout.compute_params, layout.compute_dtype).steps()[step]
    monkeypatch.setattr(engine_sizing, "_preparation", lambda *_: chosen)
    engine = engine_for(layout, params, [], settings := Sampling(4, 1.0), kernels=SamplingKernels(experts=kernel))
    assert_has_plain_log_probs(Decoder(shape), params, answered(engine, requests_for(PROMPTS, settings)))


@pytest.mark.long_except("mistral")
@pytest.mark.parametrize("name", sampled_families.NAMES)
def test_when_turns_are_resumed_changes_no_bit_of_a_batch_invariant_engines_answers(name, tmp_path):
    """Each text loses its pages at times, and is read again."""
    folder = sampled_families.write_model(tmp_path, name)
    assert sampled_families.assert_timing_changes_no_bit(folder, "model.compute_dtype=bfloat16") > 0
