"""GGUF files in the real llama.cpp and Ollama, beside our decoder and the tokenizers that training uses."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from collators.chat.jinja import set_defaults
from configs.registry import FAMILIES
from tests.support import llama_cpp
from tests.support.gguf_models import AWKWARD, CONFIGS, MARKS, byte_level, export_gguf, sentence_pieces, write_model
from tests.support.models import our_logits
from tests.support.runs import ROOT
from tests.support.templates import tokenizer_for
from tools.benchmarks.byte_tokenizer import CHATML

pytestmark = pytest.mark.peer
TEXT = "".join(np.random.RandomState(0).choice(list("abcdefghijklmnopqrstuvwxyz ,."), 150))
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": 'What is {{ .System }} in """ 17 + 4?'},
    {"role": "assistant", "content": "It is 21.\n\n#### 21"},
    {"role": "user", "content": "再见 🙂"},
]


def both_logits(model, file):
    tokens, theirs = llama_cpp.logits(file, TEXT, 256)
    assert tokens.tolist() == list(TEXT.encode())
    return our_logits(model, tokens[None], np.arange(len(tokens))[None])[0], theirs


def perplexity(logits):
    return np.exp(-log_softmax(logits, axis=-1)[np.arange(len(TEXT) - 1), list(TEXT.encode())[1:]].mean())


def test_every_family_has_a_case():
    assert {config["model_type"] for config in CONFIGS.values()} == set(FAMILIES)


@pytest.mark.long_except("llama3", "gemma3", "qwen3_moe")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_tiny_model_has_our_logits_and_perplexity(name, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS[name])
    export_gguf(model, tmp_path / "a.gguf", *["--no-modelfile"] * (name == "ministral3")).succeeded()
    ours, theirs = both_logits(model, tmp_path / "a.gguf")
    # llama.cpp looks GELU up in a table of float16.
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=0.05 if "gemma" in name else 2e-3)
    assert perplexity(theirs) == pytest.approx(perplexity(ours), rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "theirs"), [("float16", "f16"), ("bfloat16", "bf16"), ("q8_0", "q8_0"), ("q4_0", "q4_0")]
)
def test_a_narrower_type_gives_the_logits_of_llama_cpps_own_quantiser(dtype, theirs, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["qwen2"] | {"intermediate_size": 64})
    export_gguf(model, tmp_path / "wide.gguf").succeeded()
    export_gguf(model, tmp_path / "ours.gguf", "--dtype", dtype).succeeded()
    ends = ["--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0"] * (dtype == "q4_0")
    llama_cpp.run("llama-quantize", *ends, tmp_path / "wide.gguf", tmp_path / "theirs.gguf", theirs, 1)
    wide, ours, expected = (
        llama_cpp.logits(tmp_path / f"{name}.gguf", TEXT, 256)[1] for name in ("wide", "ours", "theirs")
    )
    np.testing.assert_array_equal(ours, expected)
    assert not np.array_equal(ours, wide)


# As in the tokenizer.json of Llama 3 and OLMo 2, of Mistral NeMo, and of Phi-4-mini.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
GPT4O = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZERS = {
    "gpt2": lambda: byte_level(WORDS),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), WORDS),
    "llama3": lambda: byte_level(LLAMA3, ignore_merges=True),
    "olmo2": lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True)),
    "qwen2": lambda: byte_level(tokenization_qwen2.PRETOKENIZE_REGEX, normalizer=normalizers.NFC()),
    "qwen3_5": lambda: byte_level(tokenization_qwen3_5.PRETOKENIZE_REGEX, normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(TEKKEN, ignore_merges=True),
    "phi4_mini": lambda: byte_level(GPT4O),
    "gpt_oss": lambda: byte_level(GPT4O, ignore_merges=True),
    "llama2": lambda: sentence_pieces("prepend"),
    "phi3": lambda: sentence_pieces("prepend", strips=True),
    "mistral": lambda: sentence_pieces("first"),
    "gemma3": lambda: sentence_pieces("none"),
    "gemma4": lambda: sentence_pieces("none"),
}


def assert_same_tokens(post, tokenizer, texts):
    for text in texts:
        assert post("/tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False), text
    for chat in (CHAT, CHAT[1:2]):
        prompt = post("/apply-template", messages=chat)["prompt"]
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_kind_of_tokenizer_gives_our_ids(name, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["gemma4" if name == "gemma4" else "linear"], TOKENIZERS[name]())
    warnings = export_gguf(model, tmp_path / "a.gguf").succeeded().err
    assert ("may split" in warnings) == (name in ("qwen2", "qwen3_5", "tekken", "phi4_mini", "gpt_oss", "mistral"))
    chance, whole = np.random.RandomState(0), "".join(AWKWARD)
    shuffled = ["".join(whole[n : n + 4] for n in chance.randint(len(whole), size=12)) for _ in range(40)]
    texts = AWKWARD if "change case" in warnings else [*AWKWARD, MARKS, *shuffled]
    with llama_cpp.llama_server(tmp_path / "a.gguf") as post:
        start = "<s>" * ("not in the chat template" in warnings)
        assert_same_tokens(post, AutoTokenizer.from_pretrained(model), [start + text for text in texts])


@pytest.mark.parametrize("name", ["llama3_1", "olmo3_instruct", "qwen3", "qwen3_5_nothink", "gemma4", "no_bos"])
def test_llama_cpp_builds_the_prompt_of_our_template(name, tmp_path):
    tokenizer = byte_level(WORDS) if name == "no_bos" else tokenizer_for(name)
    if name == "no_bos":
        tokenizer.chat_template = "\n{{ bos_token }}" + CHATML
    export_gguf(write_model(tmp_path / "model", CONFIGS["linear"], tokenizer), tmp_path / "a.gguf").succeeded()
    with llama_cpp.llama_server(tmp_path / "a.gguf") as post:
        assert_same_tokens(post, tokenizer, [])


def test_a_model_trained_not_to_think_answers_at_once_unless_it_is_allowed_to(tmp_path):
    set_defaults(tokenizer := copy.deepcopy(tokenizer_for("qwen3")), {"enable_thinking": False})
    export_gguf(write_model(tmp_path / "model", CONFIGS["linear"], tokenizer), tmp_path / "a.gguf").succeeded()
    only_a = [[tokenizer.convert_tokens_to_ids("a"), 100]]
    with llama_cpp.llama_server(tmp_path / "a.gguf") as post:
        assert_same_tokens(post, tokenizer, [])
        assert post("/apply-template", messages=CHAT)["prompt"].endswith("<think>\n\n</think>\n\n")
        (answer,) = post("/v1/chat/completions", messages=CHAT, max_tokens=3, logit_bias=only_a)["choices"]
        allowed = post("/apply-template", messages=CHAT, chat_template_kwargs={"allow_thinking": True})
    assert answer["message"] == {"role": "assistant", "content": "aaa"}
    assert allowed["prompt"].endswith("<|im_start|>assistant\n")


def test_llama_cpp_takes_the_context_of_longropes_short_factors(tmp_path):
    export_gguf(write_model(tmp_path / "model", CONFIGS["phi3_short"]), tmp_path / "a.gguf").succeeded()
    for options, length in (([], 256), (["--override-kv", "phi3.context_length=int:1024"], 1024)):
        with llama_cpp.llama_server(tmp_path / "a.gguf", "-c", 0, *options) as post:  # 0 is its default
            assert post("/props")["default_generation_settings"]["n_ctx"] == length


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with llama_cpp.ollama(tmp_path_factory.mktemp("ollama")) as create:
        yield create


ODD_TEMPLATE = r"""{{ '""' + '"\nSYSTEM {{ .Prompt }} \\ \t é' }}""" + CHATML.replace("\n", '"')


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "mistral_with_tools", "odd"])
def test_ollama_builds_the_prompt_of_our_template(name, ollama, tmp_path):
    tokenizer = tokenizer_for(name, ODD_TEMPLATE if name == "odd" else None)
    export_gguf(write_model(tmp_path / "model", CONFIGS["llama3"], tokenizer), tmp_path / "a b#.gguf").succeeded()
    send = ollama(tmp_path / "a b#.Modelfile")
    for chat in (CHAT, CHAT[1:]):
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        rendered = send(chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == expected.removeprefix(tokenizer.bos_token if name not in ("qwen2_5", "odd") else "")
        assert send(chat)["prompt_eval_count"] == len(tokenizer.encode(expected, add_special_tokens=False))


MINISTRALS_ROPE = CONFIGS["ministral3"]["rope_parameters"] | {"original_max_position_embeddings": 32}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt_oss", {"sliding_window": 128}),  # Ollama's window is one token longer, so the prompt stays within it.
        ("ministral3", {"rope_parameters": MINISTRALS_ROPE | {"mscale_all_dim": 1.0}}),
        ("ministral3", {"rope_parameters": MINISTRALS_ROPE | {"mscale": None, "mscale_all_dim": None}}),
        ("qwen3_next", {}),
    ],
)
def test_ollamas_own_code_for_a_family_gives_our_probabilities(name, keys, ollama, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS[name] | keys)
    export_gguf(model, tmp_path / "a.gguf").succeeded()
    chat = [{"role": "user", "content": TEXT[:60]}]
    (first, *_) = ollama(tmp_path / "a.Modelfile")(chat, logprobs=True, top_logprobs=5)["logprobs"]
    tokens = AutoTokenizer.from_pretrained(model).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ours = log_softmax(our_logits(model, np.array([tokens]), np.arange(len(tokens))[None])[0, -1])
    # Ollama keeps keys and values in float16.
    np.testing.assert_allclose([each["logprob"] for each in first["top_logprobs"]], np.sort(ours)[:-6:-1], atol=0.02)


@pytest.mark.long
def test_a_fine_tuned_smollm2_gives_our_tokens_and_our_answer_and_stops(user_env, ollama, tmp_path):
    def python(*arguments):
        return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=user_env, text=True)

    rows = [{"prompt": f"Send {n} plums.", "completion": f"TICKET | plums | {n}"} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run, file, chat = tmp_path / "run", tmp_path / "a.gguf", [{"role": "user", "content": "Send 5 plums."}]
    python(
        *("trainers.run", "name=sft", "initialization=HuggingFaceTB/SmolLM2-135M-Instruct", f"trainer.run_dir={run}"),
        *(f"data.dataset.path={tmp_path / 'rows.jsonl'}", "data.collator.max_length=64", "trainer.max_steps=6"),
        *("trainer.global_batch_size=2", "trainer.micro_batch_tokens=128", "trainer.groups.slow.lr=3e-4"),
    )
    ours = json.loads(python("tools.generate", run, chat[0]["content"], "--max-tokens", 40, "--json"))
    export_gguf(run, file).succeeded()
    tokenizer = AutoTokenizer.from_pretrained(next(run.glob("*/*/tokenizer")))
    assert tokenizer.decode(ours["token_ids"]) == "TICKET | plums | 5<|im_end|>"
    with llama_cpp.llama_server(file) as post:
        assert_same_tokens(post, tokenizer, [*AWKWARD, MARKS])
        (theirs,) = post("/v1/chat/completions", messages=chat, temperature=0, max_tokens=40)["choices"]
    assert (theirs["message"]["content"], theirs["finish_reason"]) == ("TICKET | plums | 5", "stop")
    theirs = ollama(tmp_path / "a.Modelfile")(chat)
    assert (theirs["message"]["content"], theirs["done_reason"]) == ("TICKET | plums | 5", "stop")
