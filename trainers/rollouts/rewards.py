"""The entries of `trainer.rewards` as callables: built-in rewards, the user's functions, and reward models."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.sharding import Mesh

from horizonlm_base.answer_extraction import last_match, without_thought
from horizonlm_base.errors import UserError
from horizonlm_base.watchdog import CallTimeout, call_within
from collators.chat.messages import Message
from collators.prompts import as_reference
from configs.schema import RunConfig
from configs.schema.data import IN_MEMORY
from configs.schema.rewards import RewardConfig
from sharding import hosts
from trainers.episodes.toolbox import Toolbox
from trainers.rollouts.functions import ENVIRONMENTS, EPISODES, RewardFunction, UserReward, load_functions
from trainers.rollouts.judge import Judge
from trainers.rollouts.sampling import question_text
from trainers.rollouts.types import Completion, Reward
from trainers.user_code import UserFiles

if TYPE_CHECKING:
    from trainers.inference.reward_model import RewardModel

_FROM_PYTHON = f"{IN_MEMORY}rewards"  # This is the `file` of a function that was passed to the trainer.
_MATH_SECONDS = 10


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

        self._entries = [(each.label, each.model) for each in entries if each.model and not each.name]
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
        self,
        entries: Sequence[RewardConfig],
        functions: Sequence[RewardFunction],
        weights: Sequence[float] | None,
        timeout: float | None,
        files: UserFiles | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        self._of_environments = toolbox.reward_names if toolbox else []
        if not (count := len(entries)) and not self._of_environments:
            raise UserError("GRPO needs a reward. Add one such as 'trainer.rewards=[math]' or '…=[FILE.py:function]'.")
        if weights is not None and len(weights) != count:
            raise UserError(f"trainer.reward_weights has {len(weights)} values for {count} rewards. Give one for each.")
        if weights is not None and not any(weights) and not self._of_environments:
            raise UserError("trainer.reward_weights are all 0, so no answer can beat another. Raise one.")
        if len(named := [each.label for each in entries if each.file == _FROM_PYTHON]) != len(functions):
            raise UserError(
                f"The rewards {', '.join(named)} were functions given from Python. Give them again as "
                "GRPOTrainer(config, rewards=[…]), or name their file in trainer.rewards."
            )
        in_files = [(each.file, str(each.function)) for each in entries if each.file and each.file != _FROM_PYTHON]
        loaded, given = iter(load_functions(files or UserFiles(), in_files)), iter(functions)
        labels = [each.label for each in entries]
        taken = labels + self._of_environments
        self._names = [f"{label}_{n}" if taken.count(label) > 1 else label for n, label in enumerate(labels, 1)]
        self._sources = [
            UserReward(name, each, next(given if each.file == _FROM_PYTHON else loaded), timeout) if each.file else each
            for name, each in zip(self._names, entries, strict=True)
        ]
        self._weights = weights or [1.0] * count
        self._models: dict[str, RewardModel] = {}
        self._judges = {
            name: Judge(name, each, hosts.count()) for name, each in zip(self._names, entries, strict=True) if each.url
        }
        offered = [EPISODES, *[ENVIRONMENTS] * bool(toolbox.kinds)] if toolbox else []
        self.signatures = [each.signature(offered) for each in self._sources if isinstance(each, UserReward)]

    def load(self, mesh: Mesh, config: RunConfig, models: RewardModels) -> list[Reward]:
        """Return the callable rewards. The first call loads the reward models onto the mesh."""
        rewards = []
        for name, weight, source in zip(self._names, self._weights, self._sources, strict=True):
            if isinstance(source, UserReward):
                rewards.append(
                    Reward(name, weight, source, is_concurrent=source.is_concurrent, is_by_group=source.is_by_group)
                )
            elif judge := self._judges.get(name):
                rewards.append(Reward(name, weight, judge, is_concurrent=True, is_by_group=True, is_judge=True))
            elif source.model is None:
                rewards.append(Reward(name, weight, functools.partial(score_built_in, source), is_by_group=True))
            else:
                if name not in self._models:
                    self._models[name] = models.load(source.model, config, mesh)
                score = functools.partial(_score_with_model, self._models[name])
                rewards.append(Reward(name, weight, score, is_collective=True))
        own = [
            Reward(name, 1.0, functools.partial(_score_of_environment, name), is_by_group=True)
            for name in self._of_environments
        ]
        return rewards + own


def _score_of_environment(name: str, completions: Sequence[Completion], _context: object) -> list[float | None]:
    transcripts = (each.transcript for each in completions)
    return [each.reward if each and each.environment == name else None for each in transcripts]


def score_built_in(config: RewardConfig, completions: Sequence[Completion], _context: object = None) -> list[float]:
    """The rewards `math`, `exact` and `regex` give each completion 1 or 0."""
    return [float(_earns_reward(config, completion)) for completion in completions]


def _earns_reward(config: RewardConfig, completion: Completion) -> bool:
    prefill, opening, pattern = completion.prompt.prefill, completion.thought_opening, config.pattern
    text = prefill + completion.text
    reply = without_thought(text, opening, pattern)
    if (text or opening) and not reply:
        return False
    # A prefill may be a part of the result, such as `{"`, or only lead up to it, such as `Answer:`.
    readings = {reply, reply.removeprefix(without_thought(prefill, pattern=pattern))}
    if config.name == "regex":
        # A pattern for the whole format may start with the mark that the prompt has written.
        whole = [opening + reply] if reply == text else []
        return any(last_match(str(pattern), each) is not None for each in {*readings, *whole})
    reference = without_thought(completion.prompt.references[config.column], pattern=pattern)
    if config.name == "math":
        from trainers.rollouts.mathematics.judging import is_right  # This is lazy because SymPy is slow to import.

        judge = functools.partial(is_right, reply, reference, question_text(completion.prompt), config.decimal_comma)
        try:
            return call_within(_MATH_SECONDS, judge)
        except CallTimeout:
            return False
    found = [each.strip() if pattern is None else last_match(pattern, each) for each in readings]
    expected = (pattern and last_match(pattern, reference)) or reference.strip()
    return as_reference(expected) in map(as_reference, found)


def _score_with_model(model: "RewardModel", completions: Sequence[Completion], _context: object) -> list[float]:
    """If the policy saw a prompt through its chat template, the reward model sees the messages through its own."""
    prompts = [each.prompt.messages or each.prompt.content for each in completions]
    replies = [
        each.prompt.prefill + each.text if isinstance(prompt, str) else _spoken_turns(each)
        for prompt, each in zip(prompts, completions, strict=True)
    ]
    return model.score(prompts, replies, [f"An answer to {each.prompt.origin}," for each in completions])


def _spoken_turns(completion: Completion) -> list[Message]:
    """Calls and their results are left out, since few reward models' templates have a place for them."""
    earlier = completion.transcript.messages[:-1] if completion.transcript else []
    spoken = [each for each in earlier if each["role"] != "tool" and "tool_calls" not in each]
    last = {"role": "assistant", "content": completion.prompt.prefill + completion.text}
    return [*({"role": each["role"], "content": each["content"]} for each in spoken), last]
