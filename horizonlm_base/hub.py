"""Downloads from the Hugging Face Hub, with failures that say how to get access."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2
import huggingface_hub
from huggingface_hub import errors, utils

from horizonlm_base.errors import UserError, first_line

Kind = Literal["model", "dataset"]
SILENCE_SECONDS = 300.0
_RESOLVED: dict[str, str] = {}
_RESOLVING = threading.Lock()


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


@functools.cache
def list_files(repo_id: str, commit: str) -> dict[str, int]:
    """With their sizes. From the cache where it has the listing, so that it works offline."""
    with explain_failures(repo_id, "model"):
        return cached_listing(repo_id, commit) or _sizes(
            huggingface_hub.list_repo_tree(repo_id, revision=commit, recursive=True)
        )


def cached_listing(repo_id: str, commit: str) -> dict[str, int] | None:
    """`download` leaves one."""
    try:
        return _sizes(huggingface_hub.get_cached_repo_tree(repo_id, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return None


def _sizes(entries: Iterable[Any]) -> dict[str, int]:
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}  # a folder has none


def read_range(repo_id: str, commit: str, name: str, start: int, stop: int) -> bytes:
    url = huggingface_hub.hf_hub_url(repo_id, name, revision=commit)
    with explain_failures(repo_id, "model"):
        for is_retry in (False, True):
            with _RESOLVING:
                if is_retry or url not in _RESOLVED:
                    _RESOLVED[url] = _resolve(url)
            target = _RESOLVED[url]
            headers = utils.build_hf_headers() if urlsplit(target).netloc == urlsplit(url).netloc else {}
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            response = utils.http_backoff("GET", target, headers=headers, follow_redirects=True)
            if response.status_code not in (401, 403):  # a signed address runs out after a while
                break
        utils.hf_raise_for_status(response)
        return response.content


def _resolve(url: str) -> str:
    """Where a file's bytes are. The Hub limits how often it may be asked, and its file servers do not."""
    response = utils.http_backoff("HEAD", url, headers=utils.build_hf_headers(), follow_redirects=True)
    utils.hf_raise_for_status(response)
    return str(response.url)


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


def own_words(error: BaseException | None) -> str:
    """The Hub's reason for a refusal, to follow its status in a message. Nothing if it gave none."""
    while error is not None:
        if words := " ".join((getattr(error, "server_message", None) or "").split()):
            return f' ("{words[:500]}")'
        error = error.__cause__
    return ""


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
    answer = f"the Hub answered {status}{own_words(error)}"
    if status in (401, 403, 404):
        cause = f"{answer}, so it is gated, private or misspelt"
    else:
        cause = f"{answer}; try again later" if status else f"check the network ({first_line(error)})"
    return (
        f"Cannot reach the {noun} {repo_id}. No local path has that name, and {cause}.\n"
        f"To get access, request it at https://huggingface.co/{page}, then run `hf auth login` or set HF_TOKEN.\n"
        "To try HorizonLM without an account, run: python -m trainers.run name=quickstart"
    )
