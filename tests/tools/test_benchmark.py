import functools
import inspect
import json
import sys

import numpy as np
import pytest

import tools.benchmark
from tests.support import families
from tests.support.runs import call
from tools.benchmarks.harness import run_child
from tools.benchmarks.synthetic import QWEN3_30B_IN_PART, episode_lengths, random_documents


def test_generated_lengths_are_those_of_real_horizons():
    lengths = episode_lengths(5000, np.random.default_rng(0))
    assert [np.mean(lengths), *np.percentile(lengths, [10, 50, 90])] == pytest.approx([366, 162, 348, 592], abs=2)


def test_documents_halve_from_the_longest_to_a_sixteenth():
    documents = random_documents(5, 32768, 100, np.random.default_rng(0))
    assert sorted(len(each.tokens) for each in documents) == [2048, 4096, 8192, 16384, 32768]
    assert all(each.is_target == [False] + [True] * (len(each.tokens) - 1) for each in documents)


def test_the_expert_task_has_four_of_qwens_layers_and_leaves_room_on_a_card():
    attention, norms = 2048 * 128 * 2 * (32 + 4), 2 * (2048 + 128)
    layer = attention + norms + 128 * 2048 * (1 + 3 * 768)
    weights = sum(map(np.prod, QWEN3_30B_IN_PART.parameter_shapes().values()))
    assert weights == 4 * layer + 2048 * (1 + 2 * QWEN3_30B_IN_PART.vocab_size)
    assert (2 + 4 + 4 + 8) * weights < 50e9  # a cast, the master, its gradient and Adam's moments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task experts", "has no experts"),
        ("--task long --document-tokens 999999999", "Set --document-tokens between 2 and the model's context"),
        ("--task sft --document-tokens 64", "give --task long"),
    ],
)
def test_a_task_that_does_not_suit_the_model_or_the_options_is_refused(arguments, message, tiny_model):
    call(tools.benchmark.main, ["accelerator", "--model", tiny_model, *arguments.split()]).failed_with(message)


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


@pytest.mark.long_except("long")
@pytest.mark.peer
@pytest.mark.parametrize("task", ["long", "experts"])
def test_the_peer_does_our_work_on_long_documents_and_with_experts(task, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    config = families.CONFIGS["qwen3_moe" if task == "experts" else "linear"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    setting = {"attention": "sdpa_by_sequence", "row_tokens": 2048, "checkpoint_every": 2, "compiled": False}
    setting |= {"experts": "grouped_mm"} if task == "experts" else {"logit_chunk": 512}
    choices = json.dumps({name: [value] for name, value in setting.items()})
    options = "--episodes", 3, "--repeats", 0, "--choices", choices, "--json", tmp_path / "results.json"
    lengths = ["--document-tokens", 1600] * (task == "long")
    call(tools.benchmark.main, ["accelerator", "--task", task, "--model", tmp_path, *options, *lengths]).succeeded()
    results = json.loads((tmp_path / "results.json").read_text())
    ours, theirs = (results["contenders"][name] for name in ("horizonlm", "transformers"))
    assert (results["task"], theirs["setting"]) == (task, setting)
    assert theirs["first_loss"] == pytest.approx(ours["first_loss"], rel=2e-3)
    assert task != "long" or results["useful_tokens_timed"] == 1600 + 400 + 100


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("linear", {"attention": "sdpa_by_sequence", "checkpoint_every": 2, "logit_chunk": 16}),
        ("qwen3_moe", {"experts": "grouped_mm", "checkpoint_every": 1}),
    ],
)
def test_the_peers_faster_settings_give_the_gradients_of_its_plain_ones(family, setting, tmp_path, monkeypatch):
    import torch

    from tools.benchmarks.systems import job, torch_loop

    model, gradients = families.write_model(tmp_path / "model", family), []
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda own, _: gradients.append([w.grad + 0 for w in own]))
    plain = {"attention": "sdpa", "experts": "eager", "row_tokens": 128, "compiled": False}
    for each in (plain, plain | setting):
        torch_loop.train(job.Job(model, [random_documents(3, 64, 256, np.random.default_rng(0))], each, "sft"))
    for expected, found in zip(*gradients, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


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
@pytest.mark.parametrize(
    ("suite", "setting"),
    [
        ("accelerator --task grpo --episodes 8", {"batch": [8]}),
        ("generate --answers wide --prompts 8", {"prompts_at_once": [4], "allocator": ["default"]}),
    ],
)
def test_added_stop_tokens_end_the_answers_of_both_systems_alike(suite, setting, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    choices = json.dumps(setting | {"engine": ["generate"], "precision": ["float32"]})
    options = "--max-tokens", 48, "--repeats", 0, "--choices", choices, "--json", tmp_path / "results.json"
    call(tools.benchmark.main, [*suite.split(), "--model", tiny_model, *options]).succeeded()
    rows = json.loads((tmp_path / "results.json").read_text())["contenders"].values()
    assert [row["mean_answer_tokens"] for row in rows] == pytest.approx([12, 12], abs=5)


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


@pytest.mark.long
@pytest.mark.peer
def test_episodes_are_timed_beside_trls(tmp_path):
    sizes = "--prompts", 1, "--calls", 4, "--slow", 0.3, "--fast", 0.01, "--updates", 1
    call(tools.benchmark.main, ["episodes", *sizes, "--json", tmp_path / "a.json"]).succeeded()
    results = json.loads((tmp_path / "a.json").read_text())
    assert min(results["seconds"]["horizonlm"], results["seconds"]["trl"]) >= results["bounds"]["slowest episode"] > 0.3
