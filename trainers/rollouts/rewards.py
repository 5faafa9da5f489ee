"""The entries of `trainer.rewards` as callables: built-in rewards, the user's functions, and reward models."""

import asyncio
import copy
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from horizonlm_base import watchdog
from horizonlm_base.answer_extraction import last_match, without_thought
from horizonlm_base.errors import UserError, first_line, suggest
from horizonlm_base.watchdog import CallTimeout, call_within
from collators.chat.messages import Message
from configs.schema import RunConfig
from configs.schema.data import IN_MEMORY
from configs.schema.rewards import RewardConfig
from trainers.rollouts.sampling import question_text
from trainers.rollouts.types import Completion, Reward, RewardContext

if TYPE_CHECKING:
    from trainers.inference.reward_model import RewardModel

RewardFunction = Callable[..., Any]
"""A user's function has TRL's signature, and may be `async`."""

_FROM_PYTHON = f"{IN_MEMORY}rewards"  # This is the `file` of a function that was passed to the trainer.
_MATH_SECONDS = 10
_event_loop: asyncio.AbstractEventLoop | None = None


def with_functions(entries: Sequence[RewardConfig], functions: Sequence[RewardFunction]) -> list[RewardConfig]:
    """Append an entry for each function that was passed from Python, so that a checkpoint records its name."""
    if odd := [each for each in functions if not callable(each)]:
        raise UserError(f"`rewards` takes functions, not {odd[0]!r:.60}. Name any other in trainer.rewards.")
    added = [RewardConfig(file=_FROM_PYTHON, function=getattr(each, "__name__", "function")) for each in functions]
    return [each for each in entries if each.file != _FROM_PYTHON] + added


class RewardModels:
    """Each model is opened once, so the one that is planned for and fingerprinted is the one that scores.

    The imports are lazy because they bring in the Hub client.
    """

    def __init__(self, entries: Sequence[RewardConfig]) -> None:
        from horizonlm_store.stored_model import open_model

        self._entries = [(each.label, each.model) for each in entries if each.model]
        self._open = functools.cache(open_model)

    def reserved_bytes(self, config: RunConfig, mesh: Mesh, max_completion_length: int) -> dict[str, int]:
        """Return the size of their weights on one device, and check that each can read a whole completion."""
        if not self._entries:
            return {}
        from trainers.inference.reward_model import reward_model_layout

        layouts = [reward_model_layout(self._open(model), config, mesh) for _, model in self._entries]
        for (label, _), layout in zip(self._entries, layouts, strict=True):
            if max_completion_length >= (positions := layout.architecture.context_length):
                raise UserError(
                    f"The reward model {label} reads {positions:,} tokens, which a prompt with an answer of "
                    f"{max_completion_length:,} would pass. Lower data.collator.max_completion_length, or take another "
                    "reward model."
                )
        return {"reward models": sum(each.bytes_per_device()["weights"] for each in layouts)}

    def fingerprints(self) -> dict[str, str]:
        """No saved state holds a reward model, so a resume must find the same one."""
        from trainers.loading.models import fingerprint_weights

        return {f"reward model {label}": fingerprint_weights(self._open(model)) for label, model in self._entries}

    def load(self, model: str, config: RunConfig, mesh: Mesh) -> "RewardModel":
        from trainers.inference.reward_model import RewardModel

        return RewardModel(self._open(model), config, mesh)


class RewardSet:
    """Making a run's rewards executes the user's files, so a mistake in them shows before anything is compiled."""

    def __init__(
        self, entries: Sequence[RewardConfig], functions: Sequence[RewardFunction], weights: Sequence[float] | None
    ) -> None:
        if not (count := len(entries)):
            raise UserError("GRPO needs a reward. Add one such as 'trainer.rewards=[math]' or '…=[FILE.py:function]'.")
        if weights is not None and len(weights) != count:
            raise UserError(f"trainer.reward_weights has {len(weights)} values for {count} rewards. Give one for each.")
        if weights is not None and not any(weights):
            raise UserError("trainer.reward_weights are all 0, so no answer can beat another. Raise one.")
        if len(named := [each.label for each in entries if each.file == _FROM_PYTHON]) != len(functions):
            raise UserError(
                f"The rewards {', '.join(named)} were functions given from Python. Give them again as "
                "GRPOTrainer(config, rewards=[…]), or name their file in trainer.rewards."
            )
        in_files = [(each.file, str(each.function)) for each in entries if each.file and each.file != _FROM_PYTHON]
        loaded, given = iter(_load_functions(in_files)), iter(functions)
        self._sources = [
            next(given if each.file == _FROM_PYTHON else loaded) if each.file else each for each in entries
        ]
        labels = [each.label for each in entries]
        self._names = [f"{label}_{n}" if labels.count(label) > 1 else label for n, label in enumerate(labels, 1)]
        self._weights = weights or [1.0] * count
        self._models: dict[str, RewardModel] = {}
        self.required_parameters = [name for each in filter(callable, self._sources) for name in _required_by(each)]

    def load(self, mesh: Mesh, config: RunConfig, models: RewardModels) -> list[Reward]:
        """Return the callable rewards. The first call loads the reward models onto the mesh."""
        rewards = []
        for name, weight, source in zip(self._names, self._weights, self._sources, strict=True):
            if not isinstance(source, RewardConfig):
                rewards.append(Reward(name, weight, functools.partial(_call_function, source)))
            elif source.model is None:
                rewards.append(Reward(name, weight, functools.partial(score_built_in, source)))
            else:
                if name not in self._models:
                    self._models[name] = models.load(source.model, config, mesh)
                score = functools.partial(_score_with_model, self._models[name])
                rewards.append(Reward(name, weight, score, is_collective=True))
        return rewards


def score_built_in(config: RewardConfig, completions: Sequence[Completion], _context: object = None) -> list[float]:
    """The rewards `math`, `exact` and `regex` give each completion 1 or 0."""
    return [float(_earns_reward(config, completion)) for completion in completions]


def _earns_reward(config: RewardConfig, completion: Completion) -> bool:
    text, opening, pattern = completion.text, completion.thought_opening, config.pattern
    reply = without_thought(text, opening, pattern)
    if (text or opening) and not reply:
        return False
    if config.name == "regex":
        # A pattern for the whole format may start with the mark that the prompt has written.
        whole = [opening + reply] if reply == text else []
        return any(last_match(str(pattern), each) is not None for each in {reply, *whole})
    reference = without_thought(completion.prompt.references[config.column], pattern=pattern)
    if config.name == "math":
        from trainers.rollouts.mathematics.judging import is_right  # This is lazy because SymPy is slow to import.

        judge = functools.partial(is_right, reply, reference, question_text(completion.prompt), config.decimal_comma)
        try:
            return call_within(_MATH_SECONDS, judge)
        except CallTimeout:
            return False
    if pattern is None:
        return reply.strip() == reference.strip()
    return last_match(pattern, reply) == (last_match(pattern, reference) or reference.strip())


def _score_with_model(model: "RewardModel", completions: Sequence[Completion], _context: object) -> list[float]:
    """If the policy saw a prompt through its chat template, the reward model sees the messages through its own."""
    prompts = [each.prompt.messages or each.prompt.content for each in completions]
    replies = [_in_form_of(prompt, each.text) for prompt, each in zip(prompts, completions, strict=True)]
    return model.score(prompts, replies, [f"An answer to {each.prompt.origin}," for each in completions])


def _call_function(function: RewardFunction, completions: Sequence[Completion], context: RewardContext) -> object:
    """Call it as TRL does: by keyword, with a list for each column. It gets copies, and only what it accepts."""
    prompts = [each.prompt for each in completions]
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns if name != "prompt")
    columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
    columns |= {
        "prompts": [prompt.content for prompt in prompts],
        "completions": [_in_form_of(each.prompt.content, each.text) for each in completions],
        "completion_ids": [each.tokens for each in completions],
    }
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    copies = {name: list(map(copy.deepcopy, columns[name])) for name in columns if takes_all or name in parameters}
    copies |= {name: copy.copy(context[name]) for name in context if takes_all or name in parameters}
    result = function(**copies)
    return _run_coroutine(result) if inspect.iscoroutine(result) else result


def _in_form_of(prompt: str | list[Message], text: str) -> str | list[Message]:
    """A completion is text if its prompt is, and otherwise a list of one message."""
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def _run_coroutine(coroutine: Coroutine) -> object:
    """One event loop serves the run, as a client's connections need. It has a thread, as a notebook has a loop too."""
    global _event_loop
    if _event_loop is None:
        _event_loop = asyncio.new_event_loop()
        Thread(target=_event_loop.run_forever, daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(coroutine, _event_loop)
    try:
        return future.result()
    finally:
        future.cancel()


def _required_by(function: RewardFunction) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return [each.name for each in named if each.default is each.empty]


def _load_functions(named: Sequence[tuple[str, str]]) -> list[RewardFunction]:
    """Load each `(file, function name)`. A file runs once, so that its functions share its state."""
    modules = {file: _run_file(Path(file).expanduser()) for file in dict(named)}
    for file, name in named:
        if not callable(getattr(modules[file], name, None)):
            others = [each for each, value in vars(modules[file]).items() if inspect.isfunction(value)]
            raise UserError(f"{file} has no function {name}.{suggest(name, others)} Correct trainer.rewards.")
    return [getattr(modules[file], name) for file, name in named]


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"trainer.rewards names {path}, which is no file here. Correct the path.")
    spec: Any = importlib.util.spec_from_file_location(f"horizonlm_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # The file may import its neighbours. They come last, so that they hide nothing.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load the rewards in {path}: {describe_error(error)}. Correct the file.") from error
    return module


def describe_error(error: BaseException) -> str:
    """Name an exception, and the outermost line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = Path(__file__).parent
    theirs = [frame for frame in frames if Path(frame.filename).parent != ours and "concurrent" not in frame.filename]
    theirs = [frame for frame in theirs if not frame.filename.startswith(("<frozen", watchdog.__file__))]
    place = f" in line {theirs[0].lineno} of {theirs[0].filename}" if theirs else ""
    return f"{type(error).__name__}{place} ({first_line(error)})"
