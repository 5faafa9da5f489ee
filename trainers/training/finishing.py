"""What a finished run may still write: its report and its export."""

from horizonlm_base.errors import UserError, log
from trainers.inspection.report.runs import read_run
from trainers.storage.checkpoints.checkpoint import NUMBERED, Checkpoint
from trainers.storage.checkpoints.retention import remove_all
from trainers.storage.export.model_folder import write_model
from trainers.storage.export.rounding import NOTABLE_SHARE
from trainers.storage.finished import mark_finished
from trainers.storage.stored_model import from_checkpoint
from trainers.training.destinations import REPORT
from trainers.training.outputs import Outputs


def export_final(outputs: Outputs, step: int, last_step: int, may_remove: bool) -> None:
    """`step` is the one that the run stands for. `may_remove` is false while a checkpoint awaits its copy."""
    folder, trainer = outputs.places.folder, outputs.config.trainer
    checkpoint = Checkpoint.at_step(folder / NUMBERED, step)
    written, rounded_away = write_model(from_checkpoint(checkpoint), folder / "export", overwrite=True)
    if outputs.places.repo and trainer.huggingface.push_final:
        try:
            outputs.places.repo.upload(folder / "export", written, f"Final model, step {step}")
        except UserError as error:
            raise UserError(
                f"The model is in {folder / 'export'}, but was not pushed. {error} The same command tries again."
            ) from error
        log.info(f"Pushed the final model to {outputs.places.repo}.")
    if not (trainer.checkpoint.remove_after_export and may_remove):
        return
    if rounded_away is None or rounded_away > NOTABLE_SHARE:
        log.warning("The checkpoints are kept, because they may hold training that the export has lost.")
        return
    mark_finished(folder, last_step, outputs.config, checkpoint.metadata)
    remove_all(folder, outputs.owner)
    log.info("Removed the run's checkpoints, as trainer.checkpoint.remove_after_export asks.")


def write_report(outputs: Outputs) -> None:
    from trainers.inspection.report.page import render_report  # with it comes matplotlib

    outputs.flush()
    (file := outputs.places.folder / REPORT).write(render_report([read_run(outputs.places.folder)]).encode())
    log.info(f"The report is in {file}.")
