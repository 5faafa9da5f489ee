"""The sampler's keys in a GRPO run, and scoring while it samples."""

import itertools
import threading

import jax
import numpy as np
import pytest

import tools.evaluate
from configs.loading import load_config
from horizonlm import GRPOTrainer
from models.sampling.engine import Engine
from tests.support import rollouts, tiny
from tests.support.models import load_folder
from tests.support.rollouts import GROUP, GrpoRun
from tests.support.runs import call


@pytest.fixture
def grpo(tmp_path):
    return GrpoRun.within(tmp_path, rollouts.write_model(tmp_path / "policy"), count=4)


def test_fewer_slots_change_no_answer_and_show_in_the_metrics(grpo):
    grpo.train("trainer.max_steps=1").succeeded()
    (few := grpo.sibling("few")).train("trainer.max_steps=1", "trainer.sampling_slots=2").succeeded()
    assert [line["completion_ids"] for line in few.rollouts()] == [line["completion_ids"] for line in grpo.rollouts()]
    lengths = [len(line["completion_ids"]) for line in grpo.rollouts()]
    assert grpo.column("sampling/steps") == [max(lengths)]
    (steps,), (occupancy,) = few.column("sampling/steps"), few.column("sampling/occupancy")
    assert 2 * steps * occupancy == pytest.approx(sum(lengths))
    assert occupancy > 0.85


def test_an_answer_ends_with_a_stop_string_which_its_reward_sees(grpo):
    letters = "abcdefghijklmnopqrstuvwxyz"
    grpo.train("trainer.max_steps=1", f"trainer.stop=[{','.join(letters)}]", "trainer.top_k=200").succeeded()
    stopped = [line for line in grpo.rollouts() if set(line["completion_ids"]) & set(letters.encode())]
    assert len(stopped) > 3
    for line in stopped:
        *earlier, last = line["completion_ids"]
        assert not set(earlier) & set(letters.encode())
        assert not line["truncated"]
        assert last in rollouts.STOPS or line["completion"].endswith(chr(last))


def test_groups_are_scored_while_others_sample_unless_a_function_may_compare_them(grpo, monkeypatch):
    is_scoring, has_sampled, sizes = threading.Event(), threading.Event(), {"early": [], "whole": []}

    def run(*arguments, run=Engine.run):
        yield from run(*arguments)
        has_sampled.set()

    def pausing(engine, *arguments):
        """The engine waits before its last answer, for a reward that in turn waits for the engine."""
        for advanced in run(engine, *arguments):
            yield advanced
            if not engine.scheduler.waiting:
                assert is_scoring.wait(30)

    def early(completion_ids, log_extra):
        is_scoring.set()
        assert has_sampled.wait(30)
        sizes["early"].append(len(completion_ids))
        log_extra("first", [ids[0] for ids in completion_ids])
        return [float(sum(ids)) for ids in completion_ids]

    def whole(completions):
        sizes["whole"].append(len(completions))
        return [0.0] * len(completions)

    early.by_group = True
    monkeypatch.setattr(Engine, "run", pausing)
    config = load_config(grpo.arguments("trainer.max_steps=1", "trainer.rewards=[]", "trainer.sampling_slots=2"))
    GRPOTrainer(config, rewards=[early, whole]).train()
    assert sizes == {"early": [GROUP] * 4, "whole": [4 * GROUP]}
    for line in grpo.rollouts():
        assert (line["reward"], line["logged"]) == (sum(line["completion_ids"]), {"first": line["completion_ids"][0]})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.top_k=1", "all the same"),
        ("trainer.min_p=1", "less than 1"),
        ("trainer.stop=['']", "at least 1 character"),
        ("trainer.sampling_slots=0", "greater than 0"),
        ("trainer.rewards=[{name:exact,by_group:true}]", "by_group has no effect"),
    ],
)
def test_bad_keys_are_refused(override, message, grpo):
    grpo.train(override).failed_with(message)


def test_further_prompts_replace_groups_without_a_signal_and_a_resume_draws_the_same(grpo):
    kinds = "of ff oo oo ff fo ff ff ff ff oo".replace(" ", "")
    rows = rollouts.rows(len(kinds))
    tiny.write_rows(
        grpo.data, [row | {"kind": {"f": "flat", "o": "other"}[kind]} for row, kind in zip(rows, kinds, strict=True)]
    )
    settings = (*rollouts.SGD, "data.shuffle=false", "trainer.global_batch_size=2", "trainer.extra_batches=2")
    settings += ("trainer.scale_rewards=batch", "trainer.epochs=1", "trainer.checkpoint.interval=1")
    grpo.train(*settings, "trainer.max_steps=9").succeeded()
    used = [
        [int(line["origin"].split()[-1]) for line in grpo.rollouts(step)[:: rollouts.GROUP] if line["used"]]
        for step in grpo.column("step")
    ]
    assert used == [[1, 5], [7, 8], [9, 12], [15, 16], [21, 22]]
    assert grpo.column("sampling/prompts") == [6, 2, 6, 6, 2]
    assert grpo.column("reward")[0] == pytest.approx(np.mean([line["reward"] for line in grpo.rollouts(1)]))
    lines = [line for line in grpo.rollouts(1) if line["used"]]
    expected = rollouts.train_by_formula(grpo.model, lines, scale_rewards="batch")[1]
    rollouts.assert_same_change(grpo.weights(1), expected, load_folder(grpo.model)[1])
    resumed = grpo.sibling("resumed")
    for steps in (1, 9):
        resumed.train(*settings, f"trainer.max_steps={steps}").succeeded()
    resumed.assert_same_as(grpo)


def test_held_out_prompts_have_their_own_temperature_and_give_pass_at_k(grpo, tmp_path):
    keys = "trainer.num_generations_eval=5", "trainer.pass_at_k=[1,3,5]", "trainer.pass_threshold=0.55"
    tiny.write_rows(grpo.data, [{"prompt": f"row {n}", "kind": "other"} for n in range(8)])
    grpo.train("data.held_out=4", "trainer.temperature_eval=1.5", *keys).succeeded()

    def evaluate(*others):
        arguments = [grpo.folder, f"trainer.rewards=[{grpo.rewards}:even]", "--generations", tmp_path / "all.jsonl"]
        call(tools.evaluate.main, [*arguments, *others]).succeeded()
        return rollouts.read_lines(tmp_path / "all.jsonl")

    (metrics,), lines = grpo.metrics(), evaluate()
    groups = np.array([line["reward"] >= 0.55 for line in lines]).reshape(-1, 5)
    for k in (1, 3, 5):
        subsets = [any(subset) for group in groups for subset in itertools.combinations(group, k)]
        assert metrics[f"eval_pass@{k}"] == pytest.approx(np.mean(subsets))
    assert 0 < metrics["eval_pass@1"] < metrics["eval_pass@3"] < 1
    assert ("pass@3" in metrics, "pass@5" in metrics) == (True, False)

    def log_probs(lines, temperature):
        tokens, is_answer = rollouts.padded(lines)
        logits = load_folder(grpo.model)[0](grpo.weights(1), tokens)[:, :-1][is_answer[:, 1:]]
        return np.array(jax.nn.log_softmax(logits / temperature)), tokens[is_answer]

    whole, tokens = log_probs(lines, 1.5)
    sampled = [each for line in lines for each in line["log_probs"]]
    np.testing.assert_allclose(sampled, whole[np.arange(len(tokens)), tokens], atol=1e-4)
    greedy = evaluate("trainer.temperature_eval=0", "trainer.num_generations_eval=null", "trainer.pass_at_k=[1]")
    whole, tokens = log_probs(greedy, 1)
    assert (len(greedy), whole.argmax(axis=-1).tolist()) == (4, tokens.tolist())


def test_a_row_that_comes_again_in_one_update_gets_other_answers(grpo):
    settings = "data.shuffle=false", "trainer.extra_batches=1", "trainer.max_steps=1"
    grpo.train(*settings).succeeded()
    first, again = np.split(np.array([str(line["completion_ids"]) for line in grpo.rollouts()]), 2)
    assert (len(again), (first == again).sum() < 4) == (4 * rollouts.GROUP, True)
