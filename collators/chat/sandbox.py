"""Running a chat template within limits. It is a program, and it comes with a model from anyone."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from horizonlm_base.errors import first_line
from horizonlm_base.limits import refusing
from horizonlm_base.sandbox import Excess, Sandbox, restart_clock

T = TypeVar("T")
_SECONDS, _MESSAGES_A_SECOND = 1, 50
"""Gemma 4's template takes time in the square of the messages: 3 s for 1,000."""
_OWN_CHARACTERS, _GROWTH = 1_000_000, 8
_ADVICE = "Set another data.collator.chat_template, or correct the model's."
_SANDBOX = Sandbox(__name__, "transformers.tokenization_utils_base")


class Renderer(NamedTuple):
    """transformers' `apply_chat_template`, without limits. Only a function that `run` is given may call it."""

    template: str
    arguments: Mapping[str, Any]
    """With the tokenizer's special tokens."""

    def __call__(self, messages: Sequence[Any], prompt: bool, **changes: Any) -> str:
        restart_clock()
        return _render(self.template, messages, {**self.arguments, "add_generation_prompt": prompt, **changes})


def run(origin: str, messages: int, function: Callable[..., T], *arguments: Any) -> T:
    """`function` renders a conversation of so many `messages`, perhaps often: a call costs as much as a rendering.

    A template that fails raises a `ValueError`. One that passes a limit raises a `UserError`, so that it is not tried
    again on every row.
    """
    try:
        with refusing(f"The chat template of {origin}", _ADVICE):
            return _SANDBOX.call(_SECONDS + messages / _MESSAGES_A_SECOND, function, *arguments)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"it takes only plain data ({first_line(error)})") from error


def analyse(function: Callable[[str], T], template: str) -> T:
    """For a function that compiles the template, which computes its constant expressions."""
    with refusing("The chat template", _ADVICE):
        return _SANDBOX.call(_SECONDS, function, template)


def _render(template: str, messages: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    try:
        text = _bare_tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # a template can raise any, with a message of any length
        raise ValueError(first_line(error)) from None
    if len(text) > _OWN_CHARACTERS and len(text) > _OWN_CHARACTERS + _GROWTH * len(repr((messages, arguments))):
        raise Excess(f"writes more than the limit of {_OWN_CHARACTERS:,} characters and {_GROWTH} times its input")
    return text


@functools.cache
def _bare_tokenizer() -> Any:
    """Rendering needs no vocabulary."""
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase()
