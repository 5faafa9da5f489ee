import json
import sys

import numpy as np
import pytest

import tools.benchmark
from tests.support.runs import call
from tools.benchmarks.child import run_child
from tools.benchmarks.episodes import episode_lengths


def test_generated_lengths_are_those_of_real_horizons():
    lengths = episode_lengths(5000, np.random.default_rng(0))
    assert [np.mean(lengths), *np.percentile(lengths, [10, 50, 90])] == pytest.approx([366, 162, 348, 592], abs=2)


def test_a_child_over_its_memory_cap_is_ended():
    child = run_child([sys.executable, "-c", "import time; held = b'x' * 10**8; time.sleep(60)"], memory_gb=0.05)
    assert child.problem == "it took more than 0.05 GB"


@pytest.mark.peer
@pytest.mark.parametrize(
    ("suite", "peers"),
    [("horizon", ["padded", "trl"]), ("lora", ["trl"]), ("dpo", ["trl"]), ("accelerator", ["transformers"])],
)
def test_the_peers_do_the_same_work_as_we_do(suite, peers, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    # One setting each: the search would start a process for every other.
    choices = {"allocator": ["default"], "batching": [[2, suite != "dpo"]], "precision": ["bfloat16"]}
    if suite == "accelerator":
        choices = {"row_tokens": [2048], "compiled": [False], "attention": ["sdpa"]}
    files = ["--json", tmp_path / "results.json", "--chart", tmp_path / "chart.png", "--choices", json.dumps(choices)]
    call(
        tools.benchmark.main, [suite, "--model", tiny_model, "--episodes", 4, "--repeats", 1, *files, "--peers", *peers]
    ).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    rows, ours = results["contenders"], results["contenders"]["horizonlm"]
    assert results["ratios"] == {name: ours["tokens_per_second"] / rows[name]["tokens_per_second"] for name in peers}
    assert [rows[name]["first_loss"] for name in peers] == pytest.approx([ours["first_loss"]] * len(peers), rel=2e-3)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
