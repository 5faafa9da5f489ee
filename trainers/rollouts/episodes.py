"""Sampling a rollout of episodes, each of which goes on as soon as its own tools have answered.

A host plays the episodes of its share of the groups. Between two bursts of the sampler the hosts exchange the replies
that are ready, so they all make the same calls to the scheduler.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import queue
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError
from horizonlm_base.threads import in_background
from collators.chat.dialogue import Dialogue
from collators.chat.messages import Conversation
from collators.examples import UpdateBatch
from collators.prompts import Prompt
from collators.sources.base import errors_at
from collators.unused import repeats
from models.sampling.engine import Engine
from models.sampling.scheduler import Request
from models.sampling.settings import Sampling
from sharding import hosts
from trainers.episodes.episode import Episode, Transcript
from trainers.episodes.toolbox import Toolbox
from trainers.rollouts.collator import ENVIRONMENT_COLUMN
from trainers.rollouts.sampling import RolloutSampler, total_and_count
from trainers.rollouts.types import Completion
from trainers.step.predictions import Sums
from trainers.updates import OfflineUpdates

_BURST = 8  # A turn that has ended, or a reply that is ready, waits for at most this many decoding steps.
_POLL_SECONDS = 0.01
_DROPPED = "prompts were dropped, since with their environment's text they pass data.collator.max_length"
EPISODE_CHARTS = {
    "Turns an episode": "(initial_)?(eval_)?episodes/turns",
    "Tool calls an episode": "(initial_)?(eval_)?tools/call_frequency",
    "Share of calls that fail": "(initial_)?(eval_)?tools/failure_frequency",
    "Seconds an episode waits for tools": "tools/seconds",
}


class Stage(NamedTuple):
    """All episodes of a run share these."""

    toolbox: Toolbox
    dialogue: Dialogue
    max_turns: int | None
    longest_prompt: int
    drops_longer: bool


@dataclasses.dataclass
class _Record:
    """Every host keeps this of each episode."""

    prompt: Prompt
    mask: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)
    entropies: list[float] = dataclasses.field(default_factory=list)
    transcript: Transcript | None = None
    episode: Episode | None = None
    """Only the host that plays it has this."""


class EpisodeSampler(RolloutSampler):
    def __init__(
        self,
        offline: OfflineUpdates,
        batch: UpdateBatch,
        tokenizer: Any,
        sampling: Sampling,
        step: int,
        draw: int,
        stage: Stage,
    ) -> None:
        """This resets the environments, whose texts complete the prompts."""
        super().__init__(offline, batch, tokenizer, sampling, step, draw)
        self._stage, self._inbox, self._waited, size = stage, stage.toolbox.caller.inbox, 0.0, sampling.n
        records = [_Record(prompt) for prompt in self._prompts]
        self._played = records[self.own.start * size : self.own.stop * size]
        with doing("resetting the environments"):
            opened = hosts.from_all("the prompts", lambda: stage.toolbox.caller.wait_for(self._open_all(self._played)))
        for record, changed in zip(records, itertools.chain(*opened), strict=True):
            record.prompt = record.prompt._replace(**changed)
        too_long = {at // size for at, each in enumerate(records) if len(each.prompt.tokens) > stage.longest_prompt}
        batch.notices += Counter({_DROPPED: len(too_long)})
        kept = [at for at in range(len(records)) if at // size not in too_long]
        self._records = [records[at] for at in kept]
        self._prompts, self._keys = [each.prompt for each in self._records], [self._keys[at] for at in kept]
        self.own = range(*(end - sum(at < end for at in too_long) for end in (self.own.start, self.own.stop)))

    def close(self) -> None:
        for episode in filter(None, (each.episode for each in self._played)):
            episode.release()

    async def _open_all(self, records: Sequence[_Record]) -> list[dict[str, Any]]:
        return await asyncio.gather(*map(self._open, records))

    async def _open(self, record: _Record) -> dict[str, Any]:
        """Return the fields of the prompt that the environment's text has changed."""
        (toolbox, dialogue, max_turns, longest, drops_longer), prompt = self._stage, record.prompt
        row = dict(prompt.columns)
        selecting = (column for column in prompt.columns if column.strip().lower() == ENVIRONMENT_COLUMN)
        name = None if None in toolbox.schemas else str(row.pop(next(selecting))).strip()
        record.episode = Episode(toolbox, dialogue, name, prompt.origin, max_turns, prompt.template_arguments)
        text = await record.episode.reset(row)
        self.policy.on_progress()
        *before, last = prompt.messages or []
        # TRL takes only the column `prompt`, so its environments may build their text from one such as `question`.
        asked = "" if row.get("prompt") is None and repeats(text, last["content"]) else last["content"]
        if not (asked + text).strip() and not before:
            raise UserError(
                f"{prompt.origin} has no prompt, and the environment's `reset` returns no text. Add either."
            )
        if not text:
            return {}
        shown = [*before, last | {"content": asked + dialogue.as_text(text)}]
        with errors_at(prompt.origin):
            tokens = dialogue.prompt(
                Conversation(shown, record.episode.tools or None, arguments=prompt.template_arguments)
            )
        if len(tokens) > longest and not drops_longer:
            raise UserError(
                f"With its environment's text, the prompt of {prompt.origin} has {len(tokens):,} tokens, and there is "
                f"room for {longest:,}. Raise trainer.max_reset_length, as far as the model's context allows."
            )
        messages = [*before, last | {"content": asked + text}]
        content = asked + text if isinstance(prompt.content, str) else messages
        return {"tokens": tokens, "messages": messages, "content": content}

    def _play(self, engine: Engine, requests: Sequence[Request]) -> Iterator[list[Request] | None]:
        scheduler, awaited = engine.scheduler, 0
        ready, under_way = queue.SimpleQueue[Future](), set[Future]()
        for request in requests:
            request.pauses = True
        scheduler.submit(requests)
        try:
            while scheduler.has_work or awaited:
                has_sampled, finished = scheduler.has_work, []
                for request in engine.advance(_BURST) if has_sampled else ():
                    if request.has_ended:
                        awaited += 1
                        if future := self._hand_over(request):
                            under_way.add(future)
                            future.add_done_callback(ready.put)
                replies = self._replies(ready, under_way, waits=not scheduler.has_work) if awaited else []
                for number, reply in replies:
                    request, record, awaited = requests[number], self._records[number], awaited - 1
                    if isinstance(reply, dict):
                        record.transcript = Transcript(**reply)
                        scheduler.close(request)
                        finished.append(request)
                    else:
                        record.mask += [0] * len(reply)
                        record.log_probs += [0.0] * len(reply)
                        scheduler.resume(request, reply, self._sampling.max_tokens - len(record.mask))
                yield finished if has_sampled or replies else None
        finally:
            for future in under_way:
                future.cancel()

    def _hand_over(self, request: Request) -> Future | None:
        """Note a turn that has ended. If its episode is this host's, start to answer it."""
        record, turn = self._records[request.number], request.tokens
        record.mask += [1] * len(turn)
        record.log_probs += request.log_probs
        record.entropies += request.entropies
        before, room = request.text[: -len(turn)], self._sampling.max_tokens - len(record.mask) - 1

        async def answer(episode: Episode) -> tuple[int, list[int] | dict[str, Any]]:
            tokens = await episode.answer(before, turn, request.is_truncated, room)
            return request.number, dataclasses.asdict(await episode.finish()) if tokens is None else tokens

        return in_background(answer(record.episode)) if record.episode else None

    def _replies(self, ready: queue.SimpleQueue[Future], under_way: set[Future], waits: bool) -> list[Any]:
        """Collect all hosts' replies that are ready, each as its episode's number with tokens or a transcript."""
        started, done = time.monotonic(), list[Future]()
        with contextlib.suppress(queue.Empty):
            while True:
                done.append(ready.get(waits and not done, _POLL_SECONDS))
        under_way.difference_update(done)
        replies = hosts.from_all("the tools' replies", lambda: [each.result() for each in done])
        self._waited += waits * (time.monotonic() - started)
        return [each for host in replies for each in host]

    def _completion(self, request: Request) -> Completion:
        record = self._records[request.number]
        transcript, held = record.transcript, record.episode and record.episode.environment
        assert transcript is not None
        return Completion(
            record.prompt,
            request.text[len(record.prompt.tokens) :],
            record.log_probs,
            transcript.answer,
            request.is_truncated,
            transcript.thought_opening,
            record.mask,
            transcript,
            held.instance if held else None,
        )

    def _sums(self, requests: Sequence[Request]) -> Sums:
        transcripts = [each.transcript for each in self._records if each.transcript]
        calls, failed = (sum(getattr(each, name) for each in transcripts) for name in ("calls", "failed_calls"))
        sums = {
            "entropy": total_and_count([each for record in self._records for each in record.entropies]),
            "episodes/turns": total_and_count([each.turns for each in transcripts]),
            "episodes/unfinished_ratio": total_and_count([each.is_unfinished for each in transcripts]),
            "tools/seconds": total_and_count([each.seconds for each in transcripts]),
            "sampling/waiting_s": total_and_count([hosts.exchange("the time waited", self._waited)[0]]),
        }
        of_tools = {
            "tools/call_frequency": np.array([calls, len(transcripts)], np.float64),
            "tools/failure_frequency": np.array([failed, calls], np.float64),
            "tools/malformed_ratio": total_and_count([each.malformed_turns > 0 for each in transcripts]),
        }
        return sums | (of_tools if self._stage.toolbox.all_schemas else {})
