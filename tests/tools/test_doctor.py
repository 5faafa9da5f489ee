import itertools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import tools.doctor
from models.kernels import backends
from models.kernels.attention import plain_attention
from models.kernels.expert_backends import ExpertShape
from sharding.platforms import GPU, TPU
from tests.support.runs import call
from tools import diagnosis, kernel_checks
from tools.diagnosis import SMALL, StepChecks
from trainers.step.kernel_timings import KernelTimings


@pytest.fixture
def short_cases(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_checks, "_ATTENTION_CASES", {"few tokens": (SMALL.attentions[0], 200)})
    for name, value in {"_TIMED_HEADS": [8], "_TIMED_LANES": 1, "_TIMED_LENGTH": 256, "_CALLS": 1}.items():
        monkeypatch.setattr(kernel_checks, name, value)
    monkeypatch.setattr(kernel_checks, "_EXPERTS", ExpertShape(4, 2, 64, 64, 100))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.long_except("short")
@pytest.mark.slow
@pytest.mark.parametrize(("cases", "devices"), [(1, 1), (None, 2)], ids=["short", "whole"])
def test_a_sound_machine_passes_without_the_libraries_that_read_data(cases, devices, user_env, tmp_path):
    script = (
        "import sys, tools.doctor; sys.modules.update(dict.fromkeys(['hydra', 'grain', 'datasets', 'orbax']));"
        f"import tools.kernel_checks as k; k._ATTENTION_CASES = dict(list(k._ATTENTION_CASES.items())[:{cases}]);"
        "sys.exit(tools.doctor.main(sys.argv[1:]))"
    )
    environment = user_env | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    subprocess.run([sys.executable, "-c", script, "--json", tmp_path / "found.json"], env=environment, check=True)
    report = json.loads((tmp_path / "found.json").read_text())
    facts = {finding["name"]: finding["facts"] for finding in report["findings"]}
    assert report["passed"]
    assert (facts["Versions"]["jax"], facts["Devices"]["count"]) == (jax.__version__, devices)
    assert 0 < facts["A bfloat16 update against float32"]["gradient_error"] < 0.05
    assert facts["Repeating an update"]["repeats"]
    assert facts["Step"]["tokens_per_second"] > 0


def ignores_branches(layout, **_):
    return plain_attention(layout._replace(branches=jnp.zeros_like(layout.branches)))


def test_a_faulty_kernel_fails_and_the_other_checks_still_run(short_cases, monkeypatch, tmp_path):
    def crash(*_, **__):
        raise RuntimeError("the driver is gone")

    monkeypatch.setitem(vars(backends.BACKENDS["cudnn"]), "build", ignores_branches)
    monkeypatch.setattr(diagnosis, "local_platform", lambda: GPU.on(jax.devices()[0]))
    monkeypatch.setattr(StepChecks, "_prepare", crash)
    outcome = call(tools.doctor.main, ["--json", tmp_path / "found.json"]).failed_with("Attention by cudnn; A bfloat16")
    verdicts = {each["name"]: each["verdict"] for each in json.loads((tmp_path / "found.json").read_text())["findings"]}
    assert (verdicts["Attention by blockwise"], verdicts["Matrix rate"]) == ("passed", "measured")
    assert "the driver is gone" in outcome.out


@pytest.mark.slow
def test_the_candidates_are_timed_for_later_runs(short_cases, monkeypatch):
    monkeypatch.setattr(diagnosis, "local_platform", lambda: TPU.on(jax.devices()[0]))
    findings = list(itertools.takewhile(lambda each: each.name != "Timings", checks := diagnosis.run_checks()))
    checks.close()
    verdicts = {each.name.rpartition(" ")[2]: each.verdict for each in findings[2:]}
    assert verdicts == {
        "splash": "passed",
        "blockwise": "passed",
        "megablox": "passed",
        "loop": "measured",
        "xla": "passed",
    }
    timings = KernelTimings.load(jax.devices()[0])
    assert (timings.attention.keys(), timings.experts.keys()) == ({"splash", "blockwise"}, {"megablox", "loop"})


@pytest.mark.long
@pytest.mark.slow
def test_an_update_with_a_wrong_gradient_fails(monkeypatch):
    def has_no_value_gradient(layout, **_):
        return lambda query, key, value, scale: plain_attention(layout)(query, key, jax.lax.stop_gradient(value), scale)

    monkeypatch.setattr(jax, "local_devices", lambda devices=jax.devices()[:1]: devices)  # noqa: B008
    updates = StepChecks(GPU.on(jax.devices()[0]), "cudnn")
    assert updates.check_update()[0] == "passed"
    monkeypatch.setitem(vars(backends.BACKENDS["cudnn"]), "build", has_no_value_gradient)
    assert updates.check_update()[0] == "failed"


@pytest.mark.long
@pytest.mark.slow
def test_a_card_without_bfloat16_is_checked_in_float32_and_without_cudnn(short_cases, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda devices=jax.devices()[:1]: devices)  # noqa: B008
    monkeypatch.setattr(diagnosis, "local_platform", lambda: GPU.for_capability((7, 5)).on(jax.devices()[0]))
    out = call(tools.doctor.main, []).succeeded().out
    assert "A float32 update against plain attention: the loss is off by 0.000%, and the worst gradient by 0.0%" in out
    assert "TFLOP/s in float32" in out
    assert "cudnn" not in out


@pytest.mark.parametrize(("deterministic", "verdict"), [(False, "note"), (True, "failed")])
def test_a_gpu_may_vary_only_without_the_switch(deterministic, verdict, monkeypatch):
    losses = iter(range(9))
    monkeypatch.setattr(StepChecks, "_prepare", lambda *_, **__: (None, None))
    monkeypatch.setattr("tools.diagnosis._loss_and_gradients", lambda *_: (next(losses), {}))
    assert StepChecks(GPU, "cudnn").check_repeats(deterministic)[0] == verdict


def test_a_plug_in_of_another_version_fails(monkeypatch):
    monkeypatch.setattr(diagnosis, "installed_versions", lambda: {"jaxlib": "0.11.2", "jax-cuda12-plugin": "0.10.2"})
    verdict, summary, _ = diagnosis.check_versions()
    assert verdict == "failed"
    assert "Install jax-cuda12-plugin in the version of jaxlib" in summary


def test_a_gpu_that_jax_does_not_use_fails_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    assert diagnosis.check_devices(tmp_path)[0] == "note"
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    assert diagnosis.check_devices(tmp_path)[0] == "failed"


def test_a_file_that_cannot_be_written_is_refused_first(tmp_path):
    assert not call(tools.doctor.main, ["--json", tmp_path / "no" / "found.json"]).failed_with("folder that exists").out
