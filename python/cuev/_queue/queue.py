"""The public class."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable, Iterator
from queue import Empty, Full
from typing import Any, Generic, Literal, TypeVar

from cuev import _async, _devices, _native
from cuev._arguments import optional_name, seconds, utf8, whole_number, wrong_type
from cuev._client import Token, connect
from cuev._devices import DeviceLike
from cuev._errors import Closed, InvalidArgument, TimeoutError
from cuev._failure import cause_of
from cuev._native import QueueCall
from cuev._streams import HOST, Host, started_torch

from . import exit_flush, items, processes
from .transfer import Destination, Outgoing, gpu_with

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Device = DeviceLike | Host | None


class QueueClosed(Closed, ValueError):
    """`multiprocessing` raises a `ValueError` for a closed queue."""


@functools.lru_cache(maxsize=64)
def _destination_named(device: str) -> Destination:
    return _destination_found(device)


def _destination_found(device: _Device) -> Destination:
    uuid = _devices.gpu_or_host(device)
    return HOST if uuid is None else gpu_with(uuid)


def _destination_of(device: _Device) -> Destination:
    """The usual forms are quick."""
    if type(device) is str or type(device).__module__ == "torch":
        if (name := str(device)) != "cuda":
            return _destination_named(name)
        if (torch := started_torch()) is not None:
            return int(torch.cuda.current_device())
    return _destination_found(device)


class Queue(Generic[_Item]):
    """Carries objects from any number of processes to any number of others, in place of `multiprocessing.Queue`.

    Tensors and arrays inside an object travel through shared memory, on the host or a GPU. Hand the queue to a process
    as an argument, or give both sides the same `name`. With `maxsize` 0, `put` waits only once the queue has
    `max_bytes` of memory, by default 8 GiB.
    """

    Empty = Empty
    Full = Full

    def __init__(
        self,
        maxsize: int = 0,
        *,
        name: str | None = None,
        max_bytes: int | None = None,
        kind: Literal["counter", "ipc"] = "counter",
        ctx: object = None,
    ) -> None:
        """`ctx` is what `multiprocessing` passes. The queue works under every start method."""
        if not hasattr(maxsize, "__index__"):
            raise wrong_type("maxsize", "an integer", maxsize)
        if kind not in ("counter", "ipc"):
            raise InvalidArgument(f'kind must be "counter" or "ipc", not {kind!r}')
        if max_bytes is not None and whole_number("max_bytes", max_bytes) == 0:
            raise InvalidArgument("max_bytes must be at least 1, or None")
        limits = whole_number("maxsize", max(maxsize, 0)), whole_number("max_bytes", max_bytes or 0)
        text = optional_name(name)
        client = connect()
        self._adopt(client, client.create_queue(text, *limits, kind == "ipc"))

    def _adopt(self, client: _native.Client, queue: _native.Queue) -> None:
        self._queue = queue
        self._client = client
        self._is_closed = False
        self._flushes_at_exit = True
        processes.track(self)

    def _reopen(self, token: str, client: _native.Client | None = None) -> None:
        client = client or self._client
        self._adopt(client, client.open_queue(utf8("a token's text", token)))

    def _open(self) -> _native.Queue:
        if self._is_closed:
            raise QueueClosed(f"queue {self.name!r} is closed in this process")
        return self._queue

    def _send(self, packed: list[bytes] | Outgoing, timeout: float | None) -> bool:
        queue = self._open()
        if not isinstance(packed, Outgoing):
            return queue.put(packed, timeout)
        if packed.gpu is not None and self._flushes_at_exit:
            exit_flush.add(self, queue)
        return packed.put(queue, timeout)

    def put(self, obj: _Item, block: bool = True, timeout: float | None = None) -> None:
        """Copies `obj` in, so the caller may change it at once. GPU data is copied on the current stream, which this
        does not wait for. Raises `queue.Full`, or `PeerLost` if it would wait for consumers that have died."""
        packed = items.pack(obj)
        try:
            if self._send(packed, None if not block else math.inf if timeout is None else seconds(timeout)):
                return
        except TimeoutError as error:
            raise Full(*error.args) from None
        raise Full

    def put_nowait(self, obj: _Item) -> None:
        self.put(obj, False)

    def get(self, block: bool = True, timeout: float | None = None, *, device: _Device = None) -> _Item:
        """The next item. Its tensors are the caller's own, and on the device that they were sent from, or on `device`.
        Those on a GPU are ready for its current stream. Raises `queue.Empty`, or `PeerLost` if it would wait for
        producers that have died."""
        destination = None if device is None else _destination_of(device)
        try:
            queue = self._open()
            taken = queue.get(math.inf if timeout is None else seconds(timeout)) if block else queue.try_get()
        except TimeoutError as error:
            raise Empty(*error.args) from None
        if not taken:
            raise Empty
        value: _Item = items.unpack(taken, destination)[0]
        return value

    def get_nowait(self, *, device: _Device = None) -> _Item:
        return self.get(False, device=device)

    def get_many(self, count: int, timeout: float | None = None, *, device: _Device = None) -> list[_Item]:
        """Waits for one item, and gives up to `count` of those that are there. After the timeout the list is empty."""
        destination = None if device is None else _destination_of(device)
        return items.unpack(self._open().get_many(whole_number("count", count), seconds(timeout)), destination)

    def iterate(self, *, device: _Device = None) -> Iterator[_Item]:
        """Gives items until the queue is empty and every producer has closed it or exited. A process that has been
        given the queue counts as a producer until it gets from it. `for item in queue` is the same."""
        destination = None if device is None else _destination_of(device)
        while taken := self._open().next(math.inf):
            yield items.unpack(taken, destination)[0]

    def __iter__(self) -> Iterator[_Item]:
        return self.iterate()

    async def _retry(self, call: QueueCall, attempt: Callable[[], _Result | None], timeout: float | None) -> _Result:
        def without_waiting() -> _Result | None:
            with contextlib.suppress(TimeoutError):
                return attempt()
            return None

        what = f"{'room in' if call is QueueCall.PUT else 'an item of'} queue {self.name!r}"
        return await _async.retry(self._open().waitable(call), without_waiting, seconds(timeout), what)

    async def put_async(self, obj: _Item, timeout: float | None = None) -> None:
        """`put`, for an asyncio task. Leave `obj` as it is until this returns."""
        packed = items.pack(obj)
        try:
            await self._retry(QueueCall.PUT, lambda: self._send(packed, 0), timeout)
        except TimeoutError as error:
            raise Full(*error.args) from None

    async def get_async(self, timeout: float | None = None, *, device: _Device = None) -> _Item:
        """`get`, for an asyncio task. A task that is cancelled loses no item."""
        if values := await self.get_many_async(1, timeout, device=device):
            return values[0]
        raise Empty

    async def get_many_async(self, count: int, timeout: float | None = None, *, device: _Device = None) -> list[_Item]:
        """`get_many`, for an asyncio task."""
        try:
            return await self._retry(QueueCall.GET, lambda: self.get_many(count, 0, device=device) or None, timeout)
        except TimeoutError:
            return []

    async def iterate_async(self, *, device: _Device = None) -> AsyncIterator[_Item]:
        """`iterate`, for an asyncio task. `async for item in queue` is the same. If this process has put, the loop ends
        only after `finish`."""
        destination = None if device is None else _destination_of(device)
        while taken := await self._retry(QueueCall.NEXT, lambda: self._open().next(0), None):
            yield items.unpack(taken, destination)[0]

    def __aiter__(self) -> AsyncIterator[_Item]:
        return self.iterate_async()

    def _waitable(self) -> _native.Waitable:
        return self._open().waitable(QueueCall.GET)

    def qsize(self) -> int:
        """How many items have been put and not taken."""
        return self._open().size()

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.qsize()

    @property
    def maxsize(self) -> int:
        """0 for no limit on the number of items."""
        return self._queue.max_items()

    @property
    def memory_bytes(self) -> int:
        """The shared memory that the queue has now, on the host and on GPUs."""
        return self._open().memory_bytes()

    @property
    def name(self) -> str:
        return self._queue.name()

    def finish(self) -> None:
        """Says that this process has no more to put, but leaves the queue open. A later `put` takes that back."""
        self._open().finish()

    def close(self) -> None:
        """Lets go of the queue without blocking. What was put stays in it."""
        self._is_closed = True
        self._queue.close()

    def join_thread(self) -> None:
        """Waits until the GPU has copied in all that this process has put. A normal exit does that too."""
        if self._flushes_at_exit:
            self._queue.flush(math.inf)

    def cancel_join_thread(self) -> None:
        """Makes `join_thread` return at once, and an exit wait for the GPU for at most 10 s."""
        self._flushes_at_exit = False
        exit_flush.remove(self._queue)

    def __enter__(self) -> Queue[_Item]:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an exception, the others get `PeerLost` as if this process had died."""
        if (cause := cause_of(error)) is not None:
            self._queue.abandon(cause)
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Queue[Any]], tuple[type[Queue[Any]], bytes, Token]]:
        self._open()
        return _unpickle, (type(self), self._client.socket(), Token(processes.share(self)))

    def __repr__(self) -> str:
        return f"<cuev.Queue {self.name!r}>"


def _unpickle(kind: type[Queue[Any]], socket: bytes, token: Token) -> Queue[Any]:
    queue = kind.__new__(kind)
    queue._reopen(token.text, connect(socket))
    return queue
