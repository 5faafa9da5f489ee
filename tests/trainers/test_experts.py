"""Mixtures of experts. tests/models compares their plain pass with transformers."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tools.spectrum
from collators.examples import Example
from models.kernels.checks import expert_trial
from models.kernels.expert_backends import ExpertShape
from models.kernels.experts import Blocking, Expert, apply_experts
from models.kernels.grouped import hopper_products, megablox_products
from models.kernels.grouped_experts import Grouping, apply_grouped
from sharding.platforms import CPU, GPU, PLATFORMS, TPU
from tests.support import families, steps, tiny
from tests.support.grouped import assert_multiplies_each_group
from tests.support.models import load_folder
from tests.support.rollouts import SGD, GrpoRun
from tests.support.runs import assert_same_arrays, call, export, read_checkpoint, read_tensors
from tests.support.steps import layout_of
from tests.support.updates import adapter_gradients, assert_same_update
from tests.trainers.test_step import as_on_a_gpu
from trainers.step.utilization import Work, necessary_flops

ROUTER = "layers/mlp/gate/kernel"


def up(weights, rows, grouped=jnp.matmul):
    return grouped(rows, weights)


def down(weights, rows, inner, shares, grouped=None):
    return jnp.tanh(inner) * shares[:, None]


# As one of 3 devices, grouped products expect a third of the choices, and need further rounds for the rest.
DISPATCHES = {name: functools.partial(apply_experts, Blocking(each, 6, 100)) for name, each in PLATFORMS.items()} | {
    name: functools.partial(
        apply_grouped, Grouping(hopper_products(True)._replace(alignment=8, tile=16), 6, 600, devices)
    )
    for name, devices in {"grouped": 1, "grouped in rounds": 3}.items()
}


@pytest.mark.parametrize("dispatch", DISPATCHES.values(), ids=DISPATCHES)
@pytest.mark.parametrize(
    ("load", "keeps_inner"), [("even", False), ("even", True), ("all on one", True), ("some passed over", False)]
)
def test_dispatch_equals_every_expert_on_every_token(dispatch, load, keeps_inner):
    expert = Expert(up, down, keeps_inner)
    rng = np.random.default_rng(0)
    weights, rows, shares = (jnp.float32(rng.normal(size=shape)) for shape in ((6, 8, 8), (300, 8), (300, 2)))
    choices = {"even": rng.integers(0, 6, (300, 2)), "all on one": np.full((300, 2), 5)}.get(load)
    choices = rng.integers(-3, 9, (300, 2)) if choices is None else choices

    def dense(weights, rows, shares):
        by_expert = (shares[..., None] * (choices[..., None] == np.arange(6))).sum(axis=1)
        return jnp.einsum("te,eth->th", by_expert, jnp.tanh(rows @ weights))

    def routed(*arrays):
        return dispatch(expert, *arrays, jnp.asarray(choices))

    def both_passes(function):
        output, pullback = jax.vjp(function, weights, rows, shares)
        return output, *pullback(rows)

    for found, expected in zip(*(jax.jit(lambda f=f: both_passes(f))() for f in (routed, dense)), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("platform", PLATFORMS.values(), ids=PLATFORMS)
@pytest.mark.parametrize("experts", [16, 128])
def test_the_rows_that_experts_compute_follow_the_choices_on_each_platform(platform, experts):
    tokens, computed = 16384, []
    choices = np.random.default_rng(0).integers(0, experts, (tokens, 8))

    def counting(weights, rows, inner, shares):
        jax.debug.callback(lambda own: computed.append(len(own)), shares)
        return rows

    blocking = Blocking(platform, experts, tokens * 8 / experts)
    arrays = jnp.zeros(experts), jnp.ones((tokens, 1)), jnp.ones((tokens, 8)), jnp.asarray(choices)
    assert (apply_experts(blocking, Expert(lambda *_: (), counting), *arrays) == 8).all()
    jax.effects_barrier()
    assert choices.size <= sum(computed) <= 1.2 * choices.size
    assert sum(computed) == pytest.approx(blocking.expected_turns * blocking.blocks_per_turn * blocking.block, rel=0.06)


@pytest.fixture(scope="module", params=families.MIXTURES)
def mixture(request, tmp_path_factory):
    model, params = load_folder(families.write_model(tmp_path_factory.mktemp("model"), request.param))
    return model, params, steps.plain_loss_and_gradients(model, params)


@pytest.mark.long_except("qwen3_moe-expert axis")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "overrides", "recompute"),
    [
        (CPU, ["mesh.tensor_axis_size=2"], "none"),
        (GPU, ["mesh.expert_axis_size=4", "mesh.sequence_axis_size=2"], "layer"),
    ],
    ids=["no expert axis", "expert axis"],
)
def test_any_packing_on_8_devices_equals_plain_sequences(mixture, platform, overrides, recompute):
    model, params, plain = mixture
    layout = layout_of(model.architecture, *overrides, platform=platform)
    steps.assert_equals_plain_sequences(layout, params, plain, recompute)


@pytest.mark.long_except("qwen3_moe-in their stacks", "qwen3_moe-expert axis")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "kernel", "devices", "overrides", "recompute"),
    [
        (GPU, "mosaic", 1, [], "none"),
        (GPU, "mosaic", 8, ["mesh.expert_axis_size=4", "mesh.tensor_axis_size=2"], "none"),
        (GPU, "mosaic", 2, [], "layer"),
        (TPU, "megablox", 2, ["mesh.expert_axis_size=2"], "mlp"),
    ],
    ids=["in their stacks", "expert axis", "gathered", "tpu"],
)
def test_grouped_products_equal_plain_sequences(mixture, platform, kernel, devices, overrides, recompute):
    model, params, plain = mixture
    platform = dataclasses.replace(platform, expert_kernel=kernel)
    layout = layout_of(model.architecture, *overrides, devices=devices, platform=platform)
    steps.assert_equals_plain_sequences(layout, params, plain, recompute)


@pytest.mark.long_except("dropout")
@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.lora.dropout=0.2", "model.quantize=nf4"], ids=["dropout", "quantised"])
def test_adapters_get_the_same_gradients_from_grouped_products_as_from_the_loop(key, tmp_path):
    folder = families.write_model(tmp_path, "mixtral")
    found, expected = (adapter_gradients(folder, key, **as_on_a_gpu(expert_kernel=name)) for name in ("mosaic", "loop"))
    assert "layers/mlp/experts/down_proj/lora_a" in found[1]
    assert_same_update(found, expected)


@pytest.mark.newest
@pytest.mark.parametrize(("sizes", "in_stack"), [([0, 7, 0, 300, 129, 0], True), ([200, 0, 312], False)])
def test_megablox_multiplies_each_group_in_the_interpreter(sizes, in_stack):
    assert_multiplies_each_group(megablox_products(is_simulated=True), sizes, 512, 136, 8, in_stack)


@pytest.mark.newest
@pytest.mark.long_except("16")
@pytest.mark.parametrize("rank", [0, 16])
def test_megablox_lowers_for_a_tpu_at_a_real_experts_size(rank):
    shape = ExpertShape(3, 8, 2048, 768, 64, rank=rank)
    function, arguments = expert_trial("megablox", TPU, shape, jnp.bfloat16)
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "@tpu_custom_call" in text
    assert set(re.findall(r"call @(t?gmm)", text)) == {"gmm", "tgmm"}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return load_folder(families.write_model(tmp_path_factory.mktemp("model"), "mixtral"))


def test_no_token_is_dropped_when_all_choose_one_expert_and_no_expert_travels(mixtral):
    model, params = mixtral
    # The first feature is large in every token, and the routers read only that.
    router = np.zeros((2, 32, 4), np.float32)
    router[:, 0] = [0, 0.1, 0.5, 0.3]
    params = params | {ROUTER: router, "embed_tokens/embedding": params["embed_tokens/embedding"].at[:, 0].set(30)}
    layout = layout_of(model.architecture, "mesh.expert_axis_size=4", "mesh.fsdp_axis_size=1", "mesh.data_axis_size=2")
    result, programs = steps.assert_equals_plain_sequences(
        layout, params, steps.plain_loss_and_gradients(model, params)
    )
    for layer in ("layer_00", "layer_01"):
        assert (result.routing[f"router/max_load/{layer}"], result.routing[f"router/idle_experts/{layer}"]) == (2, 2)
    gathered = re.findall(r"= (.*?) all-gather\(", programs.accumulate.as_text())
    assert any("[4,256,32]" in each for each in gathered)  # the tokens
    assert not [each for each in gathered if "48" in each]  # an expert's width


def test_the_balancing_loss_is_its_formula_on_any_mesh_and_leaves_padding_out(mixtral):
    model, params = mixtral
    shape = dataclasses.replace(model.architecture, num_hidden_layers=1)
    params = {path: array[:1] if path in shape.stacks else array for path, array in params.items()}
    # With no attention, the router's input follows from the token alone.
    params["layers/self_attn/o_proj/kernel"] *= 0
    texts = [families.TOKENS[0, :length] for length in (150, 90, 7, 40, 130)]
    examples = [Example.from_sequence(text, np.arange(len(text)) % 3 == 0, 0 * text) for text in texts]

    def balancing_loss(router):
        total = 0
        for text in texts:
            rows = params["embed_tokens/embedding"][text]
            rows *= params["layers/post_attention_layernorm/scale"] / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-5)
            probabilities = jax.nn.softmax(rows @ router[0])
            fractions = jnp.bincount(jnp.argsort(-probabilities)[:, :2].ravel(), length=4) / len(text)
            total += len(text) * 4 * fractions @ probabilities.mean(axis=0)
        return total / sum(map(len, texts))

    expected, gradient = jax.value_and_grad(balancing_loss)(params[ROUTER])
    plain, without, _ = steps.update_on(layout_of(shape, devices=1), params, examples)
    mesh = "mesh.expert_axis_size=2", "mesh.sequence_axis_size=2", "mesh.tensor_axis_size=2"
    result, found, _ = steps.update_on(layout_of(shape, *mesh, "trainer.router_aux_loss_weight=3"), params, examples)
    divisor = plain.sums["divisor"]
    assert result.routing == pytest.approx(plain.routing | {"router/aux_loss": float(expected)}, rel=1e-5)
    assert (result.sums["loss"] - plain.sums["loss"]) / divisor == pytest.approx(3 * float(expected), rel=1e-4)
    np.testing.assert_allclose((found[ROUTER] - without[ROUTER]) / divisor, 3 * gradient, atol=1e-4)


def test_only_the_chosen_experts_count_as_work(mixtral):
    attention, router, one_expert = 32 * (32 + 16 + 16 + 32), 32 * 4, 3 * 32 * 48
    flops = necessary_flops(Work(1, 0, 0, 1), layout_of(mixtral[0].architecture, devices=1))
    assert flops == 6 * 2 * (attention + router + 2 * one_expert)


def test_fused_experts_are_read_and_written_as_they_came(tmp_path):
    folder = families.write_model(tmp_path / "model", "mixtral")
    expected, tensors = load_folder(folder)[1], load_file(folder / "model.safetensors")
    for layer in ("model.layers.0", "model.layers.1"):
        old = f"{layer}.block_sparse_moe"
        gate, down, up = (np.stack([tensors.pop(f"{old}.experts.{n}.w{w}.weight") for n in range(4)]) for w in "123")
        tensors[f"{layer}.mlp.gate.weight"] = tensors.pop(f"{old}.gate.weight")
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{layer}.mlp.experts.down_proj"] = down
    save_file(tensors, folder / "model.safetensors")
    assert_same_arrays(load_folder(folder)[1], expected)
    export(folder, tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), tensors)


def test_muon_freezing_and_spectra_take_each_expert_as_a_matrix(sft, tmp_path):
    sft.model = families.write_model(tmp_path / "model", "mixtral")
    muon = "trainer.groups.experts={_target_:optax.contrib.muon,pattern:experts,lr:0.1,weight_decay:0}"
    sft.train(muon, "trainer.frozen=[{pattern:experts,layers:[0]}]", "trainer.max_steps=1").succeeded()
    path = "layers/mlp/experts/up_proj/kernel"
    change = read_checkpoint(sft.saved(1, "resume"))[f"params/{path}"] - load_folder(sft.model)[1][path]
    assert not change[0].any()
    # Muon's step is nearly orthogonal. Adam's would be a matrix of signs, with a few large singular values.
    values = np.linalg.svd(change[1], compute_uv=False)
    assert (values[:, 0] < 2 * values[:, 8]).all()
    assert 1 < sft.metrics()[0]["router/max_load/layer_01"] < 2

    spectra = json.loads(call(tools.spectrum.main, [sft.folder, "--json"]).succeeded().out)
    matrices = {each["name"]: each for each in spectra["matrices"]}
    assert matrices["model.layers.1.mlp.experts.3.up_proj.weight"]["shape"] == [32, 48]


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        (None, "mesh.expert_axis_size=2", "has no experts. Leave mesh.expert_axis_size out"),
        (None, "trainer.router_aux_loss_weight=0.1", "has no experts. Leave trainer.router_aux_loss_weight out"),
        ("mixtral", "mesh.expert_axis_size=8", "must divide the 4 experts"),
    ],
)
def test_keys_that_do_not_suit_the_model_are_refused(sft, tmp_path, name, key, message):
    sft.model = families.write_model(tmp_path / "m", name) if name else tiny.write_model(tmp_path / "m")
    sft.train(key, devices=8).failed_with(message)


@pytest.mark.long
@pytest.mark.slow
def test_grpo_on_quantised_experts_with_dropout_is_the_same_with_an_expert_axis(tmp_path):
    one = GrpoRun.within(tmp_path, families.write_model(tmp_path / "model", "mixtral"))
    settings = "model.lora={rank:2,dropout:0.2}", "model.quantize=nf4", "trainer.router_aux_loss_weight=0.1", *SGD
    # The third row gives no signal, so its update has no example.
    settings += "trainer.global_batch_size=1", "data.shuffle=false", "trainer.max_steps=3"
    one.train(*settings).succeeded()
    (two := one.sibling("two")).train(*settings, "mesh.expert_axis_size=2", devices=2).succeeded()
    assert one.column("grad_norm")[2] == 0
    np.testing.assert_allclose(two.column("loss"), one.column("loss"), atol=1e-5)
    for name in ("gate", "down"):
        found, expected = (run.weights(3)[f"layers/mlp/experts/{name}_proj/lora_b"] for run in (two, one))
        assert np.abs(expected).max(axis=(2, 3)).min() > 0
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
