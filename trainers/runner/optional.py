"""The one place that attaches a run's optional evaluations and outputs, and imports their code only if asked to."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

import yaml

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location
from configs.schema import RunConfig
from horizonlm_store.checkpoints.checkpoint import METADATA, NUMBERED, Checkpoint
from horizonlm_store.checkpoints.copies import Copier
from horizonlm_store.checkpoints.retention import remove_all
from horizonlm_store.guard import Input, claim
from horizonlm_store.model_files import claim_model_folder
from horizonlm_store.run_folder import REPORT, SPECTRA, claim_report, mark_finished
from horizonlm_store.stored_model import from_checkpoint
from trainers.loading.inputs import Inputs
from trainers.runner.starting_point import StartingPoint
from trainers.tracking.trackers import BestEffort, JsonLines, TensorBoard, Tracker, Wandb

if TYPE_CHECKING:
    from horizonlm_store.hub_repo import HubRepo
    from trainers.evaluation.tasks_and_samples import TaskAndSampleEvaluator
    from trainers.runner.outputs import Outputs


def hub_repo(config: RunConfig) -> "HubRepo | None":
    if not (config.trainer.huggingface.enabled or config.trainer.huggingface.push_final):
        return None
    from horizonlm_store.hub_repo import HubRepo

    return HubRepo.for_run(config)


def evaluator(inputs: Inputs) -> "TaskAndSampleEvaluator | None":
    keys = inputs.config.trainer
    if not (keys.tasks or keys.sample_prompts or keys.sample_held_out):
        return None
    from trainers.evaluation.tasks_and_samples import TaskAndSampleEvaluator

    return TaskAndSampleEvaluator(inputs)


def claim_outputs(config: RunConfig, folder: Location, read: list[Input], has_begun: bool) -> None:
    """Refuse a report or a final export that would replace a user's file, or something that the run has to `read`."""

    def is_own_export(export: Location) -> bool:
        """Ours has the run's name in its model card. One that was killed has neither a card nor a config."""
        card, name = (export / "README.md").read(), yaml.safe_dump({"name": config.name}, allow_unicode=True)
        return has_begun and (name.encode() in card if card else "config.json" not in export.children())

    if config.trainer.report:
        claim_report(folder / REPORT, "trainer.report", read)
    if config.trainer.export_final:
        claim(folder / "export", "trainer.export_final", read, is_own_export)
        claim_model_folder(folder / "export", "trainer.export_final", read, overwrite=True)


def trackers(config: RunConfig, folder: Location, start: StartingPoint, stdout: TextIO) -> Iterator[Tracker]:
    if config.trainer.wandb.enabled and not config.trainer.debug:
        yield BestEffort("wandb", lambda: Wandb(config, start.description["wandb_run_id"], folder.path))
    if config.trainer.tensorboard:
        yield BestEffort("TensorBoard", lambda: TensorBoard(folder / "tensorboard", start.progress.step))
    if config.trainer.progress == "json":
        yield JsonLines(stdout)


def checkpoint_workers(outputs: "Outputs") -> Iterator[Copier]:
    """Yield the background workers that are handed each numbered checkpoint, to upload or analyse it."""
    folder, repo, keys = outputs.places.folder, outputs.places.repo, outputs.config.trainer
    if repo and keys.huggingface.enabled:
        yield Copier(lambda checkpoint: _upload(checkpoint, repo), repo, newest_only=False)
    if keys.spectrum.enabled:
        yield Copier(lambda each: _analyse(each, outputs), folder / SPECTRA, newest_only=False, verb="analysed into")


def write_final_outputs(outputs: "Outputs", last_step: int, best_step: int | None, is_all_copied: bool) -> None:
    """The report comes first, since the export may remove the checkpoints that it reads."""
    if outputs.config.trainer.report:
        from horizonlm_store.report import read_run, render_report

        outputs.flush()
        (file := outputs.places.folder / REPORT).write(render_report([read_run(outputs.places.folder)]).encode())
        log.info(f"The report is in {file}.")
    if outputs.config.trainer.export_final:
        _export(outputs, best_step or last_step, last_step, may_remove=is_all_copied)


def _export(outputs: "Outputs", step: int, last_step: int, may_remove: bool) -> None:
    from horizonlm_store.export.model_folder import write_model
    from horizonlm_store.export.rounding import MAX_ROUNDED_SHARE

    folder, repo, keys = outputs.places.folder, outputs.places.repo, outputs.config.trainer
    checkpoint = Checkpoint.at_step(folder / NUMBERED, step)
    written, rounded_away = write_model(from_checkpoint(checkpoint), folder / "export", overwrite=True)
    if repo and keys.huggingface.push_final:
        try:
            repo.upload(folder / "export", written, f"Final model, step {step}")
        except UserError as error:
            raise UserError(
                f"The model is in {folder / 'export'}, but was not pushed. {error} The same command tries again."
            ) from error
        log.info(f"Pushed the final model to {repo}.")
    if not (keys.checkpoint.remove_after_export and may_remove):
        return
    if rounded_away is None or rounded_away > MAX_ROUNDED_SHARE:
        log.warning("The checkpoints are kept, because they may hold training that the export has lost.")
        return
    mark_finished(folder, last_step, outputs.config, checkpoint.metadata)
    remove_all(folder, outputs.owner)
    log.info("Removed the run's checkpoints, as trainer.checkpoint.remove_after_export asks.")


def _upload(checkpoint: Checkpoint, repo: "HubRepo") -> None:
    name = checkpoint.location.name
    if not repo.has_file(f"{name}/{METADATA}", (checkpoint.location / METADATA).read() or b""):
        checkpoint.verify()
        files = sorted(checkpoint.location.files(), key=lambda file: file == METADATA)  # The commit marker goes last.
        repo.upload(checkpoint.location, files, f"Checkpoint at step {checkpoint.step}", name)


def _analyse(checkpoint: Checkpoint, outputs: "Outputs") -> None:
    from horizonlm_store.spectra.background import analyse_checkpoint

    is_final = checkpoint.step == outputs.final_step  # The last step gets the full profile.
    try:
        analyse_checkpoint(checkpoint, outputs.places.folder, is_final, outputs.config.trainer.spectrum.workers)
    except UserError as error:  # A retry would fail too, and would keep later checkpoints from being pruned.
        log.warning(f"Step {checkpoint.step} has no spectra: {error}")
