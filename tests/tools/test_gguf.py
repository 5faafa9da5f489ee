"""What `horizonlm export --gguf` writes, keeps and refuses. `test_gguf_peer.py` runs the files."""

import copy
import functools
import json
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from horizonlm_base.location import LocalLocation, locate
import horizonlm
import tools.export
from collators.chat.jinja import set_defaults
from models.gguf import families as targets
from models.gguf import tensors
from tests.support import families, tiny
from tests.support.buckets import bucket_server
from tests.support.gguf_models import CONFIGS, byte_level, export_gguf, sentence_pieces, write_model
from tests.support.runs import SftRun, export, read_tensors
from tests.support.templates import tokenizer_for
from tests.trainers.test_peft_adapters import write_adapter
from tools.benchmarks.byte_tokenizer import CHATML, byte_tokenizer

WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)


def keys_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_lora_run_is_merged_and_has_its_template_and_stops(sft, tmp_path):
    (tmp_path / "own.jinja").write_text(template := "Chat:" + CHATML)
    sft.train("model.lora.rank=2", f"data.collator.chat_template={tmp_path / 'own.jinja'}").succeeded()
    export(sft.folder, tmp_path / "merged").succeeded()
    names = horizonlm.export_gguf(horizonlm.open_model(sft.folder), tmp_path / "new" / "a.gguf", np.float32)
    assert names == sorted(contents(tmp_path / "new")) == ["a.Modelfile", "a.gguf"]
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "new" / "a.gguf").tensors}
    merged, base = (
        read_tensors(each)["model.layers.1.self_attn.v_proj.weight"] for each in (tmp_path / "merged", sft.model)
    )
    np.testing.assert_array_equal(written["blk.1.attn_v.weight"], merged)
    assert not np.array_equal(merged, base)
    keys = keys_of(tmp_path / "new" / "a.gguf")
    assert keys["tokenizer.chat_template"] == template
    assert [keys[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")] == [256, 258, 259]
    assert (
        'PARAMETER stop "<|im_end|>"\nPARAMETER stop "<|endoftext|>"\n'
        in (tmp_path / "new" / "a.Modelfile").read_text()
    )


def test_q4_0_keeps_more_bits_where_they_count(tiny_model, tmp_path):
    export_gguf(tiny_model, tmp_path / "a.gguf", "--dtype", "q4_0").succeeded()
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    names = ["blk.0.ffn_up", "token_embd", "blk.0.ffn_down", "blk.0.attn_norm"]  # the rows of the third have 48 values
    assert [types[f"{name}.weight"] for name in names] == ["Q4_0", "Q8_0", "F16", "F32"]


def test_memory_stays_far_below_the_models_size(tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 16384, "num_hidden_layers": 8}
    model = horizonlm.open_model(tiny.write_model(tmp_path / "model", **sizes))
    horizonlm.export_gguf(model, tmp_path / "whole.gguf")
    monkeypatch.setattr(tensors, "_VALUES_AT_A_TIME", 10**5)
    tracemalloc.start()
    horizonlm.export_gguf(model, tmp_path / "a.gguf")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16384 * 512 * 4  # the embedding, which is a third of the model
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize("name", ["a.gguf", "a.Modelfile"])
def test_overwrite_replaces_an_earlier_export_and_nothing_else(name, tiny_model, tmp_path):
    (tmp_path / name).write_text("FROM mine")
    export_gguf(tiny_model, tmp_path / "a.gguf", "--overwrite").failed_with(name, "did not write")
    assert contents(tmp_path) == {name: b"FROM mine"}
    (tmp_path / name).unlink()
    export_gguf(tiny_model, tmp_path / "a.gguf").succeeded()
    export_gguf(tiny_model, tmp_path / "a.gguf").failed_with("exists", "--overwrite")
    export_gguf(tiny_model, tmp_path / "a.gguf", "--overwrite", "--dtype", "float16", "--no-modelfile").succeeded()
    assert keys_of(tmp_path / "a.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    assert list(contents(tmp_path)) == ["a.gguf"]


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, "float32"), (np.inf, "q8_0"), (1e5, "float16")])
def test_a_weight_that_is_not_finite_leaves_the_earlier_export(value, dtype, tmp_path):
    model, out = tiny.write_model(tmp_path / "model"), tmp_path / "out"
    export_gguf(model, out / "a.gguf").succeeded()
    before, arrays = contents(out), load_file(model / "model.safetensors")
    arrays["model.layers.2.mlp.up_proj.weight"][3, 4] = value
    save_file(arrays, model / "model.safetensors")
    export_gguf(model, out / "a.gguf", "--overwrite", "--dtype", dtype).failed_with("blk.2.ffn_up.weight", "not finite")
    assert contents(out) == before


def test_a_file_that_reads_back_changed_is_not_kept(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalLocation, "blocks", lambda file: [file.read()[:-1] + b"\x01"])
    export_gguf(tiny_model, tmp_path / "a.gguf").failed_with("reads back changed")
    assert contents(tmp_path) == {}


def test_a_bucket_and_the_hub_get_the_same_files(tiny_model, tmp_path, hub):
    export_gguf(tiny_model, tmp_path / "a.gguf").succeeded()
    with bucket_server("s3"):
        export_gguf(tiny_model, "s3://runs/served/a.gguf", "--push", "me/served").succeeded()
        folder = locate("s3://runs/served")
        assert {name: (folder / name).read() for name in folder.files()} == contents(tmp_path)
        export_gguf(tiny_model, folder / "a.gguf").failed_with("--overwrite")
        export_gguf(tiny_model, folder).failed_with("is a folder")
        export_gguf(tiny_model, "s3://runs").failed_with("is a folder")
    assert hub.repos["me/served"].files.items() >= contents(tmp_path).items()


def test_bad_requests_are_explained(tiny_model, tmp_path):
    export_gguf(tiny_model, tmp_path, "--overwrite").failed_with("is a folder", tmp_path / "model.gguf")
    export_gguf(tiny_model, tmp_path / 'a"\nSYSTEM b.gguf').failed_with("without quotes")
    with pytest.raises(horizonlm.UserError, match=r"q4_k_m.*q4_0"):
        horizonlm.export_gguf(horizonlm.open_model(tiny_model), tmp_path / "a.gguf", "q4_k_m")
    assert contents(tmp_path) == {}
    byte_level(WORDS).save_pretrained(tmp_path / "larger")
    export_gguf(tiny_model, tmp_path / "a.gguf", "--tokenizer", tmp_path / "larger").failed_with("only 264")
    (tiny.write_model(tmp_path / "bare") / "tokenizer.json").unlink()
    export_gguf(tmp_path / "bare", tmp_path / "a.gguf").failed_with("no tokenizer", "--tokenizer")
    tiny.write_model(tmp_path / "reward", architectures=["LlamaForSequenceClassification"], num_labels=1)
    export_gguf(tmp_path / "reward", tmp_path / "a.gguf").failed_with("is a reward model", "GGUF")


@pytest.mark.parametrize(
    "options",
    [
        "--out a --gguf a",
        "--out a --dtype q8_0",
        "--gguf a --adapter",
        "--gguf a --max-shard-gb 1",
        "--out a --no-modelfile",
        "",
    ],
)
def test_options_that_do_not_go_together(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        tools.export.main(["model", *options.split()])
    assert "--gguf" in capsys.readouterr().err.partition("error: ")[2]


_LOCAL, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mistral", {"sliding_window": 9}, "set max_position_embeddings to 9"),
        ("mixtral", {"sliding_window": 9}, "sliding_window of 9"),
        ("phi3_long", {"sliding_window": 1023}, "sliding_window of 1023"),
        ("smollm3", {"sliding_window": 9, "use_sliding_window": True}, "sliding_window of 9"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("olmo3", {"layer_types": [_LOCAL, _FULL, _LOCAL, _FULL, _LOCAL]}, "every 4th layer"),
        ("olmo3", {"rope_local_base_freq": 100.0}, "rope_local_base_freq"),
        ("phi3_long", {"hidden_size": 64, "head_dim": 8}, "head_dim"),
        ("gemma3", {"sliding_window_pattern": 2}, "every 6th layer"),
        ("gemma3", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar to be 16"),
        ("gemma3", {"num_hidden_layers": 62}, "query_pre_attn_scalar to be 8"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "no yarn"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("qwen2", {"rope_scaling": tiny.llama3_scaling(8.0)}, "no llama3"),
        ("qwen3", families.CONFIGS["yarn"], "beta_fast"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"linear_value_head_dim": 6}, "linear_value_head_dim"),
        ("qwen3_5", {"layer_types": [_LINEAR, _FULL, _FULL, _LINEAR, _FULL]}, "one interval"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gpt_oss", {"layer_types": [_FULL, _LOCAL]}, "every 2nd layer"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("gpt_oss", {"rope_scaling": None}, "--round-yarn"),
    ],
)
def test_a_setting_that_llama_cpp_has_built_in_is_refused_by_name(name, changes, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    export_gguf(tmp_path, tmp_path / "a.gguf").failed_with("llama.cpp would compute", named)


def test_round_yarn_gives_the_file_of_the_model_with_rounded_bounds(tmp_path):
    published = CONFIGS["gpt_oss"] | {"rope_scaling": CONFIGS["gpt_oss"]["rope_scaling"] | {"truncate": False}}
    export_gguf(write_model(tmp_path / "published", published), tmp_path / "a.gguf", "--round-yarn").succeeded()
    export_gguf(write_model(tmp_path / "rounded", CONFIGS["gpt_oss"]), tmp_path / "b.gguf").succeeded()
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ministral3", {}),  # Its amplitude is neither 1 nor YaRN's usual one.
        ("gpt_oss", {"rope_scaling": CONFIGS["gpt_oss"]["rope_scaling"] | {"attention_factor": 1.0}}),
        ("gpt_oss", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_a_scaling_that_only_ollama_lacks_gets_no_modelfile(name, changes, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS[name] | changes)
    export_gguf(model, tmp_path / "a.gguf").failed_with("Ollama would compute", "--no-modelfile")
    export_gguf(model, tmp_path / "a.gguf", "--no-modelfile").succeeded()


def test_a_family_without_a_mapping_is_refused_by_name(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delitem(targets.TARGETS, "llama")
    export_gguf(tiny_model, tmp_path / "a.gguf").failed_with("A llama model cannot be written as GGUF")


def with_token(tokenizer, **flags):
    tokenizer.add_tokens([AddedToken("<|im_end|>", special=True, **flags)])
    return tokenizer


def with_merges(change):
    tokenizer = sentence_pieces("none")
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = change(list(map(tuple, model["merges"])))
    tokenizer.backend_tokenizer.model = models.BPE(model["vocab"], merges, byte_fallback=True)
    return tokenizer


def with_model(tokenizer, model):
    tokenizer.backend_tokenizer.model = model(
        [token for token, _ in sorted(tokenizer.vocab.items(), key=lambda x: x[1])]
    )
    return tokenizer


REFUSED = {
    "NFKC": lambda: byte_level(WORDS, normalizer=normalizers.NFKC()),
    "'add_prefix_space': True": lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "Punctuation": lambda: byte_level(pre_tokenizers.Punctuation(), WORDS),
    r"cuts words by \p{N}{1,2}": lambda: byte_level(r"\p{N}{1,2}"),
    "ignore_merges=True": lambda: with_model(
        byte_level(WORDS), lambda tokens: models.BPE({t: n for n, t in enumerate(tokens)}, [], ignore_merges=True)
    ),
    "rstrip": lambda: with_token(byte_level(WORDS), rstrip=True),
    "single_word": lambda: with_token(byte_level(WORDS), single_word=True),
    "normalized=True": lambda: with_token(sentence_pieces("prepend"), normalized=True),
    "prepend_scheme=first": lambda: sentence_pieces("first", template="Chat:" + CHATML),
    "Unigram": lambda: with_model(
        sentence_pieces("none"), lambda tokens: models.Unigram([(t, -1.0) for t in tokens], 0)
    ),
    "byte_fallback": lambda: with_model(
        sentence_pieces("none"), lambda tokens: models.BPE({t: n for n, t in enumerate(tokens)}, [])
    ),
    "no merge of": lambda: with_merges(lambda merges: merges[1:]),
    "more than one rank": lambda: with_merges(sorted),
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused_by_name(named, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["linear"], REFUSED[named]())
    export_gguf(model, tmp_path / "a.gguf").failed_with("would split text differently", model, named)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(("template", "adds"), [("{{ bos_token }}" + CHATML, True), (CHATML, False), (None, True)])
def test_a_server_adds_the_start_token_only_where_training_had_it(template, adds, tmp_path):
    tokenizer = sentence_pieces("none", template)
    export_gguf(write_model(tmp_path / "model", CONFIGS["linear"], tokenizer), tmp_path / "a.gguf").succeeded()
    assert keys_of(tmp_path / "a.gguf")["tokenizer.ggml.add_bos_token"] == adds
    outcome = export_gguf(write_model(tmp_path / "gemma", CONFIGS["gemma4"], tokenizer), tmp_path / "b.gguf")
    assert ("do not begin with its bos_token" in outcome.err) != adds  # llama.cpp always adds Gemma 4's


def test_the_files_have_the_settings_and_longropes_first_length(tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["phi3_long"])
    settings = {"temperature": 0.5, "top_k": "1\nSYSTEM a"}
    (model / "generation_config.json").write_text(json.dumps(settings))
    assert "phi3.context_length=int:1024" in export_gguf(model, tmp_path / "a.gguf").succeeded().out
    assert keys_of(tmp_path / "a.gguf")["phi3.context_length"] == 32
    commands = (tmp_path / "a.Modelfile").read_text().rpartition('"""')[2].strip().splitlines()
    expected = ["PARAMETER temperature 0.5", "PARAMETER repeat_penalty 1.0", "PARAMETER num_ctx 32"]
    assert [line for line in commands if " stop " not in line] == expected
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [65, 66, 67]}))
    export_gguf(model, tmp_path / "b.gguf").failed_with("no room for the stop tokens C", "eos_token_id")


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("{{ message.role }}", "{{ loop.index }}"),
        CHATML.replace("in messages", "in messages | sort(attribute='role')"),
        CHATML + "{% if messages[0].role == 'system' and add_generation_prompt %}{{ messages[0].content }}{% endif %}",
    ],
    ids=["numbered", "sorted", "system twice"],
)
def test_a_modelfile_without_its_template_is_refused(template, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    model = write_model(tmp_path / "model", CONFIGS["linear"], tokenizer)
    export_gguf(model, tmp_path / "out" / "a.gguf").failed_with("chat template does not", "--no-modelfile")
    assert not (tmp_path / "out").exists()
    export_gguf(model, tmp_path / "out" / "a.gguf", "--no-modelfile").succeeded()
    assert list(contents(tmp_path / "out")) == ["a.gguf"]


def test_there_is_no_modelfile_where_ollama_would_ignore_it(tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["gemma4"], sentence_pieces("none"))
    assert "no Modelfile" in export_gguf(model, tmp_path / "out" / "a.gguf").succeeded().out
    assert list(contents(tmp_path / "out")) == ["a.gguf"]


@pytest.mark.parametrize("trained", [{"enable_thinking": False}, {}])
def test_the_template_answers_as_trained_where_a_server_switches_thinking_on(trained, tmp_path):
    tokenizer, chat = copy.deepcopy(tokenizer_for("qwen3")), [{"role": "user", "content": "Why?"}]
    set_defaults(tokenizer, trained)
    outcome = export_gguf(write_model(tmp_path / "model", CONFIGS["linear"], tokenizer), tmp_path / "a.gguf")
    assert not outcome.succeeded().err
    tokenizer.chat_template = keys_of(tmp_path / "a.gguf")["tokenizer.chat_template"]
    served = functools.partial(tokenizer.apply_chat_template, chat, tokenize=False, add_generation_prompt=True)
    thinking = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    assert served(enable_thinking=True) == thinking + "<think>\n\n</think>\n\n" * bool(trained)
    assert served(enable_thinking=True, allow_thinking=True) == thinking


def text_and_whole(tmp_path):
    """A text model, and the same inside a vision-language model."""
    text = write_model(tmp_path / "text", CONFIGS["gemma3"])
    whole = write_model(tmp_path / "whole", CONFIGS["gemma3"])
    arrays = {f"language_model.{name}": array for name, array in read_tensors(text).items()}
    save_file(arrays | {"vision_tower.weight": np.ones(3, np.float32)}, whole / "model.safetensors")
    (whole / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "eos_token_id": 259, "text_config": CONFIGS["gemma3"]})
    )
    return text, whole


def test_of_a_vision_language_model_the_text_model_is_written_if_that_is_asked_for(tmp_path):
    text, whole = text_and_whole(tmp_path)
    assert "text model alone" not in export_gguf(text, tmp_path / "text.gguf").succeeded().err
    export_gguf(whole, tmp_path / "whole.gguf").failed_with("vision tower", "--text-only")
    export_gguf(whole, tmp_path / "whole.gguf", "--text-only").succeeded()
    assert (tmp_path / "whole.gguf").read_bytes() == (tmp_path / "text.gguf").read_bytes()


@pytest.mark.slow
def test_an_adapter_on_a_run_has_the_towers_that_the_run_began_with(sft, tmp_path):
    text, sft.model = text_and_whole(tmp_path)
    sft.train("trainer.max_steps=1").succeeded()
    adapter = write_adapter(tmp_path / "adapter", text, base_model_name_or_path=str(sft.folder))
    (later := SftRun(tmp_path / "later", adapter, sft.data)).train("trainer.max_steps=1").succeeded()
    for model in (adapter, later.folder):
        export(model, out := tmp_path / f"{model.name}-out").succeeded()
        assert "vision_tower.weight" in read_tensors(out)
    export_gguf(adapter, tmp_path / "a.gguf").failed_with("vision tower", "--text-only")
    assert "text model alone" in export_gguf(later.folder, tmp_path / "a.gguf").succeeded().err
    shutil.rmtree(sft.model)
    export(later.folder, tmp_path / "alone").failed_with("towers", "--text-only")
    export(later.folder, tmp_path / "alone", "--text-only").succeeded()
    assert read_tensors(tmp_path / "alone").keys() == read_tensors(text).keys()
