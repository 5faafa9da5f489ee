"""SimPO and ORPO."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tools.evaluate
from collators.packing import pack
from collators.preference import branched_example
from configs.loading import load_config
from tests.support import pairs, tiny
from tests.support.pairs import ONE_SGD_UPDATE, DpoRun
from tests.support.runs import call
from trainers.orpo_trainer import ORPOTrainer
from trainers.step.predictions import Predictions

ROWS = pairs.rows(12)


@pytest.fixture
def run(tiny_model, tmp_path):
    return DpoRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "pairs.jsonl", ROWS))


def log_sigmoid(x):
    return -jnp.log(1 + jnp.exp(-x))


def simpo(chosen, rejected):
    lead = 2 * chosen - 2 * rejected - 0.8
    return {"loss": -0.9 * log_sigmoid(lead) - 0.1 * log_sigmoid(-lead), "rewards/rejected": 2 * rejected}


def orpo(chosen, rejected):
    good, bad = jnp.exp(chosen), jnp.exp(rejected)
    log_ratio = jnp.log((good / (1 - good)) / (bad / (1 - bad)))
    return {
        "loss": -chosen - 0.7 * log_sigmoid(log_ratio),
        "nll_loss": -chosen,
        "log_odds_chosen": log_ratio,
        "log_odds_ratio": log_sigmoid(log_ratio),
        "rewards/margins": 0.7 * (chosen - rejected),
    }


SETTINGS = {
    simpo: ("recipe=simpo", "trainer={beta:2,simpo_gamma:0.8,label_smoothing:0.1,z_loss:0.01}"),
    orpo: ("recipe=orpo", "trainer={beta:0.7,z_loss:0.01}"),
}


@pytest.mark.parametrize(
    ("of_pair", "layout", "devices"),
    [
        (simpo, [], 1),
        (orpo, ["trainer.micro_batch_tokens=128", "mesh={data_axis_size:2,sequence_axis_size:2}"], 4),
    ],
)
def test_an_update_is_the_papers_on_two_plain_sequences_a_pair(of_pair, layout, devices, run):
    def formula(params):
        sums = pairs.answer_sums(run.model, ROWS, params)
        chosen, rejected = sums["log_prob"] / sums["length"]
        each = of_pair(chosen, rejected) | {"logps/chosen": chosen, "rewards/accuracies": chosen > rejected}
        each["loss"] += 0.01 * sums["z"].sum(axis=0) / sums["length"].sum(axis=0)
        means = jax.tree.map(jnp.mean, each)
        return means.pop("loss"), means

    run.train(*SETTINGS[of_pair], *ONE_SGD_UPDATE, *layout, "trainer.global_batch_size=12", devices=devices).succeeded()
    pairs.assert_update_follows(run, formula)


@pytest.mark.parametrize("certainty", [1.0, 100.0])
def test_orpo_takes_the_odds_of_likely_answers_and_is_finite_for_certain_ones(certainty, run):
    """The tiny model's answers are so unlikely that their odds are about their probabilities."""
    answers = [(np.array([token]), np.array([True])) for token in (0, 1)]
    (batch,) = pack([branched_example(np.array([2]), answers)], 1, 8)
    row = jax.tree.map(lambda field: jnp.asarray(field[0]), batch)
    trainer = ORPOTrainer(load_config(run.arguments("recipe=orpo", "trainer.beta=0.7")))

    def loss(logits):
        predictions = Predictions(jnp.ones((8, 1)), logits[:, None], row.targets, 8, row.segments)
        return trainer.row_sums(predictions)["loss"]

    logits = certainty * jnp.array([2.0, 1.0, 0.0])
    found, gradient = jax.jit(jax.value_and_grad(loss))(logits)
    expected = orpo(*jax.nn.log_softmax(logits)[:2])["loss"] if certainty == 1 else 0
    assert found == pytest.approx(float(expected), abs=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.long_except("simpo")
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["simpo", "orpo"])
def test_a_lora_run_learns_and_is_evaluated_with_no_reference(recipe, run, tmp_path):
    reworded = tiny.write_rows(tmp_path / "reworded.jsonl", [row | {"prompt": f"{row['prompt']}!"} for row in ROWS])
    held_out = f"data.eval_dataset.path={reworded}"
    run.train(f"recipe={recipe}", "trainer.beta=2", "model.lora.rank=4", held_out).succeeded()
    first, *_, last = run.metrics()
    assert last["eval_rewards/margins"] > first["initial_eval_rewards/margins"]
    metrics = json.loads(call(tools.evaluate.main, [run.folder, "--json"]).succeeded().out)
    assert metrics == pytest.approx({name: last[name] for name in metrics}, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["recipe=orpo", "trainer.label_smoothing=0.1"], "label_smoothing has no effect in ORPO"),
        (["recipe=orpo", "trainer.simpo_gamma=1"], "simpo_gamma has no effect outside SimPOTrainer"),
        (["recipe=simpo", "trainer.ref_model=a/b"], "ref_model has no effect outside"),
        (["recipe=simpo", "trainer.label_smoothing=0.5"], "trainer.label_smoothing cannot be 0.5"),
    ],
)
def test_settings_that_cannot_apply_are_refused(keys, message, run):
    run.train(*keys).failed_with(message)


@pytest.mark.peer
def test_simpo_matches_trl(run):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    settings = {"beta": 2.0, "simpo_gamma": 0.8, "label_smoothing": 0.1}
    pairs.assert_6_updates_match_trl(
        run, "simpo", settings, CPOTrainer, CPOConfig, ["rewards/accuracies"], loss_type="simpo", cpo_alpha=0.0
    )


@pytest.mark.peer
def test_orpo_matches_trl_with_the_papers_nll(run):
    from trl.experimental import orpo as theirs

    class WithNllOfEachAnswer(theirs.ORPOTrainer):
        def concatenated_forward(self, model, batch):
            chosen, *others, _ = super().concatenated_forward(model, batch)
            return chosen, *others, -chosen.mean()

    metrics = ["nll_loss", "log_odds_ratio", "log_odds_chosen"]
    pairs.assert_6_updates_match_trl(run, "orpo", {"beta": 0.7}, WithNllOfEachAnswer, theirs.ORPOConfig, metrics)
