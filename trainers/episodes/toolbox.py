"""The user's tools and environments: checking them, describing them to the model, and lending out environments."""

import contextlib
import inspect
import typing
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError, first_line
from horizonlm_base.watchdog import CallTimeout
from collators.chat.dialogue import Schema
from trainers.episodes.calling import MAIN_THREAD_ADVICE, Caller, CallThread, needs_main_thread
from trainers.user_code import describe_error

Code = Callable[..., Any]


class EnvironmentKind(NamedTuple):
    """This is what all environments from one factory have in common."""

    factory: Code
    label: str
    """Their class has this name, and so has their reward."""
    methods: list[str]
    """These are tools."""
    answers_text: bool
    has_reward: bool


@dataclass
class Environment:
    instance: Any
    thread: CallThread
    is_reusable: bool = True
    """After a timeout, the call may still be changing it."""


class Toolbox:
    """Environments go by the name that a row selects, or by `None` if there is only one.

    As in TRL, each is made once and reset for episode after episode.
    """

    def __init__(self, tools: Sequence[Code], factories: Mapping[str | None, Code], caller: Caller) -> None:
        """This makes one environment of each kind, so a mistake in them shows before anything is compiled."""
        self.caller, self.kinds = caller, dict[str | None, EnvironmentKind]()
        self._idle = defaultdict[str | None, list[Environment]](list)
        common = _described(tools)
        self.tools = dict(zip(map(_name_in, common), tools, strict=True))
        self.schemas: dict[str | None, list[Schema]] = {} if factories else {None: common}
        for name, factory in factories.items():
            environment = caller.wait_for(self._make(factory))
            self.kinds[name] = kind = _kind_of(factory, environment.instance)
            self.schemas[name] = _described([*tools, *(getattr(environment.instance, each) for each in kind.methods)])
            self.give_back(name, environment)

    @property
    def all_schemas(self) -> list[Schema]:
        return [each for schemas in self.schemas.values() for each in schemas]

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(kind.label for kind in self.kinds.values() if kind.has_reward))

    async def borrow(self, name: str | None) -> Environment:
        return self._idle[name].pop() if self._idle[name] else await self._make(self.kinds[name].factory)

    def give_back(self, name: str | None, environment: Environment) -> None:
        if environment.is_reusable:
            self._idle[name].append(environment)
        else:
            environment.thread.close()

    async def require(self, what: str, function: Callable[[], Any], thread: CallThread, origin: str = "") -> Any:
        """Make a call that must succeed. `what` names it, and `origin` its row."""
        place = f" for {origin}" if origin else ""
        try:
            return await self.caller(function, thread)
        except CallTimeout:
            advice = "Correct it or raise trainer.tool_timeout, and the same command goes on."
            raise UserError(f"{what} did not return within {self.caller.seconds:g} s{place}. {advice}") from None
        except (Exception, SystemExit) as error:
            advice = MAIN_THREAD_ADVICE if needs_main_thread(error) else "Correct it, and the same command goes on."
            raise UserError(f"{what} raised {describe_error(error)}{place}. {advice}") from error

    async def _make(self, factory: Code) -> Environment:
        thread, what = self.caller.thread_for(factory), f"Making the environment {getattr(factory, '__name__', '')}"
        environment = Environment(await self.require(what.strip(), factory, thread), thread)
        weakref.finalize(environment, thread.close)
        return environment


def _kind_of(factory: Code, instance: Any) -> EnvironmentKind:
    label = type(instance).__name__
    public = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    if "reset" not in public:
        raise UserError(f"The environment {label} has no method `reset`. Add `def reset(self, **row)`.")
    answers_text = "step" in public and _answers_text(instance.step)
    methods = [name for name in public if name not in ("reset", "get_reward", *["step"] * answers_text)]
    return EnvironmentKind(factory, label, methods, answers_text, answers_text or "get_reward" in public)


def _answers_text(step: Code) -> bool:
    """In TRL's environments `step` is a tool like any other. There it declares a result that is no tuple."""
    parameters = inspect.signature(step).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not parameters or sum(each.default is each.empty for each in named) > 1:
        return False
    with contextlib.suppress(NameError):  # A tool's type hints must resolve.
        returned = typing.get_type_hints(step).get("return", tuple)
        return inspect.isclass(kind := typing.get_origin(returned) or returned) and issubclass(kind, tuple)
    return True


def _described(tools: Sequence[Code]) -> list[Schema]:
    from transformers.utils import get_json_schema

    schemas: list[Schema] = []
    for tool in tools:
        try:
            schema = get_json_schema(tool)
        except Exception as error:  # transformers has several classes for these, and a type hint may raise any.
            hidden = " A method whose name starts with `_` is no tool." if inspect.ismethod(tool) else ""
            raise UserError(
                f"The tool {getattr(tool, '__qualname__', tool)} cannot be described: {first_line(error)}. A tool is "
                f"a function with type hints, and a docstring with each argument under `Args:`.{hidden}"
            ) from error
        if _name_in(schema) in map(_name_in, schemas):
            raise UserError(f"Two tools are called {_name_in(schema)}. Rename one, or leave it out.")
        schemas.append(schema)
    return schemas


def _name_in(schema: Schema) -> str:
    return schema["function"]["name"]
