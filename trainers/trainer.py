"""The base of every trainer."""

from typing import get_args

from configs.errors import UserError
from configs.schema.trainer import TrainerClass
from sharding.platforms import Platform
from trainers.objective import Objective


class Trainer(Objective):
    """Subclasses add an objective. `Trainer(config).train()` is all that the command line does."""

    def train(self, platform: Platform | None = None) -> None:
        """`platform` makes another platform's step on this machine's devices, to see its results. It is slower."""
        # Imported here, so that an objective and the compiled step load without Grain, Orbax, Hydra or the Hub client.
        from trainers.lifecycle import train

        self._check_config_is_for_this_class()
        train(self, platform)

    def _check_config_is_for_this_class(self) -> None:
        """`trainer._target_` decides which keys apply, and whether there is a reference."""
        ancestors = (f"{each.__module__}.{each.__name__}" for each in type(self).__mro__)
        shipped = next((name for name in ancestors if name in get_args(TrainerClass)), None)
        if shipped not in (None, named := self.config.trainer.target):
            raise UserError(f"{type(self).__name__} cannot train with a config for {named}. Start from its own recipe.")
