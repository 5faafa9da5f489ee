"""Where a run's results go."""

from dataclasses import dataclass

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from trainers.storage.export.hub_repo import HubRepo
from trainers.storage.location import Location, locate

REPORT = "report.html"


@dataclass(frozen=True)
class Destinations:
    folder: Location
    mirror: Location | None
    repo: HubRepo | None

    @classmethod
    def from_config(cls, config: RunConfig) -> "Destinations":
        folder, root = locate(config.trainer.run_dir), config.trainer.checkpoint.persist_root
        mirror = locate(root) / config.name if root else None
        if mirror and (
            mirror == folder or (mirror.path and folder.path and mirror.path.resolve() == folder.path.resolve())
        ):
            raise UserError(
                f"trainer.checkpoint.persist_root leads to the run folder itself, {folder}. Give another place."
            )
        return cls(folder, mirror, HubRepo.for_run(config))

    @property
    def folders(self) -> list[Location]:
        return [self.folder, self.mirror] if self.mirror else [self.folder]
