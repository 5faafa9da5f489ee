import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from collators.examples import Targets
from sharding.platforms import PLATFORMS
from trainers.step.predictions import Predictions

pytestmark = pytest.mark.newest
chance = np.random.default_rng(0)
HIDDEN, HEAD = chance.normal(size=(9, 5)).astype("f"), chance.normal(size=(11, 5)).astype("f")
# Token 2 predicts two targets, as a prompt's last token does; the last two slots are padding.
TARGETS = Targets(
    sources=np.array([0, 1, 2, 2, 4, 5, 7, 0, 0]),
    ids=np.array([3, 10, 0, 6, 6, 1, 2, 0, 0]),
    weights=np.array([1, 0.1, 1, 1, 0.5, 1, 0.1, 0, 0], "f"),
    groups=np.array([0, 0, 0, 1, 1, 2, 2, 0, 0]),
)


def by_the_formula(scales):
    """Each target's NLL, and the gradients of `sum(scales * nll)`."""
    rows = HIDDEN[TARGETS.sources].astype(float)
    probabilities = np.exp(rows @ HEAD.T) / np.exp(rows @ HEAD.T).sum(axis=1, keepdims=True)
    d_logits = (probabilities - np.eye(11)[TARGETS.ids]) * scales[:, None]
    nll = -np.log(probabilities[np.arange(9), TARGETS.ids]) * (TARGETS.weights != 0)
    return nll, np.eye(9)[TARGETS.sources].T @ d_logits @ HEAD, d_logits.T @ rows


@pytest.mark.parametrize("chunk", [1, 4, 9])
def test_the_weighted_sum_and_its_gradients(chunk):
    def tripled(hidden, head):
        total, each = Predictions(hidden, head, TARGETS, chunk).weighted_nll()
        return 3 * total, each

    (total, each), gradients = jax.jit(jax.value_and_grad(tripled, (0, 1), has_aux=True))(HIDDEN, HEAD)
    nll, *expected = by_the_formula(3 * TARGETS.weights)
    for found, wanted in zip((total, each, *gradients), (3 * nll @ TARGETS.weights, nll, *expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_log_probabilities_by_group_can_go_through_a_nonlinear_loss():
    def loss(hidden, head):
        nll = Predictions(hidden, head, TARGETS, 4).scores().nll
        return jnp.sum(jax.ops.segment_sum(nll * TARGETS.weights, TARGETS.groups, 3) ** 2)

    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(HIDDEN, HEAD)
    sums = np.bincount(TARGETS.groups, by_the_formula(TARGETS.weights)[0] * TARGETS.weights)
    _, *expected = by_the_formula(2 * sums[TARGETS.groups] * TARGETS.weights)
    for found, wanted in zip((value, *gradients), ((sums**2).sum(), *expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("differentiated", "products"), [((0,), 2), ((0, 1), 3)])
def test_logits_are_computed_once_and_a_frozen_head_costs_no_product(differentiated, products):
    gradient = jax.grad(lambda *arrays: Predictions(*arrays, TARGETS, 4).weighted_nll()[0], differentiated)
    assert str(jax.make_jaxpr(gradient)(HIDDEN, HEAD)).count("dot_general[") == products


def test_z_loss_and_label_smoothing():
    def formula(hidden, head):
        logits = hidden[TARGETS.sources] @ head.T
        smoothed = optax.softmax_cross_entropy(logits, optax.smooth_labels(jnp.eye(11)[TARGETS.ids], 0.2))
        return (smoothed + 0.1 * jax.nn.logsumexp(logits, axis=-1) ** 2) @ TARGETS.weights

    def ours(hidden, head):
        return Predictions(hidden, head, TARGETS, 4).weighted_nll(z_loss=0.1, label_smoothing=0.2)[0]

    found, expected = (jax.tree.leaves(jax.value_and_grad(loss, (0, 1))(HIDDEN, HEAD)) for loss in (ours, formula))
    for array, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, wanted, rtol=1e-5, atol=1e-5)


def test_a_bfloat16_head_gets_the_gradient_of_the_formula():
    chance = np.random.default_rng(0)
    hidden, head = (jnp.asarray(chance.normal(size=shape), jnp.bfloat16) for shape in ((10, 4), (7, 4)))
    targets = Targets(np.arange(10), chance.integers(0, 7, 10), np.ones(10, np.float32), np.zeros(10, int))
    found = jax.grad(lambda head: Predictions(hidden, head, targets, chunk=4).weighted_nll()[0])(head)
    rows = np.float64(hidden)
    odds = np.exp(rows @ np.float64(head).T)
    expected = (odds / odds.sum(axis=1, keepdims=True) - np.eye(7)[targets.ids]).T @ rows
    np.testing.assert_allclose(np.float64(found), expected, atol=0.04)


@pytest.mark.parametrize("platform", PLATFORMS.values(), ids=PLATFORMS)
def test_a_large_vocabularys_unlikely_tokens_still_count(platform):
    logits = np.float32([20, *np.full(2**16 - 1, 3)])  # each of the others is below float32's resolution of the first
    one = Targets(*np.zeros((2, 1), int), weights=np.ones(1, "f"), groups=None)
    _, nll = Predictions(jnp.ones((1, 1)), jnp.array(logits[:, None]), one, 1, platform=platform).weighted_nll()
    assert nll[0] == pytest.approx(np.log1p((2**16 - 1) * np.exp(-17)), rel=0.02)


def test_an_array_that_does_not_run_over_the_targets_is_refused():
    with pytest.raises(AssertionError, match="shape prefix"):
        Predictions(HIDDEN, HEAD, TARGETS, 4).map_logits(lambda logits, _: logits[:, 0], np.zeros(5))
