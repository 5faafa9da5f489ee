import dataclasses
import json
import math
import shutil
import signal

import jax
import numpy as np
import pytest

import tools.evaluate
from configs.loading import load_config
from horizonlm_store.stored_model import open_model
from models.kernels.backends import BACKENDS
from tests.support import pairs, peer, tiny
from tests.support.models import load_folder
from tests.support.pairs import BETA, DpoRun
from tests.support.runs import call, export, read_checkpoint
from trainers.dpo_trainer import LOSSES, DPOTrainer, PairRewards
from trainers.step.programs import Plan, Programs
from trainers.step.state import StateLayout

ROWS = pairs.rows(12)
SGD = "~trainer.groups.slow", "trainer.groups.all={_target_:optax.sgd,lr:1}", "trainer.max_grad_norm=null"
FOLLOWING = "trainer.sync_ref_model=true", "trainer.ref_model_sync_steps=2", "trainer.ref_model_mixup_alpha=0.25"
PRECOMPUTED = "trainer.precompute_ref_log_probs=true"
WRONG = {"sigmoid": 0.1, "robust": 0.2, "exo_pair": 0.01, "udpo": 0.2}


@pytest.fixture
def dpo(tiny_model, tmp_path):
    return DpoRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "pairs.jsonl", ROWS))


@pytest.fixture(scope="module")
def other_model(tiny_model, tmp_path_factory):
    """The tiny model, a little changed."""
    return tiny.write_changed_copy(tiny_model, tmp_path_factory.mktemp("other") / "model", 0.03)


def sibling(run, name):
    return DpoRun(run.folder.with_name(name), run.model, run.data)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_and_its_gradient_are_its_papers(name, dpo):
    wrong, chance = WRONG.get(name, 0), np.random.default_rng(0)
    config = load_config(dpo.arguments(f"trainer.loss_type={name}", f"trainer.label_smoothing={wrong}")).trainer
    ratios, lengths = chance.normal(0, 15, (2, 50)).astype("f"), chance.integers(1, 30, (2, 50))

    def ours(ratios):
        per_token = BETA * ratios / lengths
        return LOSSES[name](PairRewards(*(BETA * ratios), per_token[0] - per_token[1]), config).sum()

    expected = jax.value_and_grad(lambda ratios: pairs.pair_loss(name, ratios, lengths, wrong).sum())(ratios)
    for found, wanted in zip(jax.value_and_grad(ours)(ratios), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "others", "devices"),
    [
        ({}, [], 1),
        ({"loss_type": "ipo", "rpo_alpha": 0.5, "z_loss": 0.01}, ["mesh.data_axis_size=2"], 4),
        ({"loss_type": "nca_pair"}, ["mesh={sequence_axis_size:2,tensor_axis_size:2}"], 8),
        ({"use_weighting": True, "reference_free": True}, ["model.attention_backend=plain"], 2),
    ],
)
def test_an_update_is_that_of_two_plain_sequences_a_pair(settings, others, devices, dpo, other_model):
    reference = 0 if settings.get("reference_free") else pairs.answer_sums(other_model, ROWS)["log_prob"]

    def formula(params):
        sums = pairs.answer_sums(dpo.model, ROWS, params)
        losses = pairs.pair_loss(settings.get("loss_type", "sigmoid"), sums["log_prob"] - reference, sums["length"])
        losses -= settings.get("rpo_alpha", 0) * sums["log_prob"][0] / sums["length"][0]
        if settings.get("use_weighting"):
            losses *= jax.lax.stop_gradient(np.e ** (sums["aligned"] / sums["length"]).sum(axis=0))
        return (losses + settings.get("z_loss", 0) * sums["z"].sum(axis=0) / sums["length"].sum(axis=0)).mean(), sums

    keys = [f"trainer.{key}={value}" for key, value in settings.items()]
    keys += [] if settings.get("reference_free") else [f"trainer.ref_model={other_model}"]
    dpo.train(*SGD, *keys, *others, "trainer.global_batch_size=12", devices=devices).succeeded()
    before, after = load_folder(dpo.model)[1], read_checkpoint(dpo.saved(1))
    (loss, sums), gradients = jax.value_and_grad(formula, has_aux=True)(before)
    rewards = BETA * (sums["log_prob"] - reference)
    expected = {"loss": loss, "rewards/chosen": rewards[0].mean(), "logps/rejected": sums["log_prob"][1].mean()}
    expected |= {
        "rewards/margins": (rewards[0] - rewards[1]).mean(),
        "rewards/accuracies": (rewards[0] > rewards[1]).mean(),
    }
    assert {name: dpo.column(name)[0] for name in expected} == pytest.approx(jax.tree.map(float, expected), rel=2e-4)
    for path, gradient in gradients.items():
        tolerance = 2e-7 + 2e-4 * np.abs(gradient).max()
        np.testing.assert_allclose(before[path] - after[f"params/{path}"], gradient, atol=tolerance, err_msg=path)


@pytest.mark.long
@pytest.mark.slow
def test_every_kind_of_fixed_reference_gives_the_same_training_across_a_resume(dpo):
    held_out = "data.held_out=4", "trainer.max_steps=6"
    dpo.train(*held_out).succeeded()
    assert dpo.column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert dpo.column("rewards/accuracies")[-1] > 0.7
    for name, key in {"named": f"trainer.ref_model={dpo.model}", "scored": PRECOMPUTED}.items():
        other = sibling(dpo, name)
        other.train(*held_out, key, "trainer.max_steps=3").succeeded()
        shutil.rmtree(other.folder / "reference_scores", ignore_errors=True)
        other.train(*held_out, key).succeeded()
        np.testing.assert_allclose(other.column("loss"), dpo.column("loss"), rtol=1e-3)
        assert other.metrics()[-1]["eval_rewards/margins"] == pytest.approx(
            dpo.metrics()[-1]["eval_rewards/margins"], rel=1e-3
        )
    assert other.metadata(6, "resume")["checkpoint_items"] == ["params", "optimizer"]

    metrics = json.loads(call(tools.evaluate.main, [dpo.folder, "--json"]).succeeded().out)
    assert metrics == pytest.approx({name: dpo.metrics()[-1][name] for name in metrics}, rel=1e-3)


def test_a_model_is_not_evaluated_against_itself_unasked(dpo):
    call(tools.evaluate.main, [dpo.model, "name=dpo", f"data.dataset.path={dpo.data}"]).failed_with("trainer.ref_model")


@pytest.mark.long
@pytest.mark.slow
def test_under_lora_the_base_is_the_reference(dpo):
    dpo.train("model.lora.rank=4", "trainer.max_steps=2").succeeded()
    assert dpo.metadata(2, "resume")["checkpoint_items"] == ["params", "optimizer"]
    dpo.train("model.lora.rank=4", "trainer.max_steps=3").succeeded()
    export(dpo.folder, merged := dpo.folder / "merged", "--step", 2).succeeded()
    policy, base = (pairs.answer_sums(model, ROWS[8:])["log_prob"][0] for model in (merged, dpo.model))
    assert dpo.column("rewards/chosen")[2] == pytest.approx(BETA * float((policy - base).mean()), rel=1e-3)


@pytest.mark.long
@pytest.mark.slow
def test_scores_are_reused_only_for_what_they_were_computed_from(dpo, other_model, tmp_path):
    changed = tiny.write_rows(tmp_path / "changed.jsonl", [ROWS[0] | {"chosen": "other"}, *ROWS[1:]])
    (template := tmp_path / "other.jinja").write_text("!" + (dpo.model / "chat_template.jinja").read_text())
    over_20 = sum(max(map(len, pairs.spell_out(row)[1:])) > 20 for row in ROWS)
    cases = [
        ("seed=1", 12),
        ("trainer.loss_type=hinge", 0),
        (f"data.dataset.path={changed}", 1),
        (f"data.collator.chat_template={template}", 12),
        ("data.collator.max_completion_length=20", over_20),
        (f"trainer.ref_model={other_model}", 12),
    ]
    shared = PRECOMPUTED, f"trainer.ref_cache_dir={tmp_path / 'cache'}", "trainer.max_steps=1"
    for number, (change, new) in enumerate(cases):
        outcome = sibling(dpo, f"run{number}").train(*shared, change).succeeded()
        assert f"scored {new} new examples" in outcome.out, change


def test_precomputed_scores_are_not_taken_from_changed_weights(dpo, other_model, tmp_path):
    dpo.model = shutil.copytree(dpo.model, tmp_path / "model")
    dpo.train(PRECOMPUTED, "trainer.max_steps=1").succeeded()
    shutil.rmtree(dpo.model)  # the saved state would stand in for it, and that is the trained policy
    dpo.train(PRECOMPUTED, "trainer.max_steps=2").failed_with("the reference")


@pytest.mark.slow
def test_a_following_reference_mixes_in_float32_and_survives_a_kill(dpo):
    settings = *FOLLOWING, "model.compute_dtype=bfloat16", "trainer.checkpoint={interval:3,resume_interval:3}"
    first = sibling(dpo, "first")
    first.train(*settings, "trainer.max_steps=2").succeeded()
    state = read_checkpoint(first.saved(2, "resume"))
    for path, initial in load_folder(dpo.model)[1].items():
        np.testing.assert_allclose(
            state[f"reference/{path}"], 0.75 * initial + 0.25 * state[f"params/{path}"], atol=2e-7
        )

    with dpo.process(*settings, "trainer.max_steps=1000") as process:
        dpo.wait_for_step(10, process)
        process.send_signal(signal.SIGKILL)
        process.wait()
    for each in (dpo, first):
        each.train(*settings, f"trainer.max_steps={max(dpo.steps()) + 4 * (each is dpo)}").succeeded()
    dpo.assert_same_as(first)


def test_no_buffer_has_the_length_times_the_vocabulary(dpo):
    config = load_config(dpo.arguments("trainer.use_weighting=true", "mesh.data_axis_size=-1", "mesh.fsdp_axis_size=1"))
    trainer, shape = DPOTrainer(config), open_model(str(dpo.model)).architecture
    layout = StateLayout.from_config(config, dataclasses.replace(shape, vocab_size=150_000), None, trainer.companions())
    programs = Programs(layout, trainer.row_sums, BACKENDS["blockwise"], Plan(4096, "none", 64))
    for program in (programs.companion_programs["reference"], programs.accumulate):
        assert program.memory_analysis().temp_size_in_bytes < 4096 * 150_000 / 2  # half a byte a logit


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["recipe=sft", "data.collator.max_completion_length=null"], "beta has no effect outside DPOTrainer"),
        (["trainer.ref_model_sync_steps=4"], "without sync_ref_model=true"),
        (["trainer.loss_type=hinge", "trainer.label_smoothing=0.1"], "label_smoothing has an effect only"),
        (["trainer.loss_type=aot"], "trainer.loss_type cannot be 'aot'"),
        ([PRECOMPUTED, *FOLLOWING], "cannot be precomputed"),
        ([PRECOMPUTED, "trainer.checkpoint.load_state=true"], "name the original"),
        (["trainer.micro_batch_tokens=100"], "must be at least 120"),
    ],
)
def test_settings_that_cannot_apply_are_refused(keys, message, dpo):
    dpo.train(*keys).failed_with(message)


@pytest.mark.long_except("('loss_type', 'sigmoid')")
@pytest.mark.peer
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": name} | ({"label_smoothing": WRONG[name]} if name in WRONG and name != "sigmoid" else {})
        for name in LOSSES
    ]
    + [{"use_weighting": True}, {"sync_ref_model": True, "ref_model_sync_steps": 3, "ref_model_mixup_alpha": 0.5}],
    ids=lambda settings: str(next(iter(settings.items()))),
)
def test_10_updates_match_trl(settings, dpo, tmp_path):
    import datasets
    import trl
    from transformers import AutoTokenizer

    class Tokenised(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    group = "trainer.groups.slow={lr:3e-4,b2:0.999,eps:1e-6}"
    dpo.train("trainer.max_steps=10", group, *(f"trainer.{key}={value}" for key, value in settings.items())).succeeded()
    config = trl.DPOConfig(
        str(tmp_path / "trl"),
        max_steps=10,
        **peer.TRL_SETTINGS,
        beta=BETA,
        **settings,
    )
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), pairs.spell_out(row), strict=True)) for row in ROWS]
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained(dpo.model)
    trainer = Tokenised(
        peer.load(dpo.model), peer.load(dpo.model), config, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    history = [line for line in trainer.state.log_history if "loss" in line]
    for name in ("loss", "grad_norm", "logps/chosen", "rewards/margins"):
        expected = np.array([float(line[name]) for line in history])
        np.testing.assert_allclose(dpo.column(name), expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)
