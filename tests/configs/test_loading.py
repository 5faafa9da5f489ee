import json
import subprocess
import sys

import pytest
import yaml

from horizonlm_base.errors import UserError
import trainers.run
from configs.keys import flatten, overlaps
from configs.loading import load_config
from configs.stored_run import DESTINATIONS
from tests.support.runs import ROOT, SHARED, call

REFERENCE = SHARED / "reference-runs" / "horizon-metadata.json"
needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="the reference run's metadata is not here")


def printed(*arguments):
    return yaml.safe_load(call(trainers.run.main, [*arguments, "--cfg", "job"]).succeeded().out)


@needs_reference
@pytest.mark.parametrize("arguments", [["name=baseline-fixed"], [f"recipe={REFERENCE}"]])
def test_the_baseline_shows_every_value_of_the_reference(arguments):
    reference, shown = json.loads(REFERENCE.read_text())["config"], printed(*arguments)
    for rule in shown["model"]["sharding"]["rules"]:
        assert rule.pop("optional", False) is False
    wanted = {k: v for k, v in flatten(reference).items() if "name=" in arguments[0] or not overlaps(k, DESTINATIONS)}
    assert {key: flatten(shown)[key] for key in wanted} == wanted


def test_the_tokenizer_follows_initialization_and_the_folder_follows_the_name():
    config = load_config(["name=mine", "recipe=baseline-fixed", "initialization=some/model"])
    assert config.data.collator.tokenizer_url == "some/model"
    assert config.trainer.run_dir == "local_data/runs/mine"


def test_model_auto_forgets_the_shape_and_keeps_the_rest():
    model = load_config(["name=baseline-fixed", "model.rms_norm_eps=1e-6", "model=auto"]).model
    assert (model.hidden_size, model.rope, model.rms_norm_eps) == (None, None, 1e-6)
    assert (len(model.sharding.rules), model.compute_dtype) == (2, "bfloat16")


def test_printed_config_is_a_recipe_that_gives_the_same_config(tmp_path):
    arguments = ["name=quickstart", "notes=costs ${5}, or 6", "trainer.time_limit=90m"]
    (tmp_path / "mine.yml").write_text(call(trainers.run.main, [*arguments, "--cfg", "job"]).out)
    assert load_config([f"recipe={tmp_path / 'mine.yml'}"]) == load_config(arguments)


def test_a_recipe_file_builds_on_a_shipped_one_and_exponents_are_numbers(tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "\ufeffdefaults: [baseline-fixed]\r\nmodel: auto\r\ntrainer: {groups: {slow: {lr: 1e-5, eps: 1e-8}}}\r\n"
    )
    for config in (
        load_config(["name=x", f"recipe={recipe}"]),
        load_config(
            ["name=baseline-fixed", "model=auto", "trainer.groups.slow.lr=1e-5", "trainer.groups.slow.eps=1e-8"]
        ),
    ):
        group = config.trainer.groups["slow"]
        assert (group.lr, group.model_extra["eps"], group.warmup_steps) == (1e-5, 1e-8, 100)
        assert config.model.hidden_size is None


def test_metadata_is_not_interpolated_and_a_new_name_gets_its_own_folder(tmp_path):
    stored = load_config(["name=quickstart", "trainer.run_dir=/somewhere"]).to_dict() | {"notes": "${oc.env:HF_TOKEN}"}
    (tmp_path / "metadata.json").write_text(json.dumps({"config": stored}))
    config = load_config([f"recipe={tmp_path / 'metadata.json'}", "name=other", "initialization=a/b"])
    assert config.notes == "${oc.env:HF_TOKEN}"
    assert (config.trainer.run_dir, config.data.collator.tokenizer_url) == ("local_data/runs/other", "a/b")


@pytest.mark.parametrize("text", ["my data (v2), final/données [1].jsonl", "a=b.jsonl", "007", "true", "it's"])
def test_text_stays_text(text):
    config = load_config(["name=quickstart", f"notes={text}", f"data.dataset.path={text}"])
    assert config.notes == config.data.dataset.path == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_step=3", "Unknown key trainer.max_step. Did you mean trainer.max_steps?"),
        ("trainr.max_steps=3", "Did you mean trainer.max_steps?"),
        ("max_length=3", "Did you mean data.collator.max_length?"),
        ("trainer.groups.slow.lr=fast", "trainer.groups.slow.lr cannot be 'fast'"),
        ("trainer.groups.slow.eps=small", "trainer.groups.slow.eps cannot be 'small'"),
        ("trainer.groups.slow.weight_decy=0.1", "Did you mean weight_decay?"),
        ("trainer.groups.slow._target_=os.system", "not an Optax optimizer"),
        ("trainer.groups.slow.momentum=0.9", "trainer.groups.slow.momentum=null"),
        ("trainer._target_=os.system", "trainer._target_ cannot be"),
        ("trainer.groups.slow.decay_steps=1.0", "a share of the run"),
        ("trainer.max_steps=true", "not a switch"),
        ("trainer.max_steps=1,2", "several values"),
        ("trainer.global_batch_size=0", "greater than 0"),
        ("trainer.aux_loss_weight=nan", "finite"),
        ("trainer.micro_batch_tokens=100", "at least 1024"),
        ("trainer.micro_batch_tokens=some", "'auto'"),
        ("trainer.time_limit=soon", "90m"),
        ("trainer.eval_interval=5", "no effect without data.eval_dataset"),
        ("trainer.frozen=['(']", "regular expression"),
        ("trainer=3", "section"),
        ("model=llama", "section"),
        ("model.sharding.rules.7.pattern=x", "Cannot set"),
        ("initialization=null", "tokenizer_url"),
        ("trainer.run_dir=${nothing}", "Cannot resolve trainer.run_dir"),
        ("~trainer.nothing", "Cannot remove"),
        ("oops", "key=value"),
    ],
)
def test_a_bad_key_or_value_is_named(override, message):
    call(trainers.run.main, ["name=baseline-fixed", override]).failed_with(message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name="),
        (["name=quickstrat"], "Did you mean quickstart"),
        (["name=x", "recipe=absent.yaml"], "neither a file nor a shipped recipe"),
        (["name=horizon", "initialization=a/b"], "add data.dataset.path="),
        (["name=../up", "recipe=quickstart"], "becomes a folder"),
    ],
)
def test_an_incomplete_command_says_what_is_missing(arguments, message):
    with pytest.raises(UserError, match=message):
        load_config(arguments)


@pytest.mark.parametrize("text", ["a: [1", "- 1", "defaults: [absent]"])
def test_a_broken_recipe_file_is_named(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    call(trainers.run.main, ["name=x", f"recipe={tmp_path / 'bad.yaml'}"]).failed_with("bad.yaml")


def test_a_mistyped_key_is_reported_before_a_device_or_a_library_of_the_run_starts():
    script = (
        "import sys, trainers.run as r; s = r.main(['name=quickstart', 'sead=1']); from jax._src import xla_bridge; "
        "print(s, xla_bridge.backends_are_initialized() or bool({'grain', 'orbax', 'transformers'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("1 False\n", "error: Unknown key sead. Did you mean seed?\n")
