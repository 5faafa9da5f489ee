"""One update of adapters that are not zero."""

import jax
import numpy as np

from collators.packing import pack
from horizonlm_store.stored_model import open_model
from models.weight_views import ExtendedWeights
from sharding.mesh import count_rows
from tests.support.steps import summed_gradients
from tests.trainers.test_step import episodes, make_programs
from trainers.step.learner import Learner


def adapted_learner(folder, *overrides, **options):
    """And the micro-batches for it."""
    programs = make_programs(folder, "model.lora.rank=4", "trainer.frozen=[]", *overrides, **options)
    layout, plan = programs.layout, programs.plan
    state = layout.load(ExtendedWeights(open_model(folder).weights(), layout.architecture, 0), None)
    for path, array in state.params.items():
        if path.endswith("lora_b"):
            values = np.random.default_rng(0).normal(0, 0.02, array.shape).astype(np.float32)
            state.params[path] = jax.device_put(values, array.sharding)
        elif path.endswith("lora_magnitude"):
            values = np.asarray(array) * np.random.default_rng(0).uniform(0.7, 1.3, array.shape).astype(np.float32)
            state.params[path] = jax.device_put(values, array.sharding)
    return Learner(programs, state), pack(episodes(), count_rows(layout.mesh), plan.row_tokens, plan.lanes)


def gradients_of(learner, batches, randomness=(0, 0)):
    """The loss, and the gradients by path. The weights stay."""
    sums = learner.update(batches, {"all": 0.0}, None, randomness=randomness).sums
    gradients = {path: total / sums["divisor"] for path, total in summed_gradients(learner).items()}
    return sums["loss"] / sums["divisor"], gradients


def adapter_gradients(folder, *overrides, **options):
    return gradients_of(*adapted_learner(folder, *overrides, **options))


def assert_same_update(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=2e-6)
    assert found[1].keys() == expected[1].keys()
    for path, gradient in expected[1].items():
        assert np.abs(gradient).max() > 1e-5
        np.testing.assert_allclose(found[1][path], gradient, atol=2e-4 * np.abs(gradient).max(), err_msg=path)
