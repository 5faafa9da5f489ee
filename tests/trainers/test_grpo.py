import json
import shutil
import signal

import jax
import numpy as np
import pytest

import tools.evaluate
import tools.preview
import tools.report
from tests.support import families, jobs, peer, rollouts, tiny
from tests.support.models import load_folder
from tests.support.rollouts import GROUP, LONGEST, SGD, STOPS, GrpoRun, assert_same_change
from tests.support.runs import call, export
from trainers.rollouts.scoring import group_advantages

TWICE = {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": 0.15}
VARIANTS = {
    "default": {},
    "tempered": {"temperature": 0.7, "top_p": 0.8, "scale_rewards": "batch", "mask_truncated_completions": True},
    "clipped": TWICE | {"temperature": 0.7, "top_p": 0.8, "loss_type": "grpo", "mask_truncated_completions": True},
    "gspo": TWICE | {"importance_sampling_level": "sequence", "beta": 0.3, "epsilon": 0.02},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3, "temperature": 1.3},
    "cispo": {"loss_type": "cispo"},
    "capped": {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.05, "beta": 0.3},
}
HELD_OUT = "data.held_out=4", "trainer.eval_interval=2", "trainer.checkpoint.resume_interval=1"
LONG_RUN = (
    *HELD_OUT,
    "trainer.epochs=2",
    "trainer.num_iterations=2",
    "trainer.beta=0.1",
    "trainer.checkpoint.interval=7",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rollouts.write_model(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    return tiny.write_changed_copy(model, tmp_path_factory.mktemp("reference") / "model", 0.02)


@pytest.fixture
def grpo(model, tmp_path):
    return GrpoRun.within(tmp_path, model)


def train_one_batch(run, variant, reference, *others, devices=1):
    keys = VARIANTS[variant]
    overrides = [f"trainer.{key}={value}" for key, value in keys.items()]
    overrides += [f"trainer.ref_model={reference}"] if "beta" in keys else []
    steps = keys.get("num_iterations", 1)
    run.train(
        *SGD, *overrides, "data.shuffle=false", f"trainer.max_steps={steps}", *others, devices=devices
    ).succeeded()
    return keys, run.rollouts(1), run.weights(steps)


@pytest.mark.parametrize(
    ("variant", "others", "devices"),
    [
        ("default", [], 1),
        ("tempered", ["trainer.micro_batch_tokens=64"], 1),
        ("clipped", ["trainer.micro_batch_tokens=64", "mesh.data_axis_size=2"], 2),
        ("gspo", [], 1),
        ("capped", [], 1),
        pytest.param("cispo", [], 1, marks=pytest.mark.long),
        pytest.param("dr_grpo", ["mesh={sequence_axis_size:2,tensor_axis_size:2}"], 8, marks=pytest.mark.slow),
    ],
)
def test_updates_are_the_formulas_on_any_packing_and_mesh(variant, others, devices, grpo, reference):
    """These would show a temperature missing from training, a ratio scaled by the nucleus' mass, summed log-ratios,
    a loss that depends on the number of micro-batches, masked tokens in the divisor, and ratios left out."""
    keys, lines, weights = train_one_batch(grpo, variant, reference, *others, devices=devices)
    assert {line["truncated"] for line in lines} == {True, False}
    history, expected = rollouts.train_by_formula(grpo.model, lines, reference, **keys)
    assert grpo.column("loss") == pytest.approx([loss for loss, _ in history], rel=1e-3, abs=1e-6)
    assert_same_change(weights, expected, load_folder(grpo.model)[1])
    if len(history) > 1:
        assert grpo.column("clip_ratio") == pytest.approx([0, history[1][1]])
        assert 0.05 < history[1][1] < 0.95


@pytest.mark.long_except("default")
@pytest.mark.peer
@pytest.mark.parametrize("variant", VARIANTS)
def test_updates_are_trls_on_the_same_rollouts(variant, grpo, reference, tmp_path):
    import datasets
    import trl

    both = f"trainer.rewards=[{grpo.rewards}:even,{grpo.rewards}:short]", "trainer.reward_weights=[1,0.5]"
    keys, lines, weights = train_one_batch(grpo, variant, reference, *both)

    class OnOurAnswers(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert [list(each) for each in prompt_ids] == [line["prompt_ids"] for line in lines]
            return [line["completion_ids"] for line in lines], None, None

    exec(rollouts.REWARDS, functions := {})
    prompts = [row | {"prompt": [{"role": "user", "content": row["prompt"][0]["content"]}]} for row in rollouts.rows(4)]
    settings = trl.GRPOConfig(
        tmp_path / "trl",
        **keys,
        num_generations=GROUP,
        max_completion_length=LONGEST,
        reward_weights=[1, 0.5],
        per_device_train_batch_size=2 * GROUP,
        max_steps=keys.get("num_iterations", 1),
        **rollouts.TRL_SETTINGS,
    )
    theirs = OnOurAnswers(
        str(grpo.model), [functions["even"], functions["short"]], settings, datasets.Dataset.from_list(prompts)
    )
    if "beta" in keys:
        theirs.ref_model.load_state_dict(peer.load(reference).state_dict())
    theirs.train()
    for ours, logged in zip(grpo.metrics(), theirs.state.log_history, strict=False):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (logged["loss"], logged["grad_norm"]), rel=1e-3, abs=1e-5
        )
    first, logged = grpo.metrics()[0], theirs.state.log_history[0]
    for name in (
        "reward",
        "rewards/short/mean",
        "frac_reward_zero_std",
        "completions/mean_length",
        "completions/clipped_ratio",
    ):
        assert first[name] == pytest.approx(logged[name], rel=1e-4), name
    theirs.model.save_pretrained(tmp_path / "trained")
    assert_same_change(weights, load_folder(tmp_path / "trained")[1], load_folder(grpo.model)[1])


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    run = GrpoRun.within(tmp_path_factory.mktemp("finished"), model)
    run.outcome = run.train(*HELD_OUT, "trainer.epochs=2").succeeded()
    return run


def test_metrics_describe_the_logged_answers(finished):
    for metrics in finished.metrics():
        lines = finished.rollouts(metrics["step"])
        rewards = np.array([line["reward"] for line in lines]).reshape(-1, GROUP)
        lengths = [len(line["completion_ids"]) for line in lines]
        expected = {
            "reward": rewards.mean(),
            "rewards/even/mean": rewards.mean(),
            "reward_std": rewards.std(axis=1, ddof=1).mean(),
            "frac_reward_zero_std": (np.ptp(rewards, axis=1) == 0).mean(),
            "completions/mean_length": np.mean(lengths),
            "completions/clipped_ratio": np.mean([line["completion_ids"][-1] not in STOPS for line in lines]),
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
        np.testing.assert_allclose([line["advantage"] for line in lines], rollouts.advantages(rewards), atol=1e-9)
        spent = sum(metrics[name] for name in ("time/sampling_s", "time/scoring_s", "time/training_s", "data_wait_s"))
        assert spent == pytest.approx(metrics["step_time_s"])
        assert 0 < metrics["entropy"] < np.log(264)
    by_another_stop = [line["truncated"] for line in finished.rollouts() if line["completion_ids"][-1] in STOPS[1:]]
    assert set(by_another_stop) == {False}
    assert "waited for data" not in finished.outcome.err


def test_a_prompt_is_computed_once_and_an_answer_without_advantage_never(finished):
    assert any(finished.column("frac_reward_zero_std"))
    assert "without a signal" not in finished.outcome.err
    for metrics in finished.metrics():
        lines = [line for line in finished.rollouts(metrics["step"]) if line["advantage"]]
        prompts = {line["origin"]: len(line["prompt_ids"]) for line in lines}
        assert metrics["atom_count"] == sum(prompts.values()) + sum(len(line["completion_ids"]) - 1 for line in lines)


def test_the_held_out_reward_is_the_same_from_the_command(finished):
    last = finished.metrics()[-1]
    assert last["eval_loss"] == -last["eval_reward"] != -finished.metrics()[0]["initial_eval_reward"]
    assert f"Held-out reward after update 4: {last['eval_reward']:.4f}" in finished.outcome.out
    call(tools.evaluate.main, [finished.folder]).failed_with("rewards.py:even", "only if you name it")
    named = f"trainer.rewards=[{finished.rewards}:even]"
    metrics = json.loads(call(tools.evaluate.main, [finished.folder, named, "--json"]).succeeded().out)
    assert metrics == pytest.approx({name: last[name] for name in metrics}, rel=1e-4)


def test_the_report_shows_rewards_and_answers_as_text(finished, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "copy")
    with (folder / "samples.jsonl").open("a") as file:
        file.write(json.dumps({"step": 4, "prompt": "p", "completion": "<script>x", "reward": None}) + "\n")
    call(tools.report.main, [folder, "--out", tmp_path / "report.html"]).succeeded()
    page = (tmp_path / "report.html").read_text()
    for part in ("Reward by function", "groups without signal", "Answer length", "Entropy", "&lt;script&gt;x"):
        assert part in page
    lines = [line for line in finished.rollouts(1) if line["advantage"]]
    best = max((line for line in lines if line["origin"] == lines[0]["origin"]), key=lambda line: line["reward"])
    assert rollouts.read_lines(folder / "samples.jsonl")[0]["completion"] == best["completion"]


def test_an_answer_without_any_reward_leaves_its_group_alone():
    rewards = np.array([[1, np.nan, 3, 5], [np.nan, 2, np.nan, np.nan], [np.nan] * 4, [0.1, 0.1, 0.1, np.nan]])
    expected = np.zeros((4, 4))
    expected[0] = np.array([-2, 0, 0, 2]) / (2 + 1e-4)
    np.testing.assert_allclose(group_advantages(rewards, "group"), expected, rtol=1e-12, atol=0)


SIGNAL_AT = """
def signal_at(completion_ids, trainer_state):
    if trainer_state.global_step == {fails}:
        raise ValueError
    return [len(ids) if trainer_state.global_step == {differs} else {otherwise} for ids in completion_ids]
"""


def with_signal(run, differs=None, fails=None, otherwise=None):
    """The rewards differ only after so many updates."""
    run.rewards.write_text(SIGNAL_AT.format(differs=differs, fails=fails, otherwise=otherwise))
    return f"trainer.rewards=[{run.rewards}:signal_at]"


def test_an_update_without_signal_computes_nothing_and_changes_nothing(grpo):
    keys = with_signal(grpo, differs=1, otherwise=0.5), "trainer.max_steps=2", "trainer.checkpoint.interval=1"
    assert "In update 1, 4 prompts left their whole update without a signal" in grpo.train(*keys).succeeded().err
    first = grpo.metrics()[0]
    assert [first[name] for name in ("loss", "grad_norm", "atom_count", "frac_reward_zero_std")] == [0, 0, 0, 1]
    assert_same_change(grpo.weights(1), *[load_folder(grpo.model)[1]] * 2)


@pytest.mark.parametrize("otherwise", [None, 1])
def test_a_run_whose_rewards_never_apply_or_differ_fails(otherwise, grpo):
    grpo.train(with_signal(grpo, otherwise=otherwise)).failed_with("get different rewards", "samples.jsonl")


def test_the_kl_term_does_not_hide_that_and_a_resumed_run_remembers(grpo, reference):
    keys, early = ("trainer.beta=0.3", f"trainer.ref_model={reference}"), grpo.sibling("early")
    grpo.train(with_signal(grpo, fails=1), *keys).failed_with("ValueError", "saved at step 1")
    grpo.train(with_signal(grpo, otherwise=10), *keys).failed_with("get different rewards")
    assert grpo.steps() == [1, 3]
    assert all(grpo.column("grad_norm"))
    early.train(with_signal(grpo, differs=0, fails=1), *keys).failed_with("ValueError", "saved at step 1")
    early.train(with_signal(grpo, otherwise=10), *keys).succeeded()


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (None, []),
        (None, ["model.lora.dora=true"]),
        ("gpt_oss", ["model.quantize=mxfp4"]),
        *((family, []) for family in ("gemma4_moe", "gemma4_unified", "qwen3_next", "ministral3", "granite")),
    ],
)
def test_under_lora_it_samples_from_the_adapted_model(family, keys, grpo, tmp_path):
    grpo.model = families.write_model(tmp_path / "model", family) if family else grpo.model
    faster = "trainer.groups.slow.lr=2e-2", "trainer.max_steps=4", "trainer.checkpoint.interval=3"
    grpo.train("model.lora.rank=4", "trainer.beta=0.01", *faster, *keys).succeeded()
    assert grpo.column("kl")[0] < 1e-3 < grpo.column("kl")[-1]
    export(grpo.folder, tmp_path / "merged", "--step", 3, "--dtype", "float32").succeeded()
    (model, params), (tokens, is_answer) = load_folder(tmp_path / "merged"), rollouts.padded(lines := grpo.rollouts(4))
    whole = jax.nn.log_softmax(model(params, tokens))
    expected = np.take_along_axis(whole[:, :-1], tokens[:, 1:, None], -1)[is_answer[:, 1:], 0]
    np.testing.assert_allclose(np.concatenate([line["log_probs"] for line in lines]), expected, atol=1e-3)


KILLER = """
import os, signal, time
from trainers.step.learner import Learner
from trainers.step.policy import Policy

def killing(function, call):
    calls = []
    def counted(*arguments, **keys):
        calls.append(result := function(*arguments, **keys))
        if len(calls) == call:
            time.sleep(1)  # for the save before
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return counted

phase = open(__file__ + ".phase").read()
if phase == "sampling":
    Policy.sample = killing(Policy.sample, 4)
elif phase == "scoring":
    even = killing(even, 2)
elif phase == "updating":
    Learner.update = killing(Learner.update, 2)
"""


@pytest.mark.long
@pytest.mark.slow
def test_killed_while_sampling_scoring_and_updating_it_ends_with_the_same_weights(grpo):
    whole, phase = grpo.sibling("whole"), grpo.rewards.with_name("rewards.py.phase")
    with whole.process(*LONG_RUN) as process:
        jobs.outcomes([process])[0].succeeded()
    grpo.rewards.write_text(rollouts.REWARDS + KILLER)
    saved = []
    for name in ("sampling", "updating", "scoring", "none"):
        phase.write_text(name)
        with grpo.process(*LONG_RUN) as process:
            (outcome,) = jobs.outcomes([process])
        assert outcome.status == (0 if name == "none" else -signal.SIGKILL), outcome.out
        saved.append(grpo.steps("resume")[-1])
    assert saved == [2, 3, 4, 8]  # the second lies between two updates on the same answers
    grpo.assert_same_as(whole)
    assert [whole.metadata(7, kind)["progress"]["source_state"] is None for kind in ("resume", "checkpoints")] == [
        False,
        True,
    ]
    assert grpo.rollouts() == whole.rollouts()
    assert grpo.column("reward") == whole.column("reward")


@pytest.mark.long
@pytest.mark.slow
def test_two_processes_train_as_one(grpo):
    one, settings = grpo.sibling("one"), (*LONG_RUN, *SGD, "trainer.epochs=1")
    one.train(*settings).succeeded()
    jobs.train(grpo, 2, *settings)
    for name in ("completion_ids", "reward"):
        assert [line[name] for line in grpo.rollouts()] == [line[name] for line in one.rollouts()]
    assert grpo.metrics()[-1]["eval_reward"] == one.metrics()[-1]["eval_reward"]
    assert_same_change(grpo.weights(4), one.weights(4), load_folder(grpo.model)[1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.rewards=[]"], "GRPO needs a reward"),
        (["trainer.rewards=[maths]"], "Did you mean math"),
        (["trainer.rewards=[regex]"], "regex needs a pattern"),
        (["trainer.rewards=[{name:math,pattern:a}]"], "pattern has an effect only"),
        (["trainer.rewards=[nowhere.py:f]"], "nowhere.py, which is no file"),
        (["trainer.rewards=[{function:f}]"], "needs its file and its function"),
        (["trainer.rewards=math"], "line 1: the reward needs the right answer"),
        (["trainer.reward_weights=[1,2]"], "2 values for 1 rewards"),
        (["trainer.reward_weights=[0]"], "reward_weights are all 0"),
        (["trainer.reward_weights=[1e16]", "trainer.scale_rewards=none"], "which would overflow"),
        (["trainer.rewards=[{name:exact,decimal_comma:true}]"], "decimal_comma has an effect only"),
        (["trainer.num_generations=1"], "greater than or equal to 2"),
        (["trainer.reward_timeout=1h"], "watchdog_timeout would end the run before"),
        (["trainer.loss_type=cispo", "trainer.epsilon_high=0.28"], "the largest ratio itself"),
        (["trainer.loss_type=cispo", "trainer.epsilon=0.1"], "epsilon has no effect"),
        (["trainer.extra_batches=2"], "the rates need max_steps"),
        (["trainer.pass_at_k=[1,5]"], "set num_generations_eval=5"),
        (["trainer.pass_at_k=2", "trainer.temperature_eval=0"], "they give no pass@2"),
        (["trainer.z_loss=0.1"], "z_loss has no effect in GRPO"),
        (["trainer.ref_model=x"], "ref_model has no effect with beta=0"),
        (["data.collator.max_completion_length=64"], "leaves a prompt no room"),
        (["data.collator.max_completion_length=60"], "12 prompts were dropped"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message, grpo):
    grpo.train(*overrides).failed_with(message)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red up", "answer": 3},
        {"Question": "red up", "Solution": "3"},
        {"problem": "red up", "answer": "3"},
        {"instruction": "red up", "input": "", "output": "3"},
        {"prompt": json.dumps([{"role": "user", "content": "red up"}]), "answer": "3"},
        {"prompt": "<|im_start|>user\nred up<|im_end|>\n<|im_start|>assistant\n", "answer": "3"},
        {"conversations": [{"from": "human", "value": "red up"}, {"from": "gpt", "value": "3"}]},
    ],
)
def test_each_form_of_row_gives_the_served_prompt(row, grpo):
    tiny.write_rows(grpo.data, [row])
    outcome = call(tools.preview.main, [*grpo.arguments("trainer.rewards=[exact]"), "--json"]).succeeded()
    question = tiny.spell_out([{"role": "user", "content": "red up"}])[0]
    assert json.loads(outcome.out)["input_ids"] == [*question, tiny.START, *b"assistant\n"]
    assert "warning" not in outcome.err


@pytest.mark.parametrize(("columns", "name"), [("{messages:chat,answer:gold}", "gold"), ("{messages:chat}", "answer")])
def test_columns_rename_a_conversation_beside_its_right_answer(columns, name, grpo):
    tiny.write_rows(grpo.data, [{"chat": [{"role": "user", "content": "red"}], name: "3"}])
    outcome = call(tools.preview.main, grpo.arguments("trainer.rewards=[exact]", f"data.dataset.columns={columns}"))
    assert "warning" not in outcome.succeeded().err


def test_a_history_is_part_of_the_prompt(grpo):
    tiny.write_rows(grpo.data, [{"instruction": "c", "history": [["a", "b"]], "kind": "other"}])
    found = call(tools.preview.main, [*grpo.arguments("data.collator.max_length=96"), "--json"]).succeeded().out
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), "abc", strict=True)]
    assert json.loads(found)["input_ids"] == [*tiny.spell_out(turns)[0], tiny.START, *b"assistant\n"]
