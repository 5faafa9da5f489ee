"""The Modelfile with which Ollama serves a GGUF file: its template in Go, its parser of replies and its settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import UserError, log
from collators.chat.template import ChatTemplate
from horizonlm_store.export.chat_layout import Gap, Layout, Prober, Untranslatable
from horizonlm_store.export.go_template import go_template, is_quotable, refusing_tools

_OLLAMA_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "repetition_penalty": "repeat_penalty",
}
_BEFORE_JSON_CALL = re.compile(r"""(<[\w|]+>|\[\w+\])?\s*\[?(\{"name": ")?$""")
# Ollama reads the tags that mark calls and reasoning in a reply from the template's syntax, so these are never run.
_CALL_TAG = "\n{{- if false }}{{ if .ToolCalls }}%s{{ end }}{{ end }}"
_THINKING_TAGS = "\n{{- if false }}{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"


def modelfile(
    name: str,
    template: ChatTemplate | None,
    bos: str,
    stops: Sequence[str],
    generation: Mapping[str, Any],
    context: int | None,
) -> str:
    """Return the Modelfile for the GGUF file `name`. Ollama adds `bos` to prompts, so the template leaves it out."""
    settings = {"repetition_penalty": 1.0, **generation}  # Ollama would apply a penalty by default.
    turns, parser = _template_and_parser(template, bos) if template else ("{{ .Prompt }}", "")
    lines = [from_line(name), f'TEMPLATE """{turns}"""', *[f"PARSER {parser}"] * bool(parser)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if is_quotable(stop)]
    for name_in_config, parameter in _OLLAMA_NAMES.items():
        if type(value := settings.get(name_in_config)) in (int, float):
            lines.append(f"PARAMETER {parameter} {value}")
    lines += [f"PARAMETER num_ctx {context}"] * bool(context)
    return "\n".join(lines) + "\n"


def from_line(name: str) -> str:
    return f'FROM "./{name}"'


def _template_and_parser(template: ChatTemplate, bos: str) -> tuple[str, str]:
    prober = Prober(template, bos)
    try:
        plain = prober.without_tools()
    except Untranslatable as cause:
        raise UserError(
            f"The chat template {cause}, so no Modelfile can give Ollama the prompts of training. Pass "
            "--no-modelfile for the GGUF file alone, which llama.cpp serves with that template."
        ) from None
    # Ollama's parser of channels claims to take tools, whatever the template does with them.
    without_tools = (refusing_tools(go_template(plain)), "harmony") if template.is_harmony else (go_template(plain), "")
    if not prober.takes_tools:
        return without_tools
    try:
        tags, parser = _reading_of_replies(layout := prober.with_tools())
    except Untranslatable as cause:
        log.warning(
            f"The Modelfile has no tools, since the chat template {cause}. Ollama 0.24 will refuse a request with "
            "tools. llama.cpp serves one with that template."
        )
        return without_tools
    log.info(
        "The Modelfile has tools. Ollama drops the keys of a schema that it does not know, such as default, and puts "
        "required parameters before the others, which it sorts. Tools in that form get the prompt of training."
    )
    return go_template(layout) + tags, parser


def _reading_of_replies(layout: Layout) -> tuple[str, str]:
    """Return the template's declarations of tags, or else the name of Ollama's parser for this form of calls."""

    def gap(slot: str, last_slot: str) -> str:
        return layout.gaps.get(Gap(slot, last_slot, True, True, False), "")

    before_name, before_key = gap("name", "user"), gap("key", "name") or gap("key", "id")
    if before_name.endswith("<tool_call>\n<function=") and before_key == ">\n<parameter=":
        return "", "qwen3.5" if layout.request.rstrip().endswith("<think>") else "qwen3-coder"
    if before_name.endswith("<function_calls>") and before_key == "(":
        return "", "olmo3"
    tag, as_object = next(_BEFORE_JSON_CALL.finditer(before_name)).groups("")
    tag *= tag not in layout.request  # Llama's calls have none, and this is the end of its header.
    if layout.values != "json" or not before_key.endswith('{"') or not (tag or as_object):
        raise Untranslatable("writes calls in a form that Ollama cannot read back from a reply")
    thinks = gap("thought", "user").rstrip().endswith("<think>") and "</think>" not in layout.request
    return _CALL_TAG % tag * bool(tag) + _THINKING_TAGS * thinks, ""
