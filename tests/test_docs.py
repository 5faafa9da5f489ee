import importlib
import re
import shlex
import sys

import pytest

import tools.cli
from configs.keys import all_keys, generic_key
from configs.loading import load_config
from configs.reference import key_reference
from tests.support.runs import ROOT
from trainers.sweep.planning import plan_sweep

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / file for file in listed) == PAGES[1:]
