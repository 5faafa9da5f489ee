"""Sample from a model: `python -m tools.generate MODEL PROMPT…`."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from horizonlm_base.errors import log, run_command
from tools.arguments import add_model, positive


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.generate") -> int:
    parser = argparse.ArgumentParser(prog, description="Answer prompts, greedily unless a temperature is given.")
    add_model(parser)
    parser.add_argument(
        "prompts", nargs="*", metavar="PROMPT", help="a user's message; - reads one from standard input"
    )
    parser.add_argument("--file", metavar="FILE", help="rows of prompts or conversations, or a .txt with one a line")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--template-argument",
        type=_named_value,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for the chat template, such as enable_thinking=false; may be repeated",
    )
    parser.add_argument("--raw", action="store_true", help="continue the text itself, without the chat template")
    parser.add_argument(
        "--max-tokens", "--max-new-tokens", type=positive, default=256, metavar="N", help="(%(default)s)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample within this much probability")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(%(default)s)")
    parser.add_argument("--batch-size", type=positive, default=8, metavar="N", help="prompts at a time (%(default)s)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, else bfloat16")
    parser.add_argument("--json", action="store_true", help="one line a prompt, with its text and token ids")
    options = parser.parse_intermixed_args(arguments)
    if bool(options.prompts) == bool(options.file):
        parser.error("give either prompts or --file")
    if not (0 <= options.temperature < math.inf and 0 < options.top_p <= 1):
        parser.error("--temperature must be 0 or more, and --top-p above 0 and at most 1")
    if options.top_p < 1 and not options.temperature:
        parser.error("--top-p has no effect without a --temperature above 0")
    return run_command(lambda: _generate(options))


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        if name and value:
            return name, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"must be NAME=VALUE with a value in YAML, not {text!r}")


def _generate(options: argparse.Namespace) -> None:
    from models.generation import Sampling
    from trainers.inspection.sampler import Sampler
    from trainers.step.compilation import enable_compilation_cache
    from trainers.storage.stored_model import open_model

    enable_compilation_cache()
    sampler = Sampler(
        open_model(options.model, options.step, base=options.base_model),
        options.dtype,
        options.raw,
        dict(options.template_argument),
    )
    sampling = Sampling(options.max_tokens, options.temperature, options.top_p, options.seed)
    texts: list[Any] = [sys.stdin.read() if text == "-" else text for text in options.prompts]
    prompts = [sampler.encode(text, options.system) for text in texts]
    if options.file:
        rows = sampler.read(options.file, options.system)
        texts, prompts = [row.content for row in rows], [row.tokens for row in rows]
    for first in range(0, len(prompts), options.batch_size):
        batch = prompts[first : first + options.batch_size]
        shown = ""
        for index, tokens, is_whole in _in_order(sampler, sampler.stream(batch, sampling, first), len(batch)):
            text, has_stopped = sampler.decode(tokens), tokens[-1] in sampler.stop_ids
            if options.json and is_whole:
                print(
                    json.dumps(
                        {"prompt": texts[first + index], "text": text, "token_ids": tokens, "stopped": has_stopped}
                    )
                )
            elif not options.json and (is_whole or not text.endswith("\ufffd")):  # else a character is half there
                ending = "\n\n" if first + index + 1 < len(prompts) else "\n"
                print(text[len(shown) :], end=ending if is_whole else "", flush=True)
                shown = "" if is_whole else text
                if is_whole and not has_stopped:
                    log.warning(f"The answer was cut at --max-tokens {options.max_tokens}, or at the model's end.")


def _in_order(sampler: Any, tokens: Iterator[tuple[int, int]], count: int) -> Iterator[tuple[int, list[int], bool]]:
    """`(index, the answer so far, whether it is whole)`, for the first unfinished answer as it grows."""
    answers: list[list[int]] = [[] for _ in range(count)]
    current = 0
    for index, token in tokens:
        answers[index].append(token)
        while current < count and answers[current] and answers[current][-1] in sampler.stop_ids:
            yield current, answers[current], True
            current += 1
        if index == current:
            yield current, answers[current], False
    yield from ((index, answers[index], True) for index in range(current, count))


if __name__ == "__main__":
    sys.exit(main())
