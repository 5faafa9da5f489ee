import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.stats import chisquare

import tools.generate
from configs.loading import load_config
from horizonlm import Sampler, UserError, open_model
from models.generation import Sampling, generate
from models.sampling.drawing import draw, random_keys
from models.sampling.generator import Wave
from sharding.mesh import make_mesh
from sharding.platforms import PLATFORMS
from tests.support import peer, tiny
from tests.support.models import load_folder
from tests.support.runs import call
from trainers.step.layout import ModelLayout
from trainers.step.planning import DoesNotFit
from trainers.step.policy import Answering, fit_generator, make_generator

PROMPTS = [[5, 17, 200, 3], list(range(40)), [9], list(range(100, 111))]
STOPS = list(range(20, 32))
KEYS = random_keys((number,) for number in range(4 * len(PROMPTS)))


def on_mesh(folder, *overrides, devices=1, platform=None):
    config = load_config(
        ["name=sft", "initialization=x", "data.dataset.path=x", "model.compute_dtype=float32", *overrides]
    )
    model, params = load_folder(folder)
    mesh, own = make_mesh(config.mesh, jax.devices()[:devices]), platform and PLATFORMS[platform].on(jax.devices()[0])
    layout = ModelLayout.from_config(config, model.architecture, mesh, platform=own)
    return layout, {
        path: jax.device_put(params[path].astype(each.dtype), each.sharding) for path, each in layout.params.items()
    }


def sample(layout, params, sampling, **changes):
    generator = dataclasses.replace(make_generator(layout, STOPS, sampling, 10**9), **changes)
    return generator.sample(params, PROMPTS, KEYS)


def whole_log_probs(folder, answers, temperature):
    """For each answer, `[its tokens, vocabulary]`, from plain sequences without a cache."""
    model, params = load_folder(folder)
    rows = [[*PROMPTS[index // 4], *answer.tokens] for index, answer in enumerate(answers)]
    logits = jax.jit(model)(params, jnp.array([row + [0] * (96 - len(row)) for row in rows]))
    log_probs = np.asarray(jax.nn.log_softmax(logits / temperature))
    return [
        each[len(row) - len(a.tokens) - 1 : len(row) - 1] for each, row, a in zip(log_probs, rows, answers, strict=True)
    ]


@pytest.fixture(scope="module")
def plain_answers(tiny_model):
    return sample(*on_mesh(tiny_model), Sampling(40, 0.7))


@pytest.mark.long_except("qwen3-0.8")
@pytest.mark.parametrize(("variant", "top_p"), [("mistral", 1.0), ("qwen3", 0.8)])
def test_log_probabilities_are_the_whole_distributions_at_the_temperature(variant, top_p, tmp_path):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS[variant])
    answers = sample(*on_mesh(folder, platform="tpu"), Sampling(40, 0.7, top_p))
    for answer, whole in zip(answers, whole_log_probs(folder, answers, 0.7), strict=True):
        np.testing.assert_allclose(answer.log_probs, whole[np.arange(len(whole)), answer.tokens], atol=1e-4)
        np.testing.assert_allclose(answer.entropies, -(np.exp(whole) * whole).sum(axis=-1), atol=1e-4)
        assert (np.where(whole > answer.log_probs[:, None] + 1e-3, np.exp(whole), 0).sum(axis=-1) < top_p).all()


def test_an_answer_ends_at_its_first_stop_token_or_at_the_limit(plain_answers):
    lengths = [len(answer.tokens) for answer in plain_answers]
    assert min(lengths) < 8
    assert max(lengths) == 40
    for answer in plain_answers:
        assert not np.isin(answer.tokens[:-1], STOPS).any()
        assert answer.tokens[-1] in STOPS or len(answer.tokens) == 40


@pytest.mark.parametrize(
    ("overrides", "devices", "platform", "changes"),
    [
        ([], 1, "gpu", {"largest_wave": Wave(3, 40, 2)}),
        (["mesh={sequence_axis_size:2,tensor_axis_size:2}"], 8, "tpu", {}),
        ([], 8, "tpu", {"copies_weights": False}),
    ],
)
def test_answers_depend_on_no_mesh_platform_or_wave(overrides, devices, platform, changes, tiny_model, plain_answers):
    answers = sample(*on_mesh(tiny_model, *overrides, devices=devices, platform=platform), Sampling(40, 0.7), **changes)
    for found, expected in zip(answers, plain_answers, strict=True):
        np.testing.assert_array_equal(found.tokens, expected.tokens)
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)


def test_in_bfloat16_log_probabilities_are_close(tiny_model):
    answers = sample(*on_mesh(tiny_model, "model.compute_dtype=bfloat16"), Sampling(3, 1.0))
    for answer, whole in zip(answers, whole_log_probs(tiny_model, answers, 1.0), strict=True):
        np.testing.assert_allclose(answer.log_probs, whole[np.arange(len(whole)), answer.tokens], atol=0.2)


def test_prompts_are_computed_once_and_finished_answers_leave_the_batch(tiny_model, plain_answers, monkeypatch):
    layout, params = on_mesh(tiny_model)
    generator, rows, steps = make_generator(layout, STOPS, Sampling(40, 0.7), 10**9), [], []
    prefill, decode = generator.programs.prefill, generator.programs.decode

    def counted_prefill(weights, row):
        rows.append(len(row.tokens))
        return prefill(weights, row)

    def counted_decode(*arguments):
        result = decode(*arguments)
        assert arguments[3]["self_attn"].keys.is_deleted()  # the cache is updated in place
        steps.extend([len(arguments[4].newest)] * int(result[2]))
        return result

    monkeypatch.setitem(vars(generator.programs), "prefill", counted_prefill)
    monkeypatch.setitem(vars(generator.programs), "decode", counted_decode)
    generator.sample(params, PROMPTS, KEYS)
    assert rows == [64]  # for 56 tokens
    live = [sum(len(answer.tokens) > length for answer in plain_answers) for length in range(1, 40)]
    assert steps == [count + -count % 4 for count in live]


def test_another_seed_compiles_nothing(tiny_model):
    model, params = load_folder(tiny_model)
    first = generate(model, params, PROMPTS, [], Sampling(4, 1.0, seed=1))
    with jax.no_tracing():
        assert generate(model, params, PROMPTS, [], Sampling(4, 1.0, seed=2)) != first


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.3, 0.7)])
def test_frequencies_follow_the_probabilities_across_blocks_of_the_vocabulary(temperature, top_p):
    logits, draws = np.random.default_rng(0).normal(0, 0.7, 600).astype("f"), 10_000
    shares = np.exp(logits.astype("d") / temperature) / np.exp(logits.astype("d") / temperature).sum()
    order = np.argsort(-shares)
    shares[order[np.cumsum(shares[order]) - shares[order] >= top_p]] = 0
    one_step = jax.jit(lambda keys, step: draw(jnp.tile(logits, (draws, 1)), keys, step, temperature, top_p).tokens)
    keys = random_keys((7, number) for number in range(draws))
    by_step = np.array([one_step(keys, step) for step in range(4)])
    counts = np.bincount(by_step.ravel(), minlength=600)
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], by_step.size * shares[shares > 0] / shares.sum()).pvalue > 0.01
    assert (by_step[0] == by_step[1]).mean() < 2 * ((shares / shares.sum()) ** 2).sum()


def test_the_wave_shrinks_to_the_memory_that_is_left(tiny_model):
    layout, _ = on_mesh(tiny_model)
    answering, resident = Answering(8, 4, 64, Sampling(64, 1.0)), sum(layout.bytes_per_device().values())
    a_token = 2 * 3 * 2 * 16 * 4  # keys and values, layers, heads, features, bytes

    def fit(free):
        generator, size = fit_generator(layout, STOPS, answering, resident + free, compiles=False)
        assert size <= free
        return generator.largest_wave, size

    assert fit(10**9) == (Wave(8, 64, 4), a_token * 64 * (8 + 1.5 * 32))
    assert fit(a_token * 64 * 15)[0] == Wave(2, 64, 4)
    assert fit(a_token * 64 * 4)[0] == Wave(1, 64, 2)
    with pytest.raises(DoesNotFit, match="Sampling does not fit"):
        fit(a_token * 64)


@pytest.mark.long_except("qwen3")
@pytest.mark.peer
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_greedy_tokens_are_those_of_transformers(variant, tmp_path):
    import torch

    folder = tiny.write_model(tmp_path, **tiny.VARIANTS[variant] | {"tie_word_embeddings": False})
    theirs, settings = peer.load(folder), {"do_sample": False, "max_new_tokens": 30, "eos_token_id": STOPS[:4]}
    expected = [
        theirs.generate(ids := torch.tensor([each]), attention_mask=torch.ones_like(ids), **settings)[
            0, len(each) :
        ].tolist()
        for each in PROMPTS
    ]
    assert generate(*load_folder(folder), PROMPTS, STOPS[:4], Sampling(30)) == expected


def test_weights_that_are_not_finite_give_no_answer(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "broken") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_file(tensors, file, {"format": "pt"})
    sampler = Sampler(open_model(str(file.parent)))
    for sampling in (Sampling(4), Sampling(4, 1.0, 0.9)):
        with pytest.raises(UserError, match="not finite"):
            sampler.answer("red", sampling)
    with pytest.raises(UserError, match="not finite"):
        sampler.inference_model().answers([[1, 2]], Sampling(4))
    assert call(tools.generate.main, [file.parent, "red", "--max-tokens", 4]).failed_with("not finite").out == ""


def test_an_answer_ends_at_the_models_last_position_and_a_longer_prompt_is_refused(tiny_model, tmp_path):
    short = Sampler(open_model(str(tiny.write_model(tmp_path / "short", max_position_embeddings=12))), raw=True)
    prompts = [list(range(10)), list(range(50, 58))]
    whole = generate(*load_folder(tiny_model), prompts, [], Sampling(6))
    expected = [whole[0][:3], whole[1][:5]]  # the last token is not read
    assert generate(short.model, short.params, prompts, [], Sampling(6)) == expected
    assert short.inference_model().answers(prompts, Sampling(6)) == expected
    with pytest.raises(UserError, match="13 tokens, and the model reads 12"):
        short.answer("a" * 13)
    for sampling in (Sampling(0), Sampling(4, -1.0), Sampling(4, 1.0, 0.0)):
        with pytest.raises(UserError, match="needs max_tokens"):
            short.answer("a", sampling)
