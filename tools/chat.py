"""Talk with a model in the terminal. /clear starts afresh, Ctrl-C drops an answer, and /exit or Ctrl-D ends it."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from horizonlm_base.errors import UserError, log, run_command
from tools.answering import AnswerPrinter, add_answer_settings, check_answer_settings, open_sampler, sampling_of
from tools.arguments import add_model, positive

if TYPE_CHECKING:  # `--help` should not wait for transformers.
    from configs.schema.code import CodeConfig
    from trainers.episodes.toolbox import Toolbox


def main(arguments: Sequence[str] | None = None, prog: str = "python -m tools.chat") -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add_model(parser)
    add_answer_settings(parser, max_tokens=2048)
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="show this image with the first message; /image FILE does so with the next",
    )
    add = parser.add_argument_group("tools, which run with your rights").add_argument
    add(
        "--tool",
        "--tools",
        type=_code,
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="let the model call this function; may be repeated",
    )
    add("--environment", type=_code, metavar="FILE.py:NAME", help="let it call the methods of this class")
    add("--row", type=_row, default={}, metavar="JSON", help="the columns for the environment's reset")
    add("--tool-timeout", type=positive, default=60, metavar="SECONDS", help="a call's limit (default: %(default)s)")
    options = parser.parse_args(arguments)
    check_answer_settings(parser, options)
    return run_command(lambda: _chat(options))


def _code(text: str) -> "CodeConfig":
    from configs.schema.code import CodeConfig

    with contextlib.suppress(ValueError):
        return CodeConfig.model_validate(text)
    raise argparse.ArgumentTypeError(f"must be a file and a name in it, as in tools.py:search, not {text!r}")


def _row(text: str) -> dict:
    with contextlib.suppress(ValueError):
        if isinstance(row := json.loads(text), dict):
            return row
    raise argparse.ArgumentTypeError(f'must be a JSON object, such as {{"seed": 1}}, not {text!r}')


def _open_toolbox(options: argparse.Namespace) -> "Toolbox | None":
    from trainers.episodes.calling import Caller
    from trainers.episodes.toolbox import Toolbox
    from trainers.user_code import UserFiles

    files = UserFiles()
    tools = [files.find(each.file, each.name, "--tool") for each in options.tool]
    factories: dict = {}
    if environment := options.environment:
        factories[None] = files.find(environment.file, environment.name, "--environment")
    return Toolbox(tools, factories, Caller(1, options.tool_timeout)) if tools or factories else None


def _chat(options: argparse.Namespace) -> None:
    from trainers.inference.conversation import Conversation

    toolbox = _open_toolbox(options)
    sampler, sampling, is_typed = open_sampler(options), sampling_of(options), sys.stdin.isatty()
    if sampler.template is None:
        raise UserError(f"{options.model} has no chat template. `horizonlm generate` has it continue a text.")
    conversation = Conversation(sampler, sampling, options.system, toolbox, options.row)
    waiting = list(options.image)
    for message in _messages(is_typed):
        if message.strip() == "/clear":
            conversation, waiting = Conversation(sampler, sampling, options.system, toolbox, options.row), []
            continue
        if message.lstrip().startswith("/image "):
            waiting.append(message.strip().removeprefix("/image").strip().strip("'\""))
            continue
        printer, images, waiting = AnswerPrinter(sampler, sampling), waiting, []
        try:
            for part in conversation.reply(message, images):
                if isinstance(part, dict):
                    print(f"[{part['name']}] {part['content']}\n", flush=True)
                else:
                    printer.show(part, ending="\n\n")
        except (UserError, KeyboardInterrupt) as error:
            if not is_typed:  # A script's later messages would follow a conversation that did not take place.
                raise
            print()
            log.warning(f"{error} That message is left out. /clear starts afresh.".lstrip())


def _messages(is_typed: bool) -> Iterator[str]:
    """Yield the user's messages. A line that ends with a backslash goes on in the next."""
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
        log.info("/clear starts afresh, and /exit ends. End a line with \\ to go on in the next.")
    else:
        cast(io.TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    lines: list[str] = []
    try:
        while (line := input(("… " if lines else "> ") * is_typed)).strip() != "/exit":
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                message, lines = "\n".join(lines), []
                if message.strip():
                    yield message
    except EOFError:
        pass
    except UnicodeDecodeError as error:
        raise UserError(f"The messages are not {error.encoding} text. Save them in that encoding.") from None


if __name__ == "__main__":
    sys.exit(main())
