"""No wait is silent: long work says how far it is, a hang is ended, and a wrong path is reported first."""

import contextlib
import itertools
import logging
import re
import sys
import threading
import time

import jax
import pytest

from horizonlm_base import activity, watchdog
from horizonlm_base.activity import counted, describe_activities, doing
from horizonlm_base.errors import log, logging_in_notebook, logging_to_terminal
import horizonlm
import tools.evaluate
import tools.generate
import tools.preview
from horizonlm_store import stored_model
from models import weights
from sharding import hosts
from tests.support.buckets import free_port
from tests.support.runs import call, read_tensors
from trainers.runner import lifecycle
from trainers.step.programs import Programs


@pytest.fixture
def await_line(monkeypatch):
    """Hold up the caller until the next whole line of progress is logged, and return that."""
    monkeypatch.setattr(activity, "SECONDS_BETWEEN_LINES", 0.01)
    lines = []
    monkeypatch.setattr(log, "filters", [*log.filters, lambda record: lines.append(record.getMessage()) or True])

    def wait():
        seen, deadline = len(lines), time.monotonic() + 30
        while len(lines) < seen + 2:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return re.fullmatch(r"After \d:\d\d:\d\d, still (.*)\.", lines[-1])[1]

    return wait


@pytest.fixture
def fresh_programs(monkeypatch):
    monkeypatch.setattr(lifecycle, "Programs", Programs)  # Other tests share theirs.


def spy(monkeypatch, owner, name, await_line):
    lines, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: lines.append(await_line()) or function(*arguments))
    return lines


def test_lines_name_the_nested_work_and_stay_off_standard_output(await_line, capsys):
    with logging_to_terminal(), doing("cooking"):
        lines = [await_line() for _ in counted("ab", "peeling", "pears")] + [await_line()]
    assert lines == ["cooking: peeling (0 of 2 pears)", "cooking: peeling (1 of 2 pears)", "cooking"]
    out, err = capsys.readouterr()
    assert (out, "still cooking" in err) == ("", True)


def test_an_error_leaves_no_activity_behind():
    with contextlib.suppress(ZeroDivisionError), doing("cooking"):
        pears = counted([0, 1], "peeling", "pears")
        1 / next(pears)
    with doing("washing up"):
        pears.close()
        assert describe_activities() == "washing up"


def test_a_run_says_how_far_it_has_compiled_loaded_and_evaluated(sft, fresh_programs, await_line, monkeypatch):
    traced = []

    class Traced(horizonlm.SFTTrainer):
        def row_sums(self, predictions):
            traced.append(await_line())
            return super().row_sums(predictions)

    loads, batches = spy(monkeypatch, weights, "_load", await_line), spy(monkeypatch, Programs, "place", await_line)
    with logging_to_terminal():
        Traced(horizonlm.load_config(sft.arguments("data.held_out=8"))).train()
    plan = "planning for 128 tokens with recompute=none (0 of 3 programs)"
    assert traced[0] == f"compiling the update: {plan}: tracing `accumulate`"
    assert set(loads) == {"loading the training state: loading arrays (0 of 0 MB)"}
    scored = [line.removeprefix("evaluating: computing the loss ") for line in batches if "evaluating" in line]
    assert [line for line, _ in itertools.groupby(scored)] == ["(0 of 8 rows)", "(4 of 8 rows)"] * 2


@pytest.mark.parametrize("block_bytes", [2**26, 1000], ids=["whole", "in blocks"])
def test_a_download_and_a_load_count_every_byte(block_bytes, tiny_model, hub, monkeypatch):
    ended = []

    @contextlib.contextmanager
    def recorded(*arguments):
        with doing(*arguments) as own:
            yield own
        ended.append((own.done, own.total))

    for module in (weights, sys.modules["horizonlm_base.hub"]):
        monkeypatch.setattr(module, "doing", recorded)
    monkeypatch.setattr(weights, "_BLOCK_BYTES", block_bytes)
    hub.add(name := f"lab/counted-{block_bytes}", tiny_model)
    horizonlm.Sampler(horizonlm.open_model(name), "float32")
    in_memory = sum(4 * array.size for array in read_tensors(tiny_model).values())
    on_disk = sum(file.stat().st_size for file in tiny_model.glob("*.safetensors"))
    assert ended[-1] == (in_memory, in_memory)
    assert (on_disk, on_disk) in ended


def test_a_notebook_shows_the_log_although_its_kernel_has_a_handler(monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()])
    caplog.set_level(logging.WARNING)
    caplog.set_level(logging.NOTSET, log.name)
    for _ in range(2):
        with logging_in_notebook():
            log.info("Shown.")
    assert capsys.readouterr().out == "Shown.\n" * 2


class Ended(Exception):
    pass


@pytest.fixture
def hang(monkeypatch):
    """Wait idly until the watchdog would end the process."""
    has_exited = threading.Event()

    def exit_process(status):
        assert status == 3
        has_exited.set()
        threading.Event().wait()

    def wait(*_, **__):
        assert has_exited.wait(60)
        raise Ended

    monkeypatch.setattr(watchdog.os, "_exit", exit_process)
    return wait


def test_a_compile_that_waits_is_ended_by_the_watchdog(sft, fresh_programs, hang, capfd):
    class Hanging(horizonlm.SFTTrainer):
        row_sums = hang

    with pytest.raises(Ended):
        Hanging(horizonlm.load_config(sft.arguments("trainer.watchdog_timeout=2"))).train()
    assert "No progress for 2 s while compiling the update: planning for" in capfd.readouterr().err


def test_a_busy_compiler_outlasts_the_timeout_but_not_for_ever(monkeypatch, capfd):
    ends = []
    monkeypatch.setattr(watchdog.os, "_exit", lambda status: ends.append(status) or threading.Event().wait())
    readings = itertools.count()
    monkeypatch.setattr(watchdog.time, "process_time", lambda: next(readings))
    monkeypatch.setattr(watchdog, "_LONGEST_COMPUTATION", 0.2)
    with watchdog.Watchdog(0.05).watching("compiling", computes=True):
        while not ends:
            time.sleep(0.01)
    assert next(readings) == pytest.approx(1 + (0.2 + 0.05) / 0.005, abs=2)  # It looks ten times in a timeout.


def test_a_first_collective_that_hangs_is_ended_by_the_watchdog(sft, hang, monkeypatch, capfd):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)
    monkeypatch.setattr(hosts, "exchange", hang)
    monkeypatch.setenv("JAX_ENABLE_PREEMPTION_SERVICE", "false")
    joining = "distributed={coordinator_address: '127.0.0.1:1', num_processes: 2, process_id: 1}"
    with pytest.raises(Ended):
        horizonlm.SFTTrainer(horizonlm.load_config(sft.arguments(joining, "trainer.watchdog_timeout=0.1"))).train()
    assert "No progress for 0.1 s while connecting the hosts' devices" in capfd.readouterr().err


@pytest.mark.slow
def test_a_host_that_never_comes_is_named_as_the_cause(sft):
    address = f"127.0.0.1:{free_port()}"
    joining = f"distributed={{coordinator_address: '{address}', num_processes: 2, process_id: 0, startup_timeout: 1}}"
    with sft.process(joining) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 3
    assert f"while waiting for the other hosts at {address}" in output
    assert "raise distributed.startup_timeout" in output


@pytest.fixture
def no_model_opens(monkeypatch):
    monkeypatch.setattr(stored_model, "_find", lambda *_: pytest.fail("a model was opened"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.dataset.path={here}/stf.jsonl", "No data file matches {here}/stf.jsonl"),
        ("data.dataset.path=lab/misspelt", "lab/misspelt"),
        ("data.eval_dataset.path={here}/*.csv", "No data file matches {here}/*.csv"),
        ("data.dataset.path={here} data.dataset.data_files=a.jsonl", "No data file matches {here}/a.jsonl"),
        ("data.collator.chat_template=chatlm.jinja", "data.collator.chat_template names chatlm.jinja"),
        ("data.collator.tokenizer_url={here}/tokeniser", "Did you mean {here}/tokenizer?"),
        ("recipe=distill trainer.teacher={here}/taecher", "no model in {here}/taecher, which trainer.teacher"),
        (
            "recipe=grpo data.collator.max_completion_length=8 trainer.rewards=[rewrds.py:brief]",
            "names rewrds.py, which is no file",
        ),
        ("trainer.tasks.names=[own] trainer.tasks.include_path=[taks]", "include path taks"),
        ("trainer.max_stpes=3", "Did you mean trainer.max_steps?"),
    ],
)
def test_a_misspelling_is_reported_before_any_model_is_opened(overrides, message, sft, tmp_path, no_model_opens):
    (tmp_path / "tokenizer").mkdir()
    sft.train(*overrides.format(here=tmp_path).split()).failed_with(message.format(here=tmp_path))


def test_other_commands_report_it_first_too(sft, no_model_opens):
    call(tools.generate.main, [sft.model, "--file", "promts.txt"]).failed_with("promts.txt")
    call(tools.preview.main, sft.arguments("data.dataset.path=stf.jsonl")).failed_with("stf.jsonl")
    call(tools.evaluate.main, [sft.model, "--tasks", "own", "--include-path", "taks"]).failed_with("taks")
