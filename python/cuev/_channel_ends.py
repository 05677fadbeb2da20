"""A channel's producer and consumers."""

from __future__ import annotations

import gc
import math
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, TypeVar

from . import _async, _native, _self_deadlock, _streams
from ._arguments import seconds, utf8, whole_number
from ._errors import EndOfStream, LimitExceeded, PeerLost, TimeoutError
from ._failure import cause_of
from ._slots import ON_HOST as ON_HOST
from ._slots import Message as Message
from ._slots import ProcessLocal, RawStreamOrHost, Stream, current_reader
from ._slots import Slot as Slot
from ._streams import FIRST_ADDRESS, HOST
from ._subscriptions import Subscription

_Native = TypeVar("_Native", _native.Producer, _native.Consumer)
_Taken = TypeVar("_Taken")


def _stream_of(by_position: Stream, by_name: Stream, call: str, timeout: float | None) -> Stream:
    largest = FIRST_ADDRESS if timeout is None else None
    stream: Stream = _streams.positional_stream(by_position, by_name, call, "timeout", largest)
    return stream


def _owner_of(stream: Stream, raw: RawStreamOrHost) -> object:
    if raw is ON_HOST:
        return None
    return _streams.owner_of_current(*raw) if stream is None else stream


class _End(ProcessLocal, Generic[_Native]):
    def __init__(self, channel: _native.Channel, join: Callable[[], _Native]) -> None:
        self._slot_bytes = channel.slot_bytes()
        self._gpu = channel.buffer().gpu()
        self._name = channel.name()
        self._is_freed_by_tasks = False
        self._end: _Native = join()

    def synchronize(self, ticket: int, *, timeout: float | None = None) -> None:
        """As `Channel.synchronize`."""
        self._end.synchronize(whole_number("a ticket", ticket), seconds(timeout))

    def on_broken(self, callback: Callable[[PeerLost], object]) -> Subscription:
        """As `Channel.on_broken`."""
        return Subscription(self._end, callback)

    def _describe(self, role: str, awaited: str) -> None:
        """What `cuevctl` calls this process, and what it and the log call this end's waits."""
        self._end.describe(role.encode(errors="backslashreplace"), awaited.encode(errors="backslashreplace"))

    def _stream_to_take_on(self, stream: Stream) -> RawStreamOrHost:
        # The thread may touch host slots, so by default it is the thread that waits for them.
        return _streams.raw_or_host(HOST if stream is None and self._gpu is None else stream) or ON_HOST

    def _waitable(self, stream: Stream = HOST) -> _native.Waitable:
        return self._end.waitable(self._stream_to_take_on(stream) is ON_HOST)

    async def _retry(self, stream: Stream, attempt: Callable[[], _Taken | None], timeout: float, what: str) -> _Taken:
        waitable, what = self._waitable(stream), f"{what} of channel {self._name!r}"
        if timeout == math.inf and not self._is_freed_by_tasks and self._end.is_blocked_by_itself():
            try:
                await _async.retry(waitable, lambda: waitable.query() or None, _self_deadlock.TASK_GRACE_PERIOD, what)
                self._is_freed_by_tasks = True
            except TimeoutError:
                gc.collect()
                if self._end.is_blocked_by_itself():
                    raise _self_deadlock.error(self._end, self._name) from None
        return await _async.retry(waitable, attempt, timeout, what)


class Producer(_End[_native.Producer]):
    """The sending end of a channel. Only `close`, or a `with` that ends with no exception, ends the stream."""

    def __init__(self, channel: _native.Channel) -> None:
        super().__init__(channel, channel.producer)

    def acquire(self, _stream: Stream = None, /, *, stream: Stream = None, timeout: float | None = None) -> Slot:
        """Takes the next slot, for `stream`: by default the thread for host slots, and the current one for a GPU's.

        The stream may also be given by position. Raises `Closed` or `PeerLost` if a queue has had consumers and none
        is left, and `LimitExceeded` if this producer itself holds every slot.
        """
        if _stream is not None:
            stream = _stream_of(_stream, stream, "acquire", timeout)
        raw, time_left = self._stream_to_take_on(stream), seconds(timeout)
        if self._end.is_blocked_by_itself():
            time_left = _self_deadlock.wait(self._end, self._name, time_left)
        slot = Slot(self, raw)  # first, as in `Consumer._receive`
        slot._slot = self._end.acquire(*raw, time_left, _owner_of(stream, raw))
        return slot

    def try_acquire(self, stream: Stream = None) -> Slot | None:
        """The same, but None where the thread would have to wait."""
        slot = Slot(self, raw := self._stream_to_take_on(stream))
        if (native := self._end.try_acquire(*raw, _owner_of(stream, raw))) is None:
            return None
        slot._slot = native
        return slot

    async def acquire_async(
        self, _stream: Stream = None, /, *, stream: Stream = None, timeout: float | None = None
    ) -> Slot:
        """`acquire`, for an asyncio task."""
        if _stream is not None:
            stream = _stream_of(_stream, stream, "acquire_async", timeout)
        return await self._retry(stream, lambda: self.try_acquire(stream), seconds(timeout), "a slot")

    def wait_for_consumers(self, count: int, *, timeout: float | None = None) -> None:
        """Waits until the channel has at least `count` consumers."""
        self._end.wait_for_consumers(whole_number("a count", count), seconds(timeout))

    def wait_for_delivery(self, *, timeout: float | None = None) -> None:
        """Waits until every consumer, and at least one, has received all that has been published.

        Raises what `acquire` would if the last consumer leaves before that.
        """
        self._end.wait_for_delivery(seconds(timeout))

    def close(self) -> None:
        """Ends the stream without blocking: consumers get what was published, and then `EndOfStream`."""
        self._end.close()

    def abandon(self, cause: str = "") -> None:
        """The same, but they then get `PeerLost`, as they do if the producer is never closed. It includes `cause`."""
        self._end.abandon(utf8("a cause", cause))

    def __enter__(self) -> Producer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._end.abandon(cause_of(error) or b"")


class Consumer(_End[_native.Consumer]):
    """A receiving end of a channel. `for` and `async for` give each message, to the end, and release it as they go on,
    or once its last view has gone."""

    def __init__(self, channel: _native.Channel) -> None:
        super().__init__(channel, channel.consumer)

    def receive(self, _stream: Stream = None, /, *, stream: Stream = None, timeout: float | None = None) -> Message:
        """Takes the next message, for `stream`: by default the thread for host slots, and the current one for a GPU's.

        The stream may also be given by position. In `latest` mode the message is the newest complete one, once it is
        newer than this consumer's last. After the last one it raises `EndOfStream`, or `PeerLost` if the producer did
        not close. It raises `LimitExceeded` if this consumer's own messages block every slot.
        """
        if _stream is not None:
            stream = _stream_of(_stream, stream, "receive", timeout)
        return self._receive(stream, seconds(timeout), None)

    # Python runs signal handlers only around calls and loops. So from the native call on there is none here, and if
    # that call's result is dropped for an exception, the message goes back.
    def _receive(self, stream: Stream, time_left: float, lease: _native.IteratorLease | None) -> Message:
        message = Message(raw := self._stream_to_take_on(stream))
        if self._end.is_blocked_by_itself():
            time_left = _self_deadlock.wait(self._end, self._name, time_left)
        try:
            message._message = self._end.receive(*raw, time_left, _owner_of(stream, raw), lease)
        except LimitExceeded as error:
            self._collect_or_raise(error)
            return self._receive(stream, time_left, lease)
        return message

    def _collect_or_raise(self, error: LimitExceeded) -> None:
        """Returns if garbage held a message, so that it is worth trying again."""
        held = self._end.held()
        gc.collect()
        if self._end.held() >= held:
            hint = ". A view of a message's data holds it too, even in a loop's variable: `del` that" if held else ""
            raise LimitExceeded(f"{error}{hint}") from None

    def try_receive(self, stream: Stream = None) -> Message | None:
        """The same, but None where the thread would have to wait."""
        return self._try_receive(stream, None)

    def _try_receive(self, stream: Stream, lease: _native.IteratorLease | None) -> Message | None:
        message = Message(raw := self._stream_to_take_on(stream))
        try:
            native = self._end.try_receive(*raw, _owner_of(stream, raw), lease)
        except LimitExceeded as error:
            self._collect_or_raise(error)
            return self._try_receive(stream, lease)
        message._message = native  # type: ignore[assignment]
        return (message, None)[native is None]  # before 3.11, handlers run at an `if` too

    async def receive_async(
        self, _stream: Stream = None, /, *, stream: Stream = None, timeout: float | None = None
    ) -> Message:
        """`receive`, for an asyncio task."""
        if _stream is not None:
            stream = _stream_of(_stream, stream, "receive_async", timeout)
        return await self._retry(stream, lambda: self._try_receive(stream, None), seconds(timeout), "a message")

    def close(self) -> None:
        """Leaves without blocking. Its messages and their views stay good until they are released."""
        self._end.close()

    def __iter__(self) -> Iterator[Message]:
        return _MessageIterator(self)

    def __aiter__(self) -> AsyncIterator[Message]:
        return _MessageIterator(self)

    def __enter__(self) -> Consumer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _MessageIterator:
    """Unlike a generator, it does not look finished after an exception."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._lease = _native.IteratorLease()

    def _release_previous(self) -> None:
        self._lease.release(*(current_reader() if self._consumer._gpu is None else (*ON_HOST, None)))

    def __iter__(self) -> _MessageIterator:
        return self

    def __next__(self) -> Message:
        self._release_previous()
        try:
            return self._consumer._receive(None, math.inf, self._lease)
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> _MessageIterator:
        return self

    async def __anext__(self) -> Message:
        self._release_previous()
        consumer = self._consumer
        try:
            return await consumer._retry(None, lambda: consumer._try_receive(None, self._lease), math.inf, "a message")
        except EndOfStream:
            raise StopAsyncIteration from None
