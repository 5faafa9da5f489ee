"""Downloads from the Hugging Face Hub, with failures that say how to get access."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import httpx2
import huggingface_hub
from huggingface_hub import errors, utils

from horizonlm_base.errors import UserError, first_line

Kind = Literal["model", "dataset"]
SILENCE_SECONDS = 300.0


def looks_like_hub_id(text: str) -> bool:
    try:
        utils.validate_repo_id(text)
    except errors.HFValidationError:
        return False
    return True


def is_hub_id(text: str) -> bool:
    """A local path of the same name comes first."""
    return looks_like_hub_id(text) and not os.path.exists(text)


def download(repo_id: str, patterns: Sequence[str], revision: str | None = None, is_large: bool = False) -> Path:
    """Fetch a model's matching files into the cache. The folder that holds them is named after their commit."""
    with explain_failures(repo_id, "model"), _progress_bars(is_large and sys.stderr.isatty()) as bar:
        revision = _commit_of_files(repo_id, revision) or revision
        return Path(
            huggingface_hub.snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns), tqdm_class=bar)
        )


def _commit_of_files(repo_id: str, revision: str | None) -> str | None:
    """Asked of a file, since a mirror's API may name a commit that the mirror does not hold."""
    try:
        return Path(huggingface_hub.hf_hub_download(repo_id, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:  # a repository of checkpoints or of a tokenizer has none
        return None


@contextlib.contextmanager
def _progress_bars(are_shown: bool) -> Iterator[type]:
    """A class of bars that vanish at the end. The client leaves its own open, and they would garble later lines."""
    with contextlib.ExitStack() as stack:

        class Bar(utils.tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"leave": False})
                stack.callback(self.close)

        if not are_shown:
            stack.enter_context(utils.disable_progress_bars())
        yield Bar


def list_files(repo_id: str, commit: str) -> list[str]:
    """From the cache where it has the listing, so that it works offline."""
    with explain_failures(repo_id, "model"):
        return cached_listing(repo_id, commit) or huggingface_hub.list_repo_files(repo_id, revision=commit)


def cached_listing(repo_id: str, commit: str) -> list[str] | None:
    """`download` leaves one."""
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repo_id, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


@contextlib.contextmanager
def explain_failures(repo_id: str, kind: Kind) -> Iterator[None]:
    limit_waiting()
    try:
        yield
    except (OSError, RuntimeError, httpx2.HTTPError) as error:  # Xet downloads fail with a RuntimeError
        raise UserError(_explain(repo_id, kind, error)) from error


def limit_waiting() -> None:
    """The client's API calls have no time-out, so a silent connection would hold a run for ever."""
    hooks = huggingface_hub.get_session().event_hooks["request"]
    if _add_timeout not in hooks:
        hooks.append(_add_timeout)


def _add_timeout(request: httpx2.Request) -> None:
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {phase: seconds or SILENCE_SECONDS for phase, seconds in limits.items()}


def http_status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however deeply the client wrapped it."""
    while error is not None:
        response = getattr(error, "response", None)
        of_s3 = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        of_gcs = getattr(error, "code", None) if type(error).__module__.startswith("gcsfs") else None
        if status := getattr(response, "status_code", None) or of_s3 or of_gcs:
            return int(status)
        error = error.__cause__
    return None


def is_passing(status: int) -> bool:
    """Whether a request that got this answer is worth repeating."""
    return status in (408, 429) or status >= 500


def _explain(repo_id: str, kind: Kind, error: Exception) -> str:
    noun, page = ("data set", f"datasets/{repo_id}") if kind == "dataset" else ("model", repo_id)
    status = http_status(error)
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The {noun} {repo_id} has no such revision on the Hub. Check the branch, tag or commit."
    if "No space left" in str(error):
        return (
            f"Cannot download the {noun} {repo_id}: the disk is full. Free some space, or move the cache with HF_HOME."
        )
    if status in (401, 403, 404):
        cause = f"the Hub answered {status}, so it is gated, private or misspelt"
    else:
        cause = f"the Hub answered {status}; try again later" if status else f"check the network ({first_line(error)})"
    return (
        f"Cannot reach the {noun} {repo_id}. No local path has that name, and {cause}.\n"
        f"To get access, request it at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN.\n"
        "To try HorizonLM without an account, run: python -m trainers.run name=quickstart"
    )
