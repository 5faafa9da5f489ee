"""A reward function of the user's: loading it, and calling it as TRL would."""

import asyncio
import copy
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from horizonlm_base import watchdog
from horizonlm_base.errors import UserError, first_line, suggest
from trainers.rollouts.answers import Answer

_loop: asyncio.AbstractEventLoop | None = None


def load_functions(named: Sequence[tuple[str, str]]) -> list[Callable[..., Any]]:
    """For each file and name. A file runs once, so that its functions share its state."""
    modules = {file: _run_file(Path(file).expanduser()) for file in dict(named)}
    for file, name in named:
        if not callable(getattr(modules[file], name, None)):
            others = [each for each, value in vars(modules[file]).items() if inspect.isfunction(value)]
            raise UserError(f"{file} has no function {name}.{suggest(name, others)} Correct trainer.rewards.")
    return [getattr(modules[file], name) for file, name in named]


def call_function(function: Callable[..., Any], answers: Sequence[Answer], context: dict[str, Any]) -> Any:
    """By keyword, with an entry for each answer in each list, and with only what the function takes.

    Each entry is a copy, so a function that changes one changes nothing else.
    """
    prompts = [answer.prompt for answer in answers]
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns if name != "prompt")
    given = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
    given |= {
        "prompts": [prompt.content for prompt in prompts],
        "completions": [completion_of(answer.prompt.content, answer.text) for answer in answers],
        "completion_ids": [answer.tokens for answer in answers],
    }
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    copies = {name: list(map(copy.deepcopy, given[name])) for name in given if takes_all or name in parameters}
    copies |= {name: copy.copy(context[name]) for name in context if takes_all or name in parameters}
    result = function(**copies)
    return _awaited(result) if inspect.iscoroutine(result) else result


def required_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [each.name for each in named if each.default is each.empty]


def completion_of(prompt: Any, text: str) -> Any:
    """Text for a prompt that is text, and a list of one message for a conversation."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def describe_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = Path(__file__).parent
    own = [frame for frame in frames if Path(frame.filename).parent != ours and "concurrent" not in frame.filename]
    own = [frame for frame in own if not frame.filename.startswith(("<frozen", watchdog.__file__))]
    place = f" in line {own[0].lineno} of {own[0].filename}" if own else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"


def _run_file(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"trainer.rewards names {path}, which is no file here. Correct the path.")
    spec: Any = importlib.util.spec_from_file_location(f"horizonlm_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the modules beside it, and last, so that they hide nothing
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load the rewards in {path}: {describe_error(error)}. Correct the file.") from error
    return module


def _awaited(coroutine: Any) -> Any:
    """On one loop for the whole run, as a client's connections need, and in a thread, as a notebook has its own."""
    global _loop
    if _loop is None:
        _loop = asyncio.new_event_loop()
        Thread(target=_loop.run_forever, daemon=True).start()
    future: Future = asyncio.run_coroutine_threadsafe(coroutine, _loop)
    try:
        return future.result()
    finally:
        future.cancel()
