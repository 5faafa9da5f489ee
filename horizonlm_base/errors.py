"""The error that a user can fix, and how a command reports it."""

import contextlib
import difflib
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_|$)")
_SHORTEST_SECRET = 8

log = logging.getLogger("horizonlm")


class UserError(Exception):
    """Bad input or an unreachable resource. The message names the cause and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(items: Sequence[str], most: int = 8, separator: str = "; ") -> str:
    """Joined for a message, which shows that there are more."""
    return separator.join([*items[:most], *["…"] * (len(items) > most)])


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote in a message of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def redact(text: str) -> str:
    """Hide credentials: those in the environment, Hub tokens, and passwords inside URLs."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, "<hidden>")
    text = re.sub(r"\bhf_[A-Za-z0-9]{30,}", "<hidden>", text)
    return re.sub(r"(?<=://)[^/\s:@]+:[^/\s@]+@", "<hidden>@", text)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up on each call because the progress bar swaps them while it is shown.
        is_warning = record.levelno >= logging.WARNING
        text = redact(f"warning: {record.getMessage()}" if is_warning else record.getMessage())
        stream = sys.stderr if is_warning else sys.stdout
        try:
            print(text, file=stream, flush=True)
        except OSError:  # Ctrl-C has ended `| tee`, or the terminal is gone, and the run has yet to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def logging_to_terminal() -> Iterator[None]:
    handler = _TerminalHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


def run_command(command: Callable[[], object]) -> int:
    """Run a command with its log on the terminal, and turn a `UserError` into one message and an exit status.

    The command may return an exit status of its own.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would ask for PyTorch
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may not have the data's characters
    try:
        with logging_to_terminal():
            return status if isinstance(status := command(), int) else 0
    except UserError as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
