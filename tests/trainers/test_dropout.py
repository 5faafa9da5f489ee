"""Dropout on the adapters' inputs: its statistics, its formula, and all that must not change it."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from collators.packing import pack
from collators.prompts import group_examples
from models.decoder import Decoder
from models.dropout import drop, layer_keys, token_keys
from models.layers.base import Block
from tests.support import pairs, tiny
from tests.support.updates import adapted_learner, adapter_gradients, assert_same_update, gradients_of
from tests.trainers.test_step import as_on_a_gpu, episodes

DROPOUT = "model.lora.dropout=0.25"


@pytest.fixture(scope="module")
def learner(tiny_model):
    return adapted_learner(tiny_model, DROPOUT)


def test_masks_keep_the_mean_and_are_independent():
    (batch,), ones = pack(episodes()[2:3], 1, 150), np.ones((150, 512), np.float32)
    (other,) = pack([episodes()[2]._replace(tokens=np.append(episodes()[2].tokens[:-1], 1))], 1, 150)

    def mask(batch=batch, seed=0, update=1, layer=0, module="a"):
        return np.asarray(drop(ones, layer_keys(token_keys(batch, seed, update), 2)[layer, 0], 0.25, module))

    first = mask()
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    neighbours = np.roll(first, 1, axis=0), np.roll(first, 1, axis=1)
    masks = first, mask(other), mask(seed=1), mask(update=2), mask(layer=1), mask(module="b"), *neighbours
    for one, two in itertools.combinations(masks, 2):
        assert (one == 0).mean() == pytest.approx(1 / 4, abs=0.006)  # four standard errors
        assert ((one == 0) & (two == 0)).mean() == pytest.approx(1 / 16, abs=0.004)


def test_an_answers_keys_do_not_depend_on_how_its_group_is_cut():
    prompt, answers = [5, 6], [[10, 11, 12], [20, 21, 22, 23], [30, 31]]

    def keys(lane):
        (batch,) = pack(group_examples(prompt, answers, [{}] * 3, lane), 1, 32)
        sources = batch.targets.sources[0, batch.targets.weights[0] > 0]
        return set(zip(batch.tokens[0, sources], token_keys(batch, 0, 1)[0, sources], strict=True))

    assert keys(6) == keys(32)
    assert len(keys(6)) == 7


def test_only_the_adapters_input_is_dropped(learner):
    """PEFT's formula, in NumPy, for one projection."""
    layout, chance = learner[0].programs.layout, np.random.default_rng(0)
    inputs, keys = chance.normal(size=(6, 32)).astype("f"), np.arange(6, dtype=np.uint32)
    weights = {
        name: chance.normal(size=shape)
        for name, shape in (("kernel", (32, 48)), ("lora_a", (32, 4)), ("lora_b", (4, 48)))
    }
    block = Block(Decoder(layout.architecture).block_config())
    found = block.apply({}, "up_proj", weights, inputs, keys, method="apply_projection")
    is_kept = np.asarray(drop(inputs, keys, 0.25, "layers/up_proj")) != 0
    expected = inputs @ weights["kernel"] + 32 / 4 * (inputs * is_kept / 0.75) @ weights["lora_a"] @ weights["lora_b"]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_gradient_is_that_of_the_dropped_loss(learner):
    learner, batches = learner
    (_, gradients), state, step = gradients_of(learner, batches), learner.state, 2e-3
    norm, losses = np.sqrt(sum(np.square(each).sum() for each in gradients.values())), []
    before = jax.device_get(state.params)
    for distance in (step, -step, 0):
        moved = {path: before[path] + np.float32(distance / norm) * each for path, each in gradients.items()}
        moved = {
            path: jax.device_put(each.astype("f"), learner.programs.layout.shardings[path])
            for path, each in moved.items()
        }
        learner.state = learner.state._replace(params=learner.state.params | moved)
        losses.append(gradients_of(learner, batches)[0])
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(norm, rel=5e-3)


def test_evaluation_drops_nothing_and_each_update_drops_anew(learner, tiny_model):
    sums, (plain, _) = learner[0].evaluate(learner[1]), adapter_gradients(tiny_model)
    assert sums["loss"] / sums["divisor"] == pytest.approx(plain, rel=1e-6)
    losses = plain, *(gradients_of(*learner, randomness)[0] for randomness in ((0, 1), (0, 2), (1, 1)))
    assert np.diff(sorted(losses)).min() > 1e-5


@pytest.mark.long_except("overrides0-options0")
@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["mesh={sequence_axis_size:2,tensor_axis_size:2}"], {"devices": 8, "plan": (160, "layer", 40)}),
        (["mesh.tensor_axis_size=2"], as_on_a_gpu("none", 2)),
    ],
)
def test_packing_recomputation_and_mesh_do_not_change_it(overrides, options, learner, tiny_model):
    assert_same_update(adapter_gradients(tiny_model, DROPOUT, *overrides, **options), gradients_of(*learner))


def test_resuming_is_exact(sft, tmp_path):
    whole, keys = dataclasses.replace(sft, folder=tmp_path / "whole"), (DROPOUT, "trainer.groups.slow.lr=1e-2")
    assert "dropout 0.25" in whole.train(*keys).succeeded().out
    sft.train(*keys, "trainer.max_steps=2").succeeded()
    sft.train(*keys).succeeded()
    sft.assert_same_as(whole)


@pytest.mark.slow
def test_a_run_with_a_reference_drops_and_says_so(tiny_model, tmp_path):
    run = pairs.DpoRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "pairs.jsonl", pairs.rows(4)))
    assert "not to its reference" in run.train(DROPOUT).succeeded().err
