import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from horizonlm_base.errors import UserError
from horizonlm_base.location import locate
from horizonlm_store.checkpoints.checkpoint import Checkpoint
from models.decoder import Decoder
from models.llama import LlamaForCausalLM
from models.sampling.drawing import Filters, draw, random_keys
from models.sampling.settings import Sampling
from models.token_layout import TokenLayout
from tests.support import families, peer, tiny
from tests.support.models import load_folder, our_logits
from tests.support.runs import FIXTURES
from tests.support.sampling import generate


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


@pytest.mark.long_except("mistral")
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
    drawn = draw(
        jnp.asarray(logits),
        random_keys((0, n) for n in range(20_000)),
        np.zeros(20_000, int),
        Filters(temperature, top_p=top_p),
    ).tokens
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 20_000, expected, atol=0.012)


def test_two_branches_see_the_prompt_and_not_each_other(tiny_model):
    model, params = load_folder(tiny_model)
    prompt, first, second = [1, 2, 3], [4, 5], [6, 7, 8]
    fields = [0, 1, 2, 3, 4, 3, 4, 5], [1] * 8, [0, 0, 0, 1, 1, 2, 2, 2]
    forward = jax.jit(Decoder(model.architecture))
    packed = forward(params, jnp.array([prompt + first + second]), TokenLayout(*(jnp.array([f]) for f in fields)))[0]
    np.testing.assert_allclose(packed[:5], forward(params, jnp.array([prompt + first]))[0], atol=1e-5)
    np.testing.assert_allclose(packed[5:], forward(params, jnp.array([prompt + second]))[0, 3:], atol=1e-5)


def as_in_a_checkpoint(folder):
    """The model section of the metadata, and nested NumPy parameters."""
    model, params = load_folder(folder)
    section = json.loads(json.dumps(model.architecture.keys, default=lambda rope: rope.model_dump()))
    return section, unflatten_dict(jax.device_get(params), "/")


def shapes(tree):
    return jax.tree.map(jnp.shape, tree)


@pytest.mark.parametrize("name", ["linear", "gemma4", "phi3", "qwen3_5_moe"])
def test_the_flax_module_gives_transformers_logits_and_initialises_the_same_tree(name, tmp_path):
    section, params = as_in_a_checkpoint(families.write_model(tmp_path, name))
    model = LlamaForCausalLM.from_config(section)
    logits = jax.jit(model.apply)({"params": params}, families.TOKENS)
    assert (logits.shape, logits.dtype) == ((1, 150, 264), jnp.float32)
    np.testing.assert_allclose(logits[families.SCORED], families.stored(f"logits/{name}"), rtol=0, atol=5e-4)
    assert shapes(jax.eval_shape(model.init, jax.random.key(0), families.TOKENS)) == {"params": shapes(params)}


@pytest.mark.parametrize("run", ["lora", "qlora"])
def test_the_flax_module_runs_a_checkpoint_with_adapters_as_its_merged_weights_do(run):
    folder = FIXTURES / "format_2_runs" / run / "resume" / "000000000002"
    section = json.loads((folder / "metadata.json").read_text())["config"]["model"]
    stored = Checkpoint(locate(folder)).arrays("params")
    variables = {"params": unflatten_dict({path: stored.read(path, ()) for path in stored.types}, "/")}
    model = LlamaForCausalLM.from_config(section)
    merged = our_logits(folder, positions=peer.POSITIONS[[0, 0]])
    np.testing.assert_allclose(model.apply(variables, peer.TOKENS), merged, atol=1e-4)

    fresh = jax.jit(model.init)(jax.random.key(0), peer.TOKENS)
    assert shapes(fresh) == shapes(variables)
    # New adapters are zero, so a fresh model predicts almost evenly.
    assert np.abs(jax.jit(model.apply)(fresh, peer.TOKENS)).max() < 1
    with pytest.raises(UserError, match=r"layers/.* config of that same checkpoint"):
        LlamaForCausalLM.from_config(section | {"lora": None, "quantize": None}).apply(variables, peer.TOKENS)


def test_the_flax_module_names_the_fix_for_a_tree_or_a_config_that_does_not_fit(tiny_model):
    section, params = as_in_a_checkpoint(tiny_model)
    model, reward = LlamaForCausalLM.from_config(section), params | {"score": {"kernel": np.ones((32, 1), "f")}}
    with pytest.raises(UserError, match="has_reward_head=True"):
        model.apply({"params": reward}, peer.TOKENS)
    scoring = LlamaForCausalLM.from_config(section, has_reward_head=True)
    assert jax.eval_shape(scoring.apply, {"params": reward}, peer.TOKENS).shape == (2, 24, 1)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        model.apply({"params": params | {"lm_head": {"kernel": np.ones((32, 264), "f")}}}, peer.TOKENS)
    with pytest.raises(UserError, match=r'lacks model.vocab_size. It must be metadata\["config"\]\["model"\]'):
        LlamaForCausalLM.from_config({"model": section})
    with pytest.raises(AssertionError, match="rank"):
        model.apply({"params": params}, peer.TOKENS[0])
