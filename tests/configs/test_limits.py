"""Recipes and overrides that would take hours or gigabytes."""

import json

import pytest

from horizonlm_base import limits
from horizonlm_base.errors import UserError
from configs.loading import load_config

START = "defaults: [sft]\ninitialization: a/b\ndata: {dataset: {path: c/d}}\n"
GIVEN = ["name=sft", "initialization=a/b", "data.dataset.path=c/d"]


def chain(first, link, links=14):
    """Each key is made of the one before, whose number stands for `#` in `link`."""
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} {link.replace('#', str(n))}\n" for n in range(links))


RECIPES = {
    "aliases": (chain("[1]", f"[{'*k#, ' * 7}]"), "20,000 values"),
    "merge keys": (chain("{a: 1}", f"{{<<: [{'*k#, ' * 7}]}}"), "20,000 values"),
    "aliases of a text": (chain("a" * 50_000, f"[{'*k#, ' * 1000}]", 1), "4,000,000 characters"),
    "an alias of itself": ("k: &k [*k]", "32 levels"),
    "references": (chain("a" * 20_000, "${k#}" * 7), "100,000 characters"),
    "references to what comes later": (chain("${trainer.run_dir}", "${k#}" * 7), "s of processor time"),
    "brackets": ("k: " + "[" * 100_000 + "]" * 100_000, "32 levels"),
    "dots": ("k." * 400 + "k: 1", "32 levels"),
    "bytes": ("#" * 2**20, "1 MiB"),
}


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(limits, "_SECONDS", 0.2)


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_past_a_limit_is_refused(name, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(START + RECIPES[name][0])
    with pytest.raises(UserError, match=f"limit .*{RECIPES[name][1]}"):
        load_config([f"recipe={file}"])


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ("notes=" + "a" * 200_000, "100,000 characters"),
        ("k." * 40_000 + "k=1", "32 levels"),
        ("trainer.frozen=[" + "a," * 40_000 + "a]", "s of processor time"),
        ("model.num_hidden_layers=1000000000", "1,024"),
        ("model.lora.rank=1000000000", "262,144"),
        ("model.options.num_experts=1000000000", "4,096"),
    ],
    ids=lambda text: text[:30],
)
def test_an_override_past_a_limit_is_refused(override, limit):
    with pytest.raises(UserError, match=f"limit .*{limit}"):
        load_config([*GIVEN, override])


def test_lists_from_python_and_a_stored_config_have_the_same_limits(tmp_path):
    shared = ["a"]
    for _ in range(14):
        shared = [shared] * 7
    with pytest.raises(UserError, match="20,000 values"):
        load_config({"name": "sft", "trainer.frozen": shared})
    (file := tmp_path / "metadata.json").write_text(json.dumps({"config": {"notes": [0] * 30_000}}))
    with pytest.raises(UserError, match="20,000 values"):
        load_config([f"recipe={file}"])


def test_anchors_merge_keys_and_references_work(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", "runs")
    (file := tmp_path / "recipe.yaml").write_text(
        START
        + "seed: &seven 7\ntrainer:\n  max_steps: *seven\n  run_dir: ${oc.env:FOLDER}/${oc.select:seed}\n"
        + "  groups: {slow: &adam {lr: 0.5, b1: 0.25}, head: {<<: *adam, pattern: head, lr: 2}}"
    )
    files = [f"part-{n}.jsonl" for n in range(50)]
    config = load_config([f"recipe={file}", f"data.dataset.data_files=[{','.join(files)}]"])
    trainer, head = config.trainer, config.trainer.groups["head"]
    assert (trainer.max_steps, trainer.run_dir, head.lr, head.b1) == (7, "runs/7", 2, 0.25)
    assert config.data.dataset.data_files == files
