"""A run keeps to what it depends on: its files, its held-out rows, the models that it began with, and its metadata."""

import json
import os
import shutil

import datasets
import pytest

from horizonlm_base.errors import UserError
import tools.evaluate
import tools.spectrum
import trainers.run
from configs.loading import load_config
from horizonlm import SFTTrainer
from tests.support import pairs, tiny
from tests.support.pairs import DpoRun
from tests.support.runs import FIXTURES, call, export
from trainers.runner.loop import Loop

ACCEPT = "trainer.checkpoint.accept_changes=true"


def rows(numbers):
    return [{"question": f"q{n}", "answer": "a" * (1 + n % 37) + str(n)} for n in numbers]


def after_update(monkeypatch, step, act):
    record = Loop._evaluate_and_log

    def record_and_act(loop, *arguments):
        record(loop, *arguments)
        if loop.progress.step == step:
            act()

    monkeypatch.setattr(Loop, "_evaluate_and_log", record_and_act)


def evaluate(model, *overrides):
    return call(tools.evaluate.main, [model, *overrides, "--json"])


def write_source(path, count):
    if path.suffix == ".txt":
        path.write_text("".join(f"line {n} of the text\n" for n in range(count)))
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows(range(count))).to_parquet(path)
    else:
        tiny.write_rows(path, rows(range(count)))


@pytest.mark.long_except("a.txt-False", "a.jsonl-True")
@pytest.mark.parametrize(("name", "streaming"), [("a.txt", False), ("a.jsonl", True), ("a.parquet", True)])
def test_a_source_that_changes_under_a_run_stops_it_saved(sft, monkeypatch, tmp_path, name, streaming):
    write_source(file := tmp_path / name, 400)
    after_update(monkeypatch, 2, lambda: write_source(file, 401))
    settings = f"data.dataset.path={file}", f"data.dataset.streaming={streaming}", "data.shuffle_window=4"
    sft.train(*settings, "trainer.max_steps=20").failed_with(f"{file} has changed", "saved at step")
    write_source(file, 400)
    sft.train(*settings, "trainer.max_steps=20").succeeded()


def test_a_source_that_is_only_touched_goes_on(sft, monkeypatch):
    after_update(monkeypatch, 2, lambda: os.utime(sft.data, (1, 1)))
    sft.train("trainer.max_steps=9").succeeded()


@pytest.mark.long_except("0.04-changed1", "8-changed2")
@pytest.mark.parametrize(
    ("held_out", "changed"),
    [(8, range(210)), (0.04, range(250)), (8, [*range(300, 305), *range(200)]), (8, range(199, -1, -1))],
)
def test_held_out_rows_stay_so_when_the_source_changes(sft, held_out, changed):
    """At rate 0 the held-out loss depends on the rows alone."""
    settings = f"data.held_out={held_out}", "trainer.groups.slow.lr=0", "trainer.groups.slow.schedule=constant"
    settings += ("trainer.groups.slow.decay_steps=null",)
    tiny.write_rows(sft.data, rows(range(200)))
    sft.train(*settings, "trainer.max_steps=1").succeeded()
    tiny.write_rows(sft.data, rows(changed))
    sft.train(*settings, "trainer.max_steps=2", ACCEPT).succeeded()
    sft.train(*settings, "trainer.max_steps=3").succeeded()
    evaluated = json.loads(evaluate(sft.folder).succeeded().out)["eval_loss"]
    assert [*sft.column("eval_loss"), evaluated] == pytest.approx([sft.column("eval_loss")[0]] * 4, rel=1e-6)


def test_a_moved_source_of_a_mixture_goes_on(sft, tmp_path):
    first, second = (tiny.write_rows(tmp_path / f"{n}.jsonl", rows(range(n, n + 9))) for n in (0, 50))
    sft.data = None
    sft.train(f"data.mixture={{a:{{path:{first}}},b:{{path:{second}}}}}", "trainer.max_steps=1").succeeded()
    moved = second.rename(tmp_path / "moved.jsonl")
    mixture = f"data.mixture={{a:{{path:{first}}},b:{{path:{moved}}}}}"
    assert "resuming after 1" in sft.train(mixture, "trainer.max_steps=2").succeeded().out
    tiny.write_rows(moved, rows(range(9, 18)))
    sft.train(mixture, "trainer.max_steps=3").failed_with("the data")


def test_a_changed_digit_in_the_metadata_is_damage(run, unbroken):
    shutil.copytree(unbroken.folder, run.folder)
    file = run.saved(8, "resume") / "metadata.json"
    file.write_text(file.read_text().replace('"row": 12', '"row": 13'))
    assert "metadata.json does not match its checksum" in run.train().succeeded().err
    run.assert_same_as(unbroken)


@pytest.fixture
def dpo_from_a_run(sft, tmp_path):
    sft.train("trainer.max_steps=2").succeeded()
    return DpoRun(tmp_path / "dpo", sft.folder, tiny.write_rows(tmp_path / "pairs.jsonl", pairs.rows(12)))


@pytest.mark.long_except("keys0")
@pytest.mark.parametrize("keys", [(), ("initialization_step=2",), ("trainer.precompute_ref_log_probs=true",)])
def test_the_step_that_a_run_began_with_stays_its_reference(sft, dpo_from_a_run, keys):
    dpo = dpo_from_a_run
    dpo.train(*keys, "data.held_out=4", "trainer.max_steps=1").succeeded()
    sft.train("trainer.max_steps=5").succeeded()
    dpo.train(*keys, "data.held_out=4", "trainer.max_steps=2").succeeded()
    metrics = json.loads(evaluate(dpo.folder).succeeded().out)
    assert metrics["eval_loss"] == pytest.approx(dpo.column("eval_loss")[-1], rel=1e-4)
    assert load_config([f"recipe={dpo.saved(2) / 'metadata.json'}"]).initialization_step == 2

    for kind in ("checkpoints", "resume"):
        shutil.rmtree(sft.saved(2, kind))
    evaluate(dpo.folder).failed_with("is gone", "000000000002", "trainer.ref_model")
    assert "is gone" in call(tools.spectrum.main, [dpo.folder]).succeeded().err


def test_a_folder_that_is_written_again_is_not_taken_for_the_reference(sft, dpo_from_a_run, tmp_path):
    dpo = dpo_from_a_run
    export(sft.folder, reference := tmp_path / "reference").succeeded()
    dpo.train(f"trainer.ref_model={reference}", "trainer.max_steps=1").succeeded()
    export(sft.model, reference, "--overwrite").succeeded()
    evaluate(dpo.folder).failed_with("now holds other weights")


def test_a_finished_run_without_checkpoints_refuses_another_training(sft, tiny_model, tmp_path):
    keys = "trainer.export_final=true", "trainer.checkpoint.remove_after_export=true", "data.held_out=2"
    sft.train(*keys).succeeded()
    moved = shutil.copy(sft.data, tmp_path / "moved.jsonl")
    assert "This run has finished" in sft.train(*keys, f"data.dataset.path={moved}", "notes=again").succeeded().out
    other_model = shutil.copytree(tiny_model, tmp_path / "other")
    for change, named in [
        (f"initialization={other_model}", "initialization"),
        ("recipe=pretrain", "trainer._target_"),
        ("trainer.epochs=2", "trainer.epochs"),
    ]:
        sft.train(*keys, change).failed_with(named, "another name")
    tiny.write_rows(sft.data, rows(range(12)))
    sft.train(*keys).failed_with("the data", "another name")
    sft.data.unlink()
    assert "This run has finished" in sft.train(*keys).succeeded().out


def test_the_class_of_a_run_is_recorded(sft):
    class Doubled(SFTTrainer):
        def row_sums(self, predictions):
            sums = super().row_sums(predictions)
            return sums | {"loss": 2 * sums["loss"]}

    Doubled(load_config(sft.arguments("trainer.max_steps=1", "mesh.fsdp_axis_size=-1"))).train()
    assert "Doubled. These are the metrics of SFTTrainer" in evaluate(sft.folder).succeeded().err
    with pytest.raises(UserError, match="the trainer's class"):
        SFTTrainer(load_config(sft.arguments("trainer.max_steps=2"))).train()


def test_a_key_of_the_rope_changes_itself_alone(sft, tmp_path):
    sft.train("trainer.max_steps=1", "model.rope.factor=4", "trainer.export_final=true").succeeded()
    config = json.loads((sft.folder / "export" / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500000, 4)
    printed = call(trainers.run.main, [*sft.arguments("model.rope.factor=4"), "--cfg", "job"]).succeeded().out
    (tmp_path / "printed.yaml").write_text(printed)
    call(trainers.run.main, [f"recipe={tmp_path / 'printed.yaml'}", "trainer.max_steps=2"]).succeeded()


def test_a_run_that_misread_its_rows_goes_on_with_todays_reading(tmp_path, monkeypatch):
    """The first release stored it after one of six updates. It is never written again."""
    shutil.copytree(FIXTURES / "first_reading", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format_1" / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    skip, expected = "data.collator.skip_bad_rows=true", json.loads((tmp_path / "expected.json").read_text())
    call(trainers.run.main, ["recipe=recipe.yaml"]).failed_with("rows.jsonl, line 5", "marks the answer as bad", skip)
    outcome = call(trainers.run.main, ["recipe=recipe.yaml", skip, ACCEPT]).succeeded()
    assert "resuming after 1" in outcome.out
    assert outcome.out.count("began under an earlier reading") == 1
    assert "\n  model." not in outcome.err  # it keeps the RoPE that it began with
    counts = [json.loads(line)["target_count"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert (len(counts), counts[0]) == (6, expected["target_count"][0])
    assert sum(counts) < sum(expected["target_count"])
