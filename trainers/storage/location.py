"""A file or folder on a disk or in a bucket, with the few operations that both have."""

import abc
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import fsspec

from horizonlm_base.buckets import BUCKET_EXTRAS
from horizonlm_base.errors import UserError, first_line

NOTHING_LOST = "What was saved before is intact, and the same command goes on from it."


def locate(text: "str | Path | Location") -> "Location":
    if isinstance(text, Location):
        return text
    scheme, is_url, rest = str(text).partition("://")
    if not is_url:
        return LocalLocation(str(Path(text).expanduser().absolute()))
    if scheme not in BUCKET_EXTRAS or not rest.strip("/"):
        raise UserError(f"Cannot use {text}. Give a local folder, gs://bucket/folder or s3://bucket/folder.")
    return BucketLocation(str(text).rstrip("/"))


@contextlib.contextmanager
def disk_errors(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use {place}: {error.strerror or first_line(error)}. Check the disk's free space and the folder's "
            f"permissions. {NOTHING_LOST}"
        ) from error


@dataclass(frozen=True)
class Location(abc.ABC):
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def path(self) -> Path | None:
        """`None` in a bucket."""
        return None

    @abc.abstractmethod
    def children(self) -> list[str]:
        """The sorted names in this folder; none if it does not exist."""

    @abc.abstractmethod
    def files(self) -> dict[str, int]:
        """The size of every file below this folder, by relative path."""

    @abc.abstractmethod
    def read(self) -> bytes | None:
        """`None` if there is no such file."""

    @abc.abstractmethod
    def upload(self, source: Path) -> None:
        """Become a copy of a local file: whole and durable, or not at all."""

    @abc.abstractmethod
    def download(self, target: Path) -> None: ...

    @abc.abstractmethod
    def remove(self) -> None:
        """Delete this file or folder, if it exists."""

    def write(self, content: bytes) -> None:
        with disk_errors(tempfile.gettempdir()), tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            self.upload(Path(file.name))

    def copy_to(self, target: "Location") -> None:
        """Copy this file."""
        if self.path:
            target.upload(self.path)
            return
        with tempfile.TemporaryDirectory() as folder:
            self.download(Path(folder, "file"))
            target.upload(Path(folder, "file"))


class LocalLocation(Location):
    @property
    def path(self) -> Path:
        return Path(self.url)

    def children(self) -> list[str]:
        with disk_errors(self):
            return sorted(os.listdir(self.path)) if self.path.is_dir() else []

    def files(self) -> dict[str, int]:
        with disk_errors(self):
            found = (file for file in self.path.rglob("*") if file.is_file())
            return {file.relative_to(self.path).as_posix(): file.stat().st_size for file in sorted(found)}

    def read(self) -> bytes | None:
        with disk_errors(self):
            return self.path.read_bytes() if self.path.is_file() else None

    def upload(self, source: Path) -> None:
        partial = self.path.with_name(f".{self.name}.partial")
        with disk_errors(self):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(source, partial)
                sync(partial)
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)
            sync(self.path.parent)

    def download(self, target: Path) -> None:
        LocalLocation(str(target)).upload(self.path)

    def remove(self) -> None:
        with disk_errors(self):
            if self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)


class BucketLocation(Location):
    """Only the single-file calls of fsspec are used: the others would take brackets in a name for a glob."""

    def children(self) -> list[str]:
        with self._bucket() as bucket, contextlib.suppress(FileNotFoundError):
            names = (self._relative(name).rstrip("/") for name in bucket.ls(self.url, detail=False))
            return sorted(filter(None, names))
        return []

    def files(self) -> dict[str, int]:
        with self._bucket() as bucket:
            found = bucket.find(self.url, detail=True)
        return {self._relative(name): info["size"] for name, info in sorted(found.items()) if info["type"] == "file"}

    def read(self) -> bytes | None:
        with self._bucket() as bucket, contextlib.suppress(FileNotFoundError):
            return bucket.cat_file(self.url)
        return None

    def upload(self, source: Path) -> None:
        with self._bucket() as bucket, source.open("rb") as file:
            file.seek(max(0, source.stat().st_size - 1))
            if file.read() != b"\r":
                bucket.put_file(str(source), self.url)
                return
            # gcsfs would put a bare line feed and a MIME boundary after that byte, and a server may drop the pair.
            file.seek(0)
            with bucket.open(self.url, "wb") as target:
                shutil.copyfileobj(file, target)

    def download(self, target: Path) -> None:
        with self._bucket() as bucket:
            target.parent.mkdir(parents=True, exist_ok=True)
            bucket.get_file(self.url, str(target))

    def remove(self) -> None:
        for name in self.files():
            with self._bucket() as bucket:
                bucket.rm_file((self / name).url if name else self.url)

    def _relative(self, key: str) -> str:
        return key.removeprefix(self.url.partition("://")[2]).lstrip("/")

    @contextlib.contextmanager
    def _bucket(self) -> Iterator[Any]:
        scheme = self.url.partition("://")[0]
        try:
            yield _filesystem(scheme)
        except ImportError as error:
            raise UserError(f"{self} needs an extra: pip install -e '.[{BUCKET_EXTRAS[scheme]}]'") from error
        except Exception as error:  # each cloud's client has its own exceptions, with no common base
            raise UserError(
                f"Cannot reach {self}: {first_line(error)}. Check the bucket's name, your credentials and the network. "
                + NOTHING_LOST
            ) from error


@functools.cache
def _filesystem(scheme: str) -> Any:
    # Another process may change the folder, so no listing is remembered.
    return fsspec.filesystem(scheme, use_listings_cache=False)


def sync_tree(folder: Path) -> None:
    """Make a folder outlast a power cut, before anything that it replaces is deleted."""
    with disk_errors(folder):
        for path in (*folder.rglob("*"), folder, folder.parent):
            sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
