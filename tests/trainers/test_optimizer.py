import jax
import numpy as np
import optax
import pytest

from horizonlm_base.errors import UserError
from configs.schema import FrozenLayers, GroupConfig, TrainedLayers
from models.architecture import Architecture
from models.parameters import ParameterSpec
from trainers.step.optimizer import GroupedOptimizer, resolve_schedule
from trainers.step.selection import select_trainable

SHAPES = {"layers/mlp/kernel": (3, 6, 4), "layers/norm/scale": (3, 6), "norm/scale": (6,)}


def architecture_of(shapes):
    """A table of its own in place of the decoder's."""
    depth = next(iter(shapes.values()))[0]
    architecture = Architecture(1, 1, 1, depth, 1, 1, 2)
    vars(architecture)["decoder_parameters"] = {
        path: ParameterSpec(shape[1:], ("mlp",) * len(shape[1:]), "scale", "ones").stacked(tuple(range(depth)))
        if "layers" in path
        else ParameterSpec(shape, ("hidden",), "scale", "ones")
        for path, shape in shapes.items()
    }
    return architecture


SPECS = architecture_of(SHAPES).parameters


def random_arrays(seed):
    chance = np.random.default_rng(seed)
    # The layers differ in size, so that treating a stack as one array would show.
    return {
        path: (chance.normal(size=shape).T * np.arange(1, shape[0] + 1)).T.astype("f") for path, shape in SHAPES.items()
    }


def unstacked(arrays):
    return {
        f"{path}/{i}": layer
        for path, array in arrays.items()
        for i, layer in enumerate(array if "layers" in path else [array])
    }


@pytest.mark.parametrize("name", ["adamw", "lamb", "adafactor", "contrib.muon", "contrib.prodigy"])
def test_a_stack_is_optimized_as_its_separate_layers_are(name):
    factory = getattr(optax.contrib if "." in name else optax, name.rpartition(".")[2])
    ours, plain = (
        GroupedOptimizer({"all": GroupConfig(_target_=f"optax.{name}", lr=0.1)}, SPECS),
        factory(learning_rate=0.1),
    )
    params, expected = random_arrays(0), unstacked(random_arrays(0))
    state, plain_state = ours.init(params), plain.init(expected)
    update, plain_update = jax.jit(ours.update), jax.jit(plain.update)
    for step in range(1, 4):
        params, state = update(random_arrays(step), state, params, {"all": 0.1})
        updates, plain_state = plain_update(unstacked(random_arrays(step)), plain_state, expected)
        expected = optax.apply_updates(expected, updates)
    for path, array in unstacked(params).items():
        np.testing.assert_allclose(array, expected[path], rtol=1e-4, atol=1e-5, err_msg=path)


def test_each_group_has_its_own_parameters_and_rate():
    groups = {
        "rest": GroupConfig(_target_="optax.sgd", lr=1),
        "norms": GroupConfig(_target_="optax.sgd", lr=1, pattern="scale"),
    }
    optimizer, params, gradients = GroupedOptimizer(groups, SPECS), random_arrays(0), random_arrays(1)
    updated, _ = optimizer.update(gradients, optimizer.init(params), params, {"rest": 0.5, "norms": 2.0})
    for path, rate in zip(SHAPES, (0.5, 2.0, 2.0), strict=True):
        np.testing.assert_allclose(updated[path], params[path] - rate * gradients[path], atol=1e-6)


@pytest.mark.parametrize(
    ("patterns", "message"), [(["scale"], "layers/mlp/kernel is in no group"), ([None, "absent"], "gets no parameter")]
)
def test_every_parameter_needs_a_group_and_every_group_a_parameter(patterns, message):
    with pytest.raises(UserError, match=message):
        GroupedOptimizer({str(n): GroupConfig(lr=1, pattern=pattern) for n, pattern in enumerate(patterns)}, SPECS)


def test_warmup_stable_decay():
    schedule = resolve_schedule(
        "g", GroupConfig(lr=8, initial_lr=0, warmup_steps=4, stable_steps=2, decay_steps=3, min_lr_ratio=0.5), None
    )
    # The cosine at 0, 1/3 and 2/3 of its half turn leaves 1, 3/4 and 1/4 of the way from 4 to 8.
    assert [schedule(done) for done in [*range(11), 2**40]] == pytest.approx([0, 2, 4, 6, 8, 8, 8, 7, 5, 4, 4, 4])


def test_fractions_are_shares_of_the_run():
    group = GroupConfig(lr=1, warmup_steps=0.07, decay_steps=0.205)
    assert resolve_schedule("g", group, 100)[1:4] == (7, 72, 21)
    with pytest.raises(UserError, match=r"data\.num_rows"):
        resolve_schedule("g", group, None)


def test_freezing_by_pattern_and_by_layer():
    frozen = ["^norm/", FrozenLayers(pattern="mlp", layers=[0]), FrozenLayers(pattern=".", layers=[-1])]
    assert select_trainable(architecture_of(SHAPES), frozen).layers == {
        "layers/mlp/kernel": (1,),
        "layers/norm/scale": (0, 1),
    }
    for rules, message in [
        (["attn"], "matches none"),
        (["."], "nothing to train"),
        ([FrozenLayers(pattern=".", layers=[3])], "0 to 2"),
    ]:
        with pytest.raises(UserError, match=message):
            select_trainable(architecture_of(SHAPES), rules)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"schedule": "constant", "warmup_steps": 2, "initial_lr": 4}, [4, 6, 8, 8, 8, 8]),
        ({"schedule": "linear", "final_lr": 14}, [8, 9, 10, 11, 12, 13]),
        (
            {"schedule": "linear", "warmup_steps": 0.3, "decay_steps": 2, "min_lr_ratio": 0.25},
            [8 / 3, 16 / 3, 8, 5, 2, 2],
        ),
        ({"schedule": "cosine", "warmup_steps": 1, "floor_steps": 2, "final_lr": 4}, [4, 8, 7, 5, 4, 4]),
    ],
)
def test_other_schedules(keys, rates):
    assert list(map(resolve_schedule("g", GroupConfig(lr=8, **keys), 6), range(6))) == pytest.approx(rates)


def test_weight_decay_can_skip_norms_although_their_stack_is_a_matrix():
    optimizer = GroupedOptimizer({"all": GroupConfig(lr=1, weight_decay=0.5, no_weight_decay="/scale$")}, SPECS)
    params = random_arrays(0)
    updated, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params, {"all": 1.0})
    for path, factor in zip(SHAPES, (0.5, 1, 1), strict=True):
        np.testing.assert_allclose(updated[path], factor * params[path])


@pytest.mark.parametrize(
    ("which", "layers"), [("first", range(8)), ("last", range(24, 32)), ("interleaved", range(3, 32, 4))]
)
def test_choosing_8_of_32_layers(which, layers):
    selection = select_trainable(
        architecture_of({"layers/a": (32, 4), "norm/scale": (4,)}), [], TrainedLayers(which=which, count=8)
    )
    assert selection.layers == {"layers/a": tuple(layers), "norm/scale": None}
