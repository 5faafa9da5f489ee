"""`python -m trainers.run`, from the command line to the run folder."""

import json
import logging
import math
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import tools.cli
from configs.loading import load_config
from tests.support import peer, tiny
from tests.support.runs import ROOT, call, export, read_checkpoint, read_tensors
from trainers.horizon_lm_trainer import HorizonLMTrainer


def test_ten_updates_agree_with_a_padded_pytorch_loop(run, peer_values, tmp_path):
    run.train(*peer.SCHEDULE, devices=2).succeeded()
    assert run.column("lr") == pytest.approx([peer.rate(done) for done in range(10)])
    for name in (key.removeprefix("metrics/") for key in peer_values if key.startswith("metrics/")):
        np.testing.assert_allclose(run.column(name), peer_values[f"metrics/{name}"], rtol=2e-5, err_msg=name)
    export(run.folder, tmp_path / "out").succeeded()
    weights = read_tensors(tmp_path / "out")
    assert {f"weights/{name}" for name in weights} == {key for key in peer_values if key.startswith("weights/")}
    for name, tensor in weights.items():
        np.testing.assert_allclose(tensor, peer_values[f"weights/{name}"], rtol=0, atol=2e-5, err_msg=name)


def test_the_run_folder(unbroken):
    assert (unbroken.steps(), unbroken.steps("resume")) == ([2, 4, 6, 8], [6, 8])
    metadata = unbroken.metadata(8)
    assert (metadata["step"], metadata["checkpoint_items"], metadata["format_version"]) == (8, ["params"], 3)
    assert {"git_commit", "wandb_run_id"} <= metadata.keys()
    assert metadata["config"]["model"]["hidden_size"] == 32
    arrays = read_checkpoint(unbroken.saved(8))
    assert len(arrays) == 11
    assert arrays["params/layers/mlp/up_proj/kernel"].shape == (3, 32, 48)
    assert unbroken.column("step") == list(range(1, 9))
    assert unbroken.column("atoms_seen") == np.cumsum(unbroken.column("atom_count")).tolist()
    for line in unbroken.metrics():
        assert line["tokens_per_second"] == pytest.approx(line["atom_count"] / line["step_time_s"])
        assert line["steps_per_hour"] == pytest.approx(3600 / line["step_time_s"])
        assert round(line["atom_count"] / line["packing_fill"]) % 256 == 0
        assert min(line[name] for name in ("mfu", "hours_elapsed", "data_wait_s", "peak_memory_gb")) > 0


def test_decades_are_token_means_that_leave_episode_0_out():
    counts = np.stack([np.arange(1, 13), np.zeros(12)], axis=1)
    metrics = HorizonLMTrainer(load_config(["name=quickstart"])).detailed_metrics(
        {"nll": counts * np.arange(12)[:, None], "counts": counts}
    )
    assert metrics.pop("grouped_lm_loss/decade_00") == pytest.approx(
        sum(e * (e + 1) for e in range(1, 10)) / sum(range(2, 11))
    )
    assert metrics.pop("grouped_lm_loss/decade_01") == pytest.approx((10 * 11 + 11 * 12) / 23)
    assert metrics == {f"lm_loss/episode_{episode:02d}": episode for episode in range(12)}


def test_what_a_person_sees(run, tiny_data):
    outcome = run.train(
        f"data.eval_dataset.path={tiny_data}",
        "data.max_eval_rows=4",
        "trainer.eval_interval=3",
        "trainer.sample_prompts=[red]",
        "trainer.sample_tokens=4",
        "trainer.profile=[2]",
        "model.compute_dtype=bfloat16",
    ).succeeded()
    for line in (
        r"Devices +1 x cpu",
        r"Mesh +data=1, fsdp=1",
        r"Parameters +32,480 trainable of 40,928",
        r"Memory +\d",
        rf"Results +{re.escape(str(run.folder))}",
        r"step 8/8 +loss \d\.\d{4} +lr 0\.003 +[\d,]+ tokens/s +0:00:00 left",
        r"Held-out loss before training: \d",
        r"Sample after training:\n  > red",
        r"In all, \d+ episodes were cut",
        r"In all, \d+ rows were left out of training, since they repeat a held-out row",
    ):
        assert re.search(f"^{line}", outcome.out, re.MULTILINE), line
    run.train("trainer.huggingface.enabled=true").failed_with("no repository to upload to", "HF_ID")
    assert "planned checkpoints" not in outcome.err
    lines = run.metrics()
    assert [line["step"] for line in lines if "eval_loss" in line] == [3, 6, 8]
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]
    assert list((run.folder / "profile" / "000000000002").rglob("*.xplane.pb"))


def test_nothing_is_compiled_after_the_first_update(run, caplog, monkeypatch):
    compiled_by_update, original = [], HorizonLMTrainer.detailed_metrics

    def count_compilations(self, sums):
        compiled_by_update.append(caplog.text.count("Compiling "))
        return original(self, sums)

    monkeypatch.setattr(HorizonLMTrainer, "detailed_metrics", count_compilations)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run.train("trainer.global_batch_size=9").succeeded()
    assert len({round(line["atom_count"] / line["packing_fill"]) for line in run.metrics()}) > 1
    assert compiled_by_update[0] > 0
    assert len(set(compiled_by_update)) == 1


def test_from_scratch_with_two_groups_for_one_epoch(run, tiny_model):
    run.train(
        "initialization=null",
        f"data.collator.tokenizer_url={tiny_model}",
        "model={vocab_size:264,hidden_size:16,intermediate_size:16,num_hidden_layers:1,num_attention_heads:2}",
        "trainer.frozen=[]",
        "trainer.groups.fast={_target_:optax.contrib.muon,lr:0.02,pattern:_proj}",
        "trainer.max_steps=null",
        "trainer.global_batch_size=6",
        "trainer.sample_prompts=[red]",
        "trainer.sample_tokens=2",
        devices=2,
    ).succeeded()
    assert (run.column("step"), run.column("fast_lr")) == ([1, 2, 3, 4], [0.02] * 4)
    assert run.column("loss")[-1] < run.column("loss")[0] == pytest.approx(math.log(264), abs=0.05)
    run.train("initialization=null", f"data.collator.tokenizer_url={tiny_model}").failed_with("model.hidden_size")


def test_wandb_logs_offline_without_a_login_and_keeps_its_run(run):
    outcome = run.train("trainer.wandb.enabled=true", "trainer.max_steps=2").succeeded()
    assert "no wandb login" in outcome.err
    run.train("trainer.wandb.enabled=true", "trainer.max_steps=3").succeeded()
    logs = sorted((run.folder / "wandb").glob("offline-run-*/*.wandb"))
    assert [log.name for log in logs] == [f"run-{run.metadata(3)['wandb_run_id']}.wandb"] * 2
    assert b"total_aux_loss" in logs[0].read_bytes()
    assert b"oloop-instruct" in logs[0].read_bytes()


CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hi"}]


@pytest.mark.parametrize(
    ("lines", "overrides", "message"),
    [
        ([{"messages": CHAT}], ["model.sharding.rules.0.pattern=absent"], "'absent' matches no parameter"),
        ([{"messages": CHAT}], ["model.sharding.default=[fsdp]"], "along axis 0"),
        ([{"messages": CHAT}], ["model.hidden_size=64"], "model=auto"),
        ([{"messages": CHAT}], ["trainer.checkpoint.load_state=true"], "needs an optimizer state"),
        ([{"messages": CHAT}], ["trainer.checkpoint.min_free_gb=1e6"], "min_free_gb"),
        ([{"messages": CHAT}], ["initialization=./no/such/folder"], "There is no model"),
        ([{"messages": CHAT}], ["trainer.run_dir=ftp://place/run"], "gs://bucket/folder"),
        ([{"text": "hello"}], [], "rows.jsonl, line 1: a column is missing"),
        ([{"messages": CHAT}] * 70 + ["{broken"], [], "rows.jsonl, line 71: not valid JSON"),
        ([{"messages": CHAT[:1]}] * 3, [], "no assistant token"),
        ([{"messages": CHAT}], ["data.collator.max_length=8"], "Raise data.collator.max_length"),
        ([], [], "has no rows"),
    ],
)
def test_bad_input_gives_one_clear_message(lines, overrides, message, run, tmp_path):
    run.data = tmp_path / "rows.jsonl"
    run.data.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    run.train(*overrides).failed_with(message)
    assert not (run.folder / "metrics.jsonl").exists()


def test_a_tokenizer_larger_than_the_model_is_refused(run, tmp_path):
    run.model = tiny.write_model(tmp_path / "small", vocab_size=256)
    run.train().failed_with("259 tokens")


@pytest.mark.parametrize("closed", ["model", "data set"])
def test_a_gated_model_or_data_set_says_how_to_get_access(closed, hub, tiny_model, tiny_data):
    hub.add("meta-llama/Llama-3.2-1B-Instruct", tiny_model, gated=closed == "model")
    hub.add("aklein4/300k-horizons", tiny_data.parent, gated=True)
    outcome = call(tools.cli.main, ["train", "name=baseline-fixed", "model=auto"])
    outcome.failed_with(f"Cannot reach the {closed}", "hf auth login", "name=quickstart")
    assert not any("safetensors" in request and "resolve" in request for request in hub.requests)


def test_a_hub_model_is_pinned_to_the_commit_it_started_from(run, hub, tmp_path):
    repo, run.model = hub.add("lab/sharded", tiny.write_model(tmp_path / "model", files=2)), "lab/sharded"
    run.train("trainer.max_steps=2").succeeded()
    first = repo.sha
    assert run.metadata(2)["fingerprints"]["commit of initialization"] == first
    repo.files["README.md"] = b"a later commit"
    run.train().failed_with("commit of initialization", first)
    run.train("initialization_revision=v9", f"trainer.run_dir={tmp_path / 'other'}").failed_with("no such revision")


def test_the_step_imports_without_the_data_and_tracking_libraries():
    absent = ["datasets", "grain", "hydra", "omegaconf", "wandb", "orbax", "huggingface_hub"]
    modules = "tools.benchmark, tools.benchmarks.accelerator, tools.benchmarks.systems.ours"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_run_imports_without_its_optional_parts():
    absent = ["lm_eval", "matplotlib", "tensorboardX", "wandb", "horizonlm_store.export.model_folder", "models.gguf"]
    absent += ["trainers.evaluation.tasks", "trainers.inference", "trainers.sweep"]
    modules = "trainers.run, trainers.sft_trainer, trainers.runner.lifecycle"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
