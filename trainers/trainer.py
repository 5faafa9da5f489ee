"""The base of every trainer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from horizonlm_base.errors import UserError
from configs import registry
from configs.schema import CollatorConfig, RunConfig
from configs.schema.data import IN_MEMORY
from sharding.platforms import Platform
from trainers.objective import Objective
from trainers.step.companion import Companion
from trainers.training.callbacks import Callback, Callbacks

if TYPE_CHECKING:
    from trainers.training.result import Result


class Trainer(Objective):
    """Subclasses add an objective. `Trainer(config).train()` is all that the command line does."""

    __in_memory: dict[str, Any] | None = None
    __callbacks: Callbacks | None = None

    def __init__(
        self, config: RunConfig, rows: Any = None, eval_rows: Any = None, callbacks: Iterable[Callback] = ()
    ) -> None:
        """`rows` and `eval_rows` are each a list of dicts or a `datasets.Dataset`, in place of the config's files."""
        self.__in_memory = {f"{IN_MEMORY}rows": rows, f"{IN_MEMORY}eval_rows": eval_rows}
        self.__callbacks = Callbacks(callbacks)
        super().__init__(self.__completed(config, rows is not None, eval_rows is not None))

    def train(self, platform: Platform | None = None) -> "Result":
        """`platform` makes another platform's step on this machine's devices, to see its results. It is slower."""
        # Imported here, so that an objective and the compiled step load without Grain, Hydra or the Hub client.
        from trainers.training.lifecycle import train

        if not self.__suits(self.config):
            named = self.config.trainer.target
            raise UserError(f"{type(self).__name__} cannot train with a config for {named}. Start from its own recipe.")
        return train(self, platform, self.__in_memory or {}, self.__callbacks or Callbacks(()))

    def companions(self) -> dict[str, Companion]:
        """A class that extends none of the shipped ones has the companions of its config's."""
        if registry.shipped_ancestor(type(self)):
            return {}
        return registry.objective_class(self.config.trainer.target)(self.config).companions()

    def __suits(self, config: RunConfig) -> bool:
        return registry.shipped_ancestor(type(self)) in (None, config.trainer.target)

    def __completed(self, config: RunConfig, has_rows: bool, has_eval_rows: bool) -> RunConfig:
        """With this class's own keys at their defaults, and the paths of the rows in memory."""
        sections = (config.trainer, self.Keys), (config.data.collator, getattr(self.Collator, "Keys", CollatorConfig))
        if not self.__suits(config) or (all(isinstance(*each) for each in sections) and not has_rows + has_eval_rows):
            return config
        from configs.loading import parse_config

        values, data = config.to_dict(), config.data
        if has_rows and f"{IN_MEMORY}rows" not in (source.path for source in data.sources):
            raise UserError(
                f"The trainer is given rows, and its config names {data.sources[0].path}. Leave one of them out, or "
                f"set data.dataset.path={IN_MEMORY}rows."
            )
        if has_eval_rows:
            if data.eval_dataset and data.eval_dataset.path != f"{IN_MEMORY}eval_rows":
                raise UserError(f"The trainer is given eval_rows, and its config names {data.eval_dataset.path}.")
            values["data"]["eval_dataset"] = values["data"]["eval_dataset"] or {"path": f"{IN_MEMORY}eval_rows"}
        return parse_config(values, type(self)).with_provenance(config.provenance)
