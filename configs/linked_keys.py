"""Keys that go together: when the user changes one, the recipe's values that went with the old choice follow."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from configs.keys import flatten, names_an_input, overlaps
from configs.optimizers import takes_argument
from configs.schema import ArchitectureConfig, GroupConfig

_WSD_DECAY_SHARE = 0.2
_BUILT_IN_DATA = "builtin:"
_DESCRIBE_THE_WEIGHTS = (
    *(f"model.{key}" for key in ArchitectureConfig.model_fields),
    *(f"initialization_{key}" for key in ("revision", "step", "base")),
)


def flat_values(tree: DictConfig) -> dict[str, Any]:
    """Return the tree as `{dotted key: value}`, with `${…}` unresolved."""
    values: Any = OmegaConf.to_container(tree)
    return flatten(values)


def update_linked_keys(
    tree: DictConfig, before: Mapping[str, Any], keys: Collection[str], file_keys: Collection[str] = ()
) -> None:
    """Adjust or remove the values in `tree` that no longer fit, now that a file or a command has set `keys`.

    `before` has the earlier values by dotted key. `file_keys` are those of them that the user's own file set.
    """
    edit = _Edit(tree, before, keys, file_keys)
    for group in {key.split(".")[2] for key in before if key.startswith("trainer.groups.")}:
        _follow_schedule(edit, f"trainer.groups.{group}.")
        _follow_optimizer(edit, f"trainer.groups.{group}.")
    edit.keep_one_of("trainer.max_steps", "trainer.epochs")
    _follow_data(edit)
    if edit.changes("initialization") and edit.value("initialization") is not None:
        edit.remove(_DESCRIBE_THE_WEIGHTS)
    inputs = (key for key in keys if names_an_input(key) or key.startswith("data.dataset"))
    if any(edit.changes(key) for key in inputs if not key.endswith("streaming")):
        edit.remove(["trainer.huggingface.private"])  # A recipe publishes only its own model on its own data.


@dataclass(frozen=True)
class _Edit:
    """A config before and after `keys` were set. Its methods leave those alone, and by default `file_keys` too."""

    tree: DictConfig
    before: Mapping[str, Any]
    keys: Collection[str]
    file_keys: Collection[str]

    def value(self, key: str) -> Any:
        return OmegaConf.select(self.tree, key, throw_on_resolution_failure=False)

    def changes(self, key: str, default: Any = None) -> bool:
        return key in self.keys and self.value(key) != self.before.get(key, default)

    def replaces(self, key: str) -> bool:
        """Tell whether the key had a value, and now has another."""
        return self.before.get(key, "???") not in ("???", self.value(key))

    def adjust(self, key: str, value: Any) -> None:
        if not overlaps(key, [*self.keys, *self.file_keys]):
            OmegaConf.update(self.tree, key, value)

    def keep_one_of(self, first: str, second: str, even_from_file: bool = False) -> None:
        """Where one of two alternative keys was just set, remove the other."""
        for chosen, other in ((first, second), (second, first)):
            if overlaps(chosen, self.keys) and self.value(chosen) is not None:
                self.remove([other], even_from_file)

    def remove(self, keys: Iterable[str], even_from_file: bool = False) -> None:
        protected = [*self.keys, *(() if even_from_file else self.file_keys)]
        for key in keys:
            if not overlaps(key, protected):
                section, _, name = key.rpartition(".")
                if isinstance(parent := self.value(section), DictConfig) and name in parent.keys():  # noqa: SIM118 (`in` skips missing values)
                    del parent[name]
            elif key in _DESCRIBE_THE_WEIGHTS:  # The user has set a part of a section such as `model.rope`.
                self.remove([inner for inner in self.before if inner.startswith(f"{key}.")], even_from_file)


def _follow_schedule(edit: _Edit, group: str) -> None:
    warmup, stable, decay = (f"{group}{phase}_steps" for phase in ("warmup", "stable", "decay"))
    final = f"{group}min_lr_ratio", f"{group}final_lr"
    if edit.changes(f"{group}schedule", "wsd"):
        schedule = edit.value(f"{group}schedule")
        edit.remove([stable, decay, f"{group}floor_steps", *final * (schedule == "constant")], even_from_file=True)
        if schedule == "wsd":
            edit.adjust(decay, _WSD_DECAY_SHARE)
    edit.keep_one_of(*final, even_from_file=True)
    if edit.changes(lr := f"{group}lr") and _are_numbers(edit.before.get(lr), edit.value(lr)) and edit.before[lr]:
        for key in (f"{group}initial_lr", f"{group}final_lr"):
            if _are_numbers(rate := edit.value(key)):
                edit.adjust(key, rate * edit.value(lr) / edit.before[lr])
    # The phases of `wsd` go on filling the run.
    steps = edit.before.get("trainer.max_steps"), edit.value("trainer.max_steps")
    if edit.changes(decay) or (_are_numbers(*steps) and steps[1] > steps[0] and edit.value(decay)):
        edit.remove([stable])
    if edit.changes(stable) and edit.value(stable) is not None and not any(map(edit.value, final)):
        edit.remove([decay])
    lengths = edit.value(stable), edit.before.get(warmup), edit.value(warmup)
    if edit.changes(warmup) and all(type(length) is int for length in lengths):
        edit.adjust(stable, max(0, lengths[0] + lengths[1] - lengths[2]))


def _follow_optimizer(edit: _Edit, group: str) -> None:
    if edit.changes(f"{group}_target_", GroupConfig.model_fields["target"].default):
        names = {key.removeprefix(group) for key in edit.before if key.startswith(group)}
        arguments = names - {*GroupConfig.model_fields, "_target_"} | {"no_weight_decay"}
        if takes_argument(edit.value(f"{group}_target_"), "weight_decay"):
            arguments -= {"weight_decay", "no_weight_decay"}
        edit.remove(group + name for name in arguments)


def _follow_data(edit: _Edit) -> None:
    for key in edit.keys:
        if key.startswith("data.") and key.endswith(".path") and edit.replaces(key):
            outdated = ["split"] if str(edit.before[key]).startswith(_BUILT_IN_DATA) else ["name", "revision"]
            edit.remove(key.removesuffix("path") + name for name in outdated)
    if edit.value("data.held_out") != 0:  # 0 only gives back the rows that an earlier stage held out.
        edit.keep_one_of("data.held_out", "data.eval_dataset", even_from_file=True)
    if overlaps("data.mixture", edit.keys) and edit.value("data.mixture"):
        edit.remove(["data.dataset"])
    if edit.replaces("data.dataset.path"):
        edit.remove(["trainer.huggingface.private"])
        if str(edit.before.get("data.eval_dataset.path")).startswith(_BUILT_IN_DATA):
            edit.remove(["data.eval_dataset", "data.max_eval_rows", "trainer.sample_prompts"])


def _are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) for value in values)
