"""Running a chat template in the sandbox, and handling its own arguments, such as `enable_thinking`.

A template is a Jinja program that comes with a model from anyone, so its time, memory and output are limited.
"""

import functools
import inspect
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jinja2
from jinja2 import meta, nodes

from horizonlm_base.errors import UserError, first_line, suggest
from horizonlm_base.limits import limit_errors
from horizonlm_base.sandbox import LimitExceeded, Sandbox, restart_timer

T = TypeVar("T")
_SECONDS, _MESSAGES_A_SECOND = 1, 50
"""The time limit grows with the messages, since Gemma 4's template is quadratic and takes 3 s for 1,000."""
_BASE_CHARACTERS, _GROWTH = 1_000_000, 8
_ADVICE = "Set another data.collator.chat_template, or correct the model's."
_SANDBOX = Sandbox(__name__, "transformers.tokenization_utils_base")

ARGUMENTS_KEY = "data.collator.template_arguments"
_PROVIDED_NAMES = {"messages", "raise_exception", "strftime_now"}
_DEFAULT = re.compile(
    r"^\{%- if (\w+) is not defined %\}\{% set \1 = .* %\}\{% endif %\}\{# as trained #\}\n", re.MULTILINE
)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


class Renderer(NamedTuple):
    """Calls transformers' `apply_chat_template`. It has no limits itself, so call it only from within `run`."""

    template: str
    arguments: Mapping[str, Any]
    """The template's variables, including the tokenizer's special tokens."""

    def __call__(self, messages: Sequence[Any], prompt: bool, **changes: Any) -> str:
        restart_timer()
        return _render(self.template, messages, {**self.arguments, "add_generation_prompt": prompt, **changes})


def run(origin: str, messages: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in the sandbox, with a time limit for each rendering that depends on the number of `messages`.

    A template that fails raises a `ValueError`. One that passes a limit raises a `UserError`, so that it is not tried
    again on every row.
    """
    try:
        with limit_errors(f"The chat template of {origin}", _ADVICE):
            return _SANDBOX.call(_SECONDS + messages / _MESSAGES_A_SECOND, function, *arguments)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"it takes only plain data ({first_line(error)})") from error


def _render(template: str, messages: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    try:
        text = _bare_tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # a template can raise any exception, with a message of any length
        raise ValueError(first_line(error)) from None
    if len(text) > _BASE_CHARACTERS and len(text) > _BASE_CHARACTERS + _GROWTH * len(repr((messages, arguments))):
        raise LimitExceeded(
            f"writes more than the limit of {_BASE_CHARACTERS:,} characters and {_GROWTH} times its input"
        )
    return text


@functools.cache
def _bare_tokenizer() -> Any:
    """Return a tokenizer without a vocabulary, which is enough for rendering."""
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase()


def check_arguments(
    tokenizer: Any, arguments: Mapping[str, Any], place: str, error: type[Exception] = UserError
) -> None:
    """Refuse an argument that the template never reads, or that is reserved. `place` says where it was given."""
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
    """Write arguments into the template as its defaults, so that the saved tokenizer renders as training did."""
    check_arguments(tokenizer, arguments, ARGUMENTS_KEY)
    if not arguments:
        return
    head = "".join(
        f"{{%- if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}{{# as trained #}}\n"
        for name, value in sorted(arguments.items())
    )

    def with_head(text: str) -> str:
        return head + _DEFAULT.sub(lambda earlier: "" if earlier[1] in arguments else earlier[0], text)

    templates = tokenizer.chat_template  # a tokenizer has one template, or several by name
    is_one = isinstance(templates, str)
    tokenizer.chat_template = with_head(templates) if is_one else {k: with_head(text) for k, text in templates.items()}


@functools.cache
def _reserved_names(kind: Any) -> frozenset[str]:
    """Return the names that transformers gives a template itself, or would take for its own options."""
    return frozenset(
        {*_PROVIDED_NAMES, *inspect.signature(kind.apply_chat_template).parameters, *kind.SPECIAL_TOKENS_ATTRIBUTES}
    )


@functools.cache
def _variables(template: str) -> frozenset[str]:
    with limit_errors("The chat template", _ADVICE):  # compiling a template evaluates its constant expressions
        return _SANDBOX.call(_SECONDS, _find_variables, template)


def _find_variables(template: str) -> frozenset[str]:
    """Find the variables that the template reads without setting them first."""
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
