"""The user's reward functions: loading them, and giving each the arguments of TRL's, verl's or ms-swift's signature."""

import asyncio
import contextlib
import copy
import functools
import importlib.util
import inspect
import logging
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import yaml

from horizonlm_base.errors import UserError, first_few, suggest
from horizonlm_base.watchdog import CallTimeout, call_within
from collators.chat.messages import Message
from collators.rows import as_object
from configs.schema.rewards import VERL_FUNCTION, RewardConfig
from trainers.rollouts.calls import RewardFailure, call_with_retries, gathered
from trainers.rollouts.collator import Signature, ground_truth
from trainers.rollouts.types import Completion, RewardContext
from trainers.user_code import UserFiles, describe_error

RewardFunction = Callable[..., Any]
"""A user's function has the signature of TRL, verl or ms-swift, and may be `async`."""

EPISODES, ENVIRONMENTS = "episodes", "environments"
_CONTEXT = ("trainer_state", "log_metric", "log_extra")
_TRL = ("prompts", "completions", "completion_ids")
_SWIFT = (*_TRL, "messages", "response_token_ids", "finish_reason", "is_truncated")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH = tuple(f"{name}s" for name in _VERL)
_SWIFT_MODULES = ("swift", "swift.plugin", "swift.plugin.orm", "swift.rewards", "swift.rewards.orm", "swift.utils")


class UserReward:
    """A reward function, with the arguments that its signature asks for."""

    def __init__(self, name: str, entry: RewardConfig, function: RewardFunction, timeout: float | None) -> None:
        """`function` may also be a class or a factory, which is called once, with the entry's `kwargs`."""
        self._name, self._kwargs = name, dict(entry.kwargs or {})
        is_plugin = inspect.isclass(function) or any(each.__name__.endswith("ORM") for each in type(function).__mro__)
        if inspect.isclass(function) or _may_be_factory(function, self._kwargs):
            made = _make(name, function, self._kwargs, timeout)
            function, self._kwargs = (made, {}) if callable(made) else (function, self._kwargs)
        self._function, parameters = function, inspect.signature(function).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._parameters = {each.name: each for each in parameters if _is_named(each)}
        if unknown := [each for each in self._kwargs if not self._takes(each)]:
            raise UserError(
                f"The reward {name} has no parameter {unknown[0]}.{suggest(unknown[0], self._parameters)} Correct its "
                "`kwargs` in trainer.rewards."
            )
        self._given = self._convention(str(entry.function), is_plugin)
        first = next(iter(self._parameters), "completions")
        # ms-swift passes the completions by position, so a plugin may call them anything.
        self._completions = first if is_plugin and not self._parameters.keys() & set(_TRL) else "completions"
        self._threads = ThreadPoolExecutor(entry.threads) if entry.threads else None
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        if is_async and entry.threads:
            raise UserError(f"The reward {name} is async, so it runs beside the others anyway. Leave out `threads`.")
        self.is_concurrent = is_async or bool(entry.threads)
        # A function that is given lists may compare across them, so it gets a whole update unless its user allows less.
        self.is_by_group = self._given is _VERL or entry.by_group or getattr(function, "by_group", False) is True

    def _convention(self, function_name: str, is_plugin: bool) -> tuple[str, ...]:
        """Return what it can get beside the columns. Its parameter for the answers tells the conventions apart."""
        if not self._parameters.keys() & set(_TRL):
            if "solution_strs" in self._parameters:
                return _VERL_BATCH
            if "solution_str" in self._parameters or function_name == VERL_FUNCTION:
                return _VERL
        return _SWIFT if is_plugin else _TRL

    def _takes(self, name: str) -> bool:
        return self._takes_all or name in self._parameters

    def signature(self, of_episodes: Sequence[str]) -> Signature:
        """`of_episodes` are the further arguments that this run offers."""
        required = [name for name, each in self._parameters.items() if each.default is each.empty]
        own = {*self._given, *_CONTEXT, *of_episodes, *self._kwargs, *[self._completions] * (self._given is _SWIFT)}
        needs_truth = self._given in (_VERL, _VERL_BATCH) and self._given[2] in required
        return Signature(self._name, self._given, [name for name in required if name not in own], needs_truth)

    def __call__(self, completions: Sequence[Completion], context: RewardContext) -> object:
        """Return the function's rewards, or a coroutine for them."""
        columns = self._columns(completions)
        if self._given is _VERL:
            rows = [{name: values[index] for name, values in columns.items()} for index in range(len(completions))]
            results = [self._call(row, context, index) for index, row in enumerate(rows)]
        else:
            results = [self._call(columns, context)]

        def scores(results: list[Any]) -> object:
            return self._without_details(results if self._given is _VERL else results[0], context)

        async def awaited() -> object:
            return scores(await gathered(results))

        return awaited() if any(map(inspect.isawaitable, results)) else scores(results)

    def _columns(self, completions: Sequence[Completion]) -> dict[str, list[Any]]:
        """Return each argument that the function takes, with a value for each completion."""
        prompts = [each.prompt for each in completions]
        names = dict.fromkeys(name for prompt in prompts for name in prompt.columns if name != "prompt")
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        if self._given in (_VERL, _VERL_BATCH):
            values: tuple[list[Any], ...] = (
                [prompt.columns.get("data_source") or "" for prompt in prompts],
                [each.text for each in completions],
                [ground_truth(prompt.columns) for prompt in prompts],
                [as_object(prompt.columns.get("extra_info")) or {} for prompt in prompts],
            )
            # verl passes no columns, so one that happens to be called `score` must not replace a function's default.
            unset = [name for name, p in self._parameters.items() if p.default is p.empty or p.default is None]
            columns = {name: columns[name] for name in unset if name in columns}
            columns |= dict(zip(self._given, values, strict=True))
        else:
            columns |= {
                "prompts": [_Text(p.content, "user") if isinstance(p.content, str) else p.content for p in prompts],
                self._completions: [self._reply(each) for each in completions],
                "completion_ids": [each.tokens for each in completions],
            }
        if self._given is _SWIFT:
            columns |= {
                "messages": [_conversation(each) for each in completions],
                "response_token_ids": [each.tokens for each in completions],
                "finish_reason": ["length" if each.is_truncated else "stop" for each in completions],
                "is_truncated": [each.is_truncated for each in completions],
            }
        of_episodes = {
            EPISODES: [each.transcript and each.transcript.messages for each in completions],
            ENVIRONMENTS: [each.environment for each in completions],
        }
        for name, each_one in of_episodes.items():
            is_wanted = name in self._parameters or self._given not in (_VERL, _VERL_BATCH)
            columns |= {name: each_one} if is_wanted and any(each is not None for each in each_one) else {}
        return {name: values for name, values in columns.items() if self._takes(name)}

    def _reply(self, completion: Completion) -> str | list[Message]:
        if self._given is _SWIFT or isinstance(completion.prompt.content, str):
            return _Text(completion.text, "assistant")
        return _turns(completion, completion.text)

    def _call(self, columns: Mapping[str, Any], context: RewardContext, index: int | None = None) -> object:
        """Each attempt gets fresh copies. Its metrics count only if it succeeds, or a retry would repeat them."""

        def attempt() -> object:
            metrics: list[tuple[str, float]] = []
            own = context | {"log_metric": lambda name, value: metrics.append((name, float(value)))}
            is_verls = self._given in (_VERL, _VERL_BATCH)  # Its functions may pass `**kwargs` on.
            wanted = [name for name in own if name in self._parameters or (self._takes_all and not is_verls)]
            copied = copy.deepcopy if index is not None else lambda values: list(map(copy.deepcopy, values))
            arguments = {name: value if name == ENVIRONMENTS else copied(value) for name, value in columns.items()}
            arguments |= {name: copy.copy(own[name]) for name in wanted} | copy.deepcopy(self._kwargs)
            first = [
                arguments.pop(name, each.default)
                for name, each in self._parameters.items()
                if each.kind is each.POSITIONAL_ONLY
            ]

            def logged(result: object) -> object:
                for name, value in metrics:
                    context["log_metric"](name, value)
                return result

            async def awaited(result: Any) -> object:
                return logged(await result)

            result = self._function(*first, **arguments)
            return awaited(result) if inspect.isawaitable(result) else logged(result)

        async def in_a_thread() -> object:
            return await asyncio.get_running_loop().run_in_executor(self._threads, attempt)

        return call_with_retries(self._name, in_a_thread if self._threads else attempt, index)

    def _without_details(self, results: object, context: RewardContext) -> object:
        """verl's functions may return a dict for an answer. Its `score` is the reward, and the rest is logged."""
        if not isinstance(results, list | tuple):
            return results
        details = [each if isinstance(each, Mapping) else {"score": each} for each in results]
        for index, each in enumerate(details):
            if "score" not in each:
                raise RewardFailure(f"returned a dict without `score` ({first_few(list(map(str, each)))})", index)
        for key in dict.fromkeys(key for each in details for key in each if key != "score"):
            given: list[Any] = [each.get(key) for each in details]
            values = [each.item() if isinstance(each, np.generic) else each for each in given]
            with contextlib.suppress(ValueError):  # The caller reports a wrong count.
                context["log_extra"](f"{self._name}/{key}", values)
            for value in values:
                if isinstance(value, numbers.Real):
                    context["log_metric"](f"{self._name}/{key}", value)
        return [each["score"] for each in details]


class _Text(str):
    """A text that can also be read as a list of one message, with `[0]["content"]`.

    open-r1's functions do that although its rows have text prompts, and no signature tells them from those that
    expect text. So the first and the last character, which are texts like any other, also stand for the message.
    """

    _message: Message

    def __new__(cls, text: str, role: str = "", message: Message | None = None) -> Self:
        self = super().__new__(cls, text)
        self._message = message or {"role": role, "content": str(text)}
        return self

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._message[key]
        if key in (0, -1):  # An empty text in place of the character would pass a test such as `text[-1] in ".!?"`.
            return _Text(super().__getitem__(key) if self else "\0", message=self._message)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self._message.get(key, default)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle as a plain text, which a process without this package can read."""
        return str, (str(self),)

    def __deepcopy__(self, _: object) -> Self:
        return self


for _dumper in (yaml.Dumper, yaml.SafeDumper):  # PyYAML goes by the exact type.
    _dumper.add_representer(_Text, lambda dumper, text: dumper.represent_str(str(text)))


def _conversation(completion: Completion) -> list[Message]:
    prompt = completion.prompt
    return [*prompt.as_messages, *_turns(completion, prompt.prefill + completion.text)]


def _turns(completion: Completion, text: str) -> list[Message]:
    return completion.transcript.messages if completion.transcript else [{"role": "assistant", "content": text}]


def _is_named(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _may_be_factory(function: RewardFunction, kwargs: Mapping[str, Any]) -> bool:
    """A factory, such as open-r1's `get_cosine_scaled_reward`, takes no answers and needs nothing but `kwargs`."""
    parameters = inspect.signature(function).parameters
    return (
        not inspect.iscoroutinefunction(function)
        and not parameters.keys() & {*_SWIFT, *_VERL, *_VERL_BATCH, *_CONTEXT}
        and kwargs.keys() <= parameters.keys()
        and all(_is_named(p) and (p.name in kwargs or p.default is not p.empty) for p in parameters.values())
    )


def _make(name: str, maker: RewardFunction, kwargs: dict[str, Any], timeout: float | None) -> object:
    is_class = inspect.isclass(maker)
    if is_class and not any("__call__" in vars(each) for each in maker.__mro__):  # type: ignore[attr-defined]
        raise UserError(f"The reward {name} is a class without `__call__`. Name another in trainer.rewards.")
    parameters = inspect.signature(maker).parameters
    if is_class and "args" in parameters and _is_named(parameters["args"]):  # ms-swift's plugins read settings from it.
        kwargs = {name: kwargs[name] for name in kwargs if name in parameters} | {"args": SimpleNamespace(**kwargs)}
    try:
        return call_within(timeout, functools.partial(maker, **kwargs))
    except CallTimeout:
        raise UserError(
            f"The reward {name} did not return within {timeout:g} s. Raise trainer.reward_timeout."
        ) from None
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Making the reward {name} raised {describe_error(error)}. Correct it, or give its settings in "
            "trainer.rewards, as in {file: …, function: …, kwargs: {NAME: VALUE}}."
        ) from error


def load_functions(files: UserFiles, named: Sequence[tuple[str, str]]) -> list[RewardFunction]:
    """Load each `(file, function name)`. An ms-swift plugin may also be named as its file has registered it."""
    with _swift_plugin_interface():
        orms = {file: getattr(files.module(file), "orms", None) for file in dict(named)}
    registered = {file: names for file, names in orms.items() if isinstance(names, dict)}
    return [files.find(file, name, "trainer.rewards", registered.get(file, {})) for file, name in named]


class ORM:
    """This is the base class of ms-swift's reward plugins, which only keeps their settings."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


@contextlib.contextmanager
def _swift_plugin_interface() -> Iterator[None]:
    """Let a plugin import its base class and registry without ms-swift, which would need PyTorch."""
    modules = {} if importlib.util.find_spec("swift") else {name: ModuleType(name) for name in _SWIFT_MODULES}
    names = {"ORM": ORM, "AsyncORM": ORM, "orms": {}, "rm_plugins": {}}
    for module in modules.values():
        vars(module).update(names, get_logger=lambda *_, **__: logging.getLogger("swift"))
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
