"""One episode, apart from the sampling: what answers each of the model's turns, and when it is over."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from horizonlm_base.answer_extraction import without_thought
from horizonlm_base.errors import UserError, redact
from horizonlm_base.watchdog import CallTimeout
from collators.chat.dialogue import Dialogue
from collators.chat.messages import Message
from collators.sources.base import errors_at
from trainers.episodes.calling import MAIN_THREAD_ADVICE, needs_main_thread
from trainers.episodes.toolbox import Environment, Toolbox
from trainers.user_code import describe_error


@dataclass
class Transcript:
    """This is what happened after the prompt. It is plain data, which hosts exchange."""

    messages: list[Message] = field(default_factory=list)
    answer: str = ""
    """This is the text of the last turn, unless that calls a tool."""
    thought_opening: str = ""
    environment: str | None = None
    """The environment's class has this name."""
    reward: float | None = None
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    malformed_turns: int = 0
    seconds: float = 0.0
    """It has waited this long for its tools and its environment."""
    is_unfinished: bool = False
    """It has run out of turns or tokens."""


class Episode:
    """Its coroutines run in the background loop. `origin` names its row in messages."""

    def __init__(
        self,
        toolbox: Toolbox,
        dialogue: Dialogue,
        name: str | None,
        origin: str,
        max_turns: int | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        steps: bool = True,
    ) -> None:
        """Without `steps`, the environment is not asked to answer plain text."""
        self._toolbox, self._dialogue, self._name, self._origin = toolbox, dialogue, name, origin
        self._max_turns, self._arguments = max_turns, template_arguments
        self._kind, self.tools = toolbox.kinds.get(name), toolbox.schemas[name]
        self.environment: Environment | None = None
        self._steps = steps and bool(self._kind and self._kind.answers_text)
        self.transcript = Transcript(environment=self._kind.label if self._kind else None)
        self.transcript.reward = 0.0 if self._steps else None

    async def reset(self, row: Mapping[str, Any]) -> str:
        """Take an environment, if there is one, and return the text that it adds to the prompt."""
        if not self._kind:
            return ""
        self.environment = await self._toolbox.borrow(self._name)
        parameters = inspect.signature(self.environment.instance.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        # As everywhere, a column's name may differ in case, or else a parameter would silently keep its default.
        spelt = {name.strip().lower(): value for name, value in row.items()}
        named = {name: row.get(name, spelt[name.lower()]) for name in parameters if name.lower() in spelt}
        columns = copy.deepcopy({**row, **named} if takes_all else named)
        return self._as_text(await self._require("reset", **columns), "reset")

    async def answer(self, before: Sequence[int], turn: Sequence[int], is_cut: bool, room: int) -> list[int] | None:
        """Return the tokens that lead to the next turn, at most `room` of them, or `None` if the episode is over."""
        dialogue, transcript = self._dialogue, self.transcript
        opening, text = dialogue.opening(before), dialogue.text(turn)
        parsed = dialogue.read(turn, opening, self.tools)
        message: Message
        if parsed is None or (is_cut and "tool_calls" in parsed):
            transcript.malformed_turns += not is_cut
            message, transcript.answer = {"role": "assistant", "content": without_thought(text, opening)}, ""
        else:
            message, transcript.answer = parsed, "" if "tool_calls" in parsed else text
        transcript.messages.append(message)
        transcript.turns, transcript.thought_opening = transcript.turns + 1, opening
        may_go_on, started = transcript.turns != self._max_turns, time.monotonic()
        if is_cut or ("tool_calls" in message and not may_go_on):
            transcript.is_unfinished = True
            return None
        replies = await (self._results(message["tool_calls"]) if "tool_calls" in message else self._step(message))
        transcript.seconds += time.monotonic() - started
        if not replies:
            return None
        with errors_at(f"A reply in the episode of {self._origin}"):
            tokens = dialogue.after(turn, message, replies, self.tools, self._arguments, room) if may_go_on else None
        transcript.messages += replies if tokens is not None else []
        transcript.is_unfinished = tokens is None
        return tokens

    async def finish(self) -> Transcript:
        if self.environment and hasattr(self.environment.instance, "get_reward"):
            self._add_reward(await self._require("get_reward"), "get_reward")
        return self.transcript

    def release(self) -> None:
        """Give the environment back, once the rewards have seen it."""
        if self.environment:
            self._toolbox.give_back(self._name, self.environment)
        self.environment = None

    async def _results(self, calls: list[dict[str, Any]]) -> list[Message]:
        """The calls run together. An environment's share its state, so they keep their order among themselves."""
        in_order = asyncio.Lock()

        async def result(call: dict[str, Any]) -> Message:
            name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
            if self._kind and self.environment and name in self._kind.methods:
                async with in_order:
                    content = await self._call(name, arguments, self.environment)
            else:
                content = await self._call(name, arguments, None)
            return {"role": "tool", "name": name, "content": content}

        self.transcript.calls += len(calls)
        return await asyncio.gather(*map(result, calls))

    async def _call(self, name: str, arguments: dict[str, Any], environment: Environment | None) -> str:
        """A failure is a result too, in the form that TRL gives it."""
        caller = self._toolbox.caller
        if not (tool := getattr(environment.instance, name) if environment else self._toolbox.tools.get(name)):
            return self._failure(f"There is no tool called {name}.")
        thread = environment.thread if environment else caller.thread_for(tool)
        try:
            result = await caller(functools.partial(tool, **arguments), thread)
            text = str(result)  # This may fail too, as for an integer with too many digits.
        except CallTimeout:
            if environment:
                environment.is_reusable = False
            return self._failure(f"The tool did not return within {caller.seconds:g} s.")
        except (Exception, SystemExit) as error:
            if needs_main_thread(error):  # The model is not to blame for this one.
                raise UserError(f"The tool {name} raised {describe_error(error)}. {MAIN_THREAD_ADVICE}") from error
            return self._failure(redact(str(error)) or type(error).__name__)
        finally:
            if not environment:
                thread.close()
        return self._as_text(result if isinstance(result, list) else text, name)

    def _failure(self, cause: str) -> str:
        self.transcript.failed_calls += 1
        return str({"error": cause})

    async def _step(self, message: Message) -> list[Message]:
        if not self._steps:
            return []
        result = await self._require("step", message["content"])
        if not (isinstance(result, tuple | list) and len(result) == 3):
            advice = "If it is a tool, declare its result, as in `-> str`."
            raise self._misbehaved("step", f"{result!r:.60}, and not (reply, reward, done),", advice)
        reply, reward, is_done = result
        self._add_reward(reward, "step")
        if not is_done and reply is None:
            raise self._misbehaved("step", "no reply although it is not done,")
        return [] if is_done else [{"role": "user", "content": self._as_text(reply, "step")}]

    async def _require(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        assert self.environment is not None
        call = functools.partial(getattr(self.environment.instance, method), *arguments, **keywords)
        what = f"The environment's {self.transcript.environment}.{method}"
        return await self._toolbox.require(what, call, self.environment.thread, self._origin)

    def _add_reward(self, reward: Any, method: str) -> None:
        if reward is None:
            return
        value = reward.item() if getattr(reward, "ndim", None) == 0 else reward
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise self._misbehaved(method, f"the reward {reward!r:.60}, which is neither a finite number nor None,")
        self.transcript.reward = (self.transcript.reward or 0.0) + float(value)

    def _as_text(self, value: Any, source: str) -> str:
        """TRL also takes a list of content parts."""
        parts = value if isinstance(value, list) and all(isinstance(each, dict) for each in value) else []
        if any(each.get("type") == "image" and "image" in each for each in parts):
            raise self._misbehaved(source, "an image, and episodes take only text,")
        if parts and all(each.keys() == {"type", "text"} and each["type"] == "text" for each in parts):
            value = "".join(str(each["text"]) for each in parts)
        return "" if value is None else str(value).encode(errors="replace").decode()

    def _misbehaved(self, source: str, what: str, advice: str = "") -> UserError:
        is_method = source not in self._toolbox.tools
        name = f"The environment's {self.transcript.environment}.{source}" if is_method else f"The tool {source}"
        advice = advice or "Correct it, and the same command goes on."
        return UserError(f"{name} returned {what} for {self._origin}. {advice}")
