import importlib
import re
import runpy
import shlex
import sys

import numpy as np
import pytest

import horizonlm
import tools.cli
from configs.keys import all_keys, generic_key
from configs.loading import load_config
from configs.reference import key_reference
from tests.support import peer, tiny
from tests.support.runs import ROOT, call, export
from trainers.sweep import plan_sweep

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
PACKAGES = (
    "collators",
    "configs",
    "horizonlm",
    "horizonlm_base",
    "horizonlm_store",
    "models",
    "sharding",
    "tools",
    "trainers",
)


def test_the_table_of_keys_is_the_schemas():
    assert (ROOT / "docs" / "keys.md").read_text() == key_reference()


def documented_commands():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    text = re.sub(r"^horizonlm (\w+)", lambda name: f"python -m {tools.cli.COMMANDS[name[1]]}", text, flags=re.M)
    return [
        shlex.split(line, comments=True)
        for line in re.findall(r"^python -m (?:trainers|tools)\..*$", text, re.MULTILINE)
    ]


def test_the_docs_show_every_command():
    assert {command[2] for command in documented_commands()} == set(tools.cli.COMMANDS.values())


@pytest.mark.parametrize("command", documented_commands(), ids=lambda command: command[2])
def test_every_command_in_the_docs_parses_and_its_config_resolves(command, monkeypatch):
    module, arguments = importlib.import_module(command[2]), command[3:]
    monkeypatch.setattr(sys.modules[module.main.__module__], "run_command", lambda _: 0)
    assert module.main(arguments) == 0
    overrides = [argument for argument in arguments if re.match(r"[\w.]+=", argument)]
    if "--multirun" in arguments:
        assert plan_sweep(overrides).runs
    elif command[2] == "tools.evaluate" and overrides and not overrides[0].startswith("name="):
        load_config(["name=grpo", *overrides], {"": "a/b"})  # They change a run's own config.
    elif overrides:
        load_config(
            overrides,
            {"initialization": "a/b"}
            if command[2] == "tools.evaluate"
            else {"data.": "a"}
            if command[2] == "tools.plan"
            else {},
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text()
    assert not [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()]
    keys = re.findall(r"`((?:trainer|data|model|mesh)\.[a-z_.]+)[=`]", text)
    assert not [key for key in keys if generic_key(key) not in all_keys() and not key.endswith((".safetensors", ".py"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_headings_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(ROOT / file for file in listed) == MANUAL


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    paths = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w./]*)`", page.read_text())
    metrics = r"tools/(\w+_frequency|\w+_ratio|seconds)"
    assert not [path for path in paths if not (ROOT / path).exists() and not re.fullmatch(metrics, path)]


def test_the_pages_that_the_source_cites_exist():
    files = [*(ROOT / "scripts").iterdir(), *(file for name in PACKAGES for file in (ROOT / name).rglob("*.py"))]
    cited = [(file, page) for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())]
    assert not [(file, page) for file, page in cited if not (ROOT / page).exists()]


def script_under(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(heading)[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def logits_by_plain_orbax(checkpoint, monkeypatch):
    script = script_under("checkpoints.md", "## Restoring with plain Orbax")
    monkeypatch.setattr(sys, "argv", ["restore.py", str(checkpoint)])
    exec(script.replace("[[1, 2, 3, 4]]", str(peer.TOKENS[:1].tolist())), names := {})
    return names["logits"]


def test_the_script_for_plain_orbax_gets_the_stored_logits_of_transformers(run, tmp_path, monkeypatch):
    run.model = tiny.write_model(tmp_path / "model", **tiny.VARIANTS["tied_llama3_32"])
    run.train("trainer.max_steps=2", "trainer.groups.slow.lr=0").succeeded()
    expected = np.load(peer.STORED)["logits/tied_llama3_32"][:1]
    np.testing.assert_allclose(logits_by_plain_orbax(run.saved(2), monkeypatch), expected, rtol=0, atol=1e-4)


@pytest.mark.peer
def test_that_script_gets_the_logits_of_transformers_after_training(unbroken, tmp_path, monkeypatch):
    export(unbroken.folder, tmp_path / "out").succeeded()
    expected = peer.logits(tmp_path / "out")[:1]
    assert np.abs(expected - peer.logits(unbroken.model)[:1]).max() > 0.1
    np.testing.assert_allclose(logits_by_plain_orbax(unbroken.saved(8), monkeypatch), expected, rtol=0, atol=1e-4)


def test_the_script_that_adds_an_objective_trains(tiny_model, tmp_path, monkeypatch):
    script = script_under("python.md", "## Adding an objective")
    (tmp_path / "poly.py").write_text(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)))
    monkeypatch.chdir(tmp_path)
    outcome = call(lambda _: horizonlm.run_command(runpy.run_path("poly.py")["main"]), []).succeeded()
    loss, nll = map(float, outcome.out.splitlines()[-1].split())
    assert loss - nll == pytest.approx(2, abs=0.1)  # An untrained model gives each target a probability near 0.
