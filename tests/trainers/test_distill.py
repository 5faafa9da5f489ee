import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tools.evaluate
from collators.prompts import group_examples
from tests.support import families, rollouts, tiny
from tests.support.models import load_folder
from tests.support.rollouts import RATE, SGD, GrpoRun, assert_same_change
from tests.support.runs import SftRun, call
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers import distill_trainer

ROWS = [{"messages": row["episode_00"][:2]} for row in tiny.horizons(12)]
OWN_ANSWERS = "data.collator.max_completion_length=12", "data.collator.max_length=96"
ONE_UPDATE = *SGD, "data.shuffle=false", "trainer.max_steps=1"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, wider = tmp_path_factory.mktemp("distill"), {"hidden_size": 48, "num_hidden_layers": 2}
    return rollouts.write_model(folder / "student"), tiny.write_model(
        folder / "teacher", **tiny.VARIANTS["qwen2"], **wider
    )


@pytest.fixture
def distill(models, tmp_path):
    class DistillRun(SftRun):
        weights = GrpoRun.weights

        def arguments(self, *overrides):
            return super().arguments("recipe=distill", f"trainer.teacher={models[1]}", *overrides)

    return DistillRun(tmp_path / "run", models[0], tiny.write_rows(tmp_path / "rows.jsonl", ROWS))


@pytest.fixture
def sampled(monkeypatch):
    """The student's answers, as they go to the packer."""
    lines = []

    def noting(prompt, answers, *rest):
        lines.append({"prompt_ids": prompt, "completion_ids": answers[0]})
        return group_examples(prompt, answers, *rest)

    monkeypatch.setattr(distill_trainer, "group_examples", noting)
    return lines


def of_the_data(rows):
    spelt = (tiny.spell_out(row["messages"]) for row in rows)
    return [
        {"prompt_ids": ids[: mask.index(True)], "completion_ids": ids[mask.index(True) : -1]} for ids, mask in spelt
    ]


def by_formula(student, teacher, lines, beta, temperature):
    """The loss, KL(teacher || student), and the weights after a step of SGD."""
    (model, params), (other, theirs), (tokens, is_answer) = (
        load_folder(student),
        load_folder(teacher),
        rollouts.padded(lines),
    )

    def loss(params):
        q, p = (
            jax.nn.softmax(each[:, :-1, :264] / temperature) for each in (model(params, tokens), other(theirs, tokens))
        )

        def kl(first, second):
            return ((first * jnp.log(first / second)).sum(-1) * is_answer[:, 1:]).sum() / is_answer.sum()

        mixture = beta * p + (1 - beta) * q
        return {0: kl(p, q), 1: kl(q, p)}.get(beta, beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)), kl(p, q)

    values, gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    return *map(float, values), jax.tree.map(lambda weight, gradient: weight - RATE * gradient, params, gradients)


@pytest.mark.parametrize(
    ("beta", "temperature", "on_policy", "others", "devices"),
    [(0, 1, 0, [], 1), (0.3, 2, 0, ["mesh={sequence_axis_size:2,tensor_axis_size:2}"], 4), (1, 0.8, 1, OWN_ANSWERS, 1)],
)
def test_an_update_is_the_formulas(beta, temperature, on_policy, others, devices, distill, sampled, tmp_path):
    teacher = tiny.write_model(tmp_path / "padded", **tiny.VARIANTS["qwen2"], hidden_size=48, vocab_size=272)
    keys = f"trainer={{beta:{beta},temperature:{temperature},on_policy:{on_policy}}}", f"trainer.teacher={teacher}"
    distill.train(*ONE_UPDATE, *keys, *others, devices=devices).succeeded()
    lines = sampled if on_policy else of_the_data(ROWS[:4])
    assert [line["prompt_ids"] for line in lines] == [line["prompt_ids"] for line in of_the_data(ROWS[:4])]
    loss, kl, weights = by_formula(distill.model, teacher, lines, beta, temperature)
    assert (distill.column("loss")[0], distill.column("kl")[0]) == pytest.approx((loss, kl), rel=1e-4)
    assert_same_change(distill.weights(1), weights, load_folder(distill.model)[1])


def with_tokens(model, folder, tokens):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(shutil.copytree(model, folder))
    return folder


@pytest.mark.long_except("teacher")
@pytest.mark.parametrize("newer", ["teacher", "student"])
def test_one_tokenizer_may_add_tokens_in_spare_rows(newer, distill, models, tmp_path):
    added = with_tokens(models[newer == "teacher"], tmp_path / "newer", ["<think>", "</think>"])
    key = "trainer.teacher" if newer == "teacher" else "initialization"
    assert "only one has </think>, <think>" in distill.train(*ONE_UPDATE, f"{key}={added}").succeeded().err
    loss, _, _ = by_formula(*models, of_the_data(ROWS[:4]), 1, 1)
    np.testing.assert_allclose(distill.column("loss"), loss, rtol=1e-4)


@pytest.mark.long_except("own0-teachers0")
@pytest.mark.parametrize(("own", "teachers"), [(["<a>"], ["<b>"]), (["<a>", "<b>"], ["<b>"]), (list("①②③④⑤⑥⑦⑧"), [])])
def test_an_id_with_two_meanings_or_without_a_row_is_refused(own, teachers, distill, models, tmp_path):
    student, teacher = with_tokens(models[0], tmp_path / "s", own), with_tokens(models[1], tmp_path / "t", teachers)
    distill.train(f"initialization={student}", f"trainer.teacher={teacher}").failed_with("another vocabulary")


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [("gemma4_keys_as_values", "mixtral"), ("granite", "gpt_oss"), ("gemma4_moe", "granite4")], ids="-".join
)
def test_each_model_caps_or_scales_its_own_logits_and_experts_may_have_the_axis(names, distill, sampled, tmp_path):
    distill.model, teacher = (families.write_model(tmp_path / name, name) for name in names)
    keys = "trainer={beta:0.5,on_policy:1}", f"trainer.teacher={teacher}", "mesh.expert_axis_size=2"
    distill.train(*ONE_UPDATE, *OWN_ANSWERS, *keys, devices=2).succeeded()
    loss, kl, _ = by_formula(distill.model, teacher, sampled, 0.5, 1)
    assert (distill.column("loss")[0], distill.column("kl")[0]) == pytest.approx((loss, kl), rel=1e-4)


@pytest.mark.long_except("0.3-2.0")
@pytest.mark.peer
@pytest.mark.parametrize(("beta", "temperature"), [(1.0, 1.0), (0.0, 0.7), (0.3, 2.0)])
def test_an_update_is_trls_on_the_same_answers(beta, temperature, distill, models, sampled, tmp_path):
    import datasets
    import trl

    distill.train(
        *ONE_UPDATE, *OWN_ANSWERS, f"trainer={{beta:{beta},temperature:{temperature},on_policy:1}}"
    ).succeeded()

    class OnOurAnswers(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert [list(each) for each in prompt_ids] == [line["prompt_ids"] for line in sampled]
            return [line["completion_ids"] for line in sampled]

    settings = trl.DistillationConfig(
        tmp_path / "trl",
        beta=beta,
        temperature=temperature,
        per_device_train_batch_size=2,
        max_steps=1,
        **rollouts.TRL_SETTINGS,
    )
    prompts = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": row["messages"][0]["content"]}]} for row in ROWS[:4]]
    )
    theirs = OnOurAnswers(str(models[0]), teacher_model=str(models[1]), args=settings, train_dataset=prompts)
    theirs.train()
    assert distill.column("loss")[0] == pytest.approx(theirs.state.log_history[0]["loss"], rel=1e-3)
    theirs.model.save_pretrained(tmp_path / "trained")
    assert_same_change(distill.weights(1), load_folder(tmp_path / "trained")[1], load_folder(distill.model)[1])


@pytest.mark.slow
def test_a_mixed_run_alternates_lowers_the_held_out_kl_and_resumes_exactly(distill):
    settings = *OWN_ANSWERS, "trainer.on_policy=0.5", "data.held_out=4", "trainer.max_steps=8"
    whole = type(distill)(distill.folder.with_name("whole"), distill.model, distill.data)
    whole.train(*settings).succeeded()
    assert ["entropy" in line for line in whole.metrics()] == [False, True] * 4
    assert whole.metrics()[-1]["eval_kl"] < 0.8 * whole.metrics()[0]["initial_eval_kl"]
    distill.train(*settings, "trainer.max_steps=3").succeeded()
    distill.train(*settings).succeeded()
    distill.assert_same_as(whole)
    metrics = json.loads(call(tools.evaluate.main, [distill.folder, "--json"]).succeeded().out)
    assert metrics["eval_kl"] == pytest.approx(whole.metrics()[-1]["eval_kl"], rel=1e-4)


def test_rows_of_only_prompts_need_the_students_answers(distill, sampled, models):
    tiny.write_rows(distill.data, [{"prompt": f"say {number}"} for number in range(8)])
    distill.train().failed_with("trainer.on_policy=1")
    distill.train(*ONE_UPDATE, *OWN_ANSWERS, "trainer.on_policy=1", "data.held_out=4").succeeded()
    _, kl, _ = by_formula(distill.model, models[1], sampled[:4], 1, 1)
    np.testing.assert_allclose(distill.column("initial_eval_kl"), kl, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.collator.max_completion_length=9"], "no effect with trainer.on_policy=0"),
        (["trainer.on_policy=1"], "leaves a prompt no room"),
        ([*OWN_ANSWERS, "trainer.on_policy=1", "data.collator.loss_on=all"], "loss_on has no effect"),
        (["trainer.label_smoothing=0.1"], "no effect in distillation"),
        (["trainer.beta=2"], "less than or equal to 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message, distill):
    distill.train(*overrides).failed_with(message)
