"""The bytes of a data file, on a disk or in a bucket, compressed or not."""

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

import fsspec

from horizonlm_base.buckets import BUCKET_EXTRAS, missing_client
from horizonlm_base.errors import UserError, first_line

BLOCK = 2**20
_SAMPLED_BLOCKS = 64


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow  # Python has its own only from 3.14

    return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), BLOCK)


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def is_remote(file: str) -> bool:
    return "://" in file


def is_compressed(file: str) -> bool:
    return PurePath(file).suffix.lower() in COMPRESSIONS


def suffix_of(file: str) -> str:
    """`.jsonl` for `train.JSONL.gz`."""
    path = PurePath(file.lower())
    return PurePath(path.stem).suffix if is_compressed(file) else path.suffix


def bucket_of(url: str) -> Any:
    if (scheme := url.partition("://")[0]) not in BUCKET_EXTRAS:
        raise UserError(f"Cannot read data from {url}. Give a local path, a Hub id, gs://… or s3://….")
    try:
        return fsspec.filesystem(scheme)
    except ImportError as error:
        raise UserError(f"{url} {missing_client(scheme)}") from error


@contextlib.contextmanager
def reading(file: str) -> Iterator[None]:
    """Turn a failure to read into a message that names the file."""
    # Each cloud's client has its own exceptions, with no common base.
    failures = (Exception,) if is_remote(file) else (OSError, EOFError, zlib.error, lzma.LZMAError)
    try:
        yield
    except UserError:
        raise
    except failures as error:
        checks = "the bucket's name, your credentials and the network" if is_remote(file) else "that it is readable"
        whole = ", and that it is whole and compressed as its name says" if is_compressed(file) else ""
        raise UserError(f"Cannot read {file}: {first_line(error)}. Check {checks}{whole}.") from error


@contextlib.contextmanager
def open_file(file: str, offset: int = 0) -> Iterator[IO[bytes]]:
    """The uncompressed bytes from `offset` on."""
    with reading(file), contextlib.ExitStack() as stack:
        raw = bucket_of(file).open(file, block_size=4 * BLOCK) if is_remote(file) else io.FileIO(file)
        stream = stack.enter_context(io.BufferedReader(raw, BLOCK // 16))
        if is_compressed(file):
            stream = stack.enter_context(COMPRESSIONS[PurePath(file).suffix.lower()](stream))
            while skipped := stream.read(min(offset, BLOCK)):
                offset -= len(skipped)
        else:
            stream.seek(offset)
        yield stream


def local_copy(file: str) -> str:
    """A local, uncompressed file with the same content: itself, or a copy in the cache."""
    if not is_remote(file) and not is_compressed(file):
        return file

    def unpack(target: IO[bytes]) -> None:
        with open_file(file) as stream:
            shutil.copyfileobj(stream, target, BLOCK)

    return cached(fingerprint_files([file], sampled=False), suffix_of(file), unpack)


def cached(key: str, suffix: str, write: Callable[[IO[bytes]], None]) -> str:
    """The cache's file for `key`, written first if there is none. It appears only once it is whole."""
    import huggingface_hub  # here, since an objective must import without it

    try:
        folder = huggingface_hub.cached_assets_path("horizonlm")
        file = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"
        if not file.exists():
            partial = folder / f"{file.name}.{secrets.token_hex(4)}.partial"
            try:
                with partial.open("wb") as stream:
                    write(stream)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to the data cache: {first_line(error)}. Free some space, move the cache with "
            "HF_ASSETS_CACHE, or set streaming=true."
        ) from error
    return str(file)


def fingerprint_files(files: Sequence[str], sampled: bool) -> str:
    """A hash of the files' contents, or of a bucket's checksums.

    With `sampled`, files over 64 MiB in all count by their sizes and by evenly spread blocks of about that much.
    """
    digest = hashlib.sha256()
    is_sampled = sampled and sum(os.path.getsize(f) for f in files if not is_remote(f)) > _SAMPLED_BLOCKS * BLOCK
    block = max(512, BLOCK // len(files)) if is_sampled else BLOCK
    for file in files:
        with reading(file):
            if is_remote(file):
                info = bucket_of(file).info(file)
                digest.update(f"{info['size']} {info.get('crc32c') or info['ETag']}".encode())
                continue
            size = os.path.getsize(file)
            digest.update(size.to_bytes(8, "little"))
            with open(file, "rb") as stream:
                for offset in range(0, size, max(block, size // _SAMPLED_BLOCKS) if is_sampled else block):
                    stream.seek(offset)
                    digest.update(stream.read(block))
    return f"sha256:{digest.hexdigest()[:32]}"
