"""Uploading checkpoints and exports to a model repository on the Hugging Face Hub, with retries."""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import httpx2
import huggingface_hub
from huggingface_hub import errors, utils

from horizonlm_base import hub
from horizonlm_base.errors import UserError, first_line, log
from horizonlm_base.location import Location
from configs.schema import RunConfig
from horizonlm_store.model_files import MODEL_FILE, WEIGHT_FILE
from models.hf.peft import PEFT_CONFIG

RETRY_WAITS = (1.0, 3.0, 10.0, 20.0)
_FILES_IN_A_COMMIT, _MAX_FILES, _FREE_PRIVATE_BYTES = 100, 100_000, 100 * 10**9  # The Hub documents these.
_UPLOADS_ASSUMED = 1000  # This stands in for a run of unknown length.
_QUOTA_MESSAGE = re.compile(r"storage|quota|too many files", re.IGNORECASE)
T = TypeVar("T")


@dataclass(frozen=True)
class HubRepo:
    repo_id: str
    private: bool

    def __post_init__(self) -> None:
        if not hub.looks_like_hub_id(self.repo_id):
            raise UserError(
                f"{self.repo_id!r} cannot name a Hub repository. Use owner/name, of letters, digits, - _ and dots."
            )

    def __str__(self) -> str:
        return f"{self.repo_id} on the Hub"

    @classmethod
    def for_run(cls, config: RunConfig) -> "HubRepo | None":
        """Return the repository that `trainer.huggingface` names, or None if the run uploads nothing."""
        settings = config.trainer.huggingface
        if config.trainer.debug or not (settings.enabled or settings.push_final):
            return None
        owner = os.environ.get("HF_ID")
        if not (repo_id := settings.repo_id or (owner and f"{owner}/{config.trainer.wandb.project}_{config.name}")):
            advice = "set HF_ID to your account, or trainer.huggingface.repo_id."
            if settings.push_final:
                raise UserError(f"trainer.huggingface.push_final has no repository to push to: {advice}")
            if "trainer.huggingface.enabled" in config.provenance.in_command:
                raise UserError(f"trainer.huggingface.enabled has no repository to upload to: {advice}")
            log.warning(f"Nothing will be uploaded to the Hub: {advice}")
            return None
        takes_a_checkpoint = config.initialization_step is not None or config.trainer.checkpoint.load_state
        if settings.push_final and repo_id.lower() == (config.initialization or "").lower() and not takes_a_checkpoint:
            raise UserError("The run would push over its own initialization. Set another trainer.huggingface.repo_id.")
        return cls(repo_id, settings.private)

    def check_privacy(self) -> None:
        """Raise early if a private repository was asked for and it is public. An unreachable Hub is ignored here."""
        hub.set_default_timeout()
        with contextlib.suppress(OSError, RuntimeError, httpx2.HTTPError):
            self._refuse_public(huggingface_hub.model_info(self.repo_id))

    def has_file(self, name: str, content: bytes) -> bool:
        """Tell from its Git hash whether the repository already has this content under `name`."""

        def stored_hashes() -> list[str | None]:
            try:
                return [getattr(file, "blob_id", None) for file in huggingface_hub.get_paths_info(self.repo_id, name)]
            except errors.RepositoryNotFoundError:
                return []

        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() in self._with_retries(stored_hashes)

    def upload(self, folder: Location, names: Sequence[str], message: str, path_in_repo: str = "") -> None:
        """Upload the named files of `folder` in batches and in order, so that the last name is in the last commit."""
        files = {Path(path_in_repo, name).as_posix(): folder / name for name in names}
        repo_id, paths = self._with_retries(self._find_or_create), list(files)
        for first in range(0, len(paths), _FILES_IN_A_COMMIT):
            batch = {path: files[path] for path in paths[first : first + _FILES_IN_A_COMMIT]}
            self._with_retries(functools.partial(_commit, repo_id, batch, files.keys(), message))

    def warn_of_limits(self, checkpoints: int | None, files: int, size: int) -> None:
        """Warn if so many checkpoints, each of `files` files and `size` bytes, would pass one of the Hub's limits."""
        limits = {f"{_MAX_FILES:,} files in a repository": _MAX_FILES // files}
        if self.private:
            quota = f"{_FREE_PRIVATE_BYTES / 1e9:g} GB of private storage on a free account"
            limits[quota] = _FREE_PRIVATE_BYTES // size
        limit, room = min(limits.items(), key=lambda item: item[1])
        if (checkpoints or _UPLOADS_ASSUMED) > room:
            log.warning(
                f"The run plans {f'{checkpoints:,}' if checkpoints else 'an unknown number of'} uploads to {self}, "
                f"each of {size / 1e9:,.2f} GB in {files:,} files. After {room:,} they pass the Hub's limit of "
                f"{limit}, and what it refuses stays in the run folder. Raise trainer.checkpoint.interval, or set "
                "trainer.huggingface.enabled=false."
            )

    def _find_or_create(self) -> str:
        """Look the repository up first, since the Hub rate-limits requests to create one even if it exists."""
        try:
            found = huggingface_hub.model_info(self.repo_id)
        except errors.RepositoryNotFoundError:
            created = huggingface_hub.create_repo(self.repo_id, private=self.private, exist_ok=True)
            found = huggingface_hub.model_info(created.repo_id)
        self._refuse_public(found)
        return found.id

    def _refuse_public(self, found: huggingface_hub.ModelInfo) -> None:
        if self.private and not found.private:
            raise UserError(
                f"{self} exists and is public, and a private one was asked for. Name another, or allow that with "
                "--public or trainer.huggingface.private=false."
            )

    def _with_retries(self, call: Callable[[], T]) -> T:
        waits = iter(RETRY_WAITS)
        while True:
            hub.set_default_timeout()
            try:
                return call()
            except (OSError, RuntimeError, httpx2.HTTPError) as error:
                status = hub.http_status(error)
                reason = hub.server_reason(error)
                unreached = f"The Hub was not reached ({first_line(error)})"
                cause = f"The Hub answered {status}{reason}" if status else unreached
                if status in (400, 403, 413) and _QUOTA_MESSAGE.search(reason):
                    raise UserError(
                        f"{cause}. Free some storage there, or get more; trainer.huggingface.enabled=false ends a "
                        "run's uploads, and lets the keep_* keys delete what has not been uploaded."
                    ) from error
                if status in (401, 403):
                    raise UserError(
                        f"{cause}. Run `hf auth login` with a token that may write to {self.repo_id}."
                    ) from error
                if (status and not hub.is_transient(status)) or (wait := next(waits, None)) is None:
                    raise UserError(f"{cause}. Run the same command again later.") from error
                log.warning(f"{cause}; trying {self.repo_id} again in {wait:g} s.")
                time.sleep(wait)


def _commit(repo_id: str, batch: dict[str, Location], all_paths: Collection[str], message: str) -> None:
    """Commit one batch. A batch with weights also deletes the older model's files that are not in `all_paths`."""
    with contextlib.ExitStack() as stack, utils.disable_progress_bars():

        def content(path: str, file: Location) -> Path | bytes | BinaryIO:
            if path == PEFT_CONFIG:
                return _without_local_base(file)
            return file.path or cast(BinaryIO, stack.enter_context(file.open()))

        changes: list[Any] = [huggingface_hub.CommitOperationAdd(each[0], content(*each)) for each in batch.items()]
        if any(map(WEIGHT_FILE.fullmatch, batch)):
            stale = set(filter(MODEL_FILE.fullmatch, huggingface_hub.list_repo_files(repo_id))) - set(all_paths)
            changes += map(huggingface_hub.CommitOperationDelete, sorted(stale))
        huggingface_hub.create_commit(repo_id, changes, commit_message=message)


def _without_local_base(adapter_config: Location) -> bytes:
    """Blank an adapter's base unless it has a Hub revision. A local path is private, and loads nowhere else."""
    settings = json.loads(content := adapter_config.read() or b"")
    return content if settings["revision"] else json.dumps(settings | {"base_model_name_or_path": None}).encode()
