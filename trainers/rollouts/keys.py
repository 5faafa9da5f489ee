"""The keys that say how a rollout is sampled and scored: its rewards, its groups, its tools and its environments."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from pydantic import (
    Field,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from horizonlm_base.errors import UserError
from configs.schema.base import Harmless
from configs.schema.code import CodeConfig
from configs.schema.rewards import RewardConfig
from configs.schema.trainer import Duration
from trainers.episodes.calling import Caller
from trainers.episodes.toolbox import Code, Toolbox
from trainers.rollouts.sampling import SamplingKeys
from trainers.user_code import UserFiles


class RolloutKeys(SamplingKeys):
    rewards: list[RewardConfig] = Field(default_factory=list)
    """Each reward is `math`, `exact`, `FILE.py:function`, a reward model, or a mapping with the keys below."""
    reward_weights: list[FiniteFloat] | None = None
    """This gives one weight for each reward. By default they are all 1."""
    reward_timeout: Harmless[Duration | None] = 300.0
    """Stop the run if a reward takes longer than this for the answers of one call, including its retries."""
    num_generations: int = Field(default=8, ge=2)
    """The model samples this many answers to each prompt."""
    num_generations_eval: Harmless[PositiveInt | None] = None
    """Each held-out prompt gets this many answers. By default it is `num_generations`, or 1 if they are greedy."""
    temperature: PositiveFloat = 1.0
    """This temperature applies to sampling, and to the probabilities in the loss."""
    temperature_eval: Harmless[NonNegativeFloat | None] = None
    """Held-out prompts are answered at this temperature, or greedily at 0. By default it is `temperature`."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest likeliest tokens that together have this probability."""
    extra_batches: NonNegativeInt = 0
    """An update may draw this many further batches of prompts, to replace its groups whose rewards are all equal."""
    pass_at_k: Harmless[list[PositiveInt]] = Field(default_factory=list)
    """For each k, log `pass@k`: the chance that one of k answers to a prompt passes."""
    pass_threshold: Harmless[float] = 1.0
    """For `pass_at_k`, an answer passes with a reward of at least this."""
    tools: list[CodeConfig] = Field(default_factory=list)
    """The model may call these functions, each given as `FILE.py:function`. They run with your rights."""
    environment: CodeConfig | None = None
    """Each episode takes place in an instance of this `FILE.py:Class`."""
    environments: dict[str, CodeConfig] = Field(default_factory=dict)
    """This gives several environments by name. A row selects one with its column `environment`."""
    max_turns: PositiveInt | None = None
    """An episode ends after this many turns of the model. By default only its tokens are limited."""
    max_reset_length: Harmless[PositiveInt] = 1024
    """Without `data.collator.max_length`, prompts have room for this many tokens from an environment's `reset`."""
    tool_concurrency: Harmless[PositiveInt] = 64
    """A host runs this many calls of tools and environments at once. At 1, plain functions run in the main thread."""
    tool_timeout: Harmless[Duration | None] = 60.0
    """A call of a tool or an environment may take this long."""

    @field_validator("rewards", "reward_weights", "tools", "pass_at_k", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict | int | float) else value

    @model_validator(mode="after")
    def _check_rollout_keys(self) -> Self:
        for key in ("reward_timeout", "tool_timeout"):
            seconds = getattr(self, key) or 0
            if seconds > type(self).model_fields[key].default and seconds >= (self.watchdog_timeout or math.inf):
                raise ValueError(f"watchdog_timeout would end the run before {key} is reached; raise it too")
        if self.top_k == 1:
            raise ValueError("with top_k=1 a prompt's answers are all the same, so they teach nothing; raise it")
        if self.environment and self.environments:
            raise ValueError("give either environment or environments")
        if self.extra_batches and self.max_steps is None:
            raise ValueError("with extra_batches an epoch has no set number of updates, so the rates need max_steps")
        if (most := max(self.pass_at_k, default=0)) > 1 and self.temperature_eval == 0:
            raise ValueError(f"greedy answers are all the same, so they give no pass@{most}; raise temperature_eval")
        if most > self.held_out_group_size:
            raise ValueError(f"pass@{most} needs as many answers to a prompt; set num_generations_eval={most} or more")
        if not self.pass_at_k:
            self.refuse_changed(("pass_threshold",), "without pass_at_k")
        return self

    @property
    def held_out_group_size(self) -> int:
        return self.num_generations_eval or (1 if self.temperature_eval == 0 else self.num_generations)

    @property
    def environments_by_name(self) -> dict[str | None, CodeConfig]:
        return {None: self.environment} if self.environment else dict(self.environments.items())

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environments_by_name)

    def named_code(self) -> dict[str, list[str]]:
        """A judge counts too, since it sends the data and a key to its address."""
        rewards = [f"{each.file}:{each.function}" if each.file else each.url for each in self.rewards]
        return super().named_code() | {
            "rewards": list(filter(None, rewards)),
            "tools": list(map(str, self.tools)),
            "environment": [str(self.environment)] if self.environment else [],
            "environments": [],  # Each entry is named by itself, and a resume takes none from the checkpoint.
            **{f"environments.{name}": [str(each)] for name, each in self.environments.items()},
        }


class GivenCode(NamedTuple):
    """These tools and environments were given from Python, beside those that the keys name."""

    tools: list[Code]
    factories: dict[str | None, Code]

    @classmethod
    def of(cls, tools: Iterable[Code], factory: Code | Mapping[str, Code] | None) -> Self:
        factories: dict[Any, Any] = (
            dict(factory) if isinstance(factory, Mapping) else {None: factory} if factory else {}
        )
        given = cls([tools] if callable(tools) else list(tools), factories)
        if odd := [each for each in (*given.tools, *factories.values()) if not callable(each)]:
            raise UserError(
                f"`tools` takes functions and `environment_factory` a class or a function, not {odd[0]!r:.60}. Name "
                "a file in trainer.tools or trainer.environment."
            )
        return given

    def as_keys(self, keys: RolloutKeys) -> dict[str, Any]:
        """Return the keys that change, so that a checkpoint records the names of this code."""
        changed: dict[str, Any] = {}
        if self.tools:
            in_files = [each for each in keys.tools if not each.is_from_python]
            changed["tools"] = in_files + list(map(CodeConfig.standing_for, self.tools))
        if self.factories:
            if named := [each for each in keys.environments_by_name.values() if not each.is_from_python]:
                raise UserError(f"The trainer is given an environment_factory, and its config names {named[0]}.")
            entries = {name: CodeConfig.standing_for(factory) for name, factory in self.factories.items()}
            changed |= {"environment": entries.pop(None, None), "environments": entries}
        return changed

    def toolbox(self, keys: RolloutKeys, files: UserFiles) -> Toolbox | None:
        """Run the user's files, and gather all tools and environments."""
        if not keys.has_episodes:
            return None
        entries = keys.environments_by_name
        recorded = [each.name for each in (*keys.tools, *entries.values()) if each.is_from_python]
        if len(recorded) != len(self.tools) + len(self.factories):
            raise UserError(
                f"{', '.join(recorded)} came from Python. Give them again as GRPOTrainer(config, tools=[…], "
                "environment_factory=…), or name their file in trainer.tools or trainer.environment."
            )
        tools = [files.find(each.file, each.name, "trainer.tools") for each in keys.tools if not each.is_from_python]
        factories = self.factories or {
            name: files.find(each.file, each.name, "trainer.environment") for name, each in entries.items()
        }
        return Toolbox(tools + self.tools, factories, Caller(keys.tool_concurrency, keys.tool_timeout))
