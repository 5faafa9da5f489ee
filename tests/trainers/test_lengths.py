"""Without a limit of the user's, nothing is cut: the programs follow the data, up to the model's context."""

import json

import pytest

import tools.evaluate
import tools.plan
import tools.preview
import trainers.run
from collators import lengths
from tests.support import tiny
from tests.support.runs import SftRun, call

OPEN = "data.collator.max_length=null", "trainer.micro_batch_tokens=auto"
LONG = "word " * 450


def exchange(question, answer):
    return tiny.spell_out([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])


@pytest.fixture
def preview(tiny_model, tmp_path):
    def preview(recipe, row, *overrides, model=tiny_model):
        data = f"data.dataset.path={tiny.write_rows(tmp_path / 'rows.jsonl', [row])}"
        return call(tools.preview.main, [f"name={recipe}", f"initialization={model}", data, *overrides, "--json"])

    return preview


def tokens(outcome):
    return [json.loads(line)["input_ids"] for line in outcome.succeeded().out.splitlines()]


ROWS = {
    "sft": {"question": LONG, "answer": LONG + "end"},
    "horizon": {"question": LONG, "answer": LONG + "end"},
    "dpo": {"prompt": LONG, "chosen": LONG + "4", "rejected": LONG + "5"},
    "kto": {"prompt": LONG, "completion": LONG + "4", "label": True},
    "reward": {"prompt": LONG, "chosen": LONG + "4", "rejected": LONG + "5"},
    "grpo": {"prompt": LONG + LONG, "answer": "4"},
}


@pytest.mark.parametrize("recipe", ROWS)
def test_a_long_row_stays_whole_and_one_past_the_context_stops_the_run(preview, recipe, tmp_path):
    keys = ["trainer.rewards=[exact]"] * (recipe == "grpo")
    (found,) = tokens(preview(recipe, ROWS[recipe], *keys))
    assert bytes(token for token in found if token < 256).count(LONG.encode()) == (3 if recipe == "dpo" else 2)
    short = tiny.write_model(tmp_path / "short", max_position_embeddings=4096)
    preview(recipe, ROWS[recipe], *keys, model=short).failed_with("line 1", "is 4,096", "data.collator.max_length")


def test_a_limit_of_the_users_cuts_and_a_text_is_split_at_the_context(preview, tmp_path):
    assert tokens(preview("sft", {"question": "q", "answer": LONG}, "data.collator.max_length=64")) == [
        exchange("q", LONG)[0][:64]
    ]
    short = tiny.write_model(tmp_path / "short", max_position_embeddings=2000)
    assert list(map(len, tokens(preview("pretrain", {"text": LONG}, model=short)))) == [2000, 252]


def test_a_horizon_has_all_its_episodes_however_many_each_row_has(tiny_model, tmp_path):
    rows = [*tiny.horizons(1, 12), *tiny.horizons(1, 3)]
    data, run = tiny.write_rows(tmp_path / "rows.jsonl", rows), SftRun(tmp_path / "run", tiny_model, None)
    keys = f"initialization={tiny_model}", f"data.dataset.path={data}", f"trainer.run_dir={run.folder}"
    call(trainers.run.main, ["name=horizon", "model.compute_dtype=float32", *keys]).succeeded()
    (line,) = run.metrics()
    episodes = [each for row in rows for name, each in row.items() if name != "latent"]
    assert line["atom_count"] == sum(len(tiny.spell_out(each)[0]) for each in episodes)
    assert "lm_loss/episode_11" in line
    assert line["lr"] == 3e-5


def test_a_longer_row_that_turns_up_late_gets_longer_programs(sft, monkeypatch):
    answers = ["a"] * 8 + ["b" * 1200] + ["c"] * 3
    tiny.write_rows(sft.data, [{"question": str(n), "answer": text} for n, text in enumerate(answers)])
    whole = SftRun(sft.folder.with_name("whole"), sft.model, sft.data)
    assert "larger programs" not in whole.train(*OPEN, "data.shuffle=false").succeeded().out
    monkeypatch.setattr(lengths, "_ROWS_MEASURED", 4)
    assert "larger programs" in sft.train(*OPEN, "data.shuffle=false").succeeded().out
    assert sum(sft.column("target_count")) == sum(len(text) + 1 for text in answers)
    assert sft.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert (sft.column("step"), sft.steps()) == ([1, 2, 3], [3])
    assert sft.metadata(3)["config"]["data"]["collator"]["max_length"] is None


def test_a_micro_batch_that_is_too_small_for_the_data_is_named(sft):
    tiny.write_rows(sft.data, [ROWS["sft"]])
    sft.train(OPEN[0]).failed_with(f"example of {len(exchange(LONG, LONG + 'end')[0]):,} tokens", "micro_batch_tokens")


def test_exact_match_has_room_for_the_longest_right_answer(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "q", "answer": "a" * 300}])
    asked = "name=sft", f"data.dataset.path={data}", "model.compute_dtype=float32", "--generations", tmp_path / "out"
    call(tools.evaluate.main, [tiny_model, *asked]).succeeded()
    line = json.loads((tmp_path / "out").read_text())
    assert line["stopped"] or len(line["completion"]) > 300


def test_a_plan_assumes_no_example_longer_than_the_micro_batch(tiny_model):
    keys = "name=dpo", f"initialization={tiny_model}", "trainer.micro_batch_tokens=1024", "--gpu", "h100-1", "--json"
    assert json.loads(call(tools.plan.main, keys).succeeded().out)["example_tokens"] == 1024
