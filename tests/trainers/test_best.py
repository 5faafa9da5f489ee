"""The best step, and early stopping. A callback gives each evaluation its score."""

import re
import shutil

import pytest

import trainers.run
from configs.schema import CheckpointConfig
from horizonlm import Callback, SFTTrainer, UserError, load_config, open_model
from horizonlm_store.checkpoints.retention import best_first
from tests.support import tiny
from tests.support.runs import SftRun, assert_same_arrays, call, export, read_tensors

SCORES = {0: 9, 2: 3, 4: 5, 6: 4, 8: 5, 10: 7}
KEYS = "data.held_out=2", "trainer.eval_interval=2", "trainer.checkpoint.best_metric=accuracy", "trainer.max_steps=6"
KEEP = "trainer.checkpoint.keep_best=1"


class Scoring(Callback):
    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def after_update(self, run, metrics):
        if run.step == self.stop_at:
            run.stop()

    def after_evaluation(self, run, metrics):
        return {"accuracy": SCORES[run.step]}


def train(run, *overrides, stop_at=None):
    return SFTTrainer(load_config(run.arguments(*KEYS, *overrides)), callbacks=[Scoring(stop_at)]).train()


@pytest.fixture(autouse=True)
def _on_one_device(one_device):
    pass


def test_a_run_with_keep_best_stands_for_its_best_step(sft, tmp_path, caplog):
    with caplog.at_level("INFO", "horizonlm"):
        result = train(sft, KEEP, "trainer.export_final=true")
    assert "The best step is 4" in caplog.text
    assert (sft.steps(), result.step, result.model.checkpoint.step) == ([4, 6], 6, 4)
    assert [open_model(sft.folder, step).checkpoint.step for step in (None, "best", "last")] == [4, 4, 6]
    export(sft.folder, tmp_path / "four", "--step", 4).succeeded()
    assert_same_arrays(read_tensors(sft.folder / "export"), read_tensors(tmp_path / "four"))
    export(sft.folder, tmp_path / "last", "--step", "last").succeeded()
    assert "for 6 updates" in (tmp_path / "last" / "README.md").read_text()
    for name, keys, step in (("best", [], 4), ("newest", ["initialization_step=last"], 6)):
        (child := SftRun(tmp_path / name, sft.folder, sft.data)).train("trainer.max_steps=1", *keys).succeeded()
        assert child.metadata(1)["origins"]["initialization"]["step"] == step
    shutil.rmtree(sft.saved(4))
    shutil.rmtree(sft.saved(4, "resume"), ignore_errors=True)
    with pytest.raises(UserError, match="is 4, whose checkpoint is gone"):
        open_model(sft.folder)


@pytest.mark.long
@pytest.mark.slow
def test_a_sweep_compares_its_runs_at_their_best_steps(sft):
    arguments = ["--multirun", *sft.arguments(*KEYS[:2], KEEP, "trainer.max_steps=4", "seed=choice(1,2)")]
    out = call(trainers.run.main, [*arguments, "trainer.checkpoint.best_is=highest"]).succeeded().out
    for name in ("seed-1", "seed-2"):
        lines = SftRun(sft.folder / name, None, None).metrics()
        loss, step = max((line["eval_loss"], line["step"]) for line in lines if "eval_loss" in line)
        assert re.search(rf"{name} .*eval_loss {loss:.4g} .*at its best step, {step}\n", out)


def test_the_lowest_loss_is_best_also_without_keep_best(sft):
    sft.train(
        *KEYS[:2], "trainer.checkpoint.interval=2", "trainer.max_steps=6", "trainer.groups.slow.lr=0.3"
    ).succeeded()
    losses = {line["step"]: line["eval_loss"] for line in sft.metrics() if "eval_loss" in line}
    assert open_model(sft.folder, "best").checkpoint.step == min(losses, key=losses.get)
    assert open_model(sft.folder).checkpoint.step == 6


@pytest.mark.long_except("4", "None")
@pytest.mark.parametrize("stop_at", [None, 4, 5])
def test_patience_ends_the_run_at_the_same_step_however_it_is_stopped_and_wherever_it_goes_on(sft, tmp_path, stop_at):
    keys = (
        KEEP,
        "trainer.max_steps=10",
        "trainer.early_stopping_patience=2",
        f"trainer.checkpoint.persist_root={tmp_path / 'copy'}",
    )
    if stop_at:
        assert not train(sft, *keys, stop_at=stop_at).finished
        shutil.rmtree(sft.folder)
    for _ in range(2):
        result = train(sft, *keys)
        assert (result.finished, result.step, result.best_step) == (True, 8, 4)
    assert open_model(tmp_path / "copy" / "x").checkpoint.step == 4


def test_a_metric_that_no_evaluation_gives_is_named_before_training(sft):
    sft.train(*KEYS, KEEP, "trainer.checkpoint.best_metric=los").failed_with("best_metric", "Did you mean eval_loss?")
    assert not sft.metrics()


def test_scores_on_other_rows_do_not_compete(sft, tmp_path):
    first, second = (tiny.write_rows(tmp_path / f"{n}.jsonl", [{"prompt": n, "completion": "b"}]) for n in "xy")
    keys = "data.held_out=null", KEEP
    assert train(sft, *keys, f"data.eval_dataset.path={first}", "trainer.max_steps=4").best_step == 4
    with pytest.raises(UserError, match="do not compare"):
        train(sft, *keys, f"data.eval_dataset.path={second}")
    assert (
        train(sft, *keys, f"data.eval_dataset.path={second}", "trainer.checkpoint.accept_changes=true").best_step == 6
    )
    assert open_model(sft.folder).checkpoint.step == 6


@pytest.mark.parametrize(
    ("metric", "best"),
    [
        ("eval_tasks/error_detection/acc", 2),
        ("rewards/no_error/mean", 2),
        ("eval_tasks/a/word_perplexity", 1),
        ("kl", 1),
    ],
)
def test_the_metric_and_not_its_tasks_name_says_which_way_is_better(metric, best):
    assert best_first({1: 0.1, 2: 0.9}, CheckpointConfig(best_metric=metric))[0] == best
