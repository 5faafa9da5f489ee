"""The Modelfile with which Ollama serves a GGUF file. Ollama takes a template in Go's language, not in Jinja."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from horizonlm_base.errors import UserError
from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from collators.sources.base import BadRow

_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}
_MARK = re.compile(r"MESSAGE\dTEXT")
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
    """`bos` is what Ollama puts before a prompt by itself."""
    settings = {"repetition_penalty": 1.0, **generation}  # Ollama has a penalty by default
    turns = _go_template(template, bos) if template else "{{ .Prompt }}"
    lines = [first_command(name), f'TEMPLATE """{turns}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if is_quotable(stop)]
    lines += [
        f"PARAMETER {theirs} {settings[ours]}" for ours, theirs in _SAMPLING.items() if _is_number(settings.get(ours))
    ]
    lines += [f"PARAMETER num_ctx {context}"] * bool(context)
    return "\n".join(lines) + "\n"


def first_command(name: str) -> str:
    return f'FROM "./{name}"'


def is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, so other text could end its value and start a command."""
    return text.isprintable() and '"' not in text


def sample_chat(template: ChatTemplate, questions: int = 3, has_system: bool = False, **arguments: Any) -> str:
    """A prompt in which each message is a numbered mark."""
    roles = ["system"] * has_system + (["user", "assistant"] * questions)[:-1]
    messages = [{"role": role, "content": f"MESSAGE{n}TEXT"} for n, role in enumerate(roles)]
    return template.text(Conversation(messages, arguments=arguments), prompt=True)


def _go_template(template: ChatTemplate, bos: str) -> str:
    """It is put together from what the chat template writes between the messages."""

    def chats(has_system: bool) -> list[str]:
        try:
            return [sample_chat(template, questions, has_system).removeprefix(bos) for questions in (1, 2, 3)]
        except BadRow:
            return []

    plain, with_system = chats(False), chats(True)
    if not plain or len(frame := _MARK.split(plain[1])) != 4:
        raise _no_template("write all turns alike")
    start, to_answer, to_question, end = frame

    def built(opening: str, before_last: str, first: int) -> list[str]:
        """What the Go template would write, where the first question has the number `first`."""
        marks = [f"MESSAGE{first + n}TEXT" for n in range(5)]
        turns = [marks[n] + to_answer + marks[n + 1] + to_question for n in (0, 2)]
        return [opening + "".join(turns[:n]) + before_last + marks[2 * n] + end for n in range(3)]

    if plain != built(start, "", 0):
        raise _no_template("write all turns alike")
    # If the template refuses a system message, there is no trained form to keep, and it leads the first question.
    before, after, *_ = _MARK.split(with_system[0]) if with_system else (start, "\n\n")
    if not with_system or with_system == built(f"{before}MESSAGE0TEXT{after}", "", 1):
        opening, before_question = _SYSTEM_FIRST % tuple(map(_literal, (before, after, start))), ""
    elif with_system == built(start, f"MESSAGE0TEXT{after}", 1):
        opening, before_question = _literal(start), _SYSTEM_LAST % _literal(after)
    elif with_system == built(start, "", 1):
        opening, before_question = _literal(start), ""
    else:
        raise _no_template("keep a system message at the start or before the last question")
    return _GO_TEMPLATE % (opening, _literal(to_question), before_question, _literal(to_answer), _literal(end))


def _no_template(failing: str) -> UserError:
    return UserError(
        f"The chat template does not {failing}, so no Modelfile can give Ollama the prompts of training. Pass "
        "--no-modelfile for the GGUF file alone, which llama.cpp serves with that template."
    )


def _literal(text: str) -> str:
    """As a string of Go's, so that no brace, quote or line break in it is read as a command."""
    plain = (
        each if is_quotable(each) and each != "\\" else "\\n" if each == "\n" else f"\\U{ord(each):08x}"
        for each in text
    )
    return '{{ "' + "".join(plain) + '" }}'


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
