"""Each family beside transformers and PEFT: gradients, updates, exports, adapters and vision-language checkpoints."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import families, peer, tiny
from tests.support.models import our_logits
from tests.support.runs import SftRun, assert_same_arrays, export, read_tensors
from tools.benchmarks.byte_tokenizer import byte_tokenizer

pytestmark = pytest.mark.peer

RATE, UPDATES = 0.01, 5
SGD = "~trainer.groups.slow", f"trainer.groups.all={{_target_:optax.sgd,lr:{RATE}}}", "trainer.max_grad_norm=1"
IN_ORDER = "data.shuffle=false", "trainer.global_batch_size=2", f"trainer.max_steps={UPDATES}"
LORA = "model.lora={rank:2,alpha:4,ranks:{q_proj:4},alphas:{v_proj:1}}", "trainer.groups.slow.lr=2e-2"
CONVERSATIONS = [row["episode_00"] for row in tiny.horizons(2 * UPDATES)]


def run_on(model, tmp_path):
    rows = [{"messages": messages} for messages in CONVERSATIONS]
    return SftRun(tmp_path / "run", model, tiny.write_rows(tmp_path / "rows.jsonl", rows))


def plain_logits(folder):
    return our_logits(folder, families.TOKENS, np.arange(150)[None])


@pytest.mark.long
def test_the_stored_values_are_those_of_transformers():
    shapes, values = families.compute()
    assert shapes == json.loads(families.SHAPES.read_text())
    for key, value in values.items():
        np.testing.assert_allclose(families.stored(key), value, atol=3e-4, err_msg=key)


@pytest.mark.long_except("gemma3")
@pytest.mark.parametrize("name", [name for name in families.CONFIGS if name != "linear"])
def test_five_updates_and_the_export_agree_with_transformers(name, tmp_path):
    """With plain SGD, each tensor's change is its gradients."""
    import torch

    run = run_on(families.write_model(tmp_path / "model", name), tmp_path)
    run.train(*SGD, *IN_ORDER, "data.collator.max_length=192", "trainer.micro_batch_tokens=384").succeeded()
    model, losses, norms = peer.load(run.model), [], []
    before, optimizer = (
        {key: each.clone() for key, each in model.state_dict().items()},
        torch.optim.SGD(model.parameters(), RATE),
    )
    for update in range(UPDATES):
        terms = []
        for messages in CONVERSATIONS[2 * update :][:2]:
            tokens, is_target = map(torch.tensor, tiny.spell_out(messages))
            logits = model(tokens[None]).logits[0, :-1]
            terms.append(torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[is_target[1:]])
        optimizer.zero_grad()
        (loss := torch.cat(terms).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    np.testing.assert_allclose(run.column("loss"), losses, rtol=1e-4)
    np.testing.assert_allclose(run.column("grad_norm"), norms, rtol=2e-3)

    export(run.folder, tmp_path / "out").succeeded()
    exported = peer.load(tmp_path / "out")
    for key, tensor in exported.state_dict().items():
        change = (model.state_dict()[key] - before[key]).numpy()
        np.testing.assert_allclose(
            tensor - before[key], change, rtol=0, atol=5e-3 * np.abs(change).max() + 1e-6, err_msg=key
        )
    np.testing.assert_allclose(families.logits(exported), plain_logits(run.folder), atol=2e-3)


def assert_peft_loads_the_adapter(run, base, tmp_path):
    from peft import PeftModel

    export(run.folder, tmp_path / "adapter", "--adapter").succeeded()
    untrained, expected = families.logits(base), plain_logits(run.folder)
    assert np.abs(untrained - expected).max() > 0.1
    np.testing.assert_allclose(plain_logits(tmp_path / "adapter"), expected, atol=1e-3)
    np.testing.assert_allclose(
        families.logits(PeftModel.from_pretrained(base, tmp_path / "adapter")), expected, atol=2e-3
    )


@pytest.mark.long_except("smollm3")
@pytest.mark.parametrize("name", [*families.TRAINED, *families.MIXTURES, "olmo2", "gemma4_keys_as_values"])
def test_an_adapter_loads_in_peft(name, tmp_path):
    run = run_on(families.write_model(tmp_path / "model", name), tmp_path)
    some = ["model.lora.modules=[q_proj,v_proj,up_proj]"] * (name == "phi3")  # of a fused projection's parts
    run.train(*LORA, *some, "trainer.max_steps=2").succeeded()
    assert_peft_loads_the_adapter(run, peer.load(run.model), tmp_path)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": _TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "qwen3_5": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
    },
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 8},
    "gemma4_moe": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "ministral3": _TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 2},
}
WRAPPERS = {"gemma4_moe": "gemma4", "ministral3": "mistral3"}


@pytest.mark.long_except("gemma3")
@pytest.mark.parametrize("name", TOWERS)
def test_the_text_model_of_a_vision_language_model_trains_and_goes_back_between_its_towers(name, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    def load(folder):
        model, found = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        assert not any(found.values()), found
        return model

    text = families.CONFIGS[name] | ({"final_logit_softcapping": None} if name == "gemma3" else {})
    config = AutoConfig.for_model(
        WRAPPERS.get(name, name), text_config=json.loads(json.dumps(text)), vision_config=dict(TOWERS[name])
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder := tmp_path / "model")
    tensors = {
        key: families.random_tensor(key, each.shape) for key, each in load_file(folder / "model.safetensors").items()
    }
    # Published files hold such tensors, which transformers passes over.
    spare = {"qwen3_5": "mtp.fc.weight", "gemma4": "model.language_model.layers.5.self_attn.k_proj.weight"}
    tensors |= {spare[name]: np.ones((2, 2), np.float16)} if name in spare else {}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    np.testing.assert_allclose(plain_logits(folder), families.logits(load(folder)), atol=2e-3)
    export(folder, tmp_path / "copy").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "copy"), tensors)

    run = run_on(folder, tmp_path)
    run.train(*LORA, "trainer.max_steps=2").succeeded()
    export(run.folder, out := tmp_path / "out").succeeded()
    changed = {key for key, each in read_tensors(out).items() if not np.array_equal(each, tensors[key])}
    assert read_tensors(out).keys() == tensors.keys()
    assert {"language_model" in key for key in changed} == {True}
    assert text["eos_token_id"] in json.loads((out / "generation_config.json").read_text())["eos_token_id"]
    assert (out / "preprocessor_config.json").read_text() == '{"size": 32}'
    np.testing.assert_allclose(families.logits(load(out)), plain_logits(run.folder), atol=2e-3)
    assert_peft_loads_the_adapter(run, load(folder), tmp_path)

    shutil.rmtree(folder)
    export(run.folder, tmp_path / "alone").failed_with("towers", "--text-only")
    export(run.folder, tmp_path / "alone", "--text-only").succeeded()
    np.testing.assert_allclose(families.logits(peer.load(tmp_path / "alone")), plain_logits(out), atol=2e-3)
