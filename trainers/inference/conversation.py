"""A conversation with a model, whose earlier turns stay in the sampler's pages."""

from collections.abc import Iterator

from collators.chat.messages import Message
from models.sampling.engine import Engine
from models.sampling.scheduler import Request
from models.sampling.settings import Sampling
from trainers.inference.model import FEWER_ANSWERS, SHOWN_BURST
from trainers.inference.sampler import Sampler
from trainers.step.out_of_memory import explaining_out_of_memory

_FIRST_ROOM = 2048  # An engine has room for this many tokens before an answer, or for twice the conversation's.


class Conversation:
    """The model always sees what its template makes of the messages.

    If that continues the tokens so far, only the new ones are computed. A template that drops earlier thoughts makes
    the model read the conversation again.
    """

    def __init__(self, sampler: Sampler, sampling: Sampling, system: str | None = None) -> None:
        self._sampler, self._sampling, self._system = sampler, sampling, system
        self.messages: list[Message] = []
        self._engine: Engine | None = None
        self._request: Request | None = None
        self._drawn = 0

    def reply(self, text: str) -> Iterator[Request]:
        """Yield the answer as it grows. If that fails or is left, the conversation stays as it was."""
        sampler, sampling, messages = self._sampler, self._sampling, [*self.messages, {"role": "user", "content": text}]
        tokens = sampler.encode(messages, self._system)
        (new,) = sampler.model.requests([tokens], sampling, sampling.stop_test(sampler.tokenizer))
        engine, request, self._engine, self._request = self._engine, self._request, None, None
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
        answer = sampling.before_stop(sampler.decode(request.tokens))
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        self._engine, self._request, self._drawn = engine, request, request.drawn
