"""Answer prompts with a model, and stream the answers in order. Decoding is greedy unless a temperature is given."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from typing import Any

from horizonlm_base.errors import run_command
from tools.answering import AnswerPrinter, add_answer_settings, check_answer_settings, open_sampler, sampling_of
from tools.arguments import add_model, positive


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.generate") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add_model(parser)
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="a user's message; - reads one from standard input")
    add("--file", metavar="FILE", help="read the prompts from a data file, or from a .txt file with one on each line")
    add(
        "--image", action="append", default=[], metavar="FILE", help="show this image with each PROMPT; may be repeated"
    )
    add_answer_settings(parser, max_tokens=256)
    add("--raw", action="store_true", help="continue the text itself, without the chat template")
    add("-n", "--n", type=positive, default=1, metavar="N", help="answers to each prompt (default: %(default)s)")
    add("--batch-size", type=positive, metavar="N", help="the most answers at once on a device (default: what fits)")
    add("--json", action="store_true", help="print a line of JSON for each answer, with its text and ids")
    options = parser.parse_intermixed_args(arguments)
    if bool(options.prompts) == bool(options.file):
        parser.error("give either prompts or --file")
    if options.image and options.file:
        parser.error("the rows of --file name their own images, so leave out --image")
    check_answer_settings(parser, options)
    if options.n > 1 and not options.temperature:
        parser.error("without a --temperature above 0, all -n answers would be the same")
    return run_command(lambda: _generate(options))


def _generate(options: argparse.Namespace) -> None:
    from collators.sources.files import find_files

    if options.file:
        find_files(options.file, None, "train")  # A misspelt path is reported before the model is loaded.
    sampler, sampling = open_sampler(options, options.raw), sampling_of(options)._replace(n=options.n)
    texts: list[Any] = [sys.stdin.read() if text == "-" else text for text in options.prompts]
    prompts = [sampler.prompt(text, options.system, options.image) for text in texts]
    if options.file:
        rows = sampler.read(options.file, options.system)
        texts, prompts = [row.content for row in rows], [(row.tokens, row.pictures) for row in rows]
    model = dataclasses.replace(sampler.model, slots=options.batch_size)
    tokens, pictures = zip(*prompts, strict=True)
    requests = model.requests(tokens, sampling, sampling.stop_test(sampler.tokenizer), pictures)
    printer, done = AnswerPrinter(sampler, sampling), 0
    for _ in model.stream(requests, sampling, is_shown=not options.json and sys.stdout.isatty()):
        while done < len(requests):
            request = requests[done]
            if not options.json:
                printer.show(request, ending="\n\n" if done + 1 < len(requests) else "\n")
            if not request.has_ended:
                break
            if options.json:
                line = {"prompt": texts[done // sampling.n], "text": printer.text(request), "token_ids": request.tokens}
                print(json.dumps(line | {"stopped": not request.is_truncated}), flush=True)
            done += 1


if __name__ == "__main__":
    sys.exit(main())
