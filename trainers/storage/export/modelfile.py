"""The Modelfile with which Ollama serves a GGUF file. Ollama takes a template in Go's language, not in Jinja."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import log
from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from collators.sources.base import BadRow

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}
_MARK = re.compile(r"MESSAGE\dTEXT")
_GO_TEMPLATE = """{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}
{{- $last := "" }}{{ range .Messages }}
{{- if eq .Role "user" }}{{ if $last }}%s{{ end }}{{ .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}%s{{ .Content }}{{ $last = .Role }}
{{- end }}{{ end }}
{{- if eq $last "user" }}%s{{ end }}"""


def modelfile(
    name: str,
    template: ChatTemplate | None,
    bos: str,
    stops: Sequence[str],
    generation: Mapping[str, Any],
    context: int | None,
) -> str:
    """`bos` is what Ollama puts before a prompt by itself."""
    settings = {"repetition_penalty": 1.0, **generation}  # Ollama has a penalty by default
    lines = [f'FROM "./{name}"']
    if turns := _go_template(template, bos) if template else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{turns}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if is_quotable(stop)]
    lines += [
        f"PARAMETER {theirs} {settings[ours]}" for ours, theirs in _SAMPLING.items() if _is_number(settings.get(ours))
    ]
    lines += [f"PARAMETER num_ctx {context}"] * bool(context)
    return "\n".join(lines) + "\n"


def is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, so other text could end its value and start a command."""
    return text.isprintable() and '"' not in text


def sample_chat(template: ChatTemplate, questions: int = 3, has_system: bool = False, **arguments: Any) -> str:
    """A prompt in which each message is a numbered mark."""
    roles = ["system"] * has_system + (["user", "assistant"] * questions)[:-1]
    messages = [{"role": role, "content": f"MESSAGE{n}TEXT"} for n, role in enumerate(roles)]
    return template.text(Conversation(messages, arguments=arguments), prompt=True)


def _go_template(template: ChatTemplate, bos: str) -> str | None:
    """It is put together from what the chat template writes between the messages."""
    frames = [_frame(template, questions, False, bos) for questions in (1, 2, 3)]
    if frames[1]:
        start, to_answer, to_question, end = frames[1]
    if not frames[1] or frames != [[start, *[to_answer, to_question] * n, end] for n in range(3)]:
        log.warning("The chat template does not write all turns alike, so the Modelfile has none. Add a TEMPLATE.")
        return None
    opening = _frame(template, 1, True, bos)[:2]
    if not opening or _frame(template, 2, True, bos) != [*opening, to_answer, to_question, end]:
        log.warning(
            "The chat template has no fixed place for a system message. Ollama puts it before the first question."
        )
        opening = [start, "\n\n"]
    return _GO_TEMPLATE % tuple(map(_literal, [*opening, start, to_question, to_answer, end]))


def _frame(template: ChatTemplate, questions: int, has_system: bool, bos: str) -> list[str]:
    """The texts around the messages; none if the template refuses, drops or moves one."""
    try:
        text = sample_chat(template, questions, has_system).removeprefix(bos)
    except BadRow:
        return []
    is_whole = _MARK.findall(text) == [f"MESSAGE{n}TEXT" for n in range(2 * questions - 1 + has_system)]
    return _MARK.split(text) if is_whole else []


def _literal(text: str) -> str:
    """As a string of Go's, so that no brace, quote or line break in it is read as a command."""
    plain = (
        each if is_quotable(each) and each != "\\" else "\\n" if each == "\n" else f"\\U{ord(each):08x}"
        for each in text
    )
    return '{{ "' + "".join(plain) + '" }}'


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
