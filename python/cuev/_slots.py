"""The slots and messages that a channel's ends hand out. python/native/slots.hpp says when they go back."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn, TypeAlias

from . import _native, _streams
from ._arguments import whole_number
from ._errors import InvalidArgument
from ._memory import Memory
from ._streams import FIRST_ADDRESS, THREADS_GPU, Host, StreamLike

if TYPE_CHECKING:
    from ._channel_ends import Producer

Stream: TypeAlias = StreamLike | Host | None
RawStreamOrHost: TypeAlias = tuple[int | None, int]
ON_HOST: RawStreamOrHost = (None, THREADS_GPU)


class ProcessLocal:
    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} stays in its process; send the channel instead")


def _stream_to_finish_on(stream: Stream, taken_on: RawStreamOrHost) -> RawStreamOrHost:
    if stream is None and taken_on != ON_HOST:
        return taken_on
    return _streams.raw_or_host(stream) or ON_HOST


def current_reader() -> tuple[int | None, int, object]:
    """The stream that may be reading what the thread received, and what keeps that alive."""
    handle, gpu = _streams.current() or ON_HOST
    return handle, gpu, _streams.owner_of_current(handle, gpu)


class Slot(ProcessLocal):
    """A producer's turn to fill one slot, until `publish` or `discard`. Unpublished, it uses no ticket."""

    _slot: _native.Slot

    def __init__(self, producer: Producer, raw: RawStreamOrHost) -> None:
        self._producer = producer
        self._raw = raw

    @property
    def data(self) -> Memory:
        """The slot's bytes. Stop using them at `publish`."""
        return Memory._from_native(self._slot.data())

    def publish(
        self,
        _stream: Stream = None,
        /,
        size: int | None = None,
        metadata: bytes | bytearray | memoryview = b"",
        *,
        stream: Stream = None,
    ) -> None:
        """Sends the first `size` bytes, or all, once the work now on `stream` is done. Never waits.

        By default that is the stream that acquired the slot, or if the thread did, the current one. It may also be
        given by position, before the size.
        """
        most = self._producer._slot_bytes
        if _stream is not None:
            largest = max(most, FIRST_ADDRESS) if size is None else None
            stream = _streams.positional_stream(_stream, stream, "publish", "size", largest)
        size = most if size is None else whole_number("a size", size)
        self._slot.publish(*_stream_to_finish_on(stream, self._raw), size, memoryview(metadata).tobytes())

    def discard(self) -> None:
        """Gives the slot up on purpose, if it has not been published."""
        self._slot.discard()

    def __enter__(self) -> Slot:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        is_forgotten = kind is None and self._slot.is_filled()
        self._slot.discard()
        if is_forgotten:
            raise InvalidArgument(
                f"a slot of channel {self._producer._name!r} was filled but not published; "
                "call its publish(), or discard(), inside the `with`"
            )


class Message(ProcessLocal):
    """A message that a consumer holds, until `release` or the end of a `with`, or until it and its views are gone."""

    _message: _native.Message

    def __init__(self, raw: RawStreamOrHost) -> None:
        self._raw = raw

    @property
    def ticket(self) -> int:
        """The message's number in the channel, from 1."""
        return self._message.ticket()

    @property
    def metadata(self) -> bytes:
        """What the producer sent beside the data."""
        return self._message.metadata()

    @property
    def data(self) -> Memory:
        """The published bytes, to be read only. They hold the slot, unless the message is released on purpose."""
        reader = current_reader() if self._raw == ON_HOST else (*ON_HOST, None)
        return Memory._from_native(self._message.data(*reader))

    def release(self, stream: Stream = None) -> None:
        """Gives the slot back, once the work now on `stream` is done, whatever views there are. Never waits.

        By default that is the stream that received the message, or if the thread did, the current one.
        """
        self._message.release(*_stream_to_finish_on(stream, self._raw))

    def __enter__(self) -> Message:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._message.is_held():
            self.release()
