import re
import shlex

import pytest

from configs.keys import all_keys, generic_key
from configs.loading import load_config
from configs.reference import key_reference
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_keys_is_the_schemas():
    assert (ROOT / "docs" / "keys.md").read_text() == key_reference()


def test_every_training_command_in_the_docs_resolves():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = [shlex.split(line) for line in re.findall(r"^python -m trainers\.run (.*)$", text, re.MULTILINE)]
    assert len(commands) > 3
    for arguments in commands:
        load_config([argument for argument in arguments if argument not in ("--cfg", "job")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text()
    assert not [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()]
    keys = re.findall(r"`((?:trainer|data|model|mesh)\.[a-z_.]+)[=`]", text)
    assert not [key for key in keys if generic_key(key) not in all_keys() and not key.endswith((".safetensors", ".py"))]
