"""Running out of memory. Each failure is XLA's own, at an allocation that no machine can serve."""

import dataclasses
import re
import weakref

import jax
import jax.numpy as jnp
import pytest

import tools.generate
from collators.packing import Demand
from configs.loading import load_config
from models.architecture import resolve_architecture
from models.sampling.engine import Engine
from sharding.mesh import make_mesh
from sharding.platforms import GPU
from tests.support.jobs import job, outcomes
from tests.support.rollouts import GrpoRun, write_model
from tests.support.runs import ROOT, call
from trainers.runner import fallback
from trainers.runner.starting_point import StartingPoint
from trainers.step.learner import Learner
from trainers.step.out_of_memory import is_out_of_memory
from trainers.step.planning import PlanRequest, plans_for, smaller_plans
from trainers.step.programs import Plan
from trainers.step.state import StateLayout

THREE = "trainer.max_steps=3"


def exhaust(*_, **__):
    jnp.zeros(2**55, jnp.uint8).block_until_ready()


def fail_updates(monkeypatch, fails):
    """Let an update run, so that it has consumed its data and its donated arrays, and then fail if `fails` says so."""
    update, tried = Learner.update, []

    def failing(self, micro_batches, rates, norm, known, randomness):
        result = update(self, micro_batches, rates, norm, known, randomness)
        if fails(self.programs.plan, randomness[1]):
            tried.append(self.programs.plan)
            exhaust()
        return result

    monkeypatch.setattr(Learner, "update", failing)
    return tried


def twin(run):
    return dataclasses.replace(run, folder=run.folder.with_name("twin"))


def test_the_run_starts_over_and_ends_as_with_the_smaller_plan(run, monkeypatch):
    load, states = StartingPoint.load, []

    def load_alone(self, inputs):
        assert not [each for each in states if each() is not None], "the failed state is still on the device"
        state = load(self, inputs)
        states.extend(map(weakref.ref, state.params.values()))
        return state

    monkeypatch.setattr(StartingPoint, "load", load_alone)
    tried = fail_updates(monkeypatch, lambda plan, _: plan.recompute == "none")
    assert "starts over with a smaller plan" in run.train(THREE).succeeded().err
    assert len(tried) == 1
    (planned := twin(run)).train(THREE, f"model.recompute={run.metadata(3)['plan']['recompute']}").succeeded()
    run.assert_same_as(planned)


@pytest.mark.long
def test_a_resumed_run_gives_up_its_stored_plan_and_keeps_the_new_one(run, monkeypatch):
    for each in (run, planned := twin(run)):
        each.train("trainer.max_steps=2").succeeded()
    tried = fail_updates(monkeypatch, lambda plan, _: plan.recompute != "layer")
    run.train(THREE).succeeded()
    run.train("trainer.max_steps=4").succeeded()
    assert [plan.recompute for plan in tried] == ["none", "mlp"]
    planned.train("trainer.max_steps=4", "model.recompute=layer").succeeded()
    run.assert_same_as(planned)


@pytest.mark.long
def test_the_gpus_step_gives_up_lanes_first(sft, monkeypatch):
    monkeypatch.setattr("trainers.step.layout.platform_of", GPU.on)
    tried = fail_updates(monkeypatch, lambda plan, _: plan.lanes > 1)
    sft.train("trainer.micro_batch_tokens=auto").succeeded()
    plan = Plan(**sft.metadata(3)["plan"])
    assert tried[0].lanes > plan.lanes == 1
    (planned := twin(sft)).train(f"trainer.micro_batch_tokens={plan.row_tokens}").succeeded()
    sft.assert_same_as(planned)


def test_with_no_smaller_plan_the_error_says_what_else_to_change(run, monkeypatch):
    fail_updates(monkeypatch, lambda *_: True)
    outcome = run.train(THREE, "model.gradient_checkpointing=false")
    outcome.failed_with("ran out of memory in update 1", "no smaller plan", "model.lora", "gradient_checkpointing=true")
    assert not run.steps()


@pytest.mark.long
@pytest.mark.parametrize(("hosts", "step"), [(2, 1), (1, 3)], ids=["several hosts", "a later update"])
def test_where_it_cannot_start_over_it_names_keys_that_work(hosts, step, run, monkeypatch):
    monkeypatch.setattr(fallback, "hosts", type("Hosts", (), {"count": lambda: hosts}))
    tried = fail_updates(monkeypatch, lambda plan, number: plan.recompute == "none" and number == step)
    outcome = run.train(THREE).failed_with(f"ran out of memory in update {step}")
    run.train(THREE, *re.search(r"again with (.*?)\. ", outcome.err)[1].split()).succeeded()
    assert (len(tried), run.column("step")) == (1, [1, 2, 3])


ONE_HOST_RUNS_OUT = """
import jax
from trainers.step.learner import Learner
update = Learner.update
Learner.update = lambda *given: jax.numpy.zeros(2**55, "uint8") if jax.process_index() else update(*given)
"""


@pytest.mark.long
@pytest.mark.slow
def test_one_of_two_hosts_running_out_ends_both(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_HOST_RUNS_OUT)
    with job(run, 2, PYTHONPATH=f"{tmp_path}:{ROOT}") as processes:
        waiting, failed = outcomes(processes)
    failed.failed_with("ran out of memory in update 1", "model.recompute=mlp")
    assert waiting.status != 0
    assert not run.steps()


def test_a_state_that_cannot_be_loaded_tries_no_other_plan(run, monkeypatch):
    monkeypatch.setattr(StartingPoint, "load", exhaust)
    assert "starts over" not in run.train().failed_with("loading the training state", "more devices").err


@pytest.mark.long
@pytest.mark.parametrize("done", [0, 1], ids=["new", "resumed"])
def test_a_sampler_that_runs_out_takes_fewer_answers_at_a_time(done, tmp_path, monkeypatch):
    run, sample, waves = GrpoRun.within(tmp_path, write_model(tmp_path / "model")), Engine.run, []
    (plain := run.sibling("plain")).train().succeeded()
    if done:
        run.train(f"trainer.max_steps={done}").succeeded()

    def sample_few(self, *arguments):
        waves.append(self.spec.capacity.slots)
        return sample(self, *arguments) if waves[-1] <= 8 else exhaust()

    monkeypatch.setattr(Engine, "run", sample_few)
    run.train().succeeded()
    assert waves[0] == 16
    assert 1 < waves[1] <= 8
    assert [line["completion_ids"] for line in run.rollouts()] == [line["completion_ids"] for line in plain.rollouts()]
    assert run.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-4)
    assert run.metadata(3)["plan"] == plain.metadata(3)["plan"]


def test_generate_names_its_flags(tiny_model, monkeypatch):
    monkeypatch.setattr(Engine, "run", exhaust)
    call(tools.generate.main, [tiny_model, "hello"]).failed_with("ran out of memory in answering", "--batch-size")


def test_falling_back_ends_soon_at_the_plan_with_the_fewest_logits():
    config = load_config(["name=baseline-fixed", "~mesh"])
    mesh = make_mesh(config.mesh, jax.devices()[:1])
    layout = StateLayout.from_config(config, resolve_architecture(config.model), mesh, platform=GPU)
    plans = plans_for(PlanRequest.of(config), layout, Demand([1000], 256))
    tried = plans[:1]
    while smaller := smaller_plans(layout, plans, tried[-1]):
        tried.append(smaller[0])
    assert tried[-1] == Plan(1024, "layer", 256)
    assert len(tried) < 16 < len(plans)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."), True),
        (jax.errors.JaxRuntimeError("INTERNAL: Failed to instantiate CUDA graph: CUDA_ERROR_OUT_OF_MEMORY"), True),
        (ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"), True),
        (ValueError("RESOURCE_EXHAUSTED: Failed to write: No space left on device"), False),
        (jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS"), False),
    ],
)
def test_only_a_lack_of_memory_counts(error, expected):
    assert is_out_of_memory(error) is expected
