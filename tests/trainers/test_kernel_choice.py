"""Which kernels a run takes, with each platform's settings on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from horizonlm_base.errors import UserError
from collators.packing import Demand
from configs.loading import load_config
from configs.schema import ArchitectureConfig
from horizonlm import SFTTrainer
from models.architecture import Architecture, resolve_architecture
from models.kernels import backends, expert_backends, grouped
from models.kernels.attention import plain_attention
from models.kernels.cudnn import cudnn_attention
from models.kernels.paged_hopper import HopperPagedKernel
from sharding.platforms import CPU, GPU, TPU
from tests.support import families
from tests.support.steps import layout_of
from tools import kernel_checks
from tools.benchmarks.synthetic import QWEN3_30B_IN_PART
from trainers.step import kernel_choice
from trainers.step.kernel_choice import KernelChoice, Kernels
from trainers.step.kernel_timings import KernelTimings
from trainers.step.programs import Plan

SHAPE = Architecture(
    8, 8, 8, 1, num_attention_heads=4, num_key_value_heads=2, head_dim=16, model_type="mistral", sliding_window=200
)
DENSE = dataclasses.replace(SHAPE, head_dim=128, sliding_window=None)
TINY_MIXTURE = resolve_architecture(
    ArchitectureConfig(
        model_type="mixtral",
        vocab_size=8,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
)
FEW_WIDE_EXPERTS = dataclasses.replace(TINY_MIXTURE, hidden_size=4096, intermediate_size=14336)
H100, A100 = GPU.for_capability((9, 0)), GPU.for_capability((8, 0))
CHATS = np.random.default_rng(0).lognormal(np.log(400), 0.9, 512).astype(int).tolist()


@pytest.fixture(autouse=True)
def _own_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def all_pass(monkeypatch):
    for check in ("find_mismatch", "find_expert_mismatch", "find_paged_mismatch"):
        monkeypatch.setattr(kernel_choice, check, lambda *_: None)


def choice_for(platform, shape=SHAPE, dtype="bfloat16", lengths=(640,), earlier=None, **requested):
    layout = layout_of(shape, f"model.compute_dtype={dtype}", devices=1, platform=platform)
    return KernelChoice(layout, Demand(lengths, 128), Kernels(**requested), earlier)


def choose(platform, shape=SHAPE, lane=640, **options):
    return choice_for(platform, shape, **options).for_plan(Plan(2 * lane, "none", 64, 2))


def store_timings(**timings):
    return KernelTimings(**timings).store(jax.devices()[0])


@pytest.mark.parametrize(("platform", "name"), [(GPU, "cudnn"), (TPU, "splash"), (CPU, "blockwise")])
def test_auto_takes_a_fused_kernel_that_passes_the_check(platform, name):
    assert (choose(platform).attention, choose(platform, dtype="float32").attention) == (name, "blockwise")


@pytest.mark.parametrize(
    ("platform", "lengths", "lane", "name"),
    [
        (H100, [8192], 8192, "cudnn"),
        (H100, [366], 1280, "cudnn"),  # The untried kernel would gain less than a factor of 2.
        (H100, CHATS, 8192, "block_sparse"),
        (H100, [16384], 16384, "block_sparse"),
        (A100, CHATS, 8192, "cudnn"),
        (A100, [16384], 16384, "blockwise"),
        (TPU, [16384], 16384, "splash"),
    ],
)
def test_the_vendors_kernel_comes_first_unless_ours_is_twice_as_fast(platform, lengths, lane, name, all_pass):
    assert choose(platform, DENSE, lane, lengths=lengths).attention == name


@pytest.mark.parametrize(
    ("platform", "shape", "dtype", "name"),
    [
        (H100, QWEN3_30B_IN_PART, "bfloat16", "mosaic"),
        (H100, QWEN3_30B_IN_PART, "float32", "loop"),
        (H100, FEW_WIDE_EXPERTS, "bfloat16", "loop"),
        (A100, QWEN3_30B_IN_PART, "bfloat16", "loop"),
    ],
)
def test_experts_are_grouped_where_the_loop_would_take_twice_as_long(platform, shape, dtype, name, all_pass):
    assert choose(platform, shape, 4096, dtype=dtype).experts == name


def test_measured_times_decide_without_a_margin_and_a_damaged_file_is_named(all_pass, caplog):
    def chosen(sparse, mosaic):
        factors = {"cudnn": 1, "blockwise": 1, "block_sparse": sparse}
        attention = {name: {64: 100, 128: factor} for name, factor in factors.items()}
        store_timings(attention=attention, experts={"loop": 1, "mosaic": mosaic})
        return choose(H100, DENSE, 1280, lengths=[366]).attention, choose(H100, FEW_WIDE_EXPERTS, 4096).experts

    assert chosen(1, 0.8) == ("block_sparse", "mosaic")
    assert chosen(3, 3) == ("cudnn", "loop")
    (file := store_timings()).write_text("{")
    assert choose(H100, DENSE, 1280, lengths=[366]).attention == "cudnn"
    assert str(file) in caplog.text


def test_a_resumed_run_keeps_its_kernels_unless_its_devices_or_keys_are_others(all_pass):
    plan = Plan(8192, "none", 64)
    record = choice_for(H100, QWEN3_30B_IN_PART, lengths=CHATS).record(plan)
    attention = {"cudnn": {128: 1}, "blockwise": {128: 1}, "block_sparse": {128: 50}}
    store_timings(attention=attention, experts={"loop": 1, "mosaic": 50})

    def resumed(earlier, **requested):
        return choice_for(H100, QWEN3_30B_IN_PART, lengths=CHATS, earlier=earlier, **requested).for_plan(plan)

    assert resumed(record) == ("block_sparse", "mosaic")
    assert resumed(None) == resumed(record | {"chosen_for": ["a T4", "auto", "auto"]}) == ("cudnn", "loop")
    assert resumed(record, attention="blockwise").attention == "blockwise"


@pytest.mark.slow
def test_a_run_stores_its_kernels_and_resumes_with_them_after_the_doctor_has_found_others_faster(sft, tmp_path, caplog):
    def train(run, steps):
        settings = "model.compute_dtype=bfloat16", f"trainer.max_steps={steps}", "model.attention_backend=blockwise"
        with caplog.at_level("INFO", "horizonlm"):
            SFTTrainer(load_config(run.arguments(*settings))).train(H100)
        return run.metadata(steps)["kernels"]["experts"]

    sft.model = families.write_model(tmp_path / "model", "mixtral")
    store_timings(experts={"loop": 1000, "mosaic": 1})
    assert train(sft, 1) == "mosaic"
    store_timings(experts={"loop": 1, "mosaic": 1000})
    assert train(sft, 2) == "mosaic"
    assert caplog.text.count("blockwise attention, experts as grouped products (mosaic)") == 2


def ignores_segments(layout):
    return plain_attention(layout._replace(segments=jnp.ones_like(layout.segments)))


def has_no_key_gradient(layout):
    return lambda query, key, *rest: plain_attention(layout)(query, jax.lax.stop_gradient(key), *rest)


def ignores_branches(layout):
    return plain_attention(layout._replace(branches=jnp.zeros_like(layout.branches)))


def ignores_the_window(layout):
    return plain_attention(layout._replace(earliest=None))


def fails_when_long(layout):
    return (ignores_segments if layout.segments.shape[1] > 512 else plain_attention)(layout)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        *((kernel, "output differs") for kernel in (ignores_segments, ignores_branches, ignores_the_window)),
        (fails_when_long, "on 640 packed tokens"),
        (has_no_key_gradient, "key gradient"),
        (cudnn_attention, "failed"),
    ],
)
def test_a_faulty_kernel_is_a_warning_for_auto_and_an_error_when_asked_for(kernel, problem, monkeypatch, caplog):
    monkeypatch.setitem(vars(backends.BACKENDS["cudnn"]), "build", lambda layout, **_: kernel(layout))
    assert choose(GPU).attention == "blockwise"
    assert problem in caplog.text
    with pytest.raises(UserError, match=problem):
        choose(GPU, attention="cudnn")


def test_grouped_products_that_take_the_wrong_matrices_are_noticed(monkeypatch, caplog):
    sound = grouped.hopper_products(is_simulated=True)
    faulty = sound._replace(multiply=lambda rows, stack, sizes, _, *rest: sound.multiply(rows, stack, sizes, 0, *rest))
    kernel = dataclasses.replace(expert_backends.GROUPED_KERNELS["mosaic"], products=lambda _: faulty)
    monkeypatch.setitem(expert_backends.GROUPED_KERNELS, "mosaic", kernel)
    store_timings(experts={"loop": 1000, "mosaic": 1})
    assert choose(H100, TINY_MIXTURE, 64, attention="blockwise").experts == "loop"
    assert "falls back from mosaic to loop, which may be slower: its output differs" in caplog.text


@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 2), reason="this JAX has what the kernel needs")
def test_an_older_jax_is_named_as_the_cause_of_a_fallback(caplog):
    assert choose(H100, lane=1024, lengths=[20]).attention == "cudnn"
    assert "it needs JAX 0.11.2 or later" in caplog.text


@pytest.mark.parametrize(
    ("platform", "requested", "message"),
    [
        (CPU, {"attention": "splash"}, "does not run on a cpu"),
        (A100, {"attention": "block_sparse"}, "other than Hopper's"),
        (A100, {"attention": "plain", "experts": "mosaic"}, "mosaic needs a Hopper card"),
    ],
)
def test_a_kernel_of_another_platform_is_refused(platform, requested, message):
    with pytest.raises(UserError, match=message):
        choose(platform, TINY_MIXTURE, **requested)


def test_the_sampler_takes_each_platforms_kernels_unless_one_was_timed_as_slower(all_pass):
    assert choice_for(H100, TINY_MIXTURE).for_sampling() == ("blockwise", "paged_mosaic", "mosaic")
    assert choice_for(H100, TINY_MIXTURE, attention="blockwise", experts="loop").for_sampling()[1:] == ("xla", "loop")
    assert choice_for(H100, dtype="float32").for_sampling().paged == choice_for(A100).for_sampling().paged == "xla"
    on_a_tpu = dataclasses.replace(choice_for(TPU).layout, platform=TPU)
    assert KernelChoice(on_a_tpu, Demand([], 0)).for_sampling().paged == "ragged_paged"
    earlier = (first := choice_for(H100)).record(Plan(640, "none", 64), first.for_sampling())
    store_timings(paged={"paged_mosaic": 2.0, "xla": 1.0})
    assert choice_for(H100).for_sampling().paged == "xla"
    assert choice_for(H100, earlier=earlier).for_sampling().paged == "paged_mosaic"


def test_the_sampler_falls_back_from_a_kernel_that_fails_its_check(monkeypatch, caplog):
    monkeypatch.setattr(HopperPagedKernel, "attend", lambda *given: given[-1])
    assert choice_for(H100).for_sampling().paged == "xla"
    assert "falls back from paged_mosaic to xla" in caplog.text


def test_the_doctor_times_paged_attention_where_there_is_a_choice(monkeypatch):
    monkeypatch.setattr(kernel_checks, "_TIMED_ROWS", 2)
    monkeypatch.setattr(kernel_checks, "find_paged_mismatch", lambda *_: None)
    verdict, line, facts = (checks := kernel_checks.KernelChecks(H100.on(jax.devices()[0]), "bfloat16")).check_paged(
        "xla"
    )
    assert (verdict, checks.timings.paged) == ("passed", {"xla": facts["seconds"]})
    assert "GB/s" in line
