"""The recipes that repeat other trainers' runs: their schedules at full size, and their training on tiny models."""

import json
import math

import numpy as np
import pytest

import trainers.run
from configs.loading import load_config
from tests.support import tiny
from tests.support.runs import TinyRun, call
from trainers.step.optimizer import resolve_schedule

CHATS = [row["episode_00"] for row in tiny.horizons(24)]


def half_cosine(share):
    return (1 + math.cos(math.pi * min(share, 1))) / 2


@pytest.mark.parametrize(
    ("name", "updates", "rate"),
    [
        ("qwen-code-sft", 2346, lambda n: 2e-5 * (n / 71 if n < 71 else half_cosine((n - 71) / 2275))),
        ("llama-hsdp-sft", 3000, lambda n: 1e-5 + 4e-5 * (n / 1000 if n < 1000 else half_cosine((n - 1000) / 1000))),
        ("llama-code-pretrain", 4882, lambda n: 1e-5 * (1 - n / 4882)),
    ],
)
def test_the_rate_at_every_update(name, updates, rate):
    group = load_config([f"name={name}"], {"data.": "unused"}).trainer.groups["slow"]
    schedule = resolve_schedule("slow", group, updates)
    assert list(map(schedule, range(updates))) == pytest.approx(list(map(rate, range(updates))), rel=1e-9)


def train(name, model, folder, *overrides, devices=1):
    small = "model=auto", "data.collator.max_length=128", "trainer.global_batch_size=8", "trainer.wandb.enabled=false"
    places = f"initialization={model}", f"trainer.run_dir={folder}"
    call(trainers.run.main, [f"name={name}", *small, *places, *overrides], devices).succeeded()
    run = TinyRun(folder, model, None)
    assert np.isfinite(run.column("loss")).all()
    return run


@pytest.mark.long
@pytest.mark.slow
def test_qwen_code_sft(hub, tmp_path):
    rows = [dict(zip(("input_ids", "completion_mask"), tiny.spell_out(chat), strict=True)) for chat in CHATS[:20]]
    data = tiny.write_rows(tmp_path / "ids.jsonl", [*rows, {"input_ids": [1] * 200, "completion_mask": [1] * 200}])
    model = tiny.write_model(tmp_path / "model", **tiny.VARIANTS["qwen2"])
    settings = f"data.dataset.path={data}", "trainer.checkpoint.min_free_gb=0", "trainer.huggingface.repo_id=me/qwen"
    destinations = "trainer.huggingface.push_final=true", "trainer.checkpoint.remove_after_export=true"
    run = train("qwen-code-sft", model, tmp_path / "run", *settings, *destinations)
    assert sum(run.column("target_count")) == 3 * sum(sum(row["completion_mask"]) for row in rows)
    assert tiny.END in json.loads((run.folder / "export" / "generation_config.json").read_text())["eos_token_id"]
    assert run.steps() == []
    assert "model.safetensors" in hub.repos["me/qwen"].files


@pytest.mark.long
@pytest.mark.slow
def test_llama_hsdp_sft(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"instruction": f"Say {n}", "output": str(n)} for n in range(23)])
    settings = f"data.dataset.path={data}", "data.dataset.name=null", "data.held_out=4", "trainer.epochs=3"
    run = train("llama-hsdp-sft", tiny_model, tmp_path / "run", *settings, "mesh.fsdp_axis_size=4", devices=8)
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert run.metrics()[-1]["eval_loss"] < run.metrics()[0]["initial_eval_loss"]
    assert list((run.folder / "tensorboard").iterdir())


@pytest.mark.long
@pytest.mark.slow
def test_llama_code_pretrain(tiny_model, tmp_path):
    code, web = (tiny.write_rows(tmp_path / f"{n}.jsonl", [{"text": "x" * n}] * 30) for n in (9, 99))
    sources = f"data.mixture.code.path={code}", f"data.mixture.c4={{path:'{web}',name:null}}"
    larger = f"data.collator.tokenizer_url={tiny_model}", "model.vocab_size=270", "trainer.max_steps=4"
    run = train("llama-code-pretrain", tiny_model, tmp_path / "run", *sources, *larger, "data.shuffle=false", devices=4)
    assert run.column("atom_count") == [4 * 10 + 4 * 100] * 4
    assert run.column("loss")[-1] < run.column("loss")[0]
