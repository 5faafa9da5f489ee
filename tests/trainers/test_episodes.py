"""GRPO runs on episodes, with a tiny model."""

import io
import json
import runpy
import signal
import sys

import numpy as np
import pytest

from horizonlm_base import ROOT
import tools.chat
import tools.evaluate
import tools.report
from horizonlm import GRPOTrainer, UserError, load_config
from tests.support import episodes, jobs, rollouts, tiny
from tests.support.episodes import LONGEST, WITH_ENVIRONMENT, WITH_TOOLS, EpisodeRun
from tests.support.models import load_folder
from tests.support.rollouts import GROUP, SGD, assert_same_change
from tests.support.runs import call
from tests.support.templates import published

ONE_BATCH = (*SGD, "data.shuffle=false", "trainer.max_steps=1")
TWICE = {"num_iterations": 2, "epsilon": 0.02, "loss_type": "grpo", "importance_sampling_level": "sequence"}
REPEATED = (*WITH_ENVIRONMENT, "trainer.num_iterations=2", "trainer.max_steps=4", "trainer.sampling_slots=6")
SEEDS = "data.dataset.path=builtin:seeds", "trainer.rewards=[]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return episodes.write_model(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def run(model, tmp_path):
    return EpisodeRun.within(tmp_path, model)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    run = EpisodeRun.within(tmp_path_factory.mktemp("finished"), model)
    run.train(*ONE_BATCH, *WITH_ENVIRONMENT, "data.held_out=4", "trainer.max_turns=3").succeeded()
    return run


def spans(line, sampled):
    """The runs of tokens that were sampled, or else those that were given."""
    cuts = np.flatnonzero(np.diff(line["completion_mask"])) + 1
    return [each.tolist() for each in np.split(np.array(line["completion_ids"]), cuts)[not sampled :: 2]]


def spelt(text):
    for mark, token in (("<|im_start|>", tiny.START), ("<|im_end|>", tiny.END)):
        text = text.replace(mark, chr(token))
    return list(map(ord, text))


def assert_follows_the_formula(run, keys, steps=1):
    history, expected = rollouts.train_by_formula(run.model, run.rollouts(1), **keys)
    assert run.column("loss") == pytest.approx([loss for loss, _ in history], rel=1e-3, abs=1e-6)
    assert_same_change(run.weights(steps), expected, load_folder(run.model)[1])


def test_the_loss_is_the_formula_on_the_sampled_tokens_alone(finished):
    assert_follows_the_formula(finished, {})


@pytest.mark.parametrize(
    ("others", "devices"),
    [
        (["trainer.micro_batch_tokens=320", "mesh.data_axis_size=2"], 2),
        pytest.param(["mesh={sequence_axis_size:2,tensor_axis_size:2}"], 8, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_so_it_is_on_any_packing_and_mesh_when_ratios_count(others, devices, run):
    keys = TWICE | {"beta": 0.2, "mask_truncated_completions": True}
    settings = (f"trainer.{key}={value}" for key, value in keys.items())
    run.train(*ONE_BATCH, *WITH_TOOLS, *settings, "trainer.max_steps=2", *others, devices=devices).succeeded()
    assert_follows_the_formula(run, keys, 2)
    assert run.column("clip_ratio")[1] > 0


def test_logged_episodes_have_the_tools_true_results_and_the_metrics_count_them(finished):
    lines, calls, failures = finished.rollouts(), 0, 0
    for line in lines:
        total = int(line["prompt"][0]["content"][-2])
        assert line["prompt"][0]["content"].endswith((" Start at 4.", " Start at 5."))
        given, replies = spans(line, sampled=False), iter(each for each in line["messages"] if each["role"] == "tool")
        turns = [each for each in line["messages"] if each["role"] == "assistant"]
        assert len(turns) == len(spans(line, sampled=True)) == len(given) + 1 <= 3
        for turn, tokens, following in zip(turns, spans(line, sampled=True), [*given, None], strict=True):
            results = []
            for token in (each for each in tokens if each > tiny.END):
                total += 2 * (token == 261 and following is not None)
                results.append({259: "2.0", 260: "{'error': 'division by zero'}", 261: str(total)}[token])
            if following:
                assert len(turn["tool_calls"]) == len(results)
                assert [next(replies)["content"] for _ in results] == results
                text = "".join(f"<|im_start|>tool\n{each}<|im_end|>\n" for each in results)
                assert following == spelt(f"\n{text}<|im_start|>assistant\n")
                calls, failures = calls + len(results), failures + tokens.count(260)
        if "tool_calls" not in turns[-1] or len(turns) == 3:  # Otherwise the last results were dropped for room.
            assert line["rewards"] == {"is_even": total % 4 == 1, "Counter": total / 10}
        assert len(line["completion_ids"]) <= LONGEST
    (metrics,) = finished.metrics()
    assert 0 < failures < calls <= metrics["tools/call_frequency"] * len(lines)
    assert metrics["tools/failure_frequency"] == pytest.approx(failures / calls, abs=0.1)
    assert metrics["completions/mean_length"] == np.mean([sum(line["completion_mask"]) for line in lines])
    assert metrics["episodes/turns"] == np.mean([len(spans(line, sampled=True)) for line in lines]) > 1.3
    ends_with_call = ["tool_calls" in line["messages"][-1] or line["truncated"] for line in lines]
    assert metrics["episodes/unfinished_ratio"] == np.mean(ends_with_call) > 0
    assert metrics["tools/seconds"] > 0


def test_the_report_shows_whole_episodes_as_text(finished):
    samples = finished.folder / "samples.jsonl"
    line = rollouts.read_lines(samples)[0]
    line["messages"] = next(each["messages"] for each in finished.rollouts() if len(each["messages"]) > 2)
    line["messages"][1]["content"] = "<script>result"
    samples.write_text(json.dumps(line) + "\n")
    call(tools.report.main, [finished.folder, "--out", page := finished.folder.with_name("page.html")]).succeeded()
    name = line["messages"][0]["tool_calls"][0]["function"]["name"]
    for text in ("&lt;script&gt;result", f"<code>{name}(", "Turns an episode", "Share of calls that fail"):
        assert text in page.read_text()


def test_evaluate_plays_the_same_episodes_but_only_with_code_that_the_user_names(finished, tmp_path):
    code = [each.replace("@", f"{finished.rewards}:") for each in WITH_ENVIRONMENT]
    for left_out, key in enumerate(("tools", "environment", "rewards")):
        others = code[:left_out] + code[left_out + 1 :]
        call(tools.evaluate.main, [finished.folder, *others]).failed_with(f"trainer.{key} names code")
    outcome = call(tools.evaluate.main, [finished.folder, *code, "--json", "--generations", tmp_path / "all.jsonl"])
    metrics, lines = json.loads(outcome.succeeded().out), rollouts.read_lines(tmp_path / "all.jsonl")
    for name in ("eval_reward", "eval_episodes/turns", "eval_tools/call_frequency"):
        assert metrics[name] == finished.metrics()[0][name]
    assert np.mean([line["reward"] for line in lines]) == pytest.approx(metrics["eval_reward"])


def test_chat_runs_the_same_tools_and_keeps_the_environment_between_messages(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\nb\nc\nd\n")))
    code = "--tool", f"{run.rewards}:divide", "--environment", f"{run.rewards}:Counter"
    out = (
        call(tools.chat.main, [run.model, *code, "--row", json.dumps({"kind": "a" * 100}), "--temperature", "1"])
        .succeeded()
        .out
    )
    totals = [line.removeprefix("[add] ") for line in out.splitlines() if line.startswith("[add] ")]
    assert totals == [str(102 + 2 * n) for n in range(out.count(episodes.CALLS[2]))]
    assert len(totals) > 1
    assert out.count("[divide] {'error': 'division by zero'}") == out.count(episodes.CALLS[1]) > 0


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_episodes_and_updates_are_trls_with_the_same_code(kind, tmp_path):
    """TRL gets only our sampled turns. It parses them, calls the tools and encodes the results by itself."""
    import datasets
    import trl

    run = EpisodeRun.within(tmp_path, episodes.write_model(tmp_path / "model", published("qwen2_5")))
    # TRL puts the results of plain tools before those of async ones, so here both are plain.
    run.rewards.write_text(run.rewards.read_text().replace("async def add", "def add").replace("await asyncio", "time"))
    keys = {"tools": {"mask_truncated_completions": True}, "environment": TWICE | {"beta": 0.2}}[kind]
    steps, sizes = keys.get("num_iterations", 1), ("data.collator.max_length=1400", "trainer.micro_batch_tokens=1536")
    settings = [f"trainer.{key}={value}" for key, value in (keys | {"max_steps": steps, "max_turns": 3}).items()]
    run.train(*ONE_BATCH, *(WITH_TOOLS if kind == "tools" else WITH_ENVIRONMENT), *sizes, *settings).succeeded()
    lines, code = run.rollouts(1), runpy.run_path(str(run.rewards))
    pending = []
    for line in lines:
        text = line["prompt_ids"]
        for turn, given in zip(spans(line, True), [*spans(line, False), []], strict=True):
            pending.append((text, turn))
            text = text + turn + given

    class OnOurTurns(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            places = (next(n for n, (text, _) in enumerate(pending) if text == list(each)) for each in prompt_ids)
            return [pending.pop(place)[1] for place in places], None, None

    prompts = [row | {"prompt": [{"role": "user", "content": row["prompt"][0]["content"]}]} for row in rollouts.rows(4)]
    config = trl.GRPOConfig(
        tmp_path / "trl",
        **keys,
        num_generations=GROUP,
        max_completion_length=LONGEST,
        max_tool_calling_iterations=2,
        per_device_train_batch_size=2 * GROUP,
        max_steps=steps,
        **rollouts.TRL_SETTINGS,
    )
    given = {"tools": [code["divide"], code["add"]], "reward_funcs": [code["results"], code["even"]]}
    if kind == "environment":
        given = {"tools": [code["divide"]], "environment_factory": code["Counter"], "reward_funcs": [code["is_even"]]}
    theirs = OnOurTurns(str(run.model), args=config, train_dataset=datasets.Dataset.from_list(prompts), **given)
    theirs.train()
    assert not pending
    for ours, logged in zip(run.metrics(), theirs.state.log_history, strict=False):
        expected = logged["loss"], logged["grad_norm"]
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    ours, logged = run.metrics()[0], theirs.state.log_history[0]
    for name in ("reward", "completions/mean_length", "completions/clipped_ratio"):
        assert 0 < ours[name] == pytest.approx(logged[name], rel=1e-4), name
    # TRL also runs the calls in a turn that is cut, although no model reads their results.
    in_cut_turns = sum(each > tiny.END for line in lines if line["truncated"] for each in spans(line, True)[-1])
    assert ours["tools/call_frequency"] + in_cut_turns / len(lines) == logged["tools/call_frequency"]
    theirs.model.save_pretrained(tmp_path / "trained")
    assert_same_change(run.weights(steps), load_folder(tmp_path / "trained")[1], load_folder(run.model)[1])


def test_random_delays_change_no_bit_of_the_weights(run):
    other, settings = run.sibling("other"), (*REPEATED, "model.compute_dtype=bfloat16")
    other.train(*settings, "trainer.tool_concurrency=1").succeeded()
    run.rewards.with_suffix(".slow").touch()
    run.train(*settings).succeeded()
    assert run.column("sampling/steps") != other.column("sampling/steps")
    assert run.rollouts() == other.rollouts()
    run.assert_same_as(other)


@pytest.mark.slow
def test_killed_within_an_episode_it_ends_with_the_same_weights(run):
    whole, settings = run.sibling("whole"), (*REPEATED, "trainer.checkpoint.resume_interval=1")
    run.rewards.with_suffix(".slow").touch()
    with whole.process(*settings) as process:
        jobs.outcomes([process])[0].succeeded()
    in_first_rollout = round(whole.column("tools/call_frequency")[0] * 4 * GROUP)
    for kill_at, status in ((in_first_rollout + 5, -signal.SIGKILL), (0, 0)):
        run.rewards.with_suffix(".kill").write_text(str(kill_at))
        with run.process(*settings) as process:
            (outcome,) = jobs.outcomes([process])
        assert (outcome.status, run.steps("resume")[-1]) == (status, 2 if status else 4), outcome.out
    run.assert_same_as(whole)
    assert run.rollouts() == whole.rollouts()


@pytest.mark.slow
def test_two_hosts_train_as_one_and_stop_together_when_an_environment_breaks(run):
    one, settings = run.sibling("one"), (*REPEATED, *SGD, "trainer.num_iterations=1", "trainer.max_steps=2")
    one.train(*settings, devices=2).succeeded()
    run.rewards.with_suffix(".slow").touch()
    sound = run.rewards.read_text()
    breaking = "import jax\n        if jax.process_index() and hasattr(self, 'used'): 1 / 0\n        self.used = 1\n"
    run.rewards.write_text(sound.replace("return self.total / 10", f"{breaking}        return self.total / 10"))
    with jobs.job(run, 2, *settings) as processes:
        for outcome in jobs.outcomes(processes):
            assert outcome.status == 1
            assert "Counter.get_reward raised ZeroDivisionError" in outcome.out
            assert "saved at step 1" in outcome.out
    run.rewards.write_text(sound)
    jobs.train(run, 2, *settings)
    for name in ("completion_ids", "messages", "reward"):
        assert [line[name] for line in run.rollouts()] == [line[name] for line in one.rollouts()]
    assert_same_change(run.weights(2), one.weights(2), load_folder(run.model)[1])


def test_step_answers_plain_text_and_its_rewards_add_up(tmp_path):
    run = EpisodeRun.within(tmp_path, episodes.write_model(tmp_path / "model", calls=[]))
    run.train(*ONE_BATCH, *SEEDS, "trainer.environment=@Echo").succeeded()
    lines = run.rollouts()
    for line in (each for each in lines if not each["truncated"]):
        texts = [bytes(turn[:-1]).decode().strip() for turn in spans(line, sampled=True)]
        assert line["reward"] == line["rewards"]["Echo"] == sum(len(text) % 4 for text in texts)
        assert line["completion"].strip() == texts[-1]
        assert len(texts) == 3
        for text, given in zip(texts, spans(line, sampled=False), strict=False):
            reply = list(f"{len(text)}<|im_end|>".encode())
            assert given == spelt("\n<|im_start|>user\n") + reply + spelt("<|im_end|>\n<|im_start|>assistant\n")
    assert len({line["prompt"][0]["content"] for line in lines}) > 1
    assert_follows_the_formula(run, {})


def test_an_environment_that_breaks_stops_the_run_saved_with_its_row(run):
    sound, settings = run.rewards.read_text(), (*WITH_ENVIRONMENT, "data.shuffle=false", "trainer.max_turns=3")
    tiny.write_rows(run.data, [row | {"kind": "bad"} if n == 5 else row for n, row in enumerate(rollouts.rows(8))])
    run.rewards.write_text(sound.replace('len(row["kind"])', 'len(row["kind"]) // (row["kind"] != "bad")'))
    run.train(*settings).failed_with("Counter.reset raised ZeroDivisionError in line", "line 6", "saved at step 1")
    run.rewards.write_text(sound)
    run.train(*settings).succeeded()
    assert run.column("step") == [1, 2]


def test_from_python_each_row_selects_its_environment_and_each_episode_may_have_its_own_prompt(run):
    code, made = runpy.run_path(str(run.rewards)), []

    class Numbered(code["Counter"]):
        def reset(self, question):
            self.total = len(made)
            made.append(self)
            return f"{question} You are {self.total}."

    rows = [{"environment": "counter", "question": "Who?"}, {"Environment": " echo", "seed": 1}] * 2
    config = load_config(run.arguments(*ONE_BATCH, "data.dataset.path=memory:rows", "trainer.rewards=[]"))
    factories = {"counter": Numbered, "echo": lambda: code["Echo"]()}
    GRPOTrainer(config, rows, tools=[code["divide"]], environment_factory=factories).train()
    lines = run.rollouts()
    assert {line["prompt"] for line in lines[:GROUP] + lines[2 * GROUP : 3 * GROUP]} == {
        f"Who? You are {n}." for n in range(2 * GROUP)
    }
    for number, line in enumerate(lines):
        is_counter = number // GROUP % 2 == 0
        assert (b"add(amount)" in bytes(min(each, 255) for each in line["prompt_ids"])) == is_counter
        assert (line["rewards"]["Echo"] is None, line["rewards"]["Numbered"] is None) == (is_counter, not is_counter)
    assert_follows_the_formula(run, {})
    stored = run.metadata(1)["config"]["trainer"]
    assert [stored["tools"][0]["name"], stored["environments"]["counter"]["name"]] == ["divide", "Numbered"]
    with pytest.raises(UserError, match="takes functions"):
        GRPOTrainer(config, rows, tools=["tools.py:divide"])


def test_a_long_text_from_reset_drops_its_prompt_under_a_set_limit_and_else_asks_for_room(run):
    run.rewards.write_text(
        run.rewards.read_text().replace('f" Start at {self.total}."', '"x" * 99 * (self.total == 4)')
    )
    outcome = run.train(*ONE_BATCH, *WITH_ENVIRONMENT, "trainer.max_turns=3").succeeded()
    assert "1 prompts were dropped" in outcome.err
    assert {line["origin"][-1] for line in run.rollouts()} == {"1", "2", "4"}
    settings = *ONE_BATCH, *WITH_ENVIRONMENT, "data.collator.max_length=null", "trainer.max_reset_length=8"
    run.sibling("open").train(*settings).failed_with("line 3 has", "Raise trainer.max_reset_length")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.tools=[divide]"], "FILE.py:NAME"),
        (["trainer.tools=[nowhere.py:f]"], "nowhere.py, which is no file"),
        (["trainer.tools=[@divid]"], "Did you mean divide"),
        (["trainer.tools=[@pause,@results]"], "The tool results cannot be described"),
        (["trainer.tools=[@add]", "trainer.environment=@Counter"], "Two tools are called add"),
        (["trainer.environment=@divide"], "Making the environment divide raised TypeError"),
        (["trainer.environment=@pause"], "has no method `reset`"),
        (["trainer.environments={a:@Counter}"], "column `environment` must name one of a"),
        (["trainer.tools=[@add]", "trainer.rewards=[@is_even]"], "needs the argument `environments`"),
        (["trainer.tools=[@add]", "trainer.rewards=[]"], "GRPO needs a reward"),
        (["trainer.tools=[@add]", "data.collator.chat_template=none"], "Episodes need a chat template"),
        (["trainer.tools=[@add]", "trainer.tool_timeout=2h"], "before tool_timeout is reached"),
        (["trainer.max_turns=2"], "max_turns has no effect without"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_compiled(overrides, message, run):
    outcome = run.train(*overrides)
    outcome.failed_with(message)
    assert "Compiling" not in outcome.err


def test_a_template_without_tools_and_a_prefill_are_refused(run, tmp_path):
    run.train(*WITH_TOOLS, f"initialization={tiny.write_model(tmp_path / 'plain')}").failed_with(
        "does not show the model"
    )
    tiny.write_rows(run.data, [{"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}])
    run.train(*WITH_TOOLS).failed_with("line 1", "without a prefill")


def test_the_examples_calculator_works_out_arithmetic_and_runs_nothing(tmp_path):
    calculator = runpy.run_path(str(ROOT / "examples/calculator/calculator.py"))["calculator"]
    assert [calculator(each) for each in (" 12 * (3 + 4)", "-7 / 2", "0.1 + 0.2")] == ["84", "-7/2", "3/10"]
    for text in (f"open('{tmp_path}/x', 'w')", "9 ** 9 ** 9", "'a' * 9", "(1).real"):
        with pytest.raises(ValueError, match="only numbers"):
            calculator(text)
    assert not list(tmp_path.iterdir())


def test_the_examples_game_is_won_by_halving():
    game = runpy.run_path(str(ROOT / "examples/guessing_game.py"))["GuessingGame"]()
    for seed in range(20):
        game.reset(seed=seed)
        low, high, guesses, is_done = 1, 8, 1, False
        assert game.step("three") == ("Write a number in digits.", 0, False)
        while not is_done:
            reply, reward, is_done = game.step(f"Is it {(guess := (low + high) // 2)}?")
            low, high, guesses = *((guess + 1, high) if "higher" in reply else (low, guess - 1)), guesses + 1
        assert reward == 1 / guesses >= 1 / 5


@pytest.mark.long
def test_the_examples_gym_task_pays_for_the_right_sum_only():
    pytest.importorskip("reasoning_gym")
    task = runpy.run_path(str(ROOT / "examples/gym_task.py"))["ChainSum"]()
    for seed in range(20):
        terms = task.reset(seed=seed).rpartition(":")[2].strip(" =").replace("- ", "-").replace("+ ", "").split()
        total = sum(map(int, terms))
        assert [task.step(f"It is {each}.")[1] for each in (total, f"{total}1", total + 1)] == [1, 0, 0]
