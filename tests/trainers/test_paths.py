"""Any legal name or folder works, on a disk and in a bucket."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from horizonlm_base.location import locate
from tests.support.buckets import bucket_server
from tests.support.runs import TinyRun, assert_same_arrays, export, read_tensors

pytestmark = pytest.mark.slow
PARTS = [
    " ",
    "[v2]",
    "[",
    "]",
    "*",
    "**",
    "?",
    "{a,b}",
    "\\",
    "%20",
    "#",
    "+",
    "&",
    ":",
    "=",
    "'",
    "$",
    "é",
    "模型",
    "א",
]
names = st.lists(st.sampled_from(PARTS), min_size=2, max_size=5).map(lambda parts: f"a{''.join(parts)}z")


@pytest.mark.long_except("disk")
@pytest.mark.parametrize("scheme", ["", "s3", "gs"], ids=["disk", "s3", "gs"])
def test_a_run_trains_resumes_and_exports_under_any_name(scheme, unbroken, tmp_path, monkeypatch):
    export(unbroken.folder, tmp_path / "expected", "--step", 4).succeeded()

    @settings(max_examples=2 if scheme else 5, phases=[Phase.explicit, Phase.generate])
    @example(f"a{''.join(PARTS)}z", f"a{''.join(PARTS[::-1])}z")
    @given(names, names)
    def check(name, parent):
        local = Path(tempfile.mkdtemp(dir=tmp_path), parent)
        model = shutil.copytree(unbroken.model, local / f"model {name}")
        data = shutil.copy(unbroken.data, local / f"{name}.jsonl")
        monkeypatch.setattr(tempfile, "tempdir", str(local))
        root = locate(f"{scheme}://runs/{local.parent.name}/{parent}" if scheme else local)
        run = TinyRun(root / name, model, data)
        keys = f"name={name}", "recipe=baseline-fixed", f"trainer.checkpoint.persist_root={root / 'copy'}"
        run.train(*keys, "trainer.max_steps=2").succeeded()
        assert "resuming after 2" in run.train(*keys, "trainer.max_steps=4").succeeded().out
        export(root / "copy" / name, root / f"{name} out").succeeded()
        export(root / f"{name} out", local / "again").succeeded()
        assert_same_arrays(read_tensors(local / "again"), read_tensors(tmp_path / "expected"))

    with bucket_server(scheme) if scheme else contextlib.nullcontext():
        check()
