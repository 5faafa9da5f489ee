"""From a launch's arguments to a job, with every check that can be made before a slice is paid for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub

from horizonlm_base import hub
from horizonlm_base.buckets import BUCKET_EXTRAS
from horizonlm_base.errors import UserError, log
from configs.schema import RunConfig
from tools.launching import (
    as_recipe,
    check_devices,
    check_mirror,
    config_for_workers,
    is_bucket,
    is_under,
    task_folders_outside,
)
from tools.tpu import files, worker
from tools.tpu.environment import collect_environment, secrets_in
from tools.tpu.hardware import Hardware
from trainers.storage.export.hub_repo import HubRepo
from trainers.storage.input_places import input_keys

_EXTRAS_BY_PREFIX = {f"{scheme}://": extra for scheme, extra in BUCKET_EXTRAS.items()}


@dataclass(frozen=True)
class Job:
    config: RunConfig
    outlives_slice: bool
    """Whether the run folder is somewhere else than on a worker's disk."""
    recipe: str
    """The resolved config, so that the workers run what was checked here."""
    files: dict[str, Path]
    left_out: list[str]
    """The files of the working tree that git neither tracks nor ignores, and that the config does not name."""
    extras: list[str]
    mount: str | None
    commit: str
    hub_repos: dict[str, hub.Kind]
    environment: dict[str, str] = field(repr=False)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def run_dir(self) -> str:
        return self.config.trainer.run_dir

    @property
    def run_id(self) -> str:
        return _digest(f"{self.name}/{self.run_dir}")

    @property
    def config_id(self) -> str:
        return _digest(self.recipe)

    def order(self, bundle_id: str) -> dict[str, Any]:
        """What a worker needs to start the run."""
        return {
            "name": self.name,
            "config_id": self.config_id,
            "bundle_id": bundle_id,
            "run_folder": None if self.outlives_slice else self.run_dir,
            "environment": self.environment | {"HORIZONLM_GIT_COMMIT": self.commit},
            "hidden": secrets_in(self.environment),
        }


def prepare_job(
    overrides: Sequence[str], hardware: Hardware, bucket: str | None, mount: str | None, variables: Sequence[str]
) -> Job:
    config = config_for_workers(overrides, bucket, mount, "--env")
    values, trainer = config.to_dict(), config.trainer
    check_devices(config, hardware.accelerator, hardware.devices, hardware.hosts)
    outlives_slice = is_bucket(trainer.run_dir) or is_under(trainer.run_dir, mount)
    _check_run_folder(trainer.run_dir, outlives_slice, hardware)
    check_mirror(config, mount)
    if trainer.huggingface.push_final:
        HubRepo.for_run(config)  # it refuses a push that has no repository
    if folders := task_folders_outside(config, mount, worker.CODE):
        raise UserError(
            f"The workers would not find {folders[0]} of trainer.tasks.include_path. Give a folder under --mount, or "
            f"one of the working tree as {worker.CODE}/FOLDER. The task files must name their data in the same way."
        )

    sources: dict[str, hub.Kind] = {
        section[name]: "dataset" if name == "path" else "model" for _, section, name in input_keys(values)
    }
    hub_repos = {source: kind for source, kind in sources.items() if files.is_on_the_hub(source)}
    places = [*sources, trainer.run_dir, trainer.checkpoint.persist_root or ""]
    extras = [extra for scheme, extra in _EXTRAS_BY_PREFIX.items() if any(place.startswith(scheme) for place in places)]
    extras += ["eval"] if trainer.tasks else []
    uploads = (trainer.huggingface.enabled or trainer.huggingface.push_final) and not trainer.debug
    environment = collect_environment(
        variables,
        hub=uploads or bool(hub_repos),
        wandb=trainer.wandb.enabled and not trainer.debug,
        s3="s3" in extras,
    )
    checkout = files.find_checkout()
    shipped = files.working_tree(checkout) | files.relocate_inputs(values, mount)
    shipped |= files.task_files(checkout, trainer.tasks.include_path if trainer.tasks else [])
    sent = set(shipped.values())
    return Job(
        config=config,
        outlives_slice=outlives_slice,
        recipe=as_recipe(values, config.provenance),
        files=shipped,
        left_out=[name for name in files.untracked(checkout) if checkout / name not in sent],
        extras=["tpu", *extras],
        mount=mount,
        commit=files.head_commit(checkout),
        hub_repos=hub_repos,
        environment=environment,
    )


def check_hub_access(job: Job) -> None:
    """The workers get the same token, so what the Hub refuses here it would refuse there."""
    for repo_id, kind in job.hub_repos.items():
        try:
            with hub.explain_failures(repo_id, kind):
                huggingface_hub.auth_check(repo_id, repo_type=kind)
        except UserError as error:
            if hub.http_status(error) in (401, 403, 404):
                raise
            log.warning(f"The Hub cannot be asked from here, so your access to {repo_id} is not checked.")


def _check_run_folder(run_dir: str, outlives_slice: bool, hardware: Hardware) -> None:
    if outlives_slice:
        return
    if is_under(run_dir, worker.SHIPPED):
        raise UserError(f"Each launch replaces {worker.SHIPPED}/, which would hold {run_dir}. Move trainer.run_dir.")
    if hardware.hosts > 1 or hardware.tier == "spot":
        reason = "The workers share no disk" if hardware.hosts > 1 else "A preemption wipes the worker's disk"
        raise UserError(
            f"{reason}, so the run folder cannot be {run_dir}. Add --bucket gs://bucket/folder, or give "
            "--mount DIR and a trainer.run_dir under it."
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
