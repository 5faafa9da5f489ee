"""Downloads from the Hugging Face Hub, with failures that say how to get access."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import httpx2
import huggingface_hub
from huggingface_hub import errors, utils

from configs.errors import UserError, first_line

Kind = Literal["model", "dataset"]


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
    bars = contextlib.nullcontext() if is_large and sys.stderr.isatty() else utils.disable_progress_bars()
    with explain_failures(repo_id, "model"), bars:
        return Path(huggingface_hub.snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns)))


@contextlib.contextmanager
def explain_failures(repo_id: str, kind: Kind) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx2.HTTPError) as error:
        raise UserError(_explain(repo_id, kind, error)) from error


def http_status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, however deeply the client wrapped it."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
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
    if status in (401, 403, 404):
        cause = f"the Hub answered {status}, so it is gated, private or misspelt"
    else:
        cause = f"the Hub answered {status}; try again later" if status else f"check the network ({first_line(error)})"
    return (
        f"Cannot reach the {noun} {repo_id}. No local path has that name, and {cause}.\n"
        f"To get access, request it at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN.\n"
        "To try HorizonLM without an account, run: python -m trainers.run name=quickstart"
    )
