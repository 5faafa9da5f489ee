"""A conversation with a model, whose earlier turns stay in the sampler's pages."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from horizonlm_base.answer_extraction import without_thought
from horizonlm_base.errors import UserError
from horizonlm_base.pictures import Picture
from collators.chat.dialogue import Dialogue
from collators.chat.messages import Conversation as Rendered
from collators.chat.messages import Message
from collators.sources.base import errors_at
from models.sampling.engine import Engine
from models.sampling.scheduler import Request
from models.sampling.settings import Sampling
from trainers.episodes.episode import Episode, Transcript
from trainers.episodes.toolbox import Toolbox
from trainers.inference.model import FEWER_ANSWERS, SHOWN_BURST
from trainers.inference.sampler import Sampler
from trainers.step.out_of_memory import explaining_out_of_memory

_FIRST_ROOM = 2048  # An engine has room for this many tokens before an answer, or for twice the conversation's.
_MOST_TURNS = 32


class Conversation:
    """The model always sees what its template makes of the messages.

    If that continues the tokens so far, only the new ones are computed. A template that drops earlier thoughts makes
    the model read the conversation again.
    """

    def __init__(
        self,
        sampler: Sampler,
        sampling: Sampling,
        system: str | None = None,
        toolbox: Toolbox | None = None,
        row: Mapping[str, Any] = {},
    ) -> None:
        """The user writes the replies, so an environment in `toolbox` only adds its text and its tools."""
        self._sampler, self._sampling, self._system, self._toolbox = sampler, sampling, system, toolbox
        self.messages: list[Message] = []
        self._engine: Engine | None = None
        self._request: Request | None = None
        self._drawn = 0
        if toolbox and sampler.template:
            self._dialogue = Dialogue(sampler.tokenizer, sampler.template, sampler.stop_ids, toolbox.all_schemas)
            self._episode = Episode(toolbox, self._dialogue, None, "the chat's --row", _MOST_TURNS, steps=False)
            self._observation = toolbox.caller.wait_for(self._episode.reset(row))

    def reply(self, text: str, images: Sequence[str] = ()) -> Iterator[Request | Message]:
        """Yield each turn as it grows, and each tool's result. If that fails or is left, the messages stay."""
        if self._toolbox and images:
            raise UserError("A chat with tools takes no images.")
        if self._toolbox:
            self.messages = yield from self._reply_with_tools(self._toolbox, text)
            return
        parts = [*({"type": "image", "path": path} for path in images), {"type": "text", "text": text}]
        messages = [*self.messages, {"role": "user", "content": parts if images else text}]
        request = yield from self._turn_after(*self._sampler.prompt(messages, self._system))
        answer = self._sampling.before_stop(self._sampler.decode(request.tokens))
        if self._sampler.template and self._sampler.template.is_harmony:  # A cut thought is no final answer.
            answer = without_thought(answer)
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def _reply_with_tools(self, toolbox: Toolbox, text: str) -> Generator[Request | Message, None, list[Message]]:
        """Within one reply, the turns follow each other as in training."""
        episode, dialogue, context = (
            self._episode,
            self._dialogue,
            self._sampler.model.layout.architecture.context_length,
        )
        messages = [*self.messages, {"role": "user", "content": text + self._observation * (not self.messages)}]
        system = [{"role": "system", "content": self._system}] * (self._system is not None)
        with errors_at("the conversation"):
            tokens = dialogue.prompt(Rendered(dialogue.as_text([*system, *messages]), episode.tools or None))
        episode.transcript = transcript = Transcript(environment=episode.transcript.environment)
        while True:
            request, shown = (yield from self._turn_after(tokens)), len(transcript.messages) + 1
            answering = episode.answer(tokens, request.tokens, request.is_truncated, context - len(request.text))
            following = toolbox.caller.wait_for(answering)
            yield from transcript.messages[shown:]
            if following is None:
                break
            tokens = request.text + following
        if "tool_calls" in transcript.messages[-1]:
            raise UserError(f"The model's calls have passed its context, or {_MOST_TURNS} turns.")
        return messages + transcript.messages

    def _turn_after(self, tokens: list[int], pictures: tuple[Picture, ...] = ()) -> Generator[Request, None, Request]:
        sampler, sampling = self._sampler, self._sampling
        (new,) = sampler.model.requests([tokens], sampling, sampling.stop_test(sampler.tokenizer), [pictures])
        engine, request, self._engine, self._request = self._engine, self._request, None, None
        if request and tuple(request.pictures) != pictures:  # Only a prefill reads images, and it needs the tower.
            engine = request = None
        with explaining_out_of_memory("answering", FEWER_ANSWERS):
            if engine is None or len(tokens) > engine.spec.capacity.longest - new.max_tokens:
                engine = request = None  # The old pool must go first.
                room = min(max(_FIRST_ROOM, 2 * len(tokens)), sampler.model.layout.architecture.context_length)
                engine = sampler.model.engine(1, room, sampling._replace(max_tokens=new.max_tokens))
            if request and tokens[: len(request.text)] == request.text:
                engine.scheduler.resume(request, tokens[len(request.text) :], new.max_tokens)
            else:
                if request:
                    engine.scheduler.close(request)
                new.pauses, new.drawn, request = True, self._drawn, new
                engine.scheduler.submit([request])
            for _ in engine.run(most_steps=SHOWN_BURST):
                yield request
        self._engine, self._request, self._drawn = engine, request, request.drawn
        return request
