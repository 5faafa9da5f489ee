"""The archive that every worker gets. It is made once, so later edits do not reach a supervised run."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

from horizonlm_base.errors import UserError, first_line
from tools.tpu import worker
from tools.tpu.job import Job


def measure(job: Job, limit_gb: float) -> int:
    """The bytes that each worker gets, before compression."""
    sizes = {path.resolve(): path.stat().st_size for path in job.files.values()}
    if (total := sum(sizes.values())) > limit_gb * 1e9:
        raise UserError(
            f"Each worker would be sent {total / 1e9:.3g} GB; the largest file is {max(sizes, key=sizes.__getitem__)}. "
            "Put large models and data on the Hub or under --mount, take out of git what the run does not need, or "
            "raise --max-upload-gb."
        )
    return total


def write_bundle(job: Job, staging: Path) -> str:
    """Write the archive and the worker's script into `staging`. Gives an id that is the same for the same content."""
    needs = {"extras": job.extras, "mount": job.mount, "lasting_run_dir": job.run_dir if job.outlives_slice else None}
    texts = {worker.RECIPE: job.recipe, worker.NEEDS: json.dumps(needs)}
    try:
        shutil.copyfile(worker.__file__, staging / worker.SCRIPT)
        with (
            gzip.GzipFile(staging / worker.BUNDLE, "wb", compresslevel=1, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w") as archive,
        ):
            _add_files(archive, job.files)
            for name, text in texts.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content := text.encode())
                archive.addfile(entry, io.BytesIO(content))
        with (staging / worker.BUNDLE).open("rb") as bundle:
            return hashlib.file_digest(bundle, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UserError(f"Cannot pack the files: {first_line(error)}. Check them, and the room in TMPDIR.") from error


def _add_files(archive: tarfile.TarFile, files: dict[str, Path]) -> None:
    first_names: dict[Path, str] = {}
    for name, path in sorted(files.items()):
        entry, status = tarfile.TarInfo(name), path.stat()
        entry.mode = 0o755 if status.st_mode & 0o100 else 0o644
        if (first := first_names.setdefault(path.resolve(), name)) != name:  # data that lies in the working tree
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            archive.addfile(entry)
        else:
            entry.size = status.st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)
