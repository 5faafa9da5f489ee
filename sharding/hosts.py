"""Communication of plain Python values and errors between the hosts of a job. With one host, it costs nothing.

Each exchange is a collective: every host must make the same ones, in the same order, and from one thread at a time.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from horizonlm_base.errors import UserError

_USUAL_BYTES = 1024
T = TypeVar("T")


class SharedError(UserError):
    """An error that is raised on all hosts at the same point, so that they can still save or exit together."""


def count() -> int:
    return jax.process_count()


def index() -> int:
    return jax.process_index()


def is_leader() -> bool:
    """Tell whether this is host 0, which logs, holds the run folder's lease and commits checkpoints."""
    return index() == 0


def exchange(topic: str, value: T) -> list[T]:
    """All-gather a JSON value, in the order of the hosts. `topic` detects hosts that are at different points."""
    if count() == 1:
        return [value]
    messages = _gather({"topic": topic, "value": value})
    if len(topics := {message["topic"] for message in messages}) > 1:
        raise SharedError(
            f"The hosts are out of step ({' and '.join(sorted(topics))}). Give all the same code, config and files."
        )
    return [message["value"] for message in messages]


def from_leader(topic: str, compute: Callable[[], T]) -> T:
    """Run `compute` on the leader alone, and broadcast its result or its `UserError`."""
    return from_all(topic, lambda: compute() if is_leader() else None)[0]  # type: ignore[return-value]


def from_all(topic: str, compute: Callable[[], T]) -> list[T]:
    """Run `compute` on each host, and all-gather the results, or raise one host's `UserError` on all."""
    with _sharing_errors():
        own = compute()
    return exchange(topic, own)


def share_of(total: int) -> range:
    """Return this host's part of so many things."""
    return range(total * index() // count(), total * (index() + 1) // count())


@contextlib.contextmanager
def together(topic: str) -> Iterator[None]:
    """End the block with a barrier, and raise one host's `UserError` on all hosts.

    The block may call `exchange` but no other collective, since an error is sent in place of a host's next exchange.
    """
    with _sharing_errors():
        yield
    exchange(topic, None)


@contextlib.contextmanager
def _sharing_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if count() > 1 and not isinstance(error, SharedError):
            _gather({"error": str(error)})
        raise


def _gather(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = json.dumps(message).encode()

    def padded(size: int) -> np.ndarray:  # [hosts, 8 + size]
        own = len(content).to_bytes(8, "little") + content[:size].ljust(size)
        return multihost_utils.process_allgather(np.frombuffer(own, np.uint8))

    rows = padded(_USUAL_BYTES)
    if (longest := max(int.from_bytes(row[:8].tobytes(), "little") for row in rows)) > _USUAL_BYTES:
        rows = padded(1 << longest.bit_length())  # Each size is compiled, so round up to a power of two.
    messages = [json.loads(row[8:].tobytes()) for row in rows]
    if failed := [number for number, each in enumerate(messages) if "error" in each]:
        place = "" if len(failed) == len(messages) else f"On host {failed[0]}: "
        raise SharedError(place + messages[failed[0]]["error"])
    return messages


class RowShare(NamedTuple):
    """The part of each micro-batch that this host loads: it is share `number` of `shares`, with `rows` rows.

    Hosts that differ only along `sequence` have the same share.
    """

    number: int
    shares: int
    rows: int

    @classmethod
    def of(cls, sharding: NamedSharding, rows: int) -> "RowShare":
        by_host: dict[int, set[int]] = {}
        device: Any
        for device, (part,) in sharding.devices_indices_map((rows,)).items():
            by_host.setdefault(device.process_index, set()).update(range(rows)[part])
        shares = sorted({tuple(sorted(own)) for own in by_host.values()})
        if any(len(share) * len(shares) != rows for share in shares):
            raise UserError("This mesh splits the rows unevenly among the hosts. Change mesh.sequence_axis_size.")
        return cls(shares.index(tuple(sorted(by_host[index()]))), len(shares), rows // len(shares))
