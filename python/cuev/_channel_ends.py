"""A channel's producer and consumers, and the slots that they hold."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import NoReturn, TypeAlias

from . import _async, _native, _streams
from ._arguments import seconds, utf8, whole_number
from ._errors import EndOfStream, Error
from ._failure import cause_of
from ._memory import Memory
from ._streams import HOST, THREADS_GPU, Host, StreamLike

Stream: TypeAlias = StreamLike | Host | None
_Raw: TypeAlias = tuple[int | None, int]
ON_HOST: _Raw = (None, THREADS_GPU)


class _Local:
    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} stays in its process; send the channel instead")


class _End(_Local):
    def __init__(self, channel: _native.Channel) -> None:
        self._buffer = channel.buffer()
        self._slot_bytes = channel.slot_bytes()
        self._gpu = self._buffer.gpu()
        self._name = channel.name()

    def _taking(self, stream: Stream) -> _Raw:
        # The thread may touch host slots, so by default it is the thread that waits for them.
        return _streams.or_host(HOST if stream is None and self._gpu is None else stream) or ON_HOST


class _Held(_Local):
    def __init__(self, end: _End, stream: Stream, raw: _Raw) -> None:
        self._end = end
        self._stream = stream  # only to keep it alive
        self._raw = raw

    def _giving(self, stream: Stream) -> _Raw:
        if stream is None and self._raw != ON_HOST:
            return self._raw
        return _streams.or_host(stream) or ON_HOST


class Slot(_Held):
    """A producer's turn to fill one slot. Dropped unpublished, or left by `with`, it uses no ticket."""

    def __init__(self, native: _native.Slot, end: _End, stream: Stream, raw: _Raw) -> None:
        super().__init__(end, stream, raw)
        self._slot = native

    @property
    def data(self) -> Memory:
        """The slot's bytes. Stop using them at `publish`."""
        return Memory._showing(self._end._buffer.part(self._slot.offset(), self._end._slot_bytes))

    def publish(
        self, stream: Stream = None, size: int | None = None, metadata: bytes | bytearray | memoryview = b""
    ) -> None:
        """Sends the first `size` bytes, or all, once the work now on `stream` is done. Never waits.

        By default that is the stream that acquired the slot, or if the thread did, the current one.
        """
        size = self._end._slot_bytes if size is None else whole_number("a size", size)
        self._slot.publish(*self._giving(stream), size, memoryview(metadata).tobytes())

    def __enter__(self) -> Slot:
        return self

    def __exit__(self, *exception: object) -> None:
        self._slot.drop()

    def __del__(self) -> None:
        self._slot.drop()  # while the stream is still alive


class Message(_Held):
    """A consumer's hold on one message, until `release`, the end of a `with`, or its collection."""

    def __init__(self, native: _native.Message, end: _End, stream: Stream, raw: _Raw) -> None:
        super().__init__(end, stream, raw)
        self._message = native
        self._released = False
        self.ticket = native.ticket()
        """The message's number in the channel, from 1."""
        self.metadata = native.metadata()
        """What the producer sent beside the data."""

    @property
    def data(self) -> Memory:
        """The published bytes. Only read them, and stop at `release`."""
        return Memory._showing(self._end._buffer.part(self._message.offset(), self._message.size()))

    def release(self, stream: Stream = None) -> None:
        """Gives the slot back, once the work now on `stream` is done. Never waits.

        By default that is the stream that received the message, or if the thread did, the current one.
        """
        self._message.release(*self._giving(stream))
        self._released = True

    def __enter__(self) -> Message:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._released:
            self.release()

    def __del__(self) -> None:
        with contextlib.suppress(Error):  # the library then tries too, and the next `receive` says if that fails
            self.__exit__()


class Producer(_End):
    """The sending end of a channel. Only `close`, or a `with` that ends with no exception, ends the stream."""

    def __init__(self, channel: _native.Channel) -> None:
        super().__init__(channel)
        self._producer = channel.producer()

    def acquire(self, stream: Stream = None, *, timeout: float | None = None) -> Slot:
        """Takes the next slot, for `stream`: by default the thread for host slots, and the current one for a GPU's.

        Raises `Closed` or `PeerLost` if a queue has had consumers and none is left.
        """
        raw = self._taking(stream)
        return Slot(self._producer.acquire(*raw, seconds(timeout)), self, stream, raw)

    def try_acquire(self, stream: Stream = None) -> Slot | None:
        """The same, but None where the thread would have to wait."""
        raw = self._taking(stream)
        native = self._producer.try_acquire(*raw)
        return None if native is None else Slot(native, self, stream, raw)

    async def acquire_async(self, stream: Stream = None, *, timeout: float | None = None) -> Slot:
        """`acquire`, for an asyncio task."""
        what = f"a slot of channel {self._name!r}"
        return await _async.retry(self._waitable(stream), lambda: self.try_acquire(stream), seconds(timeout), what)

    def _waitable(self, stream: Stream = HOST) -> _native.Waitable:
        return self._producer.waitable(self._taking(stream) == ON_HOST)

    def wait_for_consumers(self, count: int, *, timeout: float | None = None) -> None:
        """Waits until the channel has at least `count` consumers."""
        self._producer.wait_for_consumers(whole_number("a count", count), seconds(timeout))

    def close(self) -> None:
        """Ends the stream without blocking: consumers get what was published, and then `EndOfStream`."""
        self._producer.close()

    def abandon(self, cause: str = "") -> None:
        """The same, but they then get `PeerLost`, as they do if the producer is never closed. It includes `cause`."""
        self._producer.abandon(utf8("a cause", cause))

    def __enter__(self) -> Producer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._producer.abandon(cause_of(error) or b"")


class Consumer(_End):
    """A receiving end of a channel. `for` and `async for` give each message and then release it, to the end."""

    def __init__(self, channel: _native.Channel) -> None:
        super().__init__(channel)
        self._consumer = channel.consumer()

    def receive(self, stream: Stream = None, *, timeout: float | None = None) -> Message:
        """Takes the next message, for `stream`: by default the thread for host slots, and the current one for a GPU's.

        In `latest` mode that is the newest complete one, once it is newer than this consumer's last.
        After the last one it raises `EndOfStream`, or `PeerLost` if the producer did not close.
        """
        raw = self._taking(stream)
        return Message(self._consumer.receive(*raw, seconds(timeout)), self, stream, raw)

    def try_receive(self, stream: Stream = None) -> Message | None:
        """The same, but None where the thread would have to wait."""
        raw = self._taking(stream)
        native = self._consumer.try_receive(*raw)
        return None if native is None else Message(native, self, stream, raw)

    async def receive_async(self, stream: Stream = None, *, timeout: float | None = None) -> Message:
        """`receive`, for an asyncio task."""
        what = f"a message of channel {self._name!r}"
        return await _async.retry(self._waitable(stream), lambda: self.try_receive(stream), seconds(timeout), what)

    def _waitable(self, stream: Stream = HOST) -> _native.Waitable:
        return self._consumer.waitable(self._taking(stream) == ON_HOST)

    def close(self) -> None:
        """Leaves without blocking. It keeps its place until its messages are released and their reads are done."""
        self._consumer.close()

    def __iter__(self) -> Iterator[Message]:
        while True:
            try:
                message = self.receive()
            except EndOfStream:
                return
            with message:
                yield message

    async def __aiter__(self) -> AsyncIterator[Message]:
        while True:
            try:
                message = await self.receive_async()
            except EndOfStream:
                return
            with message:
                yield message

    def __enter__(self) -> Consumer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
