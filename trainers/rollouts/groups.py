"""Updates from groups of answers to each prompt, each answer with its advantage over the others."""

import contextlib
import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from collators.prompts import group_examples
from collators.update_batch import UpdateBatch
from configs.schema import RunConfig
from trainers.rollouts.answers import HELD_OUT, Answer, answer_prompts, mean_of, prompt_batches, sample_of
from trainers.rollouts.rewards import Reward, Scores, score_answers
from trainers.step.predictions import Sums
from trainers.storage.metrics_file import ROLLOUTS_FILE, SAMPLES_FILE
from trainers.updates import Bookmark, OfflineUpdates, Update, update_of

EXTRAS = ("advantage", "share", "sampled_log_prob", "is_stale")
"""For each target. `share` weighs it in the loss, and it is stale once the weights that sampled it have changed."""
UNSCORED = "answers got None from every reward, so they teach nothing"
NO_SIGNAL = (
    "prompts left their whole update without a signal, since each one's answers had equal rewards. If that goes on, "
    f"see in {SAMPLES_FILE} whether the reward fits the answers, or the task is too hard or too easy"
)
NO_SIGNAL_ADVICE = (
    "GRPO learns only where the answers to one prompt get different rewards, and never from None or, with "
    f"trainer.mask_truncated_completions, from a cut answer. See in {SAMPLES_FILE} whether trainer.rewards fits the "
    "answers, data.collator.max_completion_length cuts them, or the task is too hard or too easy."
)
_STD_FLOOR = 1e-4
_LARGEST_SCALED, _LARGEST_UNSCALED = 1e100, 1e15
"""Of a reward. The deviation squares it in float64. Where none divides it, so does the gradient's norm in float32."""


class _Lesson(NamedTuple):
    """All that the updates on one batch of answers need, as plain data: a state saved between them holds it."""

    groups: list[Any]
    """Each prompt's tokens, and for each answer with a gradient its tokens, their log-probabilities, its advantage."""
    sums: dict[str, Any]
    origins: list[str]
    is_last: bool
    ends_epoch: bool

    @property
    def has_signal(self) -> bool:
        return any(np.float32(advantage) for _, answers in self.groups for *_, advantage in answers)


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """`[prompts, answers]` each. An answer with NaN has no part in the mean or the deviation, and gets 0."""
    scored = np.ma.masked_invalid(rewards)
    centred = (scored - scored.mean(axis=1, keepdims=True)) * _has_signal(rewards)[:, None]
    if scale != "none":
        deviation = scored.std(axis=1, ddof=1, keepdims=True) if scale == "group" else scored.std(ddof=1)
        centred = centred / (deviation + _STD_FLOOR)
    return np.ma.filled(centred, 0.0)


def _has_signal(rewards: np.ndarray) -> np.ndarray:
    """Told by the rewards themselves, since the mean of equal numbers may round to another."""
    return np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)


@dataclass(frozen=True)
class GroupUpdates:
    config: RunConfig
    offline: OfflineUpdates
    rewards: Sequence[Reward]
    is_held_out: bool = False
    """Then answers are only scored, and the loss is minus their mean reward."""

    @contextlib.contextmanager
    def open(self, start: Bookmark) -> Iterator[Iterator[Update]]:
        with prompt_batches(self.offline, start, self.offline.pipeline.collate) as batches:
            yield self._assessments(batches, start) if self.is_held_out else self._updates(batches, start)

    @property
    def _total_steps(self) -> int | None:
        return self.offline.total_steps or self.config.trainer.max_steps

    def _assessments(self, batches: Iterator[UpdateBatch], start: Bookmark) -> Iterator[Update]:
        keys: Any = self.config.trainer
        for batch in batches:
            _, scores, sums, _ = self._roll_out(
                batch, keys.num_generations_eval or keys.num_generations, HELD_OUT, start.step
            )
            total, count = mean_of(scores.totals)
            yield update_of([], batch, self.offline.learner.programs)._replace(
                sums=sums | {"loss": -total, "divisor": count}
            )

    def _updates(self, batches: Iterator[UpdateBatch], start: Bookmark) -> Iterator[Update]:
        keys: Any = self.config.trainer
        steps = itertools.count(start.step + 1)
        if state := start.source_state:
            lesson = _Lesson(*state["lesson"])
            batch = UpdateBatch([], lesson.origins, Counter(), start.position, lesson.is_last, lesson.ends_epoch)
            for iteration in range(state["iterations_done"], keys.num_iterations):
                next(steps)
                yield self._update(lesson, batch, iteration)
        for batch in batches:
            step = next(steps)
            answers, scores, sums, seconds = self._roll_out(batch, keys.num_generations, step, step - 1)
            advantages = advantages_of(scores.totals.reshape(-1, keys.num_generations), keys.scale_rewards).ravel()
            batch.notices += Counter({NO_SIGNAL: 0 if advantages.any() else len(batch.beside)})
            lesson = self._lesson(batch, answers, advantages, sums)
            records = self._records(answers, scores, advantages)
            yield self._update(lesson, batch, 0)._replace(seconds=seconds, records=records)
            for iteration in range(1, keys.num_iterations):
                next(steps)
                yield self._update(lesson, dataclasses.replace(batch, notices=Counter()), iteration)

    def _roll_out(
        self, batch: UpdateBatch, count: int, update: int, steps_done: int
    ) -> tuple[list[Answer], Scores, Sums, dict[str, float]]:
        keys: Any = self.config.trainer
        collator: Any = self.offline.pipeline.collate
        answers, sums, sampling = answer_prompts(
            self.offline, batch, collator.tokenizer, count, self.config.seed, update
        )
        started, state = time.monotonic(), SimpleNamespace(global_step=steps_done, max_steps=self._total_steps)
        assert self.offline.policy is not None
        largest = _LARGEST_UNSCALED if keys.scale_rewards == "none" else _LARGEST_SCALED
        scores = score_answers(
            self.rewards, answers, count, state, keys.reward_timeout, self.offline.policy.on_progress, largest
        )
        batch.notices += Counter({UNSCORED: int(np.isnan(scores.totals).sum())})
        sums["reward"] = mean_of(scores.totals)
        if count > 1:
            by_group = scores.totals.reshape(-1, count)
            sums["reward_std"] = mean_of(np.ma.masked_invalid(by_group).std(axis=1, ddof=1).filled(np.nan))
            sums["frac_reward_zero_std"] = mean_of(~_has_signal(by_group))
        sums |= {f"rewards/{name}/mean": mean_of(values) for name, values in scores.by_reward.items()}
        sums |= {f"logged/{name}": pair for name, pair in scores.metrics.items()}
        return answers, scores, sums, {"sampling": sampling, "scoring": time.monotonic() - started}

    def _lesson(self, batch: UpdateBatch, answers: list[Answer], advantages: np.ndarray, sums: Sums) -> _Lesson:
        keys: Any = self.config.trainer
        groups: list[Any] = [(prompt.tokens, []) for prompt in batch.beside]
        tokens = 0
        for index, (answer, advantage) in enumerate(zip(answers, advantages.tolist(), strict=True)):
            if answer.is_cut and keys.mask_truncated_completions:
                continue
            tokens += len(answer.tokens)
            if advantage or keys.beta:
                groups[index // keys.num_generations][1].append((answer.tokens, answer.log_probs, advantage))
        # The divisors count the answers that are not computed too. The rows add only the totals.
        longest = self.config.data.collator.max_completion_length  # type: ignore[attr-defined]
        divisor = {"dapo": tokens, "grpo": len(answers), "dr_grpo": len(answers) * longest}[keys.loss_type]
        counts = {name: [0, tokens] for name in ["kl"] * bool(keys.beta) + ["clip_ratio"] * (keys.num_iterations > 1)}
        plain = {name: pair.tolist() for name, pair in sums.items()} | counts | {"loss": 0.0, "divisor": divisor}
        return _Lesson([each for each in groups if each[1]], plain, batch.origins, batch.is_last, batch.ends_epoch)

    def _update(self, lesson: _Lesson, batch: UpdateBatch, iteration: int) -> Update:
        keys: Any = self.config.trainer
        programs, examples = self.offline.learner.programs, []
        # LongRoPE and the balancing loss go by the example, so a group's cuts must then not depend on the plan.
        is_by_example = programs.layout.architecture.rope.long_from or keys.router_aux_loss_weight
        room = self.config.data.collator.longest_example if is_by_example else programs.plan.lane_tokens
        for prompt, answers in lesson.groups:
            extras = [
                dict(
                    zip(
                        EXTRAS,
                        (advantage, 1 / len(ids) if keys.loss_type == "grpo" else 1, log_probs, iteration > 0),
                        strict=True,
                    )
                )
                for ids, log_probs, advantage in answers
            ]
            examples += group_examples(prompt, [ids for ids, *_ in answers], extras, room)
        is_final = iteration + 1 == keys.num_iterations
        batch = dataclasses.replace(batch, is_last=batch.is_last and is_final, ends_epoch=batch.ends_epoch and is_final)
        state = None if is_final else {"iterations_done": iteration + 1, "lesson": list(lesson)}
        seconds = {"sampling": 0.0, "scoring": 0.0}
        return update_of(examples, batch, programs)._replace(
            source_state=state, sums=lesson.sums, seconds=seconds, has_signal=lesson.has_signal
        )

    def _records(self, answers: list[Answer], scores: Scores, advantages: np.ndarray) -> dict[str, list[dict]]:
        keys: Any = self.config.trainer

        def number(value: float) -> float | None:
            return None if np.isnan(value) else float(value)

        def whole(index: int, answer: Answer) -> dict[str, Any]:
            return {
                "origin": answer.prompt.origin,
                "prompt": answer.prompt.content,
                "completion": answer.text,
                "reward": number(scores.totals[index]),
                "rewards": {name: number(values[index]) for name, values in scores.by_reward.items()},
                "advantage": float(advantages[index]),
                "truncated": answer.is_cut,
                "prompt_ids": answer.prompt.tokens,
                "completion_ids": answer.tokens,
                "log_probs": answer.log_probs,
            } | ({"logged": scores.extras[index]} if scores.extras[index] else {})

        records: dict[str, list[dict]] = {SAMPLES_FILE: []}
        if answers:  # the best and the worst answer of the first group that has both
            first = int(advantages.astype(bool).argmax()) // keys.num_generations * keys.num_generations
            own = advantages[first : first + keys.num_generations]
            for index in dict.fromkeys((first + own.argmax(), first + own.argmin())):
                records[SAMPLES_FILE].append(sample_of(answers[index]) | {"reward": number(scores.totals[index])})
        return records | (
            {ROLLOUTS_FILE: list(itertools.starmap(whole, enumerate(answers)))} if keys.log_rollouts else {}
        )
