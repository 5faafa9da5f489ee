"""What objectives and families to come build on, at the learner and against formulas on unpacked examples."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from collators.examples import Example
from collators.packing import pack
from collators.preference import branched_example
from configs.loading import load_config
from models.architecture import Architecture
from models.decoder import Decoder
from models.kernels.backends import BACKENDS, backend_for
from sharding.mesh import count_rows
from sharding.platforms import CPU
from tests.support.runs import ROOT
from tests.support.steps import layout_of, summed_gradients
from trainers.sft_trainer import SFTTrainer
from trainers.step.layout import shardings_of
from trainers.step.learner import Learner
from trainers.step.predictions import Companion
from trainers.step.programs import Plan, Programs
from trainers.step.state import TrainState

SHAPE = Architecture(64, 32, 48, 2, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
TOKENS = np.random.default_rng(0).integers(0, 64, (3, 20))


def random_params(architecture, seed):
    rng = np.random.default_rng(seed)
    return {
        path: np.float32(rng.normal(s.role == "scale", 0.2, s.shape)) for path, s in architecture.parameters.items()
    }


def update(row_sums, examples, *overrides, shape=SHAPE, devices=1, platform=CPU, companions=None, extras=()):
    """The summed loss and its gradients."""
    layout = layout_of(shape, *overrides, devices=devices, platform=platform, companions=companions)

    def placed(types, architecture, seed):
        return jax.device_put({path: random_params(architecture, seed)[path] for path in types}, shardings_of(types))

    params = placed(layout.params, shape, 0)
    theirs = {name: placed(each.own, each.model.architecture, 1) for name, each in layout.companions.items()}
    programs = Programs(layout, row_sums, backend_for("blockwise", layout.platform), Plan(64, "none", 12), extras)
    learner = Learner(programs, TrainState(params, layout.initial_optimizer_state(params), theirs))
    sums = learner.update(pack(examples, count_rows(layout.mesh), 64), {"slow": 0.0}, None).sums
    return sums["loss"], summed_gradients(learner)


def assert_follows(found, formula, shape=SHAPE):
    loss, gradients = jax.jit(jax.value_and_grad(formula))(random_params(shape, 0))
    assert found[0] == pytest.approx(float(loss), rel=1e-5)
    for path, gradient in found[1].items():
        np.testing.assert_allclose(gradient, gradients[path][-len(gradient) :], rtol=1e-3, atol=1e-4, err_msg=path)


def logits_of(shape, params, tokens=TOKENS):
    return Decoder(shape, attention=BACKENDS["plain"])(params, tokens)[:, :-1]


def picked(logits, tokens=TOKENS):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], axis=-1)[..., 0]


def whole_sequences():
    return [Example.from_sequence(tokens, np.ones(20), np.zeros(20, int)) for tokens in TOKENS]


def test_a_teacher_of_another_shape_a_temperature_and_extras_on_a_mesh():
    teacher = dataclasses.replace(SHAPE, hidden_size=16, model_type="qwen3", tie_word_embeddings=True)
    advantages = np.random.default_rng(1).normal(size=(3, 19))
    examples = [
        example._replace(targets=example.targets._replace(extras={"advantage": own}))
        for example, own in zip(whole_sequences(), advantages, strict=True)
    ]

    def divergence(ours, theirs):
        return (jax.nn.softmax(ours) * (jax.nn.log_softmax(ours) - jax.nn.log_softmax(theirs))).sum(axis=-1)

    def row_sums(predictions):
        warm, capped = predictions.with_logits(lambda x: x / 2), predictions.with_logits(jnp.tanh)
        kl = warm.map_logits(divergence, beside=[predictions.companions["teacher"].with_logits(lambda x: x / 3)])
        loss = kl.sum() + (warm.scores().nll * predictions.targets.extras["advantage"]).sum()
        return {"loss": loss + capped.weighted_nll()[0], "divisor": 1.0}

    def formula(params):
        ours, theirs = logits_of(SHAPE, params), logits_of(teacher, random_params(teacher, 1))
        return divergence(ours / 2, theirs / 3).sum() - (picked(ours / 2) * advantages + picked(jnp.tanh(ours))).sum()

    options = {"companions": {"teacher": Companion(architecture=teacher)}, "extras": ("advantage",)}
    assert_follows(update(row_sums, examples, "mesh.sequence_axis_size=2", devices=4, **options), formula)


def test_sums_by_answer_for_three_answers_to_one_prompt():
    prompt, answers = TOKENS[0, :8], TOKENS[:, 8:]
    sequences = np.concatenate([np.tile(prompt, (3, 1)), answers], axis=1)
    example = branched_example(prompt, [(answer, np.ones(12, bool)) for answer in answers])

    def row_sums(predictions):
        by_answer = predictions.sum_by_answer(predictions.scores().nll, answers=3)
        return {"loss": ((by_answer @ jnp.array([1.0, -2.0, 0.5])) ** 2).sum(), "divisor": 1.0}

    def formula(params):
        return (
            picked(logits_of(SHAPE, params, sequences), sequences)[:, 7:].sum(axis=1) @ jnp.array([1, -2, 0.5])
        ) ** 2

    loss, gradients = update(row_sums, [example])
    assert_follows((loss / 100, jax.tree.map(lambda each: each / 100, gradients)), lambda params: formula(params) / 100)


def test_a_released_config_hands_no_default_to_another_objective():
    stored = ROOT / "tests/fixtures/released_runs/lora/resume/000000000002/metadata.json"
    config = load_config([f"recipe={stored}"])
    assert json.loads(stored.read_text())["config"]["trainer"]["beta"] == 0.1
    assert "beta" not in config.to_dict()["trainer"]

    class Own(SFTTrainer):
        class Keys(type(config.trainer)):
            beta: float = 0.0

    assert load_config([f"recipe={stored}"], trainer=Own).trainer.beta == 0
    assert load_config([f"recipe={stored}", "trainer.beta=0.1"], trainer=Own).trainer.beta == 0.1
