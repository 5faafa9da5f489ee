import json
import os
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.traverse_util import unflatten_dict
from transformers import AutoTokenizer

from configs.loading import load_config
from horizonlm_store.export.model_card import model_card
from tests.support import peer, tiny
from tests.support.models import load_folder, our_logits
from tests.support.runs import assert_same_arrays, export, read_tensors
from tools.benchmarks.byte_tokenizer import byte_tokenizer


def read_json(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("variant", "dtype"), list(zip(tiny.VARIANTS, (np.float32, jnp.bfloat16, np.float16) * 2, strict=True))
)
def test_import_then_export_returns_every_tensor_and_setting(variant, dtype, tmp_path):
    source = tiny.write_model(tmp_path / "in", dtype, files=2, **tiny.VARIANTS[variant])
    export(source, tmp_path / "out", "--max-shard-gb", 4e-5).succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), read_tensors(source))
    index = read_json(tmp_path / "out" / "model.safetensors.index.json")
    assert index["weight_map"].keys() == read_tensors(source).keys()
    assert set(index["weight_map"].values()) == {file.name for file in (tmp_path / "out").glob("*.safetensors")}
    config = read_json(tmp_path / "out" / "config.json")
    assert config | read_json(source / "config.json") | {"eos_token_id": None} == config | {"eos_token_id": None}


def test_a_checkpoint_of_untrained_bfloat16_weights_returns_them_unchanged(run, tmp_path):
    run.model = tiny.write_model(tmp_path / "in", jnp.bfloat16, tie_word_embeddings=False)
    run.train("trainer.max_steps=1", "trainer.groups.slow.lr=0", "model.compute_dtype=bfloat16", devices=4).succeeded()
    export(run.folder, tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), read_tensors(run.model))


def test_the_export_has_the_template_every_stop_token_and_a_card(unbroken, tmp_path):
    export(unbroken.folder, tmp_path, "--step", 4).succeeded()
    # The source's config stops on 259, its tokenizer on 256, and its template ends a turn with 258.
    assert read_json(tmp_path / "generation_config.json")["eos_token_id"] == [259, 256, 258]
    chat = [{"role": "user", "content": "é"}]
    assert (
        AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, return_dict=False) == tiny.spell_out(chat)[0]
    )
    card = (tmp_path / "README.md").read_text()
    assert f"| `loss` | {unbroken.column('loss')[3]:.6g} |" in card
    assert "aux_loss_weight: 0.1" in card


def test_another_tokenizer_keeps_the_models_stop_tokens(tiny_model, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    export(tiny_model, tmp_path / "out", "--tokenizer", tmp_path / "tokenizer").succeeded()
    assert read_json(tmp_path / "out" / "generation_config.json")["eos_token_id"] == [259, 256, 258]


def test_names_and_prompts_stay_text_in_the_card():
    card = model_card({"step": 1, "config": {"name": "<img src=x>", "trainer": {"sample_prompts": ["```\n# heading"]}}})
    assert "# \\<img src=x\\>" in card
    assert card.count("\n````") == 2


def test_an_existing_folder_is_replaced_only_when_asked(unbroken, tmp_path):
    export(unbroken.folder, tmp_path, "--max-shard-gb", 4e-5).succeeded()
    (tmp_path / "notes.txt").write_text("mine")
    export(unbroken.folder, tmp_path).failed_with("not empty", "--overwrite")
    export(unbroken.folder, tmp_path, "--overwrite", "--dtype", "bfloat16").succeeded()
    assert sorted(file.name for file in tmp_path.glob("[mn]o*")) == ["model.safetensors", "notes.txt"]
    assert {tensor.dtype for tensor in read_tensors(tmp_path).values()} == {np.dtype(jnp.bfloat16)}


def test_a_missing_model_or_step_is_named(unbroken, tmp_path):
    export(tmp_path, tmp_path / "out").failed_with("There is no model")
    export(unbroken.folder, tmp_path / "out", "--step", 3).failed_with("2, 4, 6, 8")


def test_a_checkpoint_of_the_references_layout_is_exported_and_trained_from(run, tmp_path):
    source = tiny.write_model(tmp_path / "source", **tiny.VARIANTS["untied_llama3_8"])
    folder = tmp_path / "old" / "checkpoints" / "000000000950"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {"params": unflatten_dict(load_folder(source)[1], "/")})
    config = load_config(["name=baseline-fixed", f"data.collator.tokenizer_url={source}"]).to_dict()
    del config["model"]["tie_word_embeddings"]
    config["model"] |= {
        key: value for key, value in read_json(source / "config.json").items() if key in config["model"]
    }
    config["model"]["rope"]["factor"] = 8.0
    metadata = {
        "git_commit": "a34f",
        "wandb_run_id": "x",
        "config": config,
        "step": 950,
        "checkpoint_items": ["params"],
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))

    export(tmp_path / "old", tmp_path / "out").succeeded()
    assert_same_arrays(read_tensors(tmp_path / "out"), read_tensors(source))
    np.testing.assert_allclose(our_logits(tmp_path / "out"), np.load(peer.STORED)["logits/untied_llama3_8"], atol=1e-4)
    run.model = tmp_path / "old"
    run.train("initialization_step=950").succeeded()
    assert run.column("loss")[-1] < run.column("loss")[0]


IN_TRANSFORMERS = """
import sys, numpy, torch, transformers
folder, major = sys.argv[1:]
assert transformers.__version__.startswith(major), transformers.__version__
model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
assert not any(report.values()), report
inputs = {name: torch.tensor(array) for name, array in numpy.load(folder + "/inputs.npz").items()}
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=False)
logits, stops = model(**inputs).logits.detach().numpy(), model.generation_config.eos_token_id
numpy.savez(folder + "/outputs.npz", logits=logits, chat=chat, stops=stops)
"""


@pytest.mark.long_except("qwen3")
@pytest.mark.peer
@pytest.mark.parametrize("variant", ["tied_llama3_32", "untied_llama3_8", "mistral", "qwen2", "qwen3"])
def test_a_trained_export_gives_our_logits_in_both_major_versions_of_transformers(
    variant, run, tmp_path, transformers_paths
):
    run.model = tiny.write_model(tmp_path / "in", **tiny.VARIANTS[variant])
    run.train("trainer.frozen=[]").succeeded()
    export(run.folder, out := tmp_path / "out", "--max-shard-gb", 1e-4).succeeded()
    positions = peer.positions_for(variant)
    np.savez(out / "inputs.npz", input_ids=peer.TOKENS, position_ids=positions, attention_mask=np.ones_like(positions))
    for major, path in transformers_paths.items():
        subprocess.run(
            [sys.executable, "-c", IN_TRANSFORMERS, out, major], env=os.environ | {"PYTHONPATH": path}, check=True
        )
        theirs = np.load(out / "outputs.npz")
        np.testing.assert_allclose(theirs["logits"], our_logits(run.folder, positions=positions), rtol=0, atol=1e-4)
        assert theirs["chat"].tolist() == tiny.spell_out([{"role": "user", "content": "hi"}])[0]
        assert tiny.END in theirs["stops"]


def test_sentencepieces_own_file_comes_through_training_into_the_export(sft, tmp_path):
    sft.model = shutil.copytree(sft.model, tmp_path / "model")
    (sft.model / "tokenizer.model").write_bytes(b"scores that tokenizer.json lacks")
    sft.train("trainer.max_steps=1", "trainer.export_final=true").succeeded()
    assert (sft.folder / "export" / "tokenizer.model").read_bytes() == b"scores that tokenizer.json lacks"
