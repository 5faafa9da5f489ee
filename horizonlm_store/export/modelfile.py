"""The Modelfile with which Ollama serves a GGUF file. Ollama needs the chat template translated from Jinja to Go."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import UserError
from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from collators.sources.base import BadRow

_OLLAMA_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "repetition_penalty": "repeat_penalty",
}
_PLACEHOLDER = re.compile(r"MESSAGE\dTEXT")
# The gaps are the opening, and the text after an answer, before a question, before an answer and at the end.
_GO_TEMPLATE = """%s
{{- $last := "" }}{{ range $n, $_ := .Messages }}
{{- if eq .Role "user" }}{{ if $last }}%s{{ end }}%s{{ .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}%s{{ .Content }}{{ $last = .Role }}
{{- end }}{{ end }}
{{- if eq $last "user" }}%s{{ end }}"""
_SYSTEM_FIRST = "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
_SYSTEM_LAST = "{{ if and $.System (eq (len (slice $.Messages $n)) 1) }}{{ $.System }}%s{{ end }}"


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
    turns = _go_template(template, bos) if template else "{{ .Prompt }}"
    lines = [from_line(name), f'TEMPLATE """{turns}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if is_quotable(stop)]
    for name_in_config, parameter in _OLLAMA_NAMES.items():
        if type(value := settings.get(name_in_config)) in (int, float):
            lines.append(f"PARAMETER {parameter} {value}")
    lines += [f"PARAMETER num_ctx {context}"] * bool(context)
    return "\n".join(lines) + "\n"


def from_line(name: str) -> str:
    return f'FROM "./{name}"'


def is_quotable(text: str) -> bool:
    """Tell whether `text` is safe in quotes. A Modelfile has no escapes, so other text could start a command."""
    return text.isprintable() and '"' not in text


def probe_chat(template: ChatTemplate, questions: int = 3, has_system: bool = False, **arguments: Any) -> str:
    """Render a prompt whose messages are numbered placeholders, to see what the template writes around them."""
    roles = ["system"] * has_system + (["user", "assistant"] * questions)[:-1]
    messages = [{"role": role, "content": f"MESSAGE{n}TEXT"} for n, role in enumerate(roles)]
    return template.text(Conversation(messages, arguments=arguments), prompt=True)


def _go_template(template: ChatTemplate, bos: str) -> str:
    """Build a Go template from the text between the placeholders, and check it against chats of three lengths."""

    def chats(has_system: bool) -> list[str]:
        try:
            return [probe_chat(template, questions, has_system).removeprefix(bos) for questions in (1, 2, 3)]
        except BadRow:
            return []

    plain, with_system = chats(False), chats(True)
    if not plain or len(separators := _PLACEHOLDER.split(plain[1])) != 4:
        raise _untranslatable("write all turns alike")
    start, to_answer, to_question, end = separators

    def expected(opening: str, before_last: str, first: int) -> list[str]:
        """Return the three chats as the Go template would write them, with the first question numbered `first`."""
        marks = [f"MESSAGE{first + n}TEXT" for n in range(5)]
        turns = [marks[n] + to_answer + marks[n + 1] + to_question for n in (0, 2)]
        return [opening + "".join(turns[:n]) + before_last + marks[2 * n] + end for n in range(3)]

    if plain != expected(start, "", 0):
        raise _untranslatable("write all turns alike")
    # If the template refuses a system message, there is no trained form to keep, and it leads the first question.
    before, after, *_ = _PLACEHOLDER.split(with_system[0]) if with_system else (start, "\n\n")
    if not with_system or with_system == expected(f"{before}MESSAGE0TEXT{after}", "", 1):
        opening, before_question = _SYSTEM_FIRST % tuple(map(_go_string, (before, after, start))), ""
    elif with_system == expected(start, f"MESSAGE0TEXT{after}", 1):
        opening, before_question = _go_string(start), _SYSTEM_LAST % _go_string(after)
    elif with_system == expected(start, "", 1):
        opening, before_question = _go_string(start), ""
    else:
        raise _untranslatable("keep a system message at the start or before the last question")
    return _GO_TEMPLATE % (opening, _go_string(to_question), before_question, _go_string(to_answer), _go_string(end))


def _untranslatable(requirement: str) -> UserError:
    return UserError(
        f"The chat template does not {requirement}, so no Modelfile can give Ollama the prompts of training. Pass "
        "--no-modelfile for the GGUF file alone, which llama.cpp serves with that template."
    )


def _go_string(text: str) -> str:
    """Quote text as a Go string, so that no brace, quote or line break in it is read as a command."""
    plain = (
        each if is_quotable(each) and each != "\\" else "\\n" if each == "\n" else f"\\U{ord(each):08x}"
        for each in text
    )
    return '{{ "' + "".join(plain) + '" }}'
