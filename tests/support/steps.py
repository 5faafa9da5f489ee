"""A family's tiny model in the step and in the sampler on a mesh, beside its plain pass on plain sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from collators.examples import Example
from collators.packing import pack
from collators.preference import branched_example
from configs.loading import load_config
from models.kernels.backends import backend_for
from sharding.mesh import count_rows, make_mesh
from sharding.platforms import CPU
from tests.support import families
from trainers.step.layout import shardings_of
from trainers.step.learner import Learner
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout, TrainState

TEXT = families.TOKENS[0]
# A prompt that ends inside the delta rule's second chunk, with an answer of one token between two that cross a chunk.
PROMPT, ANSWERS, OTHERS = TEXT[:70], [TEXT[70:135], TEXT[135:136], TEXT[10:72]], [TEXT[20:60], TEXT[5:140]]


def layout_of(architecture, *overrides, devices=8, platform=CPU, companions=None):
    given = ["name=sft", "initialization=unused", "data.dataset.path=unused", "model.compute_dtype=float32"]
    config = load_config([*given, *overrides])
    mesh = make_mesh(config.mesh, jax.devices()[:devices])
    return StateLayout.from_config(config, architecture, mesh, companions, platform.on(jax.devices()[0]))


def summed_gradients(learner):
    """Of the last update, by path, and not yet divided."""
    return {path: np.asarray(total)[0] for path, total in learner.gradient_sums.items()}


def plain_loss_and_gradients(model, params):
    """Each answer has its own copy of the prompt."""
    texts = [(np.concatenate([PROMPT, answer]), len(PROMPT)) for answer in ANSWERS] + [(each, 1) for each in OTHERS]
    tokens = np.array([np.pad(text, (0, 135 - len(text))) for text, _ in texts])
    weights = np.array([(first <= np.arange(135)) & (np.arange(135) < len(text)) for text, first in texts])

    def loss(params):
        log_probs = jax.nn.log_softmax(model(params, tokens)[:, :-1])
        return -(jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1)[..., 0] * weights[:, 1:]).sum()

    return jax.jit(jax.value_and_grad(loss))(params)


def update_on(layout, params, examples, recompute="none"):
    """The result and the gradients, at a rate of 0."""

    def row_sums(predictions):
        return {"loss": predictions.weighted_nll()[0], "divisor": predictions.targets.weights.sum()}

    lanes, attention = 1 + (layout.platform.rows == "lanes"), backend_for(layout.platform.kernel, layout.platform)
    programs = Programs(layout, row_sums, attention, Plan(256 * lanes, recompute, 64, lanes))
    placed = jax.device_put(jax.device_get(params), shardings_of(layout.params))
    learner = Learner(programs, TrainState(placed, layout.initial_optimizer_state(placed), {}))
    result = learner.update(pack(examples, count_rows(layout.mesh), 256 * lanes, lanes), {"slow": 0.0}, None)
    return result, summed_gradients(learner), programs


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(found[path], array, rtol=0, atol=1e-3 * np.abs(array).max() + 1e-5, err_msg=path)


def assert_equals_plain_sequences(layout, params, plain, recompute="none"):
    """With the prompt shared, and packed with the other texts."""
    examples = [branched_example(PROMPT, [(answer, np.ones(len(answer), bool)) for answer in ANSWERS])]
    examples += [Example.from_sequence(text, np.ones(len(text)), 0 * text) for text in OTHERS]
    result, gradients, programs = update_on(layout, params, examples, recompute)
    assert result.sums["loss"] == pytest.approx(float(plain[0]), rel=1e-5)
    assert_same_gradients(gradients, layout.selection.take(plain[1]))
    return result, programs
