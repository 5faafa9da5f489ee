import json
import math

import pytest
import yaml

import tools.import_config
import trainers.run
from configs.loading import load_config
from tests.support import pairs, tiny
from tests.support.runs import ROOT, TinyRun, call
from trainers.step.optimizer import resolve_schedule

REFERENCES = ROOT.parent / "shared" / "reference-runs"
ARGUMENTS = {
    "learning_rate": 3e-4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "warmup_steps": 7,
}
needs_references = pytest.mark.skipif(not REFERENCES.exists(), reason="the reference runs are not here")


@pytest.fixture
def imported(tmp_path):
    def run(source, *options):
        if isinstance(source, dict | str):
            (file := tmp_path / "source").write_bytes(
                (source if isinstance(source, str) else json.dumps(source)).encode()
            )
            source = file
        return call(tools.import_config.main, [source, "--out", tmp_path / "recipe.yaml", *options])

    return run


def recipe(folder):
    return load_config([f"recipe={folder / 'recipe.yaml'}"], {"": "unused"})


def cosine(share):
    return (1 + math.cos(math.pi * min(share, 1))) / 2


@pytest.mark.long
@pytest.mark.slow
@needs_references
@pytest.mark.parametrize(
    ("file", "name", "batch", "updates", "rate"),
    [
        (
            "horizon-metadata.json",
            "baseline-fixed",
            128,
            10**6,
            lambda n: 3e-5 * min(n / 100, cosine(max(0, n / 1e5 - 9))),
        ),
        ("trl-sft.json", "qwen-code-sft", 64, 2346, lambda n: 2e-5 * (n / 71 if n < 71 else cosine((n - 71) / 2275))),
        (
            "controlllm-hsdp.yaml",
            "llama-hsdp-sft",
            768,
            3000,
            lambda n: 1e-5 + 4e-5 * min(n / 1e3, cosine(max(0, n / 1e3 - 1))),
        ),
        ("pandallm-pretrain.yaml", "llama-code-pretrain", 4096, 4882, lambda n: 1e-5 * (1 - n / 4882)),
        ("easydel-dpo.json", "marin-dpo", 4, 1000, lambda n: 1e-7 + 4e-7 * n / 1000),
    ],
)
def test_a_reference_file_trains_as_its_shipped_recipe(
    file, name, batch, updates, rate, imported, tiny_model, tmp_path
):
    outcome = imported(REFERENCES / file).succeeded()
    ours, shipped = recipe(tmp_path), load_config([f"name={name}"], {"": "unused"})
    assert ours.trainer.global_batch_size == shipped.trainer.global_batch_size == batch
    for key in ("target", "groups", "epochs", "max_steps", "max_grad_norm", "beta"):
        assert getattr(ours.trainer, key, None) == getattr(shipped.trainer, key, None), key
    assert ours.data.collator.longest_example == shipped.data.collator.longest_example
    schedule = resolve_schedule("slow", ours.trainer.groups["slow"], updates)
    assert all(math.isclose(schedule(done), rate(done), rel_tol=1e-6) for done in range(updates))
    assert all(key in outcome.out for key in yaml.safe_load((REFERENCES / file).read_text()))

    rows = {"baseline-fixed": tiny.horizons(8), "marin-dpo": pairs.rows(8)}
    data = tiny.write_rows(
        tmp_path / "rows.jsonl", rows.get(name, [{"question": f"q{n}", "answer": "a"} for n in range(8)])
    )
    sources = [f"data.mixture.{each}.path={data}" for each in ours.data.mixture] or [
        f"data.dataset={{path:'{data}',name:null}}"
    ]
    model = f"initialization={tiny_model}", "initialization_revision=null", "model=auto", "mesh.fsdp_axis_size=1"
    small = "trainer.global_batch_size=2", "trainer.max_steps=2", "data.collator.max_length=64", "trainer.debug=true"
    here = f"trainer.run_dir={tmp_path / 'run'}", "trainer.checkpoint={persist_root:null,min_free_gb:0}"
    own = {"baseline-fixed": "data.collator.cluster_length=2", "llama-hsdp-sft": "data.held_out=2"}.get(
        name, "trainer.spectrum.enabled=false"
    )
    call(trainers.run.main, [f"recipe={tmp_path / 'recipe.yaml'}", *sources, *model, *small, *here, own]).succeeded()
    assert TinyRun(tmp_path / "run", None, None).column("step") == [1, 2]


@needs_references
def test_the_trl_run_gives_its_schedule_its_model_and_what_is_left_to_fill_in(imported, tmp_path):
    out = imported(REFERENCES / "trl-sft.json", "--devices", 4).succeeded().out
    assert "64 rows an update, 2,346 updates, 71 of warm-up" in out
    assert "Still to fill in:\n  data.dataset.path" in out
    config = recipe(tmp_path)
    assert (config.initialization, config.initialization_revision[:8]) == ("Qwen/Qwen2.5-7B", "d1497293")
    assert (config.data.collator.end_of_turn, config.data.collator.overlong) == ("<|im_end|>", "drop")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ARGUMENTS),
        yaml.safe_dump(ARGUMENTS).replace("warmup", 'fsdp_config:\n  {"xla": false}\nwarmup'),
        "\ufeffTraining arguments: run 3\r\n" + json.dumps(ARGUMENTS, indent=2).replace("\n", "\r\n"),
        "learning_rate: 3e-4\nper_device_train_batch_size: '2'\ngradient_accumulation_steps: ${save_steps}\n"
        "save_steps: '3'\nwarmup_steps: 7\nfp16: 'False'\nneftune_noise_alpha: None\n",
    ],
)
def test_files_as_they_are_saved(text, imported, tmp_path):
    imported(text).failed_with("--devices")
    assert (
        "12 rows an update, 27 updates, 7 of warm-up" in imported(text, "--devices", 2, "--rows", 100).succeeded().out
    )
    group = recipe(tmp_path).trainer.groups["slow"]
    assert (group.lr, group.schedule, group.weight_decay, group.b2) == (3e-4, "linear", 0, 0.999)
    imported(text, "--devices", 2).failed_with("exists", "--overwrite")


def test_trls_dpo_with_lora(imported, tmp_path):
    script = {
        "model_name_or_path": "a/b",
        "dataset_name": "c/d",
        "use_peft": True,
        "lora_r": 8,
        "eval_strategy": "epoch",
    }
    imported(ARGUMENTS | script | {"beta": 0.3, "loss_type": ["ipo"], "max_length": 512}, "--devices", 1).succeeded()
    config = recipe(tmp_path)
    assert (config.trainer.beta, config.trainer.loss_type, config.data.collator.max_length) == (0.3, "ipo", 512)
    assert (config.initialization, config.data.eval_dataset.split, config.model.lora.rank) == ("a/b", "test", 8)


@pytest.mark.parametrize(
    "setting",
    [
        {"neftune_noise_alpha": 5},
        {"packing": True},
        {"optim": "adafactor"},
        {"new_trick": 1},
        {"deepspeed": {"scheduler": {"type": "WarmupLR"}}},
        {"accelerator_config": {"split_batches": True}},
    ],
)
def test_an_unsupported_setting_must_be_accepted(setting, imported, tmp_path):
    imported(ARGUMENTS | setting, "--devices", 1).failed_with(*setting, "--accept-unsupported")
    assert not (tmp_path / "recipe.yaml").exists()
    imported(ARGUMENTS | setting, "--devices", 1, "--accept-unsupported").succeeded()
    assert f"# Left out, as not supported: {next(iter(setting))}" in (tmp_path / "recipe.yaml").read_text()


def test_nothing_is_executed_or_leaked(imported, unbroken, tmp_path):
    imported(f"learning_rate: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']").failed_with("Cannot read")
    metadata = unbroken.metadata(8)
    metadata["config"]["trainer"]["groups"]["slow"]["_target_"] = "os.mkdir"
    imported(metadata).failed_with("not an Optax optimizer")
    assert not (tmp_path / "made").exists()

    odd = {"run_name": "${oc.env:HOME}", "hub_token": "zebra", "model_name_or_path": "/gone\nseed: 1"}
    outcome = imported(ARGUMENTS | odd, "--devices", 1).succeeded()
    assert (recipe(tmp_path).name, recipe(tmp_path).seed) == ("${oc.env:HOME}", 42)
    assert "zebra" not in outcome.out + (tmp_path / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: fast", "should be a number"),
        ("colour: red", "no known format"),
        ("[1, 2]", "not a mapping"),
        ('{"learning_rate": 1,\n "learning_rate": 2}', "twice"),
        ("learning_rate: ${learning_rate}", "refers to itself"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "20,000 values"),
    ],
)
def test_a_bad_file_is_refused(text, message, imported):
    imported(text, "--devices", 1).failed_with(message)
