"""The compiled update against the loss's formula, differentiated on unpacked episodes."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from horizonlm_base.errors import UserError
from collators.examples import Example
from collators.packing import Demand, pack
from configs.loading import load_config
from horizonlm_store.stored_model import open_model
from models.kernels.backends import BACKENDS, backend_for
from sharding.mesh import count_rows, make_mesh
from sharding.platforms import CPU, GPU, TPU
from tests.support import families, tiny
from tests.support.models import load_folder
from trainers.horizon_lm_trainer import HorizonLMTrainer
from trainers.step import planning
from trainers.step.learner import Learner
from trainers.step.planning import PlanRequest, candidate_plans
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout

LENGTHS = (3, 51, 150, 17, 64, 130, 9, 40, 77, 101)
PLAIN_SGD = ("~trainer.groups.slow", "trainer.groups.all={_target_:optax.sgd,lr:1}")
REPLICATED = ("model.sharding.rules=[]", "trainer.groups.all.momentum=0.9")
BASELINE_RULES = "model.sharding.rules=[{pattern:embed,spec:[fsdp,null]},{pattern:mlp,spec:[null,null,fsdp]}]"
SIMULATED_GPU = GPU.on(jax.devices()[0])


def as_on_a_gpu(recompute="none", devices=1, **changes):
    platform = dataclasses.replace(SIMULATED_GPU, **changes)
    return {"platform": platform, "backend": "cudnn", "plan": (480, recompute, 100, 3), "devices": devices}


def episodes(seed_of_first=0):
    def episode(number, length):
        tokens = np.random.default_rng(number or seed_of_first).integers(0, 264, length)
        is_assistant = np.arange(length) >= length // 3
        return Example.from_sequence(tokens, np.where(is_assistant, 1, 0.1), 2 * number + ~is_assistant)

    return [episode(number, length) for number, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        tied: tiny.write_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=tied) for tied in (True, False)
    }


@functools.cache
def formula(folder):
    """The loss and its gradient, with every episode padded in a row of its own."""
    model, params = load_folder(folder)
    model = dataclasses.replace(model, attention=BACKENDS["plain"])
    tokens, weights = np.zeros((2, len(LENGTHS), max(LENGTHS)))
    for row, example in enumerate(episodes()):
        tokens[row, : len(example.tokens)], weights[row, example.targets.sources + 1] = (
            example.tokens,
            example.targets.weights,
        )

    def loss(params):
        log_probs = jax.nn.log_softmax(model(params, tokens.astype(int))[:, :-1])
        picked = jnp.take_along_axis(log_probs, tokens[:, 1:, None].astype(int), axis=-1)[..., 0]
        return -(picked * weights[:, 1:]).sum() / weights.sum()

    return params, *jax.jit(jax.value_and_grad(loss))(params)


def make_config(*overrides):
    settings = (
        "model.compute_dtype=float32",
        f"data.collator.cluster_length={len(LENGTHS)}",
        "data.collator.max_length=150",
    )
    return load_config(
        ["name=horizon", "initialization=unused", "data.dataset.path=unused", *settings, *PLAIN_SGD, *overrides]
    )


def make_programs(folder, *overrides, devices=1, plan=(256, "none", 64), backend="blockwise", platform=CPU, **shape):
    config, stored = make_config(*overrides), open_model(str(folder))
    architecture = dataclasses.replace(stored.architecture, **shape)
    mesh = make_mesh(config.mesh, jax.devices()[:devices])
    layout = StateLayout.from_config(config, architecture, mesh, platform=platform)
    return Programs(layout, HorizonLMTrainer(config).row_sums, backend_for(backend, platform), Plan(*plan))


def one_update(folder, programs, examples=None):
    learner = Learner(programs, programs.layout.load(open_model(str(folder)).weights(), None))
    batches = pack(
        examples or episodes(), count_rows(programs.layout.mesh), programs.plan.row_tokens, programs.plan.lanes
    )
    return learner.update(batches, {"all": 1.0}, None), learner.state.params


@pytest.mark.parametrize(
    ("tied", "overrides", "options"),
    [
        (True, [], {}),
        (True, [], {"plan": (150, "layer", 7)}),
        pytest.param(False, [], {"plan": (1024, "mlp", 1024), "backend": "plain"}, marks=pytest.mark.long),
        pytest.param(False, [], {"devices": 2}, marks=pytest.mark.long),
        (True, [BASELINE_RULES], {"devices": 4, "plan": (192, "layer", 48)}),
        pytest.param(False, [], {"devices": 8, "plan": (256, "mlp", 100)}, marks=pytest.mark.long),
        pytest.param(True, ["mesh.data_axis_size=2"], {"devices": 8}, marks=pytest.mark.long),
        (
            False,
            ["mesh.data_axis_size=4", "model.sharding.rules=[{pattern:mlp,spec:[null,[data,fsdp]]}]"],
            {"devices": 8},
        ),
        pytest.param(False, ["mesh.tensor_axis_size=2"], {"devices": 8}, marks=pytest.mark.long),
        pytest.param(
            True, ["mesh.sequence_axis_size=4"], {"devices": 8, "plan": (256, "layer", 20)}, marks=pytest.mark.long
        ),
        (False, ["mesh={data_axis_size:2,sequence_axis_size:2,tensor_axis_size:2}", BASELINE_RULES], {"devices": 8}),
        (False, [*REPLICATED, "trainer.shard_optimizer=true", "trainer.offload_optimizer=true"], {"devices": 8}),
        (True, [BASELINE_RULES], as_on_a_gpu("mlp", 4)),
        (False, ["mesh={data_axis_size:2,sequence_axis_size:2,tensor_axis_size:2}"], as_on_a_gpu("layer", 8)),
        (False, [], as_on_a_gpu(devices=2, unrolled_layers=0)),
    ],
)
def test_loss_and_gradients_do_not_depend_on_packing_chunks_recomputation_or_mesh(tied, overrides, options, folders):
    before, loss, gradients = formula(folders[tied])
    result, after = one_update(folders[tied], make_programs(folders[tied], "trainer.frozen=[]", *overrides, **options))
    assert result.sums["loss"] / result.sums["divisor"] == pytest.approx(float(loss), rel=1e-6)
    assert result.grad_norm == pytest.approx(np.sqrt(sum(np.sum(np.square(g)) for g in gradients.values())), rel=1e-5)
    for path, gradient in gradients.items():
        np.testing.assert_allclose(
            np.asarray(before[path]) - np.asarray(after[path]), gradient, atol=2e-6, err_msg=path
        )


@pytest.mark.long_except("True-options0", "True-options2")
@pytest.mark.parametrize(
    ("tied", "options"), [(True, {"plan": (200, "layer", 33)}), (False, {"devices": 2}), (True, as_on_a_gpu(devices=2))]
)
def test_bfloat16_is_the_same_update_to_its_precision(tied, options, folders):
    before, loss, gradients = formula(folders[tied])
    programs = make_programs(folders[tied], "trainer.frozen=[]", "model.compute_dtype=bfloat16", **options)
    result, after = one_update(folders[tied], programs)
    assert result.sums["loss"] / result.sums["divisor"] == pytest.approx(float(loss), rel=2e-3)
    for path, gradient in gradients.items():
        error = np.asarray(before[path]) - np.asarray(after[path]) - np.asarray(gradient)
        assert after[path].dtype == jnp.float32
        assert np.linalg.norm(error) < 0.1 * np.linalg.norm(gradient), path


@pytest.mark.parametrize("options", [{"devices": 2}, as_on_a_gpu(devices=2)], ids=["scan", "unrolled"])
def test_frozen_layers_stay_and_have_no_gradient_buffer(options, folders):
    before, _, gradients = formula(folders[False])
    frozen = "trainer.frozen=[embed,{pattern:mlp,layers:[1]},{pattern:layers,layers:[0]}]"
    programs = make_programs(folders[False], frozen, **options)
    _, after = one_update(folders[False], programs)
    for path, gradient in gradients.items():
        still = slice(None) if "embed" in path else [0, 1] if "mlp" in path else [0] if "layers" in path else []
        np.testing.assert_array_equal(np.asarray(after[path])[still], np.asarray(before[path])[still])
        expected = np.array(gradient)
        expected[still] = 0
        np.testing.assert_allclose(
            np.asarray(before[path]) - np.asarray(after[path]), expected, atol=2e-6, err_msg=path
        )
    assert "embed_tokens/embedding" not in programs.layout.gradients
    assert programs.layout.gradients["layers/mlp/up_proj/kernel"].shape == (1, 1, 32, 48)


def test_frozen_parameters_cost_no_products_no_optimizer_state_and_no_float32_copy(folders):
    def products(frozen):
        return make_programs(folders[False], f"trainer.frozen={frozen}").accumulate.as_text().count(" dot(")

    assert products("[embed]") - products("[embed,lm_head,mlp]") == 4
    layout = make_programs(
        folders[False], "model.compute_dtype=bfloat16", "trainer.groups.all._target_=optax.adam"
    ).layout
    assert layout.params["lm_head/kernel"].dtype == jnp.bfloat16
    assert not {"lm_head/kernel", "embed_tokens/embedding"} & layout.optimizer_state["all"].keys()


def test_changing_one_episode_changes_no_other_episodes_loss(folders):
    programs = make_programs(folders[True], "trainer.frozen=[]")
    first, second = (one_update(folders[True], programs, episodes(seed))[0].sums["nll"] for seed in (0, 99))
    assert (first[0] != second[0]).any()
    np.testing.assert_array_equal(first[1:], second[1:])


def test_a_batch_without_weight_has_loss_0_and_changes_nothing(folders):
    silent = [Example.from_sequence(np.arange(9), np.zeros(9), np.zeros(9, int))]
    result, after = one_update(folders[True], make_programs(folders[True], "trainer.frozen=[]"), silent)
    assert (result.sums["loss"], result.grad_norm, result.applied) == (0, 0, True)
    np.testing.assert_array_equal(after["norm/scale"], formula(folders[True])[0]["norm/scale"])


def collective_shapes(program, kind):
    lines = re.findall(rf"= (.*?) {kind}(?:-start)?\(", program.as_text())
    return {shape for line in lines for shape in re.findall(r"\[([\d,]*)\]", line)}


def test_weights_are_gathered_a_layer_at_a_time_and_replicated_gradients_are_reduced_once(folders):
    programs = make_programs(folders[True], BASELINE_RULES, devices=4)
    assert collective_shapes(programs.accumulate, "all-gather") == {"264,32", "32,48", "48,32"}
    assert collective_shapes(programs.accumulate, "all-reduce") == {"", "10,2"}  # the loss's sums
    assert "3,32,64" in collective_shapes(programs.reduce, "all-reduce")
    assert not collective_shapes(programs.apply, "all-reduce") | collective_shapes(programs.apply, "all-gather")


def splash_kernels_in_use(lowered):
    """Lowering leaves in a kernel whose results nothing reads, which the compiler would drop."""
    for function in lowered.as_text().split("func.func"):
        for results, kernel in re.findall(r'(%\d+):\d = .* kernel_name = "splash_mha_([a-z]+)', function):
            if f"{results}#" in function:
                yield kernel


@pytest.fixture
def lower_for_a_tpu(monkeypatch):
    """Lowering needs no libtpu, and applies Pallas's rules for a TPU, which interpret mode leaves out."""
    monkeypatch.setattr(
        Programs, "_compile", lambda _, jitted, *types: jitted.trace(*types).lower(lowering_platforms=("tpu",))
    )

    def lower(folder, *overrides, recompute="none"):
        platform = dataclasses.replace(TPU, expert_kernel="megablox")
        options = {"devices": 8, "plan": (1024, recompute, 256), "backend": "splash", "platform": platform}
        return make_programs(folder, "model.compute_dtype=bfloat16", *overrides, **options)

    return lower


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma4", ["model.lora.dropout=0.1", "model.quantize=nf4"]),
        ("qwen3_5_moe", ["mesh.expert_axis_size=4"]),
        ("gpt_oss", ["mesh.tensor_axis_size=2"]),
    ],
)
def test_every_kind_of_layer_lowers_for_a_tpu(name, overrides, lower_for_a_tpu, tmp_path):
    programs = lower_for_a_tpu(families.write_model(tmp_path, name), *overrides)
    assert set(splash_kernels_in_use(programs.accumulate)) == {"dkv", "dq", "fwd"}
    assert ("call @tgmm" in programs.accumulate.as_text()) == (name in families.MIXTURES)


@pytest.mark.parametrize(("recompute", "forward_passes"), [("none", 1), ("mlp", 1), ("layer", 2)])
@pytest.mark.parametrize("mesh", ["{data_axis_size:2}", "{sequence_axis_size:2,tensor_axis_size:2}"])
def test_the_step_lowers_for_a_tpu_and_repeats_attention_only_if_planned(
    mesh, recompute, forward_passes, folders, lower_for_a_tpu
):
    programs = lower_for_a_tpu(folders[True], f"mesh={mesh}", recompute=recompute)
    assert sorted(splash_kernels_in_use(programs.accumulate)) == ["dkv", "dq", *["fwd"] * forward_passes]
    # The CPU's variant would cast no layer ahead, and would keep bfloat16 arrays as integers.
    assert "layers/mlp/up_proj/kernel" in programs.layout.casts
    assert "ui16" not in programs.accumulate.as_text()


def test_memory_is_linear_in_the_length_and_holds_no_whole_logits(folders):
    def activations(length):
        programs = make_programs(folders[True], plan=(length, "none", 64), vocab_size=32768)
        return programs.accumulate.memory_analysis().temp_size_in_bytes

    short, long = activations(2048), activations(8192)
    assert long < 4 * short
    assert long < 8192 * 32768 * 4 / 10


def test_the_plan_recomputes_only_what_does_not_fit(folders):
    config = make_config("data.collator.max_length=1024")
    plans = candidate_plans(PlanRequest.of(config), CPU, Demand([256], 40))
    assert plans == [Plan(1024, policy, 256) for policy in ("none", "mlp", "layer")]
    build = functools.cache(lambda plan: make_programs(folders[True], plan=plan, num_hidden_layers=24))
    needs = [sum(planning.memory_by_part(build(plan)).values()) for plan in plans]
    layout = build(plans[0]).layout
    assert [planning.fit_into_memory(layout, plans, build, budget).plan for budget in needs] == plans
    with pytest.raises(UserError, match=r"does not fit.*optimizer.*activations.*max_length"):
        planning.fit_into_memory(layout, plans, build, needs[-1] - 1)


def test_a_cpu_takes_the_shortest_row_that_its_examples_fill():
    config = make_config("data.collator.max_length=1024")
    # Two of 640 tokens fill a row of 1,280, and one leaves three eighths of 1,024 empty.
    assert candidate_plans(PlanRequest.of(config), CPU, Demand([640], 12))[:2] == [
        Plan(1280, "none", 256),
        Plan(1024, "none", 256),
    ]


def test_an_accelerator_shortens_its_rows_before_it_recomputes():
    plans = candidate_plans(
        PlanRequest.of(make_config("data.collator.max_length=2048", "trainer.num_logit_iterations=4")),
        TPU,
        Demand([1000], 1000),
    )
    assert plans[:3] == [Plan(8192, "none", 1024), Plan(4096, "none", 1024), Plan(8192, "mlp", 1024)]
    assert plans[-1] == Plan(2048, "layer", 512)
    assert {
        plan.recompute
        for plan in candidate_plans(
            PlanRequest.of(make_config("model.gradient_checkpointing=false")), GPU, Demand([100], 1000)
        )
    } == {"none"}


def test_a_gpu_takes_lanes_as_long_as_an_example_and_as_many_as_divide_the_update():
    plans = candidate_plans(
        PlanRequest.of(make_config("data.collator.max_length=1000")), GPU, Demand([1000], 48), rows=2
    )
    assert plans[0] == Plan(24 * 1024, "none", 2048, lanes=24)
    assert {plan.lane_tokens for plan in plans} == {1024}
    assert [plan.lanes for plan in plans if plan.recompute == "none"] == [24, 12, 8, 6, 4, 3, 2, 1]
    assert [(plan.lanes, plan.recompute) for plan in plans[6:8]] == [(2, "none"), (24, "mlp")]


@pytest.mark.parametrize(("tokens", "lanes"), [(8192, 8), (5000, 5), (1999, 1)])
def test_a_row_of_a_given_length_is_cut_into_equal_lanes(tokens, lanes):
    config = make_config("data.collator.max_length=1000", f"trainer.micro_batch_tokens={tokens}")
    assert {
        (plan.row_tokens, plan.lanes) for plan in candidate_plans(PlanRequest.of(config), GPU, Demand([1000], 48))
    } == {(tokens, lanes)}


def test_the_most_lanes_that_fit_are_found_without_compiling_each_number(folders):
    plans = [Plan(256 * lanes, "none", 64, lanes) for lanes in range(16, 0, -1)]
    build = functools.cache(lambda plan: make_programs(folders[True], **as_on_a_gpu() | {"plan": plan}))
    wanted = build(plans[-4])
    budget = sum(planning.memory_by_part(wanted).values())
    assert planning.fit_into_memory(wanted.layout, plans, build, budget) is wanted
    assert build.cache_info().misses <= 4
