"""Held-out rows stay out of training: their copies too, and in later stages."""

import json

import pytest

import tools.evaluate
import tools.preview
from tests.support import tiny
from tests.support.runs import SftRun, call

ROWS = [{"question": f"q{n:02d}", "answer": "a" * (n + 1)} for n in range(20)]


def trained_on(model, data, *overrides):
    """The questions of an epoch."""
    arguments = ["name=sft", f"initialization={model}", f"data.dataset.path={data}", *overrides, "--json"]
    lines = call(tools.preview.main, arguments).succeeded().out.splitlines()
    return sorted(bytes(json.loads(line)["input_ids"][6:9]).decode() for line in lines)


def held_out_of(run, step):
    rows = run.metadata(step)["held_out"]["dataset"]["rows"]
    return {f"q{int(entry.partition(':')[0]):02d}" for entry in rows.split()}


def questions(rows):
    return sorted(row["question"] for row in rows)


@pytest.mark.parametrize("streaming", [False, True])
def test_copies_leave_training_whatever_their_form(tiny_model, tmp_path, streaming):
    spaced = [{"id": n, "Answer": f"{row['answer']} ", "question": row["question"]} for n, row in enumerate(ROWS)]
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in map(dict.values, ROWS)
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS + spaced + chats)
    found = trained_on(tiny_model, data, "data.held_out=4", f"data.dataset.streaming={streaming}")
    assert 16 <= len(set(found)) < 20
    assert all(found.count(each) == 3 for each in found)


def test_a_glob_does_not_train_on_the_eval_file_and_a_folder_gives_its_test_split(tiny_model, tmp_path):
    folder = tiny.write_rows(tmp_path / "data" / "train.jsonl", ROWS[:15]).parent
    test = tiny.write_rows(folder / "test.jsonl", ROWS[15:])
    for named in (test, folder):
        assert trained_on(tiny_model, folder / "*.jsonl", f"data.eval_dataset.path={named}") == questions(ROWS[:15])
    same = "name=sft", f"initialization={tiny_model}", f"data.dataset.path={test}", f"data.eval_dataset.path={test}"
    call(tools.preview.main, same).failed_with("repeats a held-out one")


@pytest.fixture(scope="module")
def parent(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    run = SftRun(folder / "parent", tiny_model, tiny.write_rows(folder / "rows.jsonl", ROWS))
    run.train("data.held_out=8").succeeded()
    return run


@pytest.mark.parametrize("asked", ["null", 3, 12, 0.5])
def test_a_later_stage_holds_out_what_its_parent_did(parent, tmp_path, asked):
    expected = sorted(set(questions(ROWS)) - held_out_of(parent, 3))
    reordered = tiny.write_rows(tmp_path / "other.jsonl", ROWS[::-1])
    for data in (parent.data, reordered):
        assert trained_on(parent.folder, data, f"data.held_out={asked}") == expected


def test_a_later_stage_evaluates_only_on_those_rows_and_hands_them_on(parent, tmp_path):
    child, held = SftRun(tmp_path / "child", parent.folder, parent.data), held_out_of(parent, 3)
    child.train("data.held_out=12", "trainer.max_steps=1").succeeded()
    assert child.metrics()[0]["eval_target_count"] == sum(len(r["answer"]) + 1 for r in ROWS if r["question"] in held)
    assert not held & set(trained_on(child.folder, parent.data, "data.held_out=2"))
    assert trained_on(child.folder, parent.data, "data.held_out=0") == questions(ROWS)


def test_rows_that_a_run_has_learnt_are_never_called_held_out(sft, tmp_path):
    sft.train("trainer.max_steps=1").succeeded()
    child = SftRun(tmp_path / "child", sft.folder, sft.data)
    child.train("data.held_out=2").failed_with("has trained on", "data.eval_dataset")
    other = tiny.write_rows(tmp_path / "other.jsonl", ROWS)
    child.train(f"data.dataset.path={other}", f"data.eval_dataset.path={sft.data}").failed_with("has trained on")
    sft.train("data.held_out=2", "trainer.checkpoint.accept_changes=true").failed_with("has trained on")

    def metrics(*overrides):
        return json.loads(call(tools.evaluate.main, [sft.folder, *overrides, "--json"]).succeeded().out).keys()

    assert metrics() == {"train_loss", "train_target_count"}
    assert metrics(f"data.dataset.path={other}") == {"eval_loss", "eval_target_count"}


def test_an_export_in_its_runs_folder_hands_the_rows_on(parent, tmp_path):
    run = SftRun(tmp_path / "removed", parent.model, parent.data)
    run.train("data.held_out=8", "trainer.export_final=true", "trainer.checkpoint.remove_after_export=true").succeeded()
    for model in (run.folder, run.folder / "export"):
        assert not held_out_of(parent, 3) & set(trained_on(model, parent.data, "data.held_out=3"))


def test_an_edited_or_sliced_source_is_still_one_that_was_learnt(sft, tmp_path):
    tiny.write_rows(sft.data, ROWS)
    sft.train("data.dataset.split=train[:12]", "trainer.max_steps=1").succeeded()
    later = "name=sft", f"initialization={sft.folder}", f"data.dataset.path={sft.data}", "data.held_out=2"
    call(tools.preview.main, [*later, "data.dataset.split=train[:8]"]).failed_with("has trained on")
    call(tools.preview.main, [*later, "data.dataset.split=train[12:]"]).succeeded()
    tiny.write_rows(sft.data, [*ROWS, {"question": "new", "answer": "row"}])
    call(tools.preview.main, later).failed_with("has trained on")


def test_a_run_that_goes_on_keeps_its_rows_out_and_evaluates_none_that_it_has_learnt(sft, tmp_path):
    tiny.write_rows(sft.data, [row | {"text": f"{row['question']} {row['answer']}"} for row in ROWS])
    first, second = (tiny.write_rows(tmp_path / f"{count}.jsonl", ROWS[:count]) for count in (2, 6))
    sft.train(f"data.eval_dataset.path={first}", "trainer.max_steps=1").succeeded()
    sft.train("trainer.max_steps=4").succeeded()
    assert "4 rows of" in sft.train(f"data.eval_dataset.path={second}", "trainer.max_steps=5").succeeded().err
    assert sum(sft.column("target_count")) == sum(len(row["answer"]) + 1 for row in ROWS[2:])
    assert sft.metrics()[-1]["eval_target_count"] == 2 + 3
