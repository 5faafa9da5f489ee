"""PEFT adapters as models, and as what a run starts from."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import families, pairs, peer, tiny
from tests.support.models import our_logits
from tests.support.runs import SftRun, export, read_tensors

# By layer and module, the rank and the scale that this config gives.
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "bias": "none", "use_dora": False}
CONFIG |= {"rank_pattern": {r"1\.self_attn.q_proj": 2}, "alpha_pattern": {"down_proj": 6, "proj": 1}}
MODULES = {"0.self_attn.q_proj": (4, 2), "1.self_attn.q_proj": (2, 4), "2.mlp.down_proj": (4, 1.5)}
LORA, RATE = "model.lora={}", "trainer.groups.slow.lr=1e-2"
EXPERTS, FUSED = ["experts.gate_up_proj", "experts.down_proj"], ["in_proj_qkvz", "in_proj_ba"]


def write_adapter(folder, base, extra=None, **changes):
    chance, kernels, tensors = np.random.default_rng(0), read_tensors(base), extra or {}
    for module, (rank, _) in MODULES.items():
        outputs, inputs = kernels[f"model.layers.{module}.weight"].shape
        for factor, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            name = f"base_model.model.model.layers.{module}.lora_{factor}.weight"
            tensors[name] = chance.normal(0, 0.2, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | {"base_model_name_or_path": str(base)} | changes))
    return folder


@pytest.fixture
def adapter(tiny_model, tmp_path):
    return write_adapter(tmp_path / "adapter", tiny_model)


@pytest.fixture
def merged(adapter, tiny_model, tmp_path):
    tensors, factors = read_tensors(tiny_model), read_tensors(adapter)
    for module, (_, scale) in MODULES.items():
        first, second = (factors[f"base_model.model.model.layers.{module}.lora_{each}.weight"] for each in "AB")
        tensors[f"model.layers.{module}.weight"] = tensors[f"model.layers.{module}.weight"] + scale * second @ first
    save_file(tensors, shutil.copytree(tiny_model, tmp_path / "merged") / "model.safetensors")
    return tmp_path / "merged"


def assert_same_model(found, expected):
    found = read_tensors(found)
    for name, tensor in read_tensors(expected).items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, err_msg=name)


def test_an_adapter_is_its_merge_on_a_disk_on_the_hub_and_on_another_base(merged, tiny_model, hub, tmp_path):
    folder = write_adapter(tmp_path / "other", tiny_model, base_model_name_or_path="someone/peft-base")
    export(folder, tmp_path / "out").failed_with("goes on someone/peft-base", "--base-model", "initialization_base")
    export(folder, tmp_path / "out", "--base-model", tiny_model).succeeded()
    assert_same_model(tmp_path / "out", merged)
    assert (tmp_path / "out" / "tokenizer.json").exists()

    shutil.copy(tiny_model / "config.json", folder)
    hub.add("someone/peft-base", tiny_model)
    hub.add("someone/peft-adapter", folder)
    assert "merged into someone/peft-base" in export("someone/peft-adapter", tmp_path / "hub").succeeded().out
    assert_same_model(tmp_path / "hub", merged)
    export(tiny_model, tmp_path / "no", "--base-model", tiny_model).failed_with("is no PEFT adapter")


def test_lora_goes_on_with_the_adapter_and_other_runs_start_from_the_merge(adapter, merged, sft, tiny_model, tmp_path):
    losses = []
    for model in (adapter, merged):
        (run := SftRun(tmp_path / f"full-{model.name}", model, sft.data)).train("trainer.max_steps=1").succeeded()
        losses += run.column("loss")
    sft.model = adapter
    sft.train("model.lora.rank=32").failed_with("model.lora.rank is 32", "rank 4 and alpha 8 on q_proj")
    whole = SftRun(tmp_path / "whole", adapter, sft.data)
    assert "trained with dropout 0.1" in whole.train(LORA, RATE).succeeded().err
    assert [whole.column("loss")[0], losses[0]] == pytest.approx([losses[1]] * 2, rel=1e-5)

    export(whole.folder, tmp_path / "base", "--base").succeeded()
    assert_same_model(tmp_path / "base", tiny_model)
    export(whole.folder, tmp_path / "next", "--adapter").succeeded()
    assert json.loads((tmp_path / "next" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tiny_model
    )
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_A.weight"
    before, after = read_tensors(adapter), read_tensors(tmp_path / "next")
    assert 0.005 < np.abs(after[name.format(0)] - before[name.format(0)]).max() < 0.04
    assert not after[name.format(1)][2:].any()
    assert not after[name.format(2)].any()  # what it lacked stays absent
    for each in ("next", "whole"):
        export(tmp_path / each, tmp_path / f"{each}-merged").succeeded()
    assert_same_model(tmp_path / "next-merged", tmp_path / "whole-merged")

    sft.train(LORA, RATE, "trainer.max_steps=1").succeeded()
    shutil.rmtree(adapter)
    sft.train(LORA, RATE).succeeded()
    sft.assert_same_as(whole)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["trainer.precompute_ref_log_probs=true"], ["model.quantize=int8"]])
def test_the_reference_is_the_adapter_that_the_run_began_with(keys, adapter, merged, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs.rows(12))
    run, named = (pairs.DpoRun(tmp_path / name, adapter, data) for name in ("run", "named"))
    run.train(LORA, RATE, *keys, "trainer.max_steps=2").succeeded()
    run.train(LORA, RATE, *keys).succeeded()
    assert run.column("loss")[0] == pytest.approx(np.log(2), rel=1e-5)
    if "model.quantize=int8" not in keys:
        named.train(LORA, RATE, f"trainer.ref_model={merged}").succeeded()
        assert run.column("loss") == pytest.approx(named.column("loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"use_dora": True}, "lora_magnitude_vector should be (64,), but it is missing"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"r": 8}, "should be (8, 32), but it is (4, 32)"),
        ({"lora_alpha": "8"}, "lora_alpha is not valid"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is not valid"),
        ({"base_model_name_or_path": None}, "does not say which model"),
        ({"extra": {"base_model.model.lm_head.lora_A.weight": np.zeros((4, 32), "f")}}, "holds lm_head.lora_A"),
        ({"extra": {"base_model.model.model.norm.weight": np.zeros(31, "f")}}, "should be (32,), but it is (31,)"),
    ],
)
def test_what_cannot_be_expressed_is_refused(changes, said, tiny_model, tmp_path):
    export(write_adapter(tmp_path / "adapter", tiny_model, **changes), tmp_path / "out").failed_with(said)


def test_an_adapter_needs_safetensors_and_a_model_as_its_base(adapter, tmp_path):
    export(adapter, tmp_path / "out", "--base-model", adapter).failed_with("an adapter too")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    export(adapter, tmp_path / "out").failed_with("has no adapter_model.safetensors")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("linear", {"rank_pattern": {"layers.1.mlp.up_proj": 7, "o_proj": 2}, "alpha_pattern": {"^model.*v_proj": 3}}),
        (
            "linear",
            {
                "use_rslora": True,
                "rank_pattern": {"q_proj": 9},
                "target_modules": ["q_proj", "v_proj"],
                "layers_to_transform": [1],
            },
        ),
        ("phi3", {"rank_pattern": {"qkv_proj": 6}}),
        ("qwen3_5", {}),
        ("gemma4", {"exclude_modules": ["per_layer_model_projection"]}),
        *(
            pytest.param(name, {"target_modules": modules, "target_parameters": EXPERTS}, marks=pytest.mark.long)
            for name, modules in {"gpt_oss": ["q_proj"], "gemma4_moe": ["up_proj"], "qwen3_next": FUSED}.items()
        ),
    ],
)
def test_an_adapter_made_by_peft_gives_its_logits(family, keys, tmp_path):
    import peft
    import torch

    base, tokens = families.write_model(tmp_path / "base", family), families.TOKENS[:, :24]
    torch.manual_seed(0)
    keys = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | keys
    model = peft.get_peft_model(peer.load(base), peft.LoraConfig(task_type="CAUSAL_LM", **keys)).eval()
    model.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = model(torch.tensor(tokens)).logits.numpy()
        with model.disable_adapter():
            assert np.abs(expected - model(torch.tensor(tokens)).logits.numpy()).max() > 0.05
    np.testing.assert_allclose(our_logits(tmp_path / "adapter", tokens, np.arange(24)[None]), expected, atol=2e-4)


@pytest.mark.peer
def test_a_classifiers_adapter_is_a_reward_model(tiny_model, tmp_path):
    import peft
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    export(tmp_path / "adapter", tmp_path / "out").succeeded()
    assert "score.weight" in load_file(tmp_path / "out" / "model.safetensors")
    assert_same_model(tmp_path / "out", tmp_path / "merged")
