"""Published chat templates, read from TRL's package, on a small tokenizer whose tokens span several characters."""

import functools
import importlib.util
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

R1_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
_SPECIAL = {
    "deepseek": [R1_END.replace("end", "begin"), R1_END],
    "llama": ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>"],
    "mistral": ["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
    "gemma3": ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
    "gemma4": [
        *(
            "<bos>",
            "<eos>",
            "<|turn>",
            "<turn|>",
            "<|think|>",
            "<|channel>",
            "<channel|>",
            '<|"|>',
            "<|tool>",
            "<tool|>",
        ),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "olmo": ["<|pad|>", "<|endoftext|>", "<|im_end|>", "<|im_start|>"],
    ("phi3", "phi4_mini"): ["<s>", "<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "phi4": ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "<|im_sep|>"],
    "": ["<|endoftext|>", "<|im_end|>", "<|im_start|>"],
}
_CORPUS = ["system user assistant\n\nthe answer is here.\n\n\nthink of a question, name the parameters"] * 10

# TRL ships Mistral's earlier templates only. This one does what that of v0.3 adds: the tools stand before the last
# question, the system prompt is kept only if that question ends the chat, and a call's id must have nine characters.
_MISTRAL_WITH_TOOLS = (
    "{{ bos_token }}{% set questions = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m is sameas questions[-1] %}[TOOLS]{{ tools | tojson }}{% endif %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS]{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %} {{ call.function.name }}:{{ call.id }}"
    "{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "[TOOL_RESULTS]{{ m.tool_call_id }}={{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def published(name):
    trl = importlib.util.find_spec("trl")  # found and not imported: it would need PyTorch
    if trl is None:
        pytest.fail("These tests read TRL's templates: pip install --no-deps trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer_for(name, template=None):
    """`template` is the text of one that TRL lacks."""
    special = next(tokens for family, tokens in _SPECIAL.items() if name.startswith(family))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    )
    # As Llama's does, it adds a start token of its own when asked to.
    backend.post_processor = processors.TemplateProcessing(single=f"{special[0]} $A", special_tokens=[(special[0], 0)])
    names = {"bos_token": special[0], "eos_token": special[1], "pad_token": special[1]}
    template = template or (_MISTRAL_WITH_TOOLS if name == "mistral_with_tools" else published(name))
    if name.startswith("qwen3_"):  # as in Qwen's own, these are tokens and not special ones
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
