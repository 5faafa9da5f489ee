"""Changing one key of a recipe never leaves another at a value that defeats it."""

import functools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horizonlm_base.errors import UserError, redact
from configs.loading import load_config, shipped_recipes
from configs.stored_run import public_config
from trainers.step.optimizer import refuse_idle_updates, resolve_schedule

GROUP = "trainer.groups.slow"
OPEN_KEYS = {"data.": "rows.jsonl", "initialization": "model", "trainer.teacher": "teacher"}
STARTS_AT_0 = ("baseline-fixed", "qwen-code-sft")  # as their sources do


@functools.cache
def config_of(recipe, *overrides):
    return load_config(["name=x", f"recipe={recipe}", *overrides], OPEN_KEYS)


def rates(config, updates):
    schedule = resolve_schedule("slow", config.trainer.groups["slow"], updates)
    refuse_idle_updates(config, {"slow": schedule}, 0, updates)
    return list(map(schedule, range(updates)))


@settings(max_examples=50)
@given(
    st.sampled_from(shipped_recipes()),
    st.sampled_from([None, "wsd", "cosine", "linear", "constant"]),
    st.sampled_from([None, "warmup_steps=0", "warmup_steps=3", "warmup_steps=0.5", "lr=1e-3", "stable_steps=2"]),
    st.lists(st.integers(13, 3000), max_size=5),
)
def test_no_update_has_a_rate_of_0_that_nobody_asked_for(recipe, schedule, other, lengths):
    keys = [f"schedule={schedule}"] * bool(schedule) + [other] * bool(other)
    try:
        config = config_of(recipe, *(f"{GROUP}.{key}" for key in keys))
    except UserError:
        assert other == "stable_steps=2"  # which only `wsd` has
        return
    for updates in (*range(1, 13), *lengths):
        assert min(rates(config, updates)[recipe in STARTS_AT_0 :], default=1) > 0


@pytest.mark.parametrize("recipe", ["sft", "dpo", "horizon", "quickstart", "pretrain", "baseline-fixed"])
@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_another_schedule_spans_the_run(recipe, schedule):
    config = config_of(recipe, f"{GROUP}={{schedule:{schedule},lr:1,warmup_steps:0,min_lr_ratio:0}}")
    left = [1 - n / 20 if schedule == "linear" else (1 + math.cos(math.pi * n / 20)) / 2 for n in range(20)]
    assert rates(config, 20) == pytest.approx(left)


def test_a_general_recipe_learns_from_its_first_batch():
    assert rates(config_of("sft"), 1) == [2e-5]
    assert rates(config_of("sft"), 100)[:4] == pytest.approx([5e-6, 1e-5, 1.5e-5, 2e-5])
    assert rates(config_of("baseline-fixed"), 2) == pytest.approx([0, 3e-7])


@pytest.mark.parametrize("change", [f"{GROUP}.warmup_steps=2", f"{GROUP}.decay_steps=10", "trainer.max_steps=2000000"])
def test_the_baselines_phases_go_on_filling_its_run(change):
    config = config_of("baseline-fixed", change)
    schedule = resolve_schedule("slow", config.trainer.groups["slow"], config.trainer.max_steps)
    assert schedule.warmup + schedule.stable + schedule.decay == config.trainer.max_steps


def test_a_decay_that_ends_before_the_run_must_be_asked_for(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(f"defaults: [sft]\n{GROUP}: {{stable_steps: 2, decay_steps: 2}}\n")
    with pytest.raises(UserError, match=r"is 0 from update 6 on.*decay_steps=null"):
        rates(config_of(file), 10)
    for asked in ("final_lr=0", "decay_steps=2"):
        assert rates(config_of(file, f"{GROUP}.{asked}"), 10)[5:] == [0] * 5
    assert min(rates(config_of(file, f"{GROUP}.schedule=cosine"), 10)) > 0


def test_values_go_with_the_choice_that_they_belong_to():
    group = config_of("sft", f"{GROUP}._target_=optax.lion").trainer.groups["slow"]
    assert group.model_extra == {"weight_decay": 0.0}
    assert not config_of("qwen-code-sft", f"{GROUP}._target_=optax.sgd").trainer.groups["slow"].model_extra
    group = config_of("llama-hsdp-sft", f"{GROUP}.lr=5e-6").trainer.groups["slow"]
    assert (group.initial_lr, group.final_lr) == pytest.approx((1e-6, 1e-6))
    assert config_of("pretrain", f"{GROUP}.final_lr=1e-6").trainer.groups["slow"].min_lr_ratio == 0
    assert config_of("quickstart", "trainer.epochs=3").trainer.max_steps is None
    assert config_of("marin-dpo", "trainer.max_steps=9000").trainer.epochs is None
    assert config_of("llama-hsdp-sft", "data.dataset.path=mine.jsonl").data.dataset.name is None
    assert config_of("quickstart", "data.dataset.path=mine.jsonl").data.eval_dataset is None
    assert config_of("horizon", "initialization=null", "data.collator.tokenizer_url=t").trainer.frozen == []


def test_other_weights_bring_their_own_architecture_unless_the_user_set_the_key(tmp_path):
    model = config_of("baseline-fixed", "initialization=other", "model.rope.factor=2").model
    assert (model.hidden_size, model.rms_norm_eps, model.rope.model_dump()) == (None, None, {"factor": 2})
    (file := tmp_path / "mine.yaml").write_text("defaults: [baseline-fixed]\nmodel.rope.theta: 7\n")
    assert config_of(file, "initialization=other").model.rope.model_dump() == {"theta": 7}


def test_only_the_baseline_on_its_own_data_and_model_is_public(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("defaults: [baseline-fixed]\ndata.dataset.path: mine.jsonl\n")
    own = ("initialization=a/b", "data.dataset.path=mine.jsonl", "data.mixture.a.path=mine.jsonl")
    assert all(config_of("baseline-fixed", change).trainer.huggingface.private for change in own)
    assert config_of(file).trainer.huggingface.private
    assert not config_of("baseline-fixed", "trainer.max_steps=9").trainer.huggingface.private
    assert not config_of("baseline-fixed", *own[:2], "trainer.huggingface.private=false").trainer.huggingface.private
    for trainer in (config_of(recipe).trainer for recipe in shipped_recipes() if recipe != "baseline-fixed"):
        hub = trainer.huggingface
        assert not any([trainer.wandb.enabled, hub.enabled, hub.push_final, trainer.checkpoint.remove_after_export])
        assert hub.private


def test_a_stored_config_supplies_no_destination_and_no_deletion(tmp_path):
    theirs = (
        "trainer={run_dir:/theirs,export_final:true,ref_cache_dir:/cache,wandb:{enabled:true,project:p}}",
        "trainer.checkpoint={persist_root:/copy,remove_after_export:true,keep_last:1,accept_changes:true}",
        "trainer.huggingface={enabled:true,private:false,repo_id:a/b,push_final:true}",
    )
    stored = config_of("dpo", "trainer.precompute_ref_log_probs=true", *theirs).to_dict()
    (file := tmp_path / "metadata.json").write_text(json.dumps({"config": stored}))
    plain = config_of("dpo", "trainer.precompute_ref_log_probs=true", "trainer.export_final=true")
    assert load_config([f"recipe={file}"]) == plain
    assert load_config([f"recipe={file}", "trainer.run_dir=mine"]).trainer.run_dir == "mine"


@pytest.mark.parametrize("key", ["trainer.beta=0.1", "trainer.aux_loss_weight=0", "data.collator.cluster_length=1"])
def test_another_objectives_key_is_refused_at_any_value(key):
    with pytest.raises(UserError, match="has no effect outside"):
        config_of("sft", key)


def test_hiding_a_secret_breaks_no_path(monkeypatch):
    secrets = {"POSTGRES_PASSWORD": "postgres", "MYSERVICE_KEY": 'k3y"of-mine', "PGPASSWORD": "12345678"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    config = config_of(
        "sft", "data.dataset.path=postgres/a.jsonl", "seed=12345678", f"notes={' '.join(secrets.values())}"
    )
    assert public_config(config) == config.to_dict() | {"notes": "<hidden> <hidden> <hidden>"}
    assert redact('with k3y"of-mine') == "with <hidden>"
