"""The modules that a PEFT adapter holds whole: read, trained further, and written."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support import families, peer, tiny
from tests.support.runs import SftRun, export, read_checkpoint, read_tensors
from tests.trainers.test_families_peer import plain_logits, run_on
from tests.trainers.test_peft_adapters import LORA, RATE, write_adapter

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.input_layernorm.weight"


def holding(folder, base, shapes, **config):
    """An adapter with random tensors of these shapes, and those tensors."""
    whole = {name: families.random_tensor(f"other {name}", shape) for name, shape in shapes.items()}
    return write_adapter(folder, base, {f"base_model.model.{k}": v for k, v in whole.items()}, **config), whole


def config_of(folder, name="adapter_config.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("shapes", "config", "is_tied"),
    [
        ({HEAD: (264, 32), NORM: (32,)}, {"modules_to_save": ["lm_head", "1.input_layernorm"]}, False),
        ({EMBEDDING: (264, 32)}, {"modules_to_save": ["embed_tokens"]}, False),
        ({EMBEDDING: (270, 32)}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({EMBEDDING: (262, 32)}, {}, True),
    ],
)
def test_they_replace_those_of_the_base_and_untie_it_as_in_peft(shapes, config, is_tied, tied, tmp_path):
    folder, whole = holding(tmp_path / "adapter", tied, shapes, **config)
    export(folder, tmp_path / "out").succeeded()
    found, base, written = (
        read_tensors(tmp_path / "out"),
        read_tensors(tied),
        config_of(tmp_path / "out", "config.json"),
    )
    expected = base | ({} if is_tied else {HEAD: base[EMBEDDING]}) | whole
    assert found.keys() == expected.keys()
    assert (written["tie_word_embeddings"], written["vocab_size"]) == (is_tied, len(expected[EMBEDDING]))
    for name in (name for name in expected if "_proj" not in name):
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def test_a_resized_adapter_needs_both_the_embedding_and_the_head(tied, tmp_path):
    folder, _ = holding(tmp_path / "adapter", tied, {HEAD: (270, 32)}, modules_to_save=["lm_head"])
    export(folder, tmp_path / "out").failed_with("has 270 tokens and its base 264", "lacks embed_tokens")


@pytest.mark.long
def test_lora_goes_on_training_the_listed_ones_and_the_next_adapter_has_all(tied, sft, tmp_path):
    shapes = {EMBEDDING: (264, 32), HEAD: (264, 32), NORM: (32,)}
    sft.model, first = holding(tmp_path / "adapter", tied, shapes, modules_to_save=["lm_head", "input_layernorm"])
    whole = SftRun(tmp_path / "whole", sft.model, sft.data)
    assert "also holds whole modules" in whole.train(LORA, RATE).succeeded().out
    state = read_checkpoint(whole.saved(3, "resume"))
    np.testing.assert_array_equal(state["params/embed_tokens/embedding"], first[EMBEDDING])
    assert 0.005 < np.abs(state["params/lm_head/kernel"].T - first[HEAD]).max() < 0.04
    assert 0.005 < np.abs(state["params/layers/input_layernorm/scale"][1] - first[NORM]).max() < 0.04
    export(whole.folder, tmp_path / "next", "--adapter").succeeded()
    assert config_of(tmp_path / "next")["base_model_name_or_path"] == str(tied)
    np.testing.assert_allclose(plain_logits(tmp_path / "next"), plain_logits(whole.folder), atol=1e-4)

    sft.train(LORA, RATE, "trainer.max_steps=1").succeeded()
    shutil.rmtree(sft.model)
    sft.train(LORA, RATE).succeeded()
    sft.assert_same_as(whole)


@pytest.mark.long
def test_an_export_needs_an_adapter_outside_them(sft, tmp_path):
    sft.train("model.lora={modules:[o_proj],also_train:[o_proj/kernel]}", "trainer.max_steps=1").succeeded()
    export(sft.folder, tmp_path / "out", "--adapter").failed_with("no adapter would be left")


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.long_except("gemma3-270-keys1", "mixtral-264-keys5")
@pytest.mark.parametrize(
    ("name", "tokens", "keys"),
    [
        ("gemma3", 264, {"modules_to_save": ["embed_tokens", "norm", "k_norm"]}),
        ("gemma3", 270, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("gemma3", 270, {"modules_to_save": ["lm_head"]}),
        ("gemma3", 270, {}),
        ("phi3", 260, {"modules_to_save": ["embed_tokens", "lm_head", "layers.1.mlp"]}),
        ("mixtral", 264, {"modules_to_save": ["gate", "layers.0.mlp.experts"]}),
        ("qwen3_5", 264, {"modules_to_save": ["linear_attn"], "use_dora": True}),
        ("gpt_oss", 264, {"modules_to_save": ["router", "experts", "q_proj"]}),
    ],
)
def test_an_adapter_made_by_peft_gives_its_logits(name, tokens, keys, tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    base = peer.load(families.write_model(tmp_path / "base", name))
    base.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["o_proj"], init_lora_weights=False, **keys)
    model = peft.get_peft_model(base, config).eval()
    for key, parameter in model.named_parameters():
        if "modules_to_save" in key:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(plain_logits(tmp_path / "adapter"), families.logits(model), atol=2e-3)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.long_except("smollm3-keys0")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm3", ["model.lora.also_train=[embed,norm,q_proj/kernel]", "model.extend_vocabulary=true"]),
        ("olmo2", ["model.lora={also_train:[lm_head,embed],dora:true}", "model.extend_vocabulary=true"]),
        ("gemma3", ["model.lora.also_train=[lm_head]", "model.tie_word_embeddings=false"]),
        ("gemma3", ["model.lora.also_train=[embed]", "model.tie_word_embeddings=false"]),
        ("gemma4", ["model.lora.also_train=[embed,per_layer]"]),
        ("qwen3_5_moe", ["model.lora.also_train=[gate/kernel,A_log]"]),
        ("gpt_oss", ["model.lora.also_train=[mlp/gate/,sinks]"]),
    ],
)
def test_peft_loads_what_a_run_trained_beside_its_adapters(name, keys, tmp_path):
    from peft import AutoPeftModelForCausalLM

    run = run_on(families.write_model(tmp_path / "model", name), tmp_path)
    if "model.extend_vocabulary=true" in keys:
        tokenizer = AutoTokenizer.from_pretrained(run.model)
        tokenizer.add_tokens([f"word{n}" for n in range(271 - len(tokenizer))])
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        keys = [*keys, f"data.collator.tokenizer_url={tmp_path / 'tokenizer'}"]
    run.train(*keys, RATE, "trainer.max_steps=2").succeeded()
    export(run.folder, out := tmp_path / "adapter", "--adapter").succeeded()
    assert config_of(out)["base_model_name_or_path"] == str(run.model)
    expected = plain_logits(run.folder)
    np.testing.assert_allclose(families.logits(AutoPeftModelForCausalLM.from_pretrained(out)), expected, atol=2e-3)
    np.testing.assert_allclose(plain_logits(out), expected, atol=1e-3)
