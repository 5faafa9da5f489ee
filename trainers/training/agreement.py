"""Checks that the hosts of a job are about to do the same training, in the same folder."""

import hashlib
import json
import secrets
import time
from typing import Any

from horizonlm_base.errors import UserError
from configs.keys import flatten
from sharding import hosts
from trainers.storage.location import Location

_SECONDS_TO_APPEAR = 10  # a network file system may take some to show a new file


def check_folder_is_shared(folder: Location) -> None:
    if hosts.count() == 1:
        return
    file = folder / f".shared-{hosts.from_leader('the run folder', lambda: secrets.token_hex(8))}"
    hosts.from_leader("the run folder", lambda: file.write(b""))
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (is_seen := file.name in folder.children()) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [number for number, sees in enumerate(hosts.exchange("the run folder", is_seen)) if not sees]
    if hosts.is_leader():
        file.remove()
    if blind:
        raise UserError(
            f"Host {blind[0]} does not see what host 0 writes to its run folder. All hosts save their shards there: "
            "set trainer.run_dir to a bucket, or to a folder that all of them mount."
        )


def check_same_training(description: dict[str, Any], step: int) -> None:
    """`description` is this host's view of the run, as its checkpoints will state it."""
    own = {key: value for key, value in flatten(description["config"]).items() if not key.startswith("distributed.")}
    own |= {f"the {name}": value for name, value in description["fingerprints"].items()}
    own |= {"the step to resume from": step, "model.compute_dtype": description["compute_dtype"]}
    digests = {key: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8] for key, value in own.items()}
    first, *others = hosts.exchange("the training", digests)
    for number, other in enumerate(others, 1):
        if differences := [key for key in first | other if first.get(key) != other.get(key)]:
            raise UserError(
                f"Host {number} and host 0 differ in {', '.join(differences)}. Give all the same command and files."
            )
