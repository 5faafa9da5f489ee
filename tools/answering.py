"""What `generate` and `chat` share: their settings, and printing an answer as it grows."""

import argparse
import math
from typing import TYPE_CHECKING, Any

import yaml

from horizonlm_base.errors import log
from tools.arguments import non_negative, positive

if TYPE_CHECKING:  # `--help` should not wait for JAX.
    from models.sampling.scheduler import Request
    from models.sampling.settings import Sampling
    from trainers.inference.sampler import Sampler


def add_answer_settings(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="begin with this system message")
    add(
        "--template-argument",
        type=_named_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="pass a variable to the chat template, such as enable_thinking=false; may be repeated",
    )
    add(
        "--max-tokens",
        "--max-new-tokens",
        type=positive,
        default=max_tokens,
        metavar="N",
        help="cut an answer after this many tokens (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.0, metavar="T", help="sample at this temperature (default: 0, greedy)")
    add("--top-k", type=non_negative, default=0, metavar="K", help="sample from this many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens up to this probability")
    add("--min-p", type=float, default=0.0, metavar="P", help="leave out tokens under this share of the likeliest one")
    add("--stop", action="append", default=[], metavar="TEXT", help="end an answer before this text; may be repeated")
    add("--seed", type=int, default=0, metavar="N", help="the seed for sampling (default: %(default)s)")
    add("--dtype", choices=["float32", "bfloat16"], help="the compute type (default: the best for the device)")


def check_answer_settings(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not (0 <= options.temperature < math.inf and 0 < options.top_p <= 1 and 0 <= options.min_p <= 1):
        parser.error("--temperature must be 0 or more, --top-p above 0 and at most 1, and --min-p from 0 to 1")
    if not all(options.stop):
        parser.error("--stop needs a text that is not empty")
    for flag, is_set in {"--top-k": options.top_k, "--top-p": options.top_p < 1, "--min-p": options.min_p}.items():
        if is_set and not options.temperature:
            parser.error(f"{flag} has no effect without a --temperature above 0")


def sampling_of(options: argparse.Namespace) -> "Sampling":
    from models.sampling.settings import Sampling

    return Sampling(**{name: getattr(options, name) for name in Sampling._fields if name != "n"})


def open_sampler(options: argparse.Namespace, raw: bool = False) -> "Sampler":
    from horizonlm_store.stored_model import open_model
    from trainers.inference.sampler import Sampler
    from trainers.step.planning import enable_compilation_cache

    enable_compilation_cache()
    model = open_model(options.model, options.step, base=options.base_model)
    return Sampler(model, options.dtype, raw, dict(options.template_argument))


class AnswerPrinter:
    """Prints one answer after the other, each in pieces."""

    def __init__(self, sampler: "Sampler", sampling: "Sampling") -> None:
        self._sampler, self._sampling, self._shown = sampler, sampling, 0

    def text(self, request: "Request") -> str:
        text = self._sampler.decode(request.tokens)
        text = text if request.has_ended else text.rstrip("\ufffd")  # The next token may complete a character.
        return self._sampling.before_stop(text, request.has_ended)

    def show(self, request: "Request", ending: str) -> None:
        text = self.text(request)
        print(text[self._shown :], end=ending if request.has_ended else "", flush=True)
        self._shown = 0 if request.has_ended else max(self._shown, len(text))
        if request.is_truncated:
            log.warning(f"The answer was cut at --max-tokens {self._sampling.max_tokens}, or at the model's end.")


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        if name and value:
            return name, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"must be NAME=VALUE with a value in YAML, not {text!r}")
