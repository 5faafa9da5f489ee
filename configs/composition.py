"""Keys that belong together. When a user changes one, the recipe's values that went with the old choice go too."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from configs.keys import flatten, names_an_input, overlaps
from configs.optimizers import takes_argument
from configs.schema import ArchitectureConfig, GroupConfig

_WSD_DECAY = 0.2
_BUILT_IN = "builtin:"
_OF_THE_WEIGHTS = (
    *(f"model.{key}" for key in ArchitectureConfig.model_fields),
    *(f"initialization_{key}" for key in ("revision", "step", "base")),
)


def plain_keys(tree: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(tree)
    return flatten(values)


@dataclass(frozen=True)
class Layer:
    """A user's file over a shipped recipe, or a command over either. `tree` already has its keys."""

    tree: DictConfig
    below: Mapping[str, Any]
    """The values before it, by dotted key."""
    keys: Collection[str]
    """Those that it sets."""
    users_keys: Collection[str] = ()
    """Those below it that the user wrote too."""

    def drop_outlived_values(self) -> None:
        groups = {key.split(".")[2] for key in self.below if key.startswith("trainer.groups.")}
        for group in groups:
            self._follow_schedule(f"trainer.groups.{group}.")
            self._follow_optimizer(f"trainer.groups.{group}.")
        self._either("trainer.max_steps", "trainer.epochs")
        self._follow_data()
        if self._changes("initialization") and self._now("initialization") is not None:
            self._forget(_OF_THE_WEIGHTS)
        inputs = (key for key in self.keys if names_an_input(key) or key.startswith("data.dataset"))
        if any(self._changes(key) for key in inputs if not key.endswith("streaming")):
            self._forget(["trainer.huggingface.private"])  # a recipe publishes only its own model on its own data

    def _follow_schedule(self, group: str) -> None:
        warmup, stable, decay = (f"{group}{phase}_steps" for phase in ("warmup", "stable", "decay"))
        final = f"{group}min_lr_ratio", f"{group}final_lr"
        if self._changes(f"{group}schedule", "wsd"):
            schedule = self._now(f"{group}schedule")
            self._forget([stable, decay, f"{group}floor_steps", *final * (schedule == "constant")], even_users=True)
            if schedule == "wsd":
                self._put(decay, _WSD_DECAY)
        self._either(*final, even_users=True)
        if self._changes(f"{group}lr") and _are_numbers(
            before := self.below.get(f"{group}lr"), self._now(f"{group}lr")
        ):
            for key in (f"{group}initial_lr", f"{group}final_lr"):
                if before and _are_numbers(rate := self._now(key)):
                    self._put(key, rate * self._now(f"{group}lr") / before)
        # The phases of `wsd` go on filling the run.
        steps = self.below.get("trainer.max_steps"), self._now("trainer.max_steps")
        if self._changes(decay) or (_are_numbers(*steps) and steps[1] > steps[0] and self._now(decay)):
            self._forget([stable])
        if self._changes(stable) and self._now(stable) is not None and not any(map(self._now, final)):
            self._forget([decay])
        lengths = self._now(stable), self.below.get(warmup), self._now(warmup)
        if self._changes(warmup) and all(type(length) is int for length in lengths):
            self._put(stable, max(0, lengths[0] + lengths[1] - lengths[2]))

    def _follow_optimizer(self, group: str) -> None:
        if self._changes(f"{group}_target_", GroupConfig.model_fields["target"].default):
            names = {key.removeprefix(group) for key in self.below if key.startswith(group)}
            arguments = names - {*GroupConfig.model_fields, "_target_"} | {"no_weight_decay"}
            if takes_argument(self._now(f"{group}_target_"), "weight_decay"):
                arguments -= {"weight_decay", "no_weight_decay"}
            self._forget(group + name for name in arguments)

    def _follow_data(self) -> None:
        for key in self.keys:
            if key.startswith("data.") and key.endswith(".path") and self._replaces(key):
                within = ["split"] if str(self.below[key]).startswith(_BUILT_IN) else ["name", "revision"]
                self._forget(key.removesuffix("path") + name for name in within)
        if self._now("data.held_out") != 0:  # which frees only what an earlier stage held out
            self._either("data.held_out", "data.eval_dataset", even_users=True)
        if overlaps("data.mixture", self.keys) and self._now("data.mixture"):
            self._forget(["data.dataset"])
        if self._replaces("data.dataset.path"):
            self._forget(["trainer.huggingface.private"])
            if str(self.below.get("data.eval_dataset.path")).startswith(_BUILT_IN):
                self._forget(["data.eval_dataset", "data.max_eval_rows", "trainer.sample_prompts"])

    def _either(self, first: str, second: str, even_users: bool = False) -> None:
        for chosen, other in ((first, second), (second, first)):
            if overlaps(chosen, self.keys) and self._now(chosen) is not None:
                self._forget([other], even_users)

    def _now(self, key: str) -> Any:
        return OmegaConf.select(self.tree, key, throw_on_resolution_failure=False)

    def _changes(self, key: str, default: Any = None) -> bool:
        return key in self.keys and self._now(key) != self.below.get(key, default)

    def _replaces(self, key: str) -> bool:
        return self.below.get(key, "???") not in ("???", self._now(key))

    def _put(self, key: str, value: Any) -> None:
        if not overlaps(key, [*self.keys, *self.users_keys]):
            OmegaConf.update(self.tree, key, value)

    def _forget(self, keys: Iterable[str], even_users: bool = False) -> None:
        protected = [*self.keys, *(() if even_users else self.users_keys)]
        for key in keys:
            for own in [key] if not overlaps(key, protected) else self._parts_of_the_weights(key, protected):
                section, _, name = own.rpartition(".")
                if isinstance(parent := self._now(section), DictConfig) and name in parent.keys():  # noqa: SIM118 (`in` skips missing values)
                    del parent[name]

    def _parts_of_the_weights(self, key: str, protected: Collection[str]) -> list[str]:
        """Of a section such as `model.rope`, the keys that the user left alone."""
        inner = (each for each in self.below if key in _OF_THE_WEIGHTS and each.startswith(f"{key}."))
        return [each for each in inner if not overlaps(each, protected)]


def _are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)
