"""The help of `horizonlm` and its commands, and what importing the storage package costs."""

import re
import subprocess
import sys

import pytest

import tools.cli
from tests.support.runs import ROOT


def modules_after(script):
    script += "\nimport sys; print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    return set(out.splitlines()[-1].split())


def test_the_help_describes_every_command_in_a_sentence(capsys):
    with pytest.raises(SystemExit, match="0"):
        tools.cli.main(["--help"])
    out = capsys.readouterr().out
    assert re.findall(r"^  (\w+) +[A-Z].* .*\.$", out, re.MULTILINE) == list(tools.cli.COMMANDS)
    assert max(map(len, out.splitlines())) <= 80


def test_the_help_imports_no_command_and_no_jax():
    script = "import contextlib, tools.cli\nwith contextlib.suppress(SystemExit): tools.cli.main(['--help'])"
    assert not modules_after(script) & {"jax", "numpy", "transformers", *tools.cli.COMMANDS.values()}


@pytest.mark.parametrize("arguments", [[], ["trian"]])
def test_a_missing_or_unknown_command_fails_and_lists_the_commands(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        tools.cli.main(arguments)
    err = capsys.readouterr().err
    assert all(command in err for command in tools.cli.COMMANDS)


@pytest.mark.parametrize("command", tools.cli.COMMANDS)
def test_a_commands_help_has_its_usage_and_a_description(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        tools.cli.main([command, "--help"])
    usage, description, *_ = capsys.readouterr().out.split("\n\n")
    assert usage.startswith(f"usage: horizonlm {command} ")
    assert re.fullmatch(r"[A-Z].*\.", description, re.DOTALL)


def test_what_a_run_needs_from_storage_imports_no_optional_output():
    needed = "guard", "hub_repo", "lease", "lineage", "metrics_file", "model_files", "run_folder", "stored_model"
    found = modules_after("\n".join(f"import horizonlm_store.{name}" for name in needed))
    optional = {f"horizonlm_store.{name}" for name in ("export", "report", "spectra")}
    assert not found & {"matplotlib", "gguf", "models.gguf", *optional}
