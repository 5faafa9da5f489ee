"""From a config's entries and the user's functions to rewards that can be called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import Mesh

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from configs.schema.data import IN_MEMORY
from configs.schema.rewards import RewardConfig
from trainers.rollouts.answers import Answer
from trainers.rollouts.built_in_rewards import score_built_in
from trainers.rollouts.own_rewards import call_function, completion_of, load_functions, required_parameters
from trainers.rollouts.rewards import Reward

_GIVEN = f"{IN_MEMORY}rewards"


def with_functions(config: RunConfig, functions: Sequence[Callable[..., Any]]) -> RunConfig:
    """With an entry for each after the others, so that a checkpoint knows their names."""
    if odd := [each for each in functions if not callable(each)]:
        raise UserError(f"`rewards` takes functions, not {odd[0]!r:.60}. Name any other in trainer.rewards.")
    if not (functions and hasattr(config.trainer, "rewards")):
        return config
    entries = [each for each in config.trainer.rewards if each.file != _GIVEN]
    entries += [RewardConfig(file=_GIVEN, function=getattr(each, "__name__", "function")) for each in functions]
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"rewards": entries})})


class RewardModels:
    """Each is opened once, so the one that is planned for and fingerprinted is the one that scores.

    The imports wait until they are needed, since with them comes the Hub client.
    """

    def __init__(self, entries: Sequence[RewardConfig]) -> None:
        from trainers.storage.stored_model import open_model

        self._entries = [(each.label, each.model) for each in entries if each.model]
        self._open = functools.cache(open_model)

    def reserved_bytes(self, config: RunConfig, mesh: Mesh) -> dict[str, int]:
        """Of their weights on one device, as a part of the memory plan."""
        if not self._entries:
            return {}
        from trainers.inspection.reward_model import reward_model_layout

        layouts = [reward_model_layout(self._open(model), config, mesh) for _, model in self._entries]
        longest: int = config.data.collator.max_completion_length  # type: ignore[attr-defined]
        for (label, _), layout in zip(self._entries, layouts, strict=True):
            if longest >= (positions := layout.architecture.context_length):
                raise UserError(
                    f"The reward model {label} reads {positions:,} tokens, which a prompt with an answer of "
                    f"{longest:,} would pass. Lower data.collator.max_completion_length, or take another reward model."
                )
        return {"reward models": sum(each.bytes_per_device()["weights"] for each in layouts)}

    def fingerprints(self) -> dict[str, str]:
        """No saved state holds a reward model, so a resume must find the same one."""
        from trainers.inputs.companions import fingerprint_weights

        return {f"reward model {label}": fingerprint_weights(self._open(model)) for label, model in self._entries}

    def load(self, model: str, config: RunConfig, mesh: Mesh) -> Any:
        from trainers.inspection.reward_model import RewardModel

        return RewardModel(self._open(model), config, mesh)


class RewardSet:
    """The user's files run when it is made, so that a mistake in them shows before anything is compiled."""

    def __init__(
        self, entries: Sequence[RewardConfig], functions: Sequence[Callable[..., Any]], weights: Sequence[float] | None
    ) -> None:
        if not (count := len(entries)):
            raise UserError("GRPO needs a reward. Add one such as 'trainer.rewards=[math]' or '…=[FILE.py:function]'.")
        if weights is not None and len(weights) != count:
            raise UserError(f"trainer.reward_weights has {len(weights)} values for {count} rewards. Give one for each.")
        if weights is not None and not any(weights):
            raise UserError("trainer.reward_weights are all 0, so no answer can beat another. Raise one.")
        if len(named := [each.label for each in entries if each.file == _GIVEN]) != len(functions):
            raise UserError(
                f"The rewards {', '.join(named)} were functions given from Python. Give them again as "
                "GRPOTrainer(config, rewards=[…]), or name their file in trainer.rewards."
            )
        in_files = [(each.file, str(each.function)) for each in entries if each.file and each.file != _GIVEN]
        loaded, given = iter(load_functions(in_files)), iter(functions)
        self._sources = [next(given if each.file == _GIVEN else loaded) if each.file else each for each in entries]
        labels = [each.label for each in entries]
        self._names = [f"{label}_{n}" if labels.count(label) > 1 else label for n, label in enumerate(labels, 1)]
        self._weights = weights or [1.0] * count
        self._models: dict[str, Any] = {}
        self.parameters = [name for each in filter(callable, self._sources) for name in required_parameters(each)]

    def on(self, mesh: Mesh, config: RunConfig, models: RewardModels) -> list[Reward]:
        """With the reward models loaded, once."""
        rewards = []
        for name, weight, source in zip(self._names, self._weights, self._sources, strict=True):
            if not isinstance(source, RewardConfig):
                rewards.append(Reward(name, weight, functools.partial(call_function, source)))
            elif source.model is None:
                rewards.append(Reward(name, weight, lambda answers, _, own=source: score_built_in(own, answers)))  # type: ignore[misc]
            else:
                if name not in self._models:
                    self._models[name] = models.load(source.model, config, mesh)
                rewards.append(Reward(name, weight, functools.partial(_ask, self._models[name]), is_collective=True))
        return rewards


def _ask(model: Any, answers: Sequence[Answer], _: dict[str, Any]) -> list[float]:
    """What the model was asked in its chat template, the reward model reads in its own."""
    prompts = [answer.prompt.messages or answer.prompt.content for answer in answers]
    completions = [completion_of(prompt, each.text) for prompt, each in zip(prompts, answers, strict=True)]
    return model.score(prompts, completions, [f"An answer to {each.prompt.origin}," for each in answers])
