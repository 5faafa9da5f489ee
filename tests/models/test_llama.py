import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.attention.layout import TokenLayout
from models.decoder import Decoder
from models.generation import Sampling, choose_tokens, generate
from tests.support import peer, tiny
from tests.support.models import load_folder, our_logits


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_agree_with_transformers(variant, peer_values, tmp_path):
    folder = tiny.write_model(tmp_path, **tiny.VARIANTS[variant])
    found = our_logits(folder, positions=peer.positions_for(variant))
    np.testing.assert_allclose(found, peer_values[f"logits/{variant}"], rtol=0, atol=1e-4)


def test_those_logits_would_show_a_wrong_scaling_factor(tmp_path):
    wrong = our_logits(tiny.write_model(tmp_path, rope_scaling=tiny.llama3_scaling(8.0)))
    assert np.abs(wrong - np.load(peer.STORED)["logits/tied_llama3_32"])[1].max() > 0.1


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_fresh_parameters_have_the_declared_shapes(variant, tmp_path):
    model, _ = load_folder(tiny.write_model(tmp_path, **tiny.VARIANTS[variant]))
    fresh = jax.eval_shape(model.initial_params, jax.random.key(0))
    assert {path: array.shape for path, array in fresh.items()} == model.architecture.parameter_shapes()


@pytest.mark.parametrize("variant", ["untied_unscaled", "mistral"])
def test_cached_generation_equals_recomputing_the_prefix(variant, tmp_path):
    model, params = load_folder(tiny.write_model(tmp_path, **tiny.VARIANTS[variant] | {"tie_word_embeddings": False}))
    prompts = [[5, 17, 200, 3], list(range(40)), [9]]
    answers = generate(model, params, prompts, [], Sampling(12))
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    best = jax.jit(model)(params, jnp.array([row + [0] * (52 - len(row)) for row in rows])).argmax(axis=-1)
    assert answers == [best[n, len(prompt) - 1 :][:12].tolist() for n, prompt in enumerate(prompts)]
    stop = answers[0][2]
    expected = [answer[: [*answer, stop].index(stop) + 1] for answer in answers]
    assert generate(model, params, prompts, [stop], Sampling(12)) == expected


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.4, 0.2, 0.3]), (0.5, 1, np.array([1, 16, 4, 9]) / 30), (1, 0.6, [0, 4 / 7, 0, 3 / 7])],
)
def test_tokens_are_drawn_by_temperature_and_top_p(temperature, top_p, expected):
    logits = np.log(np.tile([0.1, 0.4, 0.2, 0.3], (20_000, 1)))
    drawn = choose_tokens(logits, Sampling(temperature=temperature, top_p=top_p), 0, 0)
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 20_000, expected, atol=0.012)


def test_two_branches_see_the_prompt_and_not_each_other(tiny_model):
    model, params = load_folder(tiny_model)
    prompt, first, second = [1, 2, 3], [4, 5], [6, 7, 8]
    fields = [0, 1, 2, 3, 4, 3, 4, 5], [1] * 8, [0, 0, 0, 1, 1, 2, 2, 2]
    forward = jax.jit(Decoder(model.architecture))
    packed = forward(params, jnp.array([prompt + first + second]), TokenLayout(*(jnp.array([f]) for f in fields)))[0]
    np.testing.assert_allclose(packed[:5], forward(params, jnp.array([prompt + first]))[0], atol=1e-5)
    np.testing.assert_allclose(packed[5:], forward(params, jnp.array([prompt + second]))[0, 3:], atol=1e-5)
