"""Joining what several hosts wrote into one checkpoint.

It happens beside training, where no collective may run, so the hosts report to the leader through the folder itself.
"""

import json
import time
from pathlib import Path

from sharding import hosts
from trainers.storage.checkpoints.arrays import CHUNK_FILE
from trainers.storage.checkpoints.checkpoint import Checkpoint, Manifest
from trainers.storage.location import locate

_LONGEST_PAUSE = 2.0


def store_parts(checkpoint: Checkpoint, written: Path) -> Manifest:
    """Store this host's files. The leader waits for the other hosts', and gets the manifest of all."""
    names, reports = list(locate(written).files()), checkpoint.location / "parts"
    if not hosts.is_leader():  # all but the chunks is the same on every host
        files = checkpoint.store(written, filter(CHUNK_FILE.fullmatch, names))
        (reports / str(hosts.index())).write(json.dumps(files).encode())
        return files
    files, pause = checkpoint.store(written, names), 0.02
    if others := set(map(str, range(1, hosts.count()))):
        while not others <= set(reports.children()):  # a dead host ends this process, and a stuck one the watchdog
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        for name in others:
            files |= json.loads((reports / name).read() or b"")
        reports.remove()
    return files
