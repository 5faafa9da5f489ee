"""The rewards that need no code of the user's. Each gives 1 or 0."""

import functools
from collections.abc import Sequence

from horizonlm_base.patterns import last_match, without_thought
from horizonlm_base.watchdog import TimeIsUp, call_within
from configs.schema.rewards import RewardConfig
from trainers.rollouts.answers import Answer, question_of

_MATH_SECONDS = 10


def score_built_in(config: RewardConfig, answers: Sequence[Answer]) -> list[float]:
    return [float(_earns_reward(config, answer)) for answer in answers]


def _earns_reward(config: RewardConfig, answer: Answer) -> bool:
    reply, pattern = without_thought(answer.text, answer.opening, config.pattern), config.pattern
    if (answer.text or answer.opening) and not reply:
        return False
    if config.name == "regex":
        # A pattern for the whole format may start with the mark that the prompt has written.
        whole = [answer.opening + reply] if reply == answer.text else []
        return any(last_match(str(pattern), text) is not None for text in {reply, *whole})
    reference = without_thought(answer.prompt.references[config.column], pattern=pattern)
    if config.name == "math":
        from trainers.rollouts.mathematics.judging import is_right  # with it comes SymPy

        judge = functools.partial(is_right, reply, reference, question_of(answer.prompt), config.decimal_comma)
        try:
            return call_within(_MATH_SECONDS, judge)
        except TimeIsUp:
            return False
    if pattern is None:
        return reply.strip() == reference.strip()
    return last_match(pattern, reply) == (last_match(pattern, reference) or reference.strip())
