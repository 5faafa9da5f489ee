"""A model repository on the Hub that folders are uploaded to, each in one commit."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub
from huggingface_hub import errors, utils

from horizonlm_base import hub
from horizonlm_base.errors import UserError, first_line, log
from configs.schema import RunConfig
from models.hf.writer import WEIGHT_FILE
from trainers.storage.location import Location

RETRY_WAITS = (1.0, 3.0, 10.0, 20.0)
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
        settings = config.trainer.huggingface
        if config.trainer.debug or not (settings.enabled or settings.push_final):
            return None
        owner = os.environ.get("HF_ID")
        if not (repo_id := settings.repo_id or (owner and f"{owner}/{config.trainer.wandb.project}_{config.name}")):
            log.warning(
                "Nothing will be uploaded to the Hub: set HF_ID to your account, or trainer.huggingface.repo_id."
            )
            return None
        return cls(repo_id, settings.private)

    def has_file(self, name: str, content: bytes) -> bool:
        """Whether the repository holds this very file, judged by its Git hash."""

        def stored_hashes() -> list[str | None]:
            try:
                return [getattr(file, "blob_id", None) for file in huggingface_hub.get_paths_info(self.repo_id, name)]
            except errors.RepositoryNotFoundError:
                return []

        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() in self._with_retries(stored_hashes)

    def upload(self, folder: Location, names: Collection[str], message: str, path_in_repo: str = "") -> None:
        """Upload the named files of `folder`, and nothing else that lies in it."""
        with tempfile.TemporaryDirectory(prefix="horizonlm-") as scratch:
            local = folder.path or Path(scratch)
            for name in [] if folder.path else names:
                (folder / name).download(local / name)
            files = {Path(path_in_repo, name).as_posix(): local / name for name in names}
            self._with_retries(lambda: self._commit(files, message))

    def _commit(self, files: dict[str, Path], message: str) -> None:
        repo_id = huggingface_hub.create_repo(self.repo_id, private=self.private, exist_ok=True).repo_id
        if self.private and not huggingface_hub.model_info(repo_id).private:
            raise UserError(
                f"{self} exists and is public, and a private one was asked for. Name another, or allow public."
            )
        changes: list[Any] = [huggingface_hub.CommitOperationAdd(name, file) for name, file in files.items()]
        if any(map(WEIGHT_FILE.fullmatch, files)):  # an earlier model's single file would be loaded before new shards
            stale = set(filter(WEIGHT_FILE.fullmatch, huggingface_hub.list_repo_files(repo_id))) - files.keys()
            changes += map(huggingface_hub.CommitOperationDelete, sorted(stale))
        with utils.disable_progress_bars():
            huggingface_hub.create_commit(repo_id, changes, commit_message=message)

    def _with_retries(self, call: Callable[[], T]) -> T:
        waits = iter(RETRY_WAITS)
        while True:
            hub.limit_waiting()
            try:
                return call()
            except (OSError, RuntimeError, httpx2.HTTPError) as error:
                status = hub.http_status(error)
                cause = f"The Hub answered {status}" if status else f"The Hub was not reached ({first_line(error)})"
                if status in (401, 403):
                    raise UserError(
                        f"{cause}. Run `hf auth login` with a token that may write to {self.repo_id}."
                    ) from error
                if (status and not hub.is_passing(status)) or (wait := next(waits, None)) is None:
                    raise UserError(f"{cause}. Run the same command again later.") from error
                log.warning(f"{cause}; trying {self.repo_id} again in {wait:g} s.")
                time.sleep(wait)
