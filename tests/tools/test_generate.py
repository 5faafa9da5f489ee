"""`tools.generate` and `tools.evaluate`, on a tiny model that has learnt its rows by heart."""

import json

import pytest

import tools.evaluate
import tools.generate
from tests.support import tiny
from tests.support.runs import SftRun, call

ANSWERS = {"a": "one = 1", "bb": "é = 2", "ccc": "no = 3"}


def write(file, answers):
    return tiny.write_rows(file, [{"question": question, "answer": answer} for question, answer in answers.items()])


@pytest.fixture(scope="module")
def learnt(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    run = SftRun(folder / "run", tiny_model, write(folder / "rows.jsonl", ANSWERS))
    held_out = write(folder / "held_out.jsonl", ANSWERS | {"a": "uno = 1", "ccc": "no = 4"})
    run.train("trainer.max_steps=150", "trainer.groups.slow.lr=1e-2", f"data.eval_dataset.path={held_out}").succeeded()
    return run


def test_answers_stream_in_the_order_of_their_prompts(learnt):
    outcome = call(tools.generate.main, [learnt.folder, *ANSWERS, "--batch-size", 2]).succeeded()
    assert outcome.out == "\n\n".join(ANSWERS.values()) + "\n"
    assert "cut at --max-tokens 2" in call(tools.generate.main, [learnt.folder, "a", "--max-tokens", 2]).succeeded().err


def test_samples_follow_the_seed_and_not_the_batches(learnt):
    def sample(*options):
        hot = "--temperature", 5, "--top-p", 0.9, "--max-tokens", 6, "--json"
        lines = call(tools.generate.main, [learnt.folder, "a", "a", "bb", *hot, *options]).succeeded().out.splitlines()
        return [json.loads(line)["token_ids"] for line in lines]

    samples = sample()
    assert samples == sample("--batch-size", 2) != sample("--seed", 1)
    assert samples[0] != samples[1]


def test_evaluate_gives_the_runs_held_out_loss_and_counts_matches(learnt):
    def evaluate(*options):
        return json.loads(
            call(tools.evaluate.main, [learnt.folder, "--json", "--max-tokens", 16, *options]).succeeded().out
        )

    metrics = evaluate("--exact-match")
    assert metrics["eval_loss"] == pytest.approx(learnt.metrics()[-1]["eval_loss"], rel=1e-5)
    assert (metrics["exact_match"], metrics["answers"]) == (1 / 3, 3)
    assert evaluate(f"data.dataset.path={learnt.data}")["eval_loss"] < 0.1 < metrics["eval_loss"]
    assert evaluate("--answer-pattern", "= (.*)")["exact_match"] == 2 / 3
    assert (
        evaluate("name=horizon", f"data.dataset.path={learnt.data}", "data.collator.max_length=64", "--exact-match")[
            "exact_match"
        ]
        == 1
    )
