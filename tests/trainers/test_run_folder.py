"""A run replaces and deletes only what it wrote, and never what it reads."""

import json
import shutil

import pytest

import tools.evaluate
from horizonlm import SFTTrainer, UserError, load_config
from tests.support import tiny
from tests.support.runs import SftRun, call, export


def test_only_the_runs_own_checkpoints_are_removed_after_its_export(sft):
    sft.model = shutil.copytree(sft.model, sft.folder / "checkpoints" / "1")
    notes = [sft.folder / name for name in ("checkpoints/note", "resume/1/cv", "checkpoints/000000000002/note")]
    for note in notes:
        tiny.write_rows(note, ["mine"])
    before = {file for file in sft.folder.rglob("*") if file.is_file()}
    keys = "trainer.export_final=true", "trainer.checkpoint={interval:1,keep_last:1,remove_after_export:true}"
    sft.train(*keys).succeeded()
    assert {f for kind in ("checkpoints", "resume") for f in (sft.folder / kind).rglob("*") if f.is_file()} == before
    assert "has finished" in sft.train(*keys).succeeded().out


def test_another_runs_checkpoints_and_an_input_outlast_retention(sft):
    sft.train("trainer.checkpoint.interval=1", "trainer.max_steps=2").succeeded()
    shutil.rmtree(sft.folder / "resume")
    keys = "seed=1", "trainer.max_steps=4", "trainer.checkpoint={interval:3,keep_last:1,accept_changes:true}"
    sft.train(*keys).succeeded()
    assert sft.steps() == [1, 2, 4]
    sft.train(*keys, "trainer.max_steps=5", f"data.collator.tokenizer_url={sft.saved(4)}").succeeded()
    assert sft.steps() == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("metrics.jsonl", "seed=0"),
        ("eval_samples.jsonl", "trainer.sample_prompts=[hi]"),
        ("report.html", "trainer.report=true"),
        ("export/config.json", "trainer.export_final=true"),
    ],
)
def test_a_file_of_the_users_in_the_way_stops_the_run_before_the_work(sft, name, key):
    text = tiny.write_rows(sft.folder / name, [{"epoch": 1, "step": 7}]).read_text()
    assert "Compiling" not in sft.train(key).failed_with("did not write").out
    assert (sft.folder / name).read_text() == text


def test_the_data_is_no_output(sft):
    sft.data = tiny.write_rows(sft.folder / "metrics.jsonl", [{"step": 1, "prompt": "a", "completion": "b"}])
    sft.train().failed_with("would write over")
    asked = [sft.model, "name=sft", f"data.dataset.path={sft.data}", "--generations", sft.data]
    call(tools.evaluate.main, asked).failed_with("--generations would write over")
    assert json.loads(sft.data.read_text())["prompt"] == "a"


def test_a_run_that_would_change_nothing_is_a_failure(run, tiny_model, tmp_path):
    run.train("trainer.max_steps=1").failed_with("only update has the rate 0", "initial_lr")
    same = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "a"}])
    pairs = SftRun(tmp_path / "dpo", tiny_model, same)
    pairs.train("recipe=dpo", "trainer.micro_batch_tokens=auto").failed_with("nothing to learn", "identical")


def test_a_run_without_any_gradient_is_saved_and_fails(sft, one_device):
    class Flat(SFTTrainer):
        def row_sums(self, predictions):
            return {"loss": 0 * predictions.weighted_nll()[0], "divisor": 1.0}

    with pytest.raises(UserError, match="learnt nothing"):
        Flat(load_config(sft.arguments())).train()
    assert sft.steps() == [3]


def test_metadata_without_its_checksum_is_damaged(unbroken, tmp_path):
    file = shutil.copytree(unbroken.saved(2), tmp_path / "checkpoint") / "metadata.json"
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "crc32"}))
    export(file.parent, tmp_path / "out").failed_with("damaged", "checksum")
