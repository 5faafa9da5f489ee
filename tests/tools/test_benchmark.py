import functools
import inspect
import json
import sys

import numpy as np
import pytest

import tools.benchmark
from tests.support.runs import call
from tools.benchmarks.harness import run_child
from tools.benchmarks.synthetic import episode_lengths


def test_generated_lengths_are_those_of_real_horizons():
    lengths = episode_lengths(5000, np.random.default_rng(0))
    assert [np.mean(lengths), *np.percentile(lengths, [10, 50, 90])] == pytest.approx([366, 162, 348, 592], abs=2)


def test_a_child_over_its_memory_cap_is_ended():
    child = run_child([sys.executable, "-c", "import time; held = b'x' * 10**8; time.sleep(60)"], memory_gb=0.05)
    assert child.problem == "it took more than 0.05 GB"


@pytest.mark.long_except("accelerator --task horizon-peers3")
@pytest.mark.peer
@pytest.mark.parametrize(
    ("suite", "peers"),
    [
        ("horizon", ["padded", "trl"]),
        ("lora", ["trl"]),
        ("dpo", ["trl"]),
        *((f"accelerator --task {task}", ["transformers"]) for task in ("horizon", "lora", "dpo")),
    ],
)
def test_the_peers_do_the_same_work_as_we_do(suite, peers, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    # One setting each: the search would start a process for every other.
    choices = {"allocator": ["default"], "batching": [[2, suite != "dpo"]], "precision": ["bfloat16"]}
    if suite.startswith("accelerator"):
        choices = {"row_tokens": [2048], "compiled": [False], "attention": ["sdpa"]}
    files = ["--json", tmp_path / "results.json", "--chart", tmp_path / "chart.png", "--choices", json.dumps(choices)]
    call(
        tools.benchmark.main,
        [*suite.split(), "--model", tiny_model, "--episodes", 4, "--repeats", 1, *files, "--peers", *peers],
    ).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    rows, ours = results["contenders"], results["contenders"]["horizonlm"]
    assert results["ratios"] == {name: ours["tokens_per_second"] / rows[name]["tokens_per_second"] for name in peers}
    assert [rows[name]["first_loss"] for name in peers] == pytest.approx([ours["first_loss"]] * len(peers), rel=2e-3)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.peer
def test_the_peers_variable_length_attention_is_given_each_sequences_bounds(tiny_model, monkeypatch):
    """FlashAttention needs a GPU, so its documented result stands in for it."""
    import torch

    from tools.benchmarks.systems import job, torch_loop

    signature = inspect.signature(torch_loop.varlen.varlen_attn)

    def one_by_one(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        lengths = given["cu_seq_q"].diff().tolist()
        assert (given["window_size"], given["enable_gqa"]) == ((-1, 0), True)
        assert max(lengths) <= given["max_q"]
        parts = (given[name].transpose(0, 1).split(lengths, dim=1) for name in ("query", "key", "value"))
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return torch.cat([attend(*each, scale=given["scale"]) for each in zip(*parts, strict=True)], 1).transpose(0, 1)

    monkeypatch.setattr(torch_loop.varlen, "varlen_attn", one_by_one)
    episodes = [job.Episode(list(range(length)), [True] * length) for length in (30, 20, 9)]
    row = torch_loop.as_row(job.packed_rows(episodes, 128)[0], 30, "cpu")

    def hidden(attention):
        model = torch_loop.load_model(
            job.Job(tiny_model, [], {"attention": attention, "compiled": False}, "sft"), "cpu"
        )
        return model.float().model(**row.inputs).last_hidden_state[0, :59].detach()

    np.testing.assert_allclose(hidden("varlen"), hidden("sdpa"), atol=1e-4)


@pytest.mark.long
@pytest.mark.peer
@pytest.mark.parametrize(
    ("suite", "peer", "engine"), [("generate", "transformers", "continuous"), ("grpo", "trl", "generate")]
)
def test_the_sampling_peers_get_our_prompts_and_draw_as_many_answers(
    suite, peer, engine, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("XLA_FLAGS", "")
    choices = {"allocator": ["default"], "engine": [engine], "precision": ["float32"]} | (
        {"batch": [4]} if suite == "grpo" else {}
    )
    sizes = "--prompts", 2, "--group", 4, "--max-tokens", 3, "--repeats", 0
    call(
        tools.benchmark.main,
        [suite, "--model", tiny_model, *sizes, "--json", tmp_path / "results.json", "--choices", json.dumps(choices)],
    ).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    ours, theirs = (results["contenders"][name] for name in ("horizonlm", peer))
    assert results["ratios"] == {peer: ours["tokens_per_second"] / theirs["tokens_per_second"]}
    assert 2.5 < min(ours["mean_answer_tokens"], theirs["mean_answer_tokens"]) <= 3


@pytest.mark.long
@pytest.mark.peer
def test_lm_evals_own_back_end_scores_the_same_choices(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    choices = json.dumps({"allocator": ["default"], "batch": [4], "precision": ["float32"]})
    options = "--questions", 3, "--repeats", 0, "--choices", choices, "--json", tmp_path / "results.json"
    call(tools.benchmark.main, ["choices", "--model", tiny_model, *options]).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    ours, theirs = (results["contenders"][name] for name in ("horizonlm", "hf"))
    assert results["ratios"]["hf"] == pytest.approx(ours["questions_per_second"] / theirs["questions_per_second"])
    assert theirs["largest_difference"] < (1e-4 if ours["setting"]["precision"] == "float32" else 0.02)
