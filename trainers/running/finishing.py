"""What a finished run may still write: its report and its export."""

import json

from configs.errors import log
from configs.loading import public_config
from trainers.checkpoints.checkpoint import NUMBERED, RESUME, Checkpoint
from trainers.export.model_folder import export_model
from trainers.report.runs import read_run
from trainers.running.outputs import Outputs
from trainers.startup.destinations import FINISHED, REPORT
from trainers.stored_model import open_model


def export_final(outputs: Outputs, step: int) -> None:
    folder, trainer = outputs.places.folder, outputs.config.trainer
    model = open_model(str(Checkpoint.at_step(folder / NUMBERED, step).location))
    written = export_model(model, folder / "export", overwrite=True)
    if outputs.places.repo and trainer.huggingface.push_final:
        outputs.places.repo.upload(folder / "export", written, f"Final model, step {step}")
        log.info(f"Pushed the final model to {outputs.places.repo}.")
    if not trainer.checkpoint.remove_after_export:
        return
    if any(copier.pending() for copiers in outputs.copiers.values() for copier in copiers):
        log.warning("The checkpoints are kept, because some have not been copied yet.")
        return
    (folder / FINISHED).write(json.dumps({"step": step, "config": public_config(outputs.config)}).encode())
    for kind in (NUMBERED, RESUME):
        (folder / kind).remove()
    log.info("Removed the checkpoints, as trainer.checkpoint.remove_after_export asks.")


def write_report(outputs: Outputs) -> None:
    from trainers.report.page import render_report  # with it comes matplotlib

    outputs.flush()
    (file := outputs.places.folder / REPORT).write(render_report([read_run(outputs.places.folder)]).encode())
    log.info(f"The report is in {file}.")
