"""Where a run's results go, and the check that they replace nothing of the user's."""

from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from horizonlm_base.errors import UserError
from configs.schema import RunConfig
from trainers.inputs.opening import Inputs
from trainers.inspection.report.runs import claim_report
from trainers.storage.export.hub_repo import HubRepo
from trainers.storage.export.staging import claim_folder
from trainers.storage.guard import Input, begins_with, claim
from trainers.storage.input_places import inputs_of_config
from trainers.storage.location import Location, locate
from trainers.storage.metrics_file import METRICS_FILE

REPORT = "report.html"
_OWN_RECORD, _OWN_METRICS = rb'\{"step": \d+, ', rb'\{"step": \d+, "loss": (.*"atom_count"|[^\n]*\Z)'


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

    def claim(self, inputs: Inputs, record_files: Sequence[str], has_begun: bool) -> None:
        """Before the work, for all that the run will write but its checkpoints, which are claimed one by one."""
        read, trainer = places_read(inputs), inputs.config.trainer
        for folder, key in zip(self.folders, ("trainer.run_dir", "trainer.checkpoint.persist_root"), strict=False):
            for name in (METRICS_FILE, *record_files):
                claim(folder / name, key, read, begins_with(_OWN_METRICS if name == METRICS_FILE else _OWN_RECORD))
        if trainer.report:
            claim_report(self.folder / REPORT, "trainer.report", read)

        def is_own_export(folder: Location) -> bool:
            """By the recipe in its model card. Without a card, it is what a killed export left."""
            card, name = (folder / "README.md").read(), yaml.safe_dump({"name": inputs.config.name}, allow_unicode=True)
            return has_begun and (name.encode() in card if card else "config.json" not in folder.children())

        if trainer.export_final:
            claim(self.folder / "export", "trainer.export_final", read, is_own_export)
            claim_folder(self.folder / "export", "trainer.export_final", read, overwrite=True)
        if self.repo:
            self.repo.check_privacy()


def places_read(inputs: Inputs) -> list[Input]:
    """Also the very checkpoint that a run's folder stands for, since that run may be this one."""
    opened = [model for model in (inputs.origin, *inputs.models.others.values()) if model]
    named = inputs_of_config(inputs.config.to_dict())
    return [*named, *(model.checkpoint.location for model in opened if model.checkpoint)]
