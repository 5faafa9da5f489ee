"""Converting a tokenizer, its chat template and its stop tokens to the metadata keys of a GGUF file."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from horizonlm_base.errors import UserError
from models.gguf.families import Keys, Target
from models.gguf.splitting import SPACE, Json, TokenizerMatch

_STOPS_BY_NAME = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"}
_STOPS_BY_NAME |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
"""llama.cpp stops at these whatever the file says."""
_VARIABLE_FIXES = {
    "tools is (not )?none": "{% if tools is not defined %}{% set tools = none %}{% endif %}",
    "date_string": "{% set date_string = not_defined %}",
}
"""llama.cpp passes a template today's date and no `tools`. One that matches a pattern gets the line that undoes it."""


def adds_bos(tokenizer: Any, chat: str | None) -> bool:
    """Tell whether a server should add the BOS token to prompts. If so, it drops the one that the template writes."""
    return tokenizer.encode("")[:1] == [tokenizer.bos_token_id] and (not chat or chat.startswith(tokenizer.bos_token))


def thinking_off_prefix(is_false: bool) -> str:
    """Return the Jinja that keeps thinking off by default, by making `enable_thinking` false or else undefined.

    llama.cpp sets `enable_thinking` by itself, so only another name can tell that a user has asked for it.
    """
    value = "false" if is_false else "not_defined"
    return f"{{% if not allow_thinking %}}{{% set enable_thinking = {value} %}}{{% endif %}}"


def tokenizer_keys(
    tokenizer: Any, label: str, target: Target, rows: int, stops: Sequence[int], chat: str | None, prefix: str
) -> Keys:
    """Return the keys for an embedding of `rows`. `chat` is a rendered conversation; `prefix` leads each template."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"A {type(tokenizer).__name__} cannot be written as GGUF. Give {label} a tokenizer.json.")
    tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    by_id = {number: token for token, number in tokenizer.get_vocab().items()}
    # An added token may lack a row if text does not need it, as one for images does.
    optional = {token["id"] for token in tokenizer_json["added_tokens"] if token["content"] not in (chat or "")}
    if max(by_id.keys() - optional) >= rows:
        raise UserError(f"The tokenizer has {len(by_id):,} tokens, and {label} only {rows:,}. Check --tokenizer.")
    tokens = [by_id.get(number, f"[PAD{number}]") for number in range(rows)]
    starts_with_bos = chat.startswith(tokenizer.bos_token or "\0") if chat else adds_bos(tokenizer, chat)
    keys = TokenizerMatch(label, tokenizer_json, chat, starts_with_bos).keys(tokens, target.takes_merges)
    types = _token_types(tokenizer_json, target, tokenizer.unk_token)
    ids = {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= _stop_slots([each for each in (tokenizer.eos_token_id, *stops) if each in range(rows)], tokens, label)
    vocabulary = {
        "tokens": tokens,
        "token_type": [int(types.get(token, TokenType.UNUSED)) for token in tokens],
        "add_bos_token": adds_bos(tokenizer, chat),
        "add_eos_token": False,
    } | {f"{name}_token_id": number for name, number in ids.items() if number in range(rows)}
    return keys | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | _templates(tokenizer, prefix)


def _token_types(tokenizer_json: Json, target: Target, unknown: str | None) -> dict[str, TokenType]:
    model = tokenizer_json["model"]
    types = dict.fromkeys(model["vocab"], TokenType.NORMAL)
    for token in tokenizer_json["added_tokens"]:
        text = token["content"]
        if token["special"] and text not in target.shown_tokens:
            types[text] = TokenType.UNKNOWN if text == unknown and model["byte_fallback"] else TokenType.CONTROL
        elif text.strip(SPACE) or text not in types:  # A run of spaces stays a normal token, to print as spaces.
            types[text] = TokenType.USER_DEFINED
    if model["byte_fallback"]:
        types |= dict.fromkeys(filter(re.compile("<0x[0-9A-F]{2}>").fullmatch, types), TokenType.BYTE)
    return types


def _stop_slots(stops: list[int], tokens: list[str], label: str) -> dict[str, int]:
    """Assign the stop tokens to the three keys that GGUF has. The first is also the template's `eos_token`."""
    if not stops:
        raise UserError(f"{label} has no token to stop at. Name one as eos_token in its tokenizer_config.json.")
    first, *others = dict.fromkeys(stops)
    if len(others) > 2:
        others.sort(key=lambda number: tokens[number] in _STOPS_BY_NAME)
    if lost := [tokens[number] for number in others[2:] if tokens[number] not in _STOPS_BY_NAME]:
        raise UserError(
            f"A GGUF file has no room for the stop tokens {', '.join(lost)} of {label}, so answers could run on. "
            "Export it with --out, leave three under eos_token_id in that folder's two configs, and export the folder."
        )
    return dict(zip(("eos", "eot", "eom"), [first, *others], strict=False))


def _templates(tokenizer: Any, prefix: str) -> Keys:
    # For a token that the file does not name, llama.cpp would hand the template an arbitrary one.
    unset = {name: f"{{% set {name} = '' %}}" for name in ("bos_token", "eos_token") if not getattr(tokenizer, name)}

    def as_in_transformers(text: str) -> str:
        lines = [line for pattern, line in (_VARIABLE_FIXES | unset).items() if re.search(pattern, text)]
        head = prefix + "".join(lines)
        return head + "\n" * bool(head) + text  # Jinja drops the first line break after a tag.

    templates = tokenizer.chat_template or {}
    by_name = {"default": templates} if isinstance(templates, str) else templates
    return {
        "tokenizer.chat_template" + f".{name}" * (name != "default"): as_in_transformers(text)
        for name, text in by_name.items()
    }
