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

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_keys_is_the_schemas():
    assert (ROOT / "docs" / "keys.md").read_text() == key_reference()


def documented_commands():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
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
    if overrides := [argument for argument in arguments if re.match(r"[\w.]+=", argument)]:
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
