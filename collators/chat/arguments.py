"""A chat template's own arguments, such as `enable_thinking`: checking them, and making them its defaults."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes

from horizonlm_base.errors import UserError, first_line, suggest
from collators.chat import sandbox

KEY = "data.collator.template_arguments"

_GIVEN = {"messages", "raise_exception", "strftime_now"}
_DEFAULT = re.compile(
    r"^\{%- if (\w+) is not defined %\}\{% set \1 = .* %\}\{% endif %\}\{# as trained #\}\n", re.MULTILINE
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def check_arguments(
    tokenizer: Any, arguments: Mapping[str, Any], place: str, error: type[Exception] = UserError
) -> None:
    """Each must be one that the template reads. `place` is where they were given."""
    if not arguments:
        return
    if not (templates := tokenizer.chat_template):
        raise error(f"{place} has no effect, since no chat template is in use. Leave it out.")
    texts = [templates] if isinstance(templates, str) else templates.values()
    kind: Any = type(tokenizer)
    reserved = _reserved_names(kind)
    known = sorted(frozenset[str]().union(*map(_variables, texts)) - reserved)
    for name in arguments:
        if name in reserved:
            raise error(f"{place} has `{name}`, which is set from the row, the tokenizer or the run. Leave it out.")
        if name not in known:
            reads = f"It reads {', '.join(known)}." if known else "It takes no arguments."
            raise error(f"{place} has `{name}`, which the chat template never reads.{suggest(name, known)} {reads}")


def set_defaults(tokenizer: Any, arguments: Mapping[str, Any]) -> None:
    """Write them at the head of the template, so that whatever loads the saved tokenizer renders as training did."""
    check_arguments(tokenizer, arguments, KEY)
    if not arguments:
        return
    head = "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}{{# as trained #}}\n"
        for name, value in sorted(arguments.items())
    )

    def with_head(text: str) -> str:
        return head + _DEFAULT.sub(lambda earlier: "" if earlier[1] in arguments else earlier[0], text)

    templates = tokenizer.chat_template  # one, or several by name
    is_one = isinstance(templates, str)
    tokenizer.chat_template = with_head(templates) if is_one else {k: with_head(text) for k, text in templates.items()}


@functools.cache
def _reserved_names(kind: Any) -> frozenset[str]:
    """What transformers gives a template, or would take for an option of its own."""
    return frozenset(
        {*_GIVEN, *inspect.signature(kind.apply_chat_template).parameters, *kind.SPECIAL_TOKENS_ATTRIBUTES}
    )


@functools.cache
def _variables(template: str) -> frozenset[str]:
    return sandbox.analyse(_find_variables, template)


def _find_variables(template: str) -> frozenset[str]:
    """The names whose values the template takes from outside."""
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", template))
        undeclared = meta.find_undeclared_variables(tree)
    except jinja2.TemplateError as error:
        raise UserError(
            f"The chat template fails: {first_line(error)}. Set another data.collator.chat_template."
        ) from error
    # Jinja also lists a name that is only set under a condition. That is no argument if it is set before it is read.
    first_uses: dict[str, str] = {}
    _note_first_uses(tree, first_uses)
    return frozenset(name for name in undeclared if first_uses.get(name) == "load")


def _note_first_uses(node: nodes.Node, uses: dict[str, str]) -> None:
    if isinstance(node, nodes.Name) and node.ctx != "param":
        uses.setdefault(node.name, node.ctx)
    children = list(node.iter_child_nodes())
    for child in reversed(children) if isinstance(node, nodes.Assign) else children:  # a value precedes its target
        _note_first_uses(child, uses)
