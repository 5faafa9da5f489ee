"""Reading the tool calls in a sampled turn, with transformers' response parser.

Few tokenizers say how their model writes a call, so the formats are listed here. A template gets the one that reads
its own rendering of a call back. That also holds for a template that is borrowed, or written by hand.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from collators.chat.messages import Message

_CALL = {"type": "function", "function": "{content}"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_THOUGHT = {"open": ["<think>", "[THINK]", "<|channel>thought\n"], "close": ["</think>", "[/THINK]", "<channel|>"]}
_GEMMA_QUOTE = '<|"|>'
QWEN: dict[str, Any] = {"open": "<tool_call>", "close": "</tool_call>", "transform": _CALL}
FORMATS: dict[str, dict[str, Any]] = {
    "Qwen2.5": QWEN,
    "Qwen3.5": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        # Only the template's own line breaks are removed, since a value such as code may be indented.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED_CALL,
    },
    "Llama 3": {
        "open_pattern": (
            r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":'
        ),
        "close_pattern": r"\}\s*<\|eot_id\|>",
        "transform": _NAMED_CALL,
    },
    "Gemma 4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
        "transform": _NAMED_CALL,
    },
    "OLMo 3": {"open": "<function_calls>", "close": "</function_calls>", "content": "text"},
    "Mistral v0.3": {"open": "[TOOL_CALLS]", "close": "</s>"},
    "Mistral 3": {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        "close_pattern": r"</s>|(?=\[TOOL_CALLS\])",
        "transform": _NAMED_CALL,
    },
}
"""Each is the field `tool_calls` of one of transformers' response templates."""
DESCRIBED_FORMATS = (QWEN, {"open": "<|tool_call|>", "close": "<|end_of_text|>"})
"""The templates of SmolLM3 and Granite 3 write no call, and only describe one of these in the prompt."""


def response_template(stop_tokens: Sequence[str], call_format: dict[str, Any] | None = None) -> dict[str, Any]:
    calls = {"tool_calls": {"repeats": True, "content": "json", **call_format}} if call_format else {}
    content = {"close": list(stop_tokens), "repeats": True, "join": "", "content_args": {"strip": False}}
    return _with_fields({"reasoning_content": _THOUGHT, "content": content, **calls})


class TurnReader(NamedTuple):
    tokenizer: Any
    response_template: dict[str, Any]
    end_id: int

    def __call__(self, tokens: Sequence[int], opening: str, tools: Sequence[dict[str, Any]]) -> Message | None:
        """Parse a turn that ends with a stop token, or return `None` if it has a call that is malformed or unfinished.

        The template has begun the turn with `opening`. Since ids are parsed, a mark that is only spelt out is text.
        """
        try:
            settings = {"prefix": opening, "tools": list(tools), "token_ids": True}
            parser = self.tokenizer.get_response_parser(self.response_template, **settings)
            parser.feed([*tokens, self.end_id])  # The parser holds a closing pattern back until something follows it.
            message, at_the_end = parser.finalize()
            calls = _as_calls(message.pop("tool_calls", []))
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        if any(event["field"] == "tool_calls" for event in at_the_end):
            return None
        ends = self.tokenizer.decode([self.end_id]) * 2  # A thought that is never closed has them both.
        texts = {name: text.removesuffix(ends).strip() for name, text in message.items() if isinstance(text, str)}
        return {"role": "assistant", "content": ""} | texts | ({"tool_calls": calls} if calls else {})


def typed_call(name: str, arguments: Any, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Make a call whose arguments have the types of the tool's schema, as the parser does in the formats above."""
    from transformers.utils.chat_parsing import parse_response

    text, fields = json.dumps({"name": name, "arguments": arguments}), {"call": {"content": "json", "transform": _CALL}}
    return _as_calls(parse_response(text, _with_fields(fields), prefix="", tools=list(tools))["call"])[0]


def _as_calls(parsed: Any) -> list[dict[str, Any]]:
    """Bring what a format gives into the form that chat templates take."""
    if isinstance(parsed, str):  # OLMo writes a Python call on each line, and the parser takes a list of them.
        from transformers.utils.chat_parsing import parse_response

        listed = f"[{','.join(filter(str.strip, parsed.splitlines()))}]"
        parsed = parse_response(listed, _with_fields({"calls": {"content": "python-call-list"}}), prefix="")
        return _as_calls(parsed["calls"])
    if isinstance(parsed, list):
        return [call for each in parsed for call in _as_calls(each)]
    function = parsed["function"] if "function" in parsed else parsed  # noqa: SIM401 (it may be no mapping)
    name, arguments = function["name"], function.get("arguments", {})
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("a call needs a name and an object of arguments")
    identity = {"id": parsed["id"]} if isinstance(parsed.get("id"), str) else {}
    return [identity | {"type": "function", "function": {"name": name, "arguments": arguments}}]


def _with_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {"start_anchor": "\0", "fields": fields}  # The prefix is never more than the turn's own opening.
