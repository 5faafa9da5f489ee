"""Calling a user's reward function: again after a transient failure, whether it is plain or `async`."""

import asyncio
import inspect
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Self

from horizonlm_base.errors import UserError, log
from trainers.user_code import describe_error

RETRY_WAITS = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
_BROKEN_LINK = re.compile(
    r"(Client|API)?ConnectionError|Timeout(Error|Exception)?|NetworkError|(Remote)?ProtocolError|"
    r"ChunkedEncodingError|ClientPayloadError|IncompleteRead|gaierror"
)
"""Python, requests, httpx, aiohttp and OpenAI's client have no common base class for these, so they go by name."""


class RewardFailure(Exception):
    """`what` continues "The reward NAME …", and `index` is the completion at fault if that is known."""

    def __init__(self, what: str, index: int | None = None) -> None:
        self.what, self.index = what, index

    @classmethod
    def of(cls, error: BaseException, index: int | None = None) -> Self:
        return cls(f"failed ({error})" if isinstance(error, UserError) else f"raised {describe_error(error)}", index)


class Unreachable(RewardFailure):
    """A transient failure has outlasted all retries. No row is to blame for it."""


def call_with_retries(name: str, call: Callable[[], object], index: int | None = None) -> object:
    """Return the result of `call`, or a coroutine for it if it has to be awaited. `index` is for a failure."""
    waits = iter(RETRY_WAITS)

    async def awaited(pending: Awaitable[object] | None) -> object:
        while True:
            try:
                return await _resolved(pending or call())
            except (Exception, SystemExit) as error:
                pending = None
                await asyncio.sleep(_wait_after(error, waits, name, index))

    while True:
        try:
            result = call()
        except (Exception, SystemExit) as error:
            time.sleep(_wait_after(error, waits, name, index))
        else:
            return awaited(result) if inspect.isawaitable(result) else result


async def _resolved(value: object) -> object:
    while inspect.isawaitable(value):
        value = await value
    return value


async def gathered(results: list[object]) -> list[object]:
    """Await those results that need it, all at once. The first failure cancels the others."""
    tasks = [asyncio.ensure_future(_resolved(each)) for each in results]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _wait_after(error: BaseException, waits: Iterator[float], name: str, index: int | None) -> float:
    """Return the seconds to wait before the next attempt, or raise if there should be none."""
    if not _is_transient(error):
        raise RewardFailure.of(error, index) from error
    if (wait := next(waits, None)) is None:
        raise Unreachable(f"raised {describe_error(error)} in {len(RETRY_WAITS) + 1} attempts") from error
    log.warning(f"The reward {name} raised {describe_error(error)}; trying again in {wait:g} s.")
    return wait


def _is_transient(error: BaseException) -> bool:
    """Tell a broken connection, a timeout or a busy server from a bug, also if another exception wraps it."""
    from horizonlm_base.hub import http_status, is_transient  # This is lazy because it brings in the Hub client.

    statuses = (getattr(error, "status", None), getattr(error, "status_code", None), http_status(error))
    if status := next((each for each in statuses if isinstance(each, int)), None):
        return is_transient(status)
    if any(_BROKEN_LINK.fullmatch(each.__name__) for each in type(error).__mro__):
        return True
    cause = error.__cause__ or getattr(error, "reason", None)  # urllib keeps it in `reason`.
    return isinstance(cause, BaseException) and _is_transient(cause)
