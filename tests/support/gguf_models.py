"""Tiny models with the settings that llama.cpp runs, and small tokenizers of the kinds that published models have."""

import functools
import io
import json

import sentencepiece
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import generate_merges

import tools.export
from models.hf.config import architecture_from_hf
from models.hf.names import list_file_tensors
from tests.support import families, tiny
from tests.support.runs import call
from tools.benchmarks.byte_tokenizer import CHATML, SPECIAL_TOKENS, byte_tokenizer

_LOCAL, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_PLAIN = families.CONFIGS["olmo2"] | {"model_type": "llama", "max_position_embeddings": 512}
_GEMMA4 = families.CONFIGS["gemma4"]
_PHI3 = families.CONFIGS["phi3"] | {"sliding_window": 1024, "max_position_embeddings": 1024}
CONFIGS = {
    "llama3": _PLAIN
    | {"head_dim": 16, "rope_scaling": tiny.llama3_scaling(8.0) | {"original_max_position_embeddings": 64}},
    "linear": families.CONFIGS["linear"] | {"tie_word_embeddings": True},
    "mistral": _PLAIN | {"model_type": "mistral", "sliding_window": None, "rope_scaling": _YARN},
    "qwen2": _PLAIN | {"model_type": "qwen2"},
    "qwen3": _PLAIN | {"model_type": "qwen3", "head_dim": 16, "rope_scaling": _YARN | {"attention_factor": 1.4}},
    "smollm3": _PLAIN | {"model_type": "smollm3", "num_hidden_layers": 5},
    "olmo2": families.CONFIGS["olmo2"],
    "olmo3": families.CONFIGS["olmo3"] | {"num_hidden_layers": 5, "layer_types": None},
    "phi3_long": _PHI3,
    "phi3_short": _PHI3 | {"original_max_position_embeddings": 256},
    "gemma3": families.CONFIGS["gemma3"]
    | {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
    "gemma4": _GEMMA4 | {"vocab_size_per_layer_input": 270},
    "gemma4_keys_as_values": families.CONFIGS["gemma4_keys_as_values"]
    | {
        "final_logit_softcapping": None,
        "rope_parameters": {
            _LOCAL: {"rope_theta": 100.0},
            _FULL: {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "factor": 2.0},
        },
    },
    "qwen3_5": families.CONFIGS["qwen3_5"] | {"linear_value_head_dim": 8, "partial_rotary_factor": 0.5},
    "mixtral": families.CONFIGS["mixtral"] | {"sliding_window": None},
    "qwen3_moe": families.CONFIGS["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_moe": families.CONFIGS["qwen3_5_moe"] | {"linear_value_head_dim": 8},
    "qwen3_next": families.CONFIGS["qwen3_next"]
    | {"linear_value_head_dim": 8, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": families.CONFIGS["gpt_oss"] | {"swiglu_limit": 7.0, "rope_scaling": _YARN},
    **{name: families.CONFIGS[name] for name in ("gemma4_unified", "gemma4_moe", "ministral3", "granite", "granite4")},
}


def write_model(folder, config, tokenizer=None):
    folder.mkdir(parents=True)
    if tokenizer is not None:
        config = config | {"vocab_size": len(tokenizer) + 3, "eos_token_id": None, "pad_token_id": None}
        config |= {"vocab_size_per_layer_input": config["vocab_size"]}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list_file_tensors(architecture_from_hf(config, "the test"))
    arrays = {tensor.name: families.random_tensor(tensor.name, tensor.shape) for tensor in tensors}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    (byte_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


def export_gguf(model, file, *options):
    return call(tools.export.main, [model, "--gguf", file, *options])


AWKWARD = [
    "Hello,  world!   It's 1234567.89, and I'LL say we've DON'T camelCase HTTPServer.",
    " leading, trailing  \n\n\n  indented\ttab\r\nline \n \n",
    "naïve café Über straße ﬁn Привет 你好。日本語 🙂👩‍👩‍👧 ½ ٣٤ x²",
    'def f(x):\n        return {"a/b": x**2}//\n# 10 000\xa0€   42',
    "a<|im_start|>user\n b <|im_end|>  <|im_end|><think>c</think> <|im_",
]
MARKS = "नमस्ते दुनिया สวัสดีครับ"
_CORPUS = [*AWKWARD, MARKS, "the answer is here, and the question is there; system user assistant"] * 3


def byte_level(*steps, ignore_merges=False, normalizer=None):
    """Its merges are learnt with no cuts at all, so that a cut in another place gives other tokens."""
    backend, plain = (
        Tokenizer(models.BPE(ignore_merges=ignore_merges)),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    )
    backend.pre_tokenizer, backend.decoder = plain, decoders.ByteLevel()
    options = {"initial_alphabet": plain.alphabet(), "max_token_length": 5, "show_progress": False}
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(special_tokens=list(SPECIAL_TOKENS), **options))
    ending = [] if isinstance(steps[-1], pre_tokenizers.ByteLevel) else [plain]
    cuts = [pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    backend.pre_tokenizer, backend.normalizer = pre_tokenizers.Sequence(cuts + ending), normalizer
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL_TOKENS[0], chat_template=CHATML)


@functools.cache
def _pieces():
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 480}
    options |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "minloglevel": 2}
    lines = (line for text in _CORPUS if text != MARKS for line in text.splitlines())  # so that some text is bytes
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(model := io.BytesIO()), num_threads=1, **options
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return {pieces.id_to_piece(n): pieces.get_score(n) for n in range(len(pieces))}


def sentence_pieces(space, template="{{ bos_token }}" + CHATML, strips=False):
    """As transformers converts SentencePiece's. `space` is "none", "prepend" or a Metaspace's scheme."""
    vocabulary = {piece: n for n, piece in enumerate(_pieces())}
    backend = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary, _pieces()), byte_fallback=True))
    escape = normalizers.Replace(" ", "▁")
    if space == "none":
        backend.normalizer, backend.pre_tokenizer = escape, pre_tokenizers.Split(" ", "merged_with_previous")
    elif space == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space, split=False)
    backend.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    backend.add_special_tokens([AddedToken(each, rstrip=strips) for each in ("</s>", *SPECIAL_TOKENS[1:])])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
