"""The base of every trainer."""

from trainers.objective import Objective


class Trainer(Objective):
    """Subclasses add an objective. `Trainer(config).train()` is all that the command line does."""

    def train(self) -> None:
        # Imported here, so that an objective and the compiled step load without Grain, Orbax, Hydra or the Hub client.
        from trainers.lifecycle import train

        train(self)
