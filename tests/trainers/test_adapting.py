"""Training a part of a model, or more than it had: LoRA, chosen layers, and a larger vocabulary."""

import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support import peer, tiny
from tests.support.models import our_logits
from tests.support.runs import SftRun, export, read_checkpoint, read_tensors

LORA = "model.lora={rank:8,alpha:16,ranks:{q_proj:16},alphas:{down_proj:4}}", "trainer.groups.slow.lr=2e-2"


@pytest.fixture
def adapted(sft, tmp_path):
    sft.model = tiny.write_model(tmp_path / "base", "bfloat16", **tiny.VARIANTS["qwen2"])
    sft.train(*LORA).succeeded()
    export(sft.folder, tmp_path / "merged").succeeded()
    export(sft.folder, tmp_path / "adapter", "--adapter").succeeded()
    return sft


def test_lora_leaves_the_base_and_merges_each_module_by_its_own_scale(adapted, tmp_path):
    state = read_checkpoint(adapted.saved(3, "resume"))
    assert state["params/layers/mlp/up_proj/kernel"].dtype == "bfloat16"
    assert all("lora_" in path for path in state if path.startswith("optimizer/"))

    base, merged, adapter = (read_tensors(tmp_path / name) for name in ("base", "merged", "adapter"))
    assert merged.keys() == base.keys()
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert settings["r"] == 16  # vLLM sizes its buffers by it, scales all by lora_alpha / r, and ignores the patterns
    for name, tensor in base.items():
        expected, module = tensor.astype(np.float32), name.split(".")[-2]
        if name.endswith("_proj.weight"):
            first, second = (adapter[f"base_model.model.{name[:-7]}.lora_{factor}.weight"] for factor in "AB")
            assert np.abs(second).max() > 0.01
            _, _, layer, block, *_ = name.split(".")
            a, b = (state[f"params/layers/{block}/{module}/lora_{factor}"][int(layer)] for factor in "ab")
            change = {"q_proj": 16 / 16, "down_proj": 4 / 8}.get(module, 16 / 8) * (a @ b).T
            np.testing.assert_allclose(settings["lora_alpha"] / settings["r"] * second @ first, change, atol=1e-6)
            expected += change
        np.testing.assert_allclose(merged[name], expected, atol=1e-6, err_msg=name)


def test_lora_starts_as_its_base_trains_as_its_merge_and_resumes_exactly(adapted, tmp_path):
    def first_loss(name, model):
        plain = SftRun(tmp_path / name, model, adapted.data)
        plain.train(
            "trainer.max_steps=1", *(["data.skip_batches=3", "trainer.epochs=2"] * (name == "after"))
        ).succeeded()
        return plain.column("loss")[0]

    whole = SftRun(tmp_path / "whole", adapted.model, adapted.data)
    for each in (adapted, whole):
        each.train(*LORA, "trainer.epochs=2").succeeded()
    adapted.assert_same_as(whole)
    losses = adapted.column("loss")
    assert losses[0] == pytest.approx(first_loss("before", adapted.model), rel=1e-6)
    assert losses[3] == pytest.approx(first_loss("after", tmp_path / "merged"), rel=1e-5)


@pytest.mark.long
@pytest.mark.slow
def test_lora_is_the_same_on_a_mesh(adapted, tmp_path):
    spread = SftRun(tmp_path / "spread", adapted.model, adapted.data)
    spread.train(*LORA, "mesh={tensor_axis_size:2,sequence_axis_size:2}", devices=8).succeeded()
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(spread.column(name), adapted.column(name), rtol=1e-3)


@pytest.mark.peer
def test_the_adapter_loads_in_peft_with_the_same_logits(adapted, tmp_path):
    import peft
    import torch

    model, positions = (
        peft.PeftModel.from_pretrained(peer.load(adapted.model), tmp_path / "adapter"),
        peer.POSITIONS[[0, 0]],
    )
    with torch.no_grad():
        expected = model(torch.tensor(peer.TOKENS)).logits.numpy()
    assert np.abs(expected - our_logits(adapted.model, positions=positions)).max() > 0.1
    np.testing.assert_allclose(our_logits(adapted.folder, positions=positions), expected, atol=1e-4)


def test_a_run_without_lora_has_no_adapter(unbroken, tmp_path):
    export(unbroken.folder, tmp_path / "out", "--adapter").failed_with("no adapter")


def test_only_the_chosen_layers_change_and_have_optimizer_state(sft, tmp_path):
    sft.model = tiny.write_model(tmp_path / "deep", num_hidden_layers=4)
    sft.train("trainer.trained_layers={which:interleaved,count:2}", "trainer.export_final=true").succeeded()
    before, after = read_tensors(sft.model), read_tensors(sft.folder / "export")
    changed = {name.split(".")[2] for name in before if "layers" in name and (before[name] != after[name]).any()}
    assert changed == {"1", "3"}
    state = read_checkpoint(sft.saved(3, "resume"))
    assert {len(array) for path, array in state.items() if path.startswith("optimizer/") and "layers" in path} == {2}


@pytest.mark.parametrize("tied", [True, False])
def test_a_larger_vocabulary_keeps_old_rows_and_starts_new_ones_at_their_mean(tied, sft, tmp_path):
    sft.model = tiny.write_model(tmp_path / "base", tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained(sft.model)
    tokenizer.add_tokens([f"word{n}" for n in range(271 - len(tokenizer))])  # 271 is prime
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings = (
        f"data.collator.tokenizer_url={tmp_path / 'tokenizer'}",
        "trainer.groups.slow.lr=0",
        "trainer.max_steps=1",
    )
    sft.train(*settings).failed_with("model.extend_vocabulary=true")
    rules = "model.sharding.rules=[{pattern:embed,spec:[fsdp,null]},{pattern:lm_head,spec:[null,fsdp],optional:true}]"
    sft.train(*settings, rules, "model.extend_vocabulary=true", "trainer.export_final=true", devices=4).succeeded()

    assert json.loads((sft.folder / "export" / "config.json").read_text())["vocab_size"] == 271
    before, after = read_tensors(sft.model), read_tensors(sft.folder / "export")
    for name in ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not tied):
        np.testing.assert_array_equal(after[name][:264], before[name])
        np.testing.assert_allclose(after[name][264:], np.tile(before[name].mean(axis=0), (7, 1)), atol=1e-6)
