import json

import jax.numpy as jnp
import numpy as np
import pytest

import tools.evaluate
from tests.support import jobs, pairs, tiny
from tests.support.pairs import BETA, ONE_SGD_UPDATE, DpoRun
from tests.support.runs import call

PAIRS = pairs.rows(12)
KINDS = ["chosen", "rejected", "pair", "chosen", "rejected", "chosen"] * 2
IS_GIVEN = np.array([[kind != "rejected", kind != "chosen"] for kind in KINDS]).T


def labelled(pair, side):
    return {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}


ROWS = [pair if kind == "pair" else labelled(pair, kind) for pair, kind in zip(PAIRS, KINDS, strict=True)]


class KtoRun(DpoRun):
    def arguments(self, *overrides):
        return super().arguments("recipe=kto", *overrides)


@pytest.fixture
def kto(tiny_model, tmp_path):
    return KtoRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "rows.jsonl", ROWS))


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """The tiny model's weights with another rotation. It finds the answers less likely, so a baseline is above 0."""
    return tiny.write_model(tmp_path_factory.mktemp("other"), rope_theta=100.0)


def mean(values, where=IS_GIVEN):
    return (values * where).sum() / where.sum()


def mismatched_log_ratio(model, reference):
    rows = [PAIRS[number - 1] | {"prompt": pair["prompt"]} for number, pair in enumerate(PAIRS)]
    own, theirs = (pairs.answer_sums(each, rows)["log_prob"] for each in (model, reference))
    return float(mean(own - theirs, np.roll(IS_GIVEN, 1, axis=1)))


def losses(log_ratios, baseline, weights=(1, 1)):
    """`[2, rows]`, as the paper writes them: lambda less the value of an answer."""
    values = 1 / (1 + jnp.exp(-BETA * jnp.stack([log_ratios[0] - baseline, baseline - log_ratios[1]])))
    return np.array(weights)[:, None] * (1 - values)


@pytest.mark.long_except("positive-layout1-4", "negative-layout2-1", "apo_zero_unpaired-layout3-1")
@pytest.mark.parametrize(
    ("case", "layout", "devices"),
    [
        ("positive", [], 1),
        ("positive", ["trainer.micro_batch_tokens=128", "mesh={data_axis_size:2,sequence_axis_size:2}"], 4),
        ("negative", [], 1),
        ("apo_zero_unpaired", ["trainer.loss_type=apo_zero_unpaired"], 1),
    ],
)
def test_an_update_is_the_papers_with_one_baseline(case, layout, devices, kto, other_model):
    kto.model, reference = (other_model, kto.model) if case == "negative" else (kto.model, other_model)
    estimate = mismatched_log_ratio(kto.model, reference)
    assert estimate < -0.5 if case == "negative" else estimate > 0.5
    baseline, theirs = estimate * (case == "positive"), pairs.answer_sums(reference, PAIRS)["log_prob"]

    def formula(params):
        sums = pairs.answer_sums(kto.model, PAIRS, params)
        log_ratios = sums["log_prob"] - theirs
        chosen, rejected = (BETA * mean(log_ratios[side], IS_GIVEN[side]) for side in range(2))
        metrics = {"kl": baseline, "rewards/chosen": chosen, "rewards/margins": chosen - rejected}
        metrics["logps/rejected"] = mean(sums["log_prob"][1], IS_GIVEN[1])
        return mean(losses(log_ratios, baseline, (0.7, 1.6)) + 0.001 * sums["z"] / sums["length"]), metrics

    keys = "trainer={desirable_weight:0.7,undesirable_weight:1.6,z_loss:0.001,global_batch_size:12}"
    kto.train(*ONE_SGD_UPDATE, keys, f"trainer.ref_model={reference}", *layout, devices=devices).succeeded()
    pairs.assert_update_follows(kto, formula)


def test_held_out_rows_have_the_baseline_0(kto, other_model):
    arguments = [kto.model, *kto.arguments(f"trainer.ref_model={other_model}"), "--json"]
    metrics = json.loads(call(tools.evaluate.main, arguments).succeeded().out)
    own, theirs = (pairs.answer_sums(each, PAIRS)["log_prob"] for each in (kto.model, other_model))
    assert metrics["eval_loss"] == pytest.approx(float(mean(losses(own - theirs, 0))), rel=1e-4)
    assert "eval_kl" not in metrics


def test_a_lora_run_resumes_to_the_bit_through_updates_of_one_label_and_of_no_row(kto):
    rows = [labelled(pair, "chosen") for pair in PAIRS[:8]] + [{"label": "?"}] * 4
    kto.data = tiny.write_rows(kto.data, rows)
    keys = "model.lora.rank=4", "data.collator.skip_bad_rows=true", "trainer.report=true"
    unbroken = KtoRun(kto.folder.with_name("unbroken"), kto.model, kto.data)
    for run, steps in ((unbroken, 5), (kto, 1), (kto, 5)):
        run.train(*keys, f"trainer.max_steps={steps}").succeeded()
    kto.assert_same_as(unbroken)
    first, second, empty, *_ = kto.metrics()
    assert (first["loss"], first["kl"]) == pytest.approx((0.5, 0), abs=1e-4)  # the base is the reference
    assert second["kl"] > 0.1
    assert {"rewards/rejected", "rewards/margins"}.isdisjoint(second)
    assert {"kl", "rewards/chosen"}.isdisjoint(empty)
    assert "KL baseline" in (kto.folder / "report.html").read_text()


@pytest.mark.long
@pytest.mark.slow
def test_two_hosts_give_the_training_of_one(kto, other_model):
    """The second host's rows of the first update are skipped, and the last update has only one row."""
    kto.data = tiny.write_rows(kto.data, [ROWS[0], {"label": "?"}, ROWS[2], {"label": "?"}, *ROWS[3:]])
    keys = f"trainer.ref_model={other_model}", "data.collator.skip_bad_rows=true", "trainer.micro_batch_tokens=128"
    alone = KtoRun(kto.folder.with_name("alone"), kto.model, kto.data)
    alone.train(*keys).succeeded()
    jobs.train(kto, 2, *keys)
    assert max(alone.column("kl")) > 0.5
    for name in ("kl", "loss", "grad_norm"):
        np.testing.assert_allclose(kto.column(name), alone.column(name), rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("trainer.label_smoothing=0.1", "label_smoothing has no effect in KTO"),
        ("trainer.global_batch_size=1", "another row's answer"),
        ("trainer={desirable_weight:0,undesirable_weight:0}", "both 0"),
        ("trainer.loss_type=sigmoid", "trainer.loss_type cannot be 'sigmoid'"),
        ("trainer.precompute_ref_log_probs=true", "has no effect outside DPOTrainer"),
    ],
)
def test_settings_that_cannot_apply_are_refused(key, message, kto):
    kto.train(key).failed_with(message)


@pytest.mark.long_except("kto")
@pytest.mark.peer
@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_6_updates_match_trl(loss_type, kto, other_model, monkeypatch):
    import trl

    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, seed: rows)  # TRL has no key that keeps their order
    sides = ["chosen", "rejected", "chosen"] * 4
    kto.data = tiny.write_rows(kto.data, list(map(labelled, PAIRS, sides)))
    settings = {"loss_type": loss_type, "beta": 0.1, "undesirable_weight": 1.6, "ref_model": other_model}
    pairs.assert_6_updates_match_trl(kto, "kto", settings, trl.KTOTrainer, trl.KTOConfig, ["kl"])
    assert (max(kto.column("kl")) > 0.5) == (loss_type == "kto")
