"""Waits in asyncio. A loop has one descriptor for all of its waits, and no thread of its own."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from . import _native
from ._errors import InvalidArgument, TimeoutError

if TYPE_CHECKING:
    import asyncio

_Result = TypeVar("_Result")


class _LoopWaits:
    """One loop's pending waits. It refers to the loop only while there are some."""

    def __init__(self) -> None:
        self._queue = _native.NotificationQueue()
        self._keys = itertools.count()
        self._pending: dict[int, asyncio.Future[None]] = {}

    def _wake(self, key: int) -> None:
        future = self._pending.get(key)
        if future is not None and not future.done():
            future.set_result(None)

    def _on_readable(self) -> None:
        for key, _ in self._queue.take_all():
            self._wake(key)

    async def wait(self, loop: asyncio.AbstractEventLoop, waitable: _native.Waitable, timeout: float) -> None:
        """Returns when it is ready, or the time is up."""
        key = next(self._keys)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._queue.notify_when_ready(waitable, key).cancel)
            if not self._pending:
                loop.add_reader(self._queue.fd(), self._on_readable)
            self._pending[key] = loop.create_future()
            cleanup.callback(self._remove, loop, key)
            if math.isfinite(timeout):
                cleanup.callback(loop.call_later(timeout, self._wake, key).cancel)
            await self._pending[key]

    def _remove(self, loop: asyncio.AbstractEventLoop, key: int) -> None:
        del self._pending[key]
        if not self._pending and not loop.is_closed():
            loop.remove_reader(self._queue.fd())


# By the loop's id. Only its waits keep an entry alive, so that tasks left in a closed loop can be collected.
_waits_by_loop: weakref.WeakValueDictionary[int, _LoopWaits] = weakref.WeakValueDictionary()


async def retry(
    waitable: _native.Waitable, attempt: Callable[[], _Result | None], timeout: float, what: str
) -> _Result:
    """Calls `attempt` whenever `waitable` is ready, until it has a result. No `await` follows that, so a
    cancelled task loses nothing."""
    import asyncio  # it is slow to import, and whoever gets here has done so

    if math.isnan(timeout):
        raise InvalidArgument("the timeout is not a number; pass seconds, or None to wait for ever")
    loop = asyncio.get_running_loop()
    deadline = time.monotonic() + timeout
    while (result := attempt()) is None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"timed out after {timeout:g} s waiting for {what}; see `cuevctl why`, or allow longer")
        waits = _waits_by_loop[id(loop)] = _waits_by_loop.get(id(loop)) or _LoopWaits()
        await waits.wait(loop, waitable, left)
    return result
