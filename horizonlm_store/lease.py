"""The lock on a run folder: `flock` on a disk, and a lease file elsewhere. A dead process leaves neither held."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, disk_errors

HEARTBEAT_SECONDS = 3.0
_MISSED_HEARTBEATS = 5


@contextlib.contextmanager
def hold_folder(folder: Location) -> Iterator[Callable[[], None]]:
    """Lock `folder` for this process, and provide a check that raises if another process has taken it over since."""
    with contextlib.ExitStack() as stack:
        if folder.path and _try_flock(folder, stack):
            yield lambda: None
        else:
            yield stack.enter_context(_Lease(folder)).check


def _try_flock(folder: Location, stack: contextlib.ExitStack) -> bool:
    """Take an `flock` until `stack` closes. Return false if the file system has no such locks."""
    with disk_errors(folder):
        os.makedirs(folder.url, exist_ok=True)
        file = stack.enter_context(open((folder / ".lock").url, "a+"))  # noqa: SIM115 (the stack closes it)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise _in_use(folder, file.read()) from None
        except OSError:
            return False
        file.truncate(0)
        print(_this_process(), end="", file=file, flush=True)
    return True


class _Lease:
    """A file that its holder keeps rewriting. Others watch whether it changes, so no two clocks need to agree."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._file, self._id = folder, folder / "lease.json", uuid.uuid4().hex
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def __enter__(self) -> "_Lease":
        if held := self._read():
            log.info(f"{self._folder} was last held by {held['holder']}; waiting to see whether it is alive.")
            for _ in range(_MISSED_HEARTBEATS):
                time.sleep(HEARTBEAT_SECONDS)
                if (now := self._read()) and now != held:
                    raise _in_use(self._folder, now["holder"])
        self._renew()
        time.sleep(HEARTBEAT_SECONDS / 3)  # Of two processes that start together, the later write wins.
        self.check()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(UserError):  # A lease that cannot be removed expires.
            self.check()
            self._file.remove()

    def check(self) -> None:
        if (held := self._read()) and held["id"] != self._id:
            raise _in_use(self._folder, held["holder"])

    def _read(self) -> dict[str, str] | None:
        return json.loads(content) if (content := self._file.read()) else None

    def _renew(self) -> None:
        self._file.write(json.dumps({"id": self._id, "holder": _this_process(), "time": time.time()}).encode())

    def _keep_renewing(self) -> None:
        warned = False
        while not self._released.wait(HEARTBEAT_SECONDS):
            try:
                self.check()
                self._renew()
                warned = False
            except UserError as error:
                if not warned:
                    log.warning(f"The lease was not renewed. {error}")
                warned = True


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _in_use(folder: Location, holder: str) -> UserError:
    return UserError(
        f"{folder} is in use by {holder or 'another process'}. Stop that run, or give this one another name."
    )
