"""A file or folder on a disk or in a bucket, with the few operations that both have. None takes a temporary file."""

import abc
import contextlib
import functools
import io
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import fsspec

from horizonlm_base.buckets import BUCKET_EXTRAS, missing_client
from horizonlm_base.errors import UserError, first_line
from horizonlm_base.parallel import in_parallel

BLOCK_BYTES = 8 * 2**20
_KEYS_IN_A_DELETE, _DELETES_AT_A_TIME = 1000, 64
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
    def size(self) -> int: ...

    @abc.abstractmethod
    def read_range(self, start: int, stop: int) -> bytes: ...

    @abc.abstractmethod
    def write_stream(self, content: Iterable[bytes | memoryview]) -> None:
        """Become a file of these parts: whole and durable, or not at all."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Delete this file or folder, if it exists. Of a link, what it leads to stays."""

    def blocks(self) -> Iterator[bytes]:
        size = self.size()
        return (self.read_range(start, min(start + BLOCK_BYTES, size)) for start in range(0, size, BLOCK_BYTES))

    def open(self) -> io.BufferedIOBase:
        """For a library that wants to seek and read."""
        return io.BufferedReader(_RangeReader(self), BLOCK_BYTES)

    def write(self, content: bytes) -> None:
        self.write_stream([content])

    def upload(self, source: Path) -> None:
        locate(source).copy_to(self)

    def download(self, target: Path) -> None:
        self.copy_to(locate(target))

    def copy_to(self, target: "Location") -> None:
        target.write_stream(self.blocks())

    def link_to(self, target: "Location") -> None:
        """Copy a file that never changes, without writing its bytes again where the storage can do that."""
        self.copy_to(target)

    def move_to(self, target: "Location") -> None:
        self.copy_to(target)
        self.remove()


class _RangeReader(io.RawIOBase):
    def __init__(self, file: Location) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        buffer[:count] = self._file.read_range(self._position, self.seek(count, os.SEEK_CUR))
        return count

    def readall(self) -> bytes:
        return self.read(self._size)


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

    def size(self) -> int:
        with disk_errors(self):
            return self.path.stat().st_size

    def read_range(self, start: int, stop: int) -> bytes:
        with disk_errors(self), self.path.open("rb") as file:
            file.seek(start)
            return whole_range(self, file.read(stop - start), stop - start)

    def write_stream(self, content: Iterable[bytes | memoryview]) -> None:
        partial = self.path.with_name(f".{self.name}.partial")
        with disk_errors(self):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(content)
                sync(partial)
                LocalLocation(str(partial)).move_to(self)
            finally:
                partial.unlink(missing_ok=True)

    def link_to(self, target: Location) -> None:
        with contextlib.suppress(OSError):  # a mounted bucket has no hard links, and a copy serves as well
            if target.path:
                target.path.parent.mkdir(parents=True, exist_ok=True)
                return os.link(self.path, target.path)
        self.copy_to(target)

    def move_to(self, target: Location) -> None:
        """On a disk, within one file system."""
        if not target.path:
            return super().move_to(target)
        with disk_errors(target):
            target.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.replace(target.path)
            sync(target.path.parent)

    def remove(self) -> None:
        with disk_errors(self):
            if self.path.is_dir() and not self.path.is_symlink():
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

    def size(self) -> int:
        with self._bucket() as bucket:
            return bucket.size(self.url)

    def read_range(self, start: int, stop: int) -> bytes:
        with self._bucket() as bucket:
            content = bucket.cat_file(self.url, start=start, end=stop) if stop > start else b""
        return whole_range(self, content, stop - start)

    def write_stream(self, content: Iterable[bytes | memoryview]) -> None:
        with self._bucket() as bucket:
            file = bucket.open(self.url, "wb", block_size=BLOCK_BYTES)
        try:
            for part in content:
                for start in range(0, len(part), BLOCK_BYTES):  # the client would copy a large part whole
                    with self._bucket():
                        file.write(memoryview(part)[start : start + BLOCK_BYTES])
            with self._bucket():
                file.close()
        except BaseException:
            file.closed = True  # or the garbage collector would commit the part that was written
            if self._scheme == "s3":  # it bills for the parts of an abandoned upload
                with contextlib.suppress(UserError), self._bucket():  # the first failure is the one to report
                    file.discard()
            raise

    def copy_to(self, target: Location) -> None:
        if not target.url.startswith(f"{self._scheme}://"):
            return super().copy_to(target)
        with self._bucket() as bucket:
            bucket.cp_file(self.url, target.url)  # on the server

    def remove(self) -> None:
        urls = [(self / name).url if name else self.url for name in self.files()]
        with self._bucket() as bucket:
            if self._scheme == "s3":
                batches = (urls[first : first + _KEYS_IN_A_DELETE] for first in range(0, len(urls), _KEYS_IN_A_DELETE))
                in_parallel(functools.partial(_delete_from_s3, bucket), batches)
            else:
                in_parallel(bucket.rm_file, urls, _DELETES_AT_A_TIME)

    @property
    def _scheme(self) -> str:
        return self.url.partition("://")[0]

    def _relative(self, key: str) -> str:
        return key.removeprefix(self.url.partition("://")[2]).lstrip("/")

    @contextlib.contextmanager
    def _bucket(self) -> Iterator[Any]:
        try:
            yield _filesystem(self._scheme)
        except ImportError as error:
            raise UserError(f"{self} {missing_client(self._scheme)}") from error
        except Exception as error:  # each cloud's client has its own exceptions, with no common base
            raise UserError(
                f"Cannot reach {self}: {first_line(error)}. Check the bucket's name, your credentials and the network. "
                + NOTHING_LOST
            ) from error


def whole_range(file: Location, content: bytes, expected: int) -> bytes:
    if len(content) != expected:
        raise UserError(f"{file} gave {len(content):,} bytes where {expected:,} were asked for. Has it changed?")
    return content


def _delete_from_s3(client: Any, urls: list[str]) -> None:
    places = [client.split_path(url) for url in urls]
    objects = {"Objects": [{"Key": key} for _, key, _ in places], "Quiet": True}
    if refused := client.call_s3("delete_objects", Bucket=places[0][0], Delete=objects).get("Errors"):
        raise OSError(f"{refused[0]['Key']} was not deleted ({refused[0]['Message']})")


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
