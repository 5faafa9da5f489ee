"""The base class of every trainer: an objective that can run its own training."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from horizonlm_base.errors import UserError
from configs import registry
from configs.schema import CollatorConfig, RunConfig
from configs.schema.data import IN_MEMORY
from sharding.platforms import Platform
from trainers.objective import Objective
from trainers.runner.callbacks import Callback, Callbacks

if TYPE_CHECKING:
    from trainers.runner.result import Result


class Trainer(Objective):
    """A subclass supplies the objective. `Trainer(config).train()` is all that the command line does."""

    def __init__(
        self, config: RunConfig, rows: Any = None, eval_rows: Any = None, callbacks: Iterable[Callback] = ()
    ) -> None:
        """`rows` and `eval_rows` are each a list of dicts or a `datasets.Dataset`, in place of the config's files."""
        self._rows_in_memory = {f"{IN_MEMORY}rows": rows, f"{IN_MEMORY}eval_rows": eval_rows}
        self._callbacks = Callbacks(callbacks)
        super().__init__(self._complete_config(config, rows is not None, eval_rows is not None))

    def train(self, platform: Platform | None = None) -> "Result":
        """Train, or resume from the last save. `platform` runs another platform's step on these devices, slowly."""
        # Imported here, so that an objective and the compiled step load without Grain, Hydra or the Hub client.
        from trainers.runner.lifecycle import train

        if not self._matches_target(self.config):
            named = self.config.trainer.target
            raise UserError(f"{type(self).__name__} cannot train with a config for {named}. Start from its own recipe.")
        return train(self, platform, self._rows_in_memory, self._callbacks)

    def _matches_target(self, config: RunConfig) -> bool:
        """A class that extends no shipped trainer matches any `trainer._target_`."""
        return registry.shipped_ancestor(type(self)) in (None, config.trainer.target)

    def _complete_config(self, config: RunConfig, has_rows: bool, has_eval_rows: bool) -> RunConfig:
        """Add this class's own keys at their defaults, and the path that stands for `eval_rows`."""
        collator_schema = getattr(self.Collator, "Keys", CollatorConfig)
        has_own_keys = isinstance(config.trainer, self.Keys) and isinstance(config.data.collator, collator_schema)
        if not self._matches_target(config) or (has_own_keys and not has_rows and not has_eval_rows):
            return config
        from configs.validation import parse_config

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
