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
    "gptoss": [
        *("<|startoftext|>", "<|return|>", "<|endoftext|>", "<|constrain|>", "<|channel|>"),
        *("<|start|>", "<|end|>", "<|message|>", "<|call|>"),
    ],
    "granite": ["<fim_pad>", "<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"],
    "ministral": [
        *("<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[THINK]", "[/THINK]"),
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
# Nor does it ship these two. Ministral 3 Reasoning reads no field of reasoning, and Granite 3 writes no call.
_IN_THEIR_STYLE = {
    "mistral_with_tools": _MISTRAL_WITH_TOOLS,
    "ministral3": (
        "{{ bos_token }}[SYSTEM_PROMPT]{{ messages[0].content if messages[0].role == 'system' else "
        "'Draft in [THINK]this[/THINK].' }}[/SYSTEM_PROMPT]"
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    "granite3": (
        "{% if tools %}<|start_of_role|>system<|end_of_role|>List your calls after <|tool_call|>.<|end_of_text|>\n"
        "<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson(indent=4) }}<|end_of_text|>\n{% endif %}"
        "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
}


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
    template = template or _IN_THEIR_STYLE.get(name) or published(name)
    if name.startswith("qwen3_"):  # as in Qwen's own, these are tokens and not special ones
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
