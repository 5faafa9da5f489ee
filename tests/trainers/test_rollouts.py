"""The sampler's keys in a GRPO run, and scoring while it samples."""

import threading

import pytest

from configs.loading import load_config
from horizonlm import GRPOTrainer
from models.sampling.engine import Engine
from tests.support import rollouts
from tests.support.rollouts import GROUP, GrpoRun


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
