"""Events that several processes hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from . import _async, _devices, _native, _streams
from ._arguments import optional_name, optional_ticket, seconds, utf8, whole_number, wrong_type
from ._client import DEFAULT_SOCKET, DEFAULT_TIMEOUT, Token, connect, key_of
from ._devices import DeviceLike
from ._errors import InvalidArgument, PeerLost
from ._failure import cause_of
from ._streams import Host, StreamLike
from ._subscriptions import Subscription

_NEARBY_TICKETS = 1 << 16


class SharedEvent:
    """An event whose records are numbered, and complete in that order. A record's number is its ticket.

    Get one from `create_counter`, `create_event` or `open_event`. With no ticket, a call means the latest record,
    or the first if there is none. A wait for a ticket that can no longer complete raises `PeerLost`, `Closed` or
    `DaemonLost`. Timeouts are in seconds, and None is for ever.
    """

    _event: _native.SharedEvent
    _socket: bytes

    def __init__(self) -> None:
        raise TypeError("get a SharedEvent from cuev.create_counter, cuev.create_event or cuev.open_event")

    def record(self, stream: StreamLike | Host | None = None, *, timeout: float | None = None) -> int:
        """Queues a record that completes after the work now on `stream`, and returns its ticket.

        With `cuev.HOST`, a counter's record completes at once, after any earlier ones.
        """
        raw = _streams.raw_or_host(stream)
        if raw is None:
            return self._event.record_from_host(seconds(timeout))
        return self._event.record(raw[0], raw[1], seconds(timeout))

    def wait(
        self,
        _stream: StreamLike | Host | None = None,
        _ticket: int | None = None,
        /,
        *,
        stream: StreamLike | Host | None = None,
        ticket: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Makes later work on `stream` wait for the ticket. This thread waits until the ticket is issued.

        Both may also be given by position, the stream first. If the event breaks instead, this thread gets `PeerLost`
        wherever it then is, before that work runs.
        """
        if _stream is not None:
            if stream is not None:
                raise TypeError("wait() got two streams; if the first is a ticket, pass it as ticket=")
            if ticket is None and hasattr(_stream, "__index__"):
                self._reject_ticket_as_stream(
                    whole_number("a stream's handle", _stream), has_second_argument=_ticket is not None
                )
            stream = _stream
        if _ticket is not None:
            if ticket is not None:
                raise TypeError("wait() got two tickets; if the first is a timeout, pass it as timeout=")
            ticket = _ticket
        raw = _streams.raw_or_host(stream)
        if raw is None:
            self.synchronize(ticket, timeout=timeout)
        else:
            self._event.block(raw[0], raw[1], optional_ticket(ticket), seconds(timeout))

    def _reject_ticket_as_stream(self, number: int, has_second_argument: bool) -> None:
        """0, 1 and 2 are CUDA's default streams, and any other stream is an address, far from every ticket."""
        is_small = number < _streams.FIRST_ADDRESS or abs(number - self._event.issued()) < _NEARBY_TICKETS
        if is_small and not (number == 0 and has_second_argument):
            raise InvalidArgument(
                f"wait() takes the stream first, and {number} looks like a ticket; "
                f"pass ticket={number}, or stream={number} if it is a stream"
            )

    def synchronize(self, ticket: int | None = None, *, timeout: float | None = None) -> None:
        """Makes this thread wait until the ticket has completed."""
        self._event.synchronize(optional_ticket(ticket), seconds(timeout))

    async def synchronize_async(self, ticket: int | None = None, *, timeout: float | None = None) -> None:
        """The same, for an asyncio task. With no ticket, it means the latest record when the task gets to it."""
        ticket = optional_ticket(ticket)
        waitable = self._event.waitable(ticket)
        what = f"{'the latest record' if ticket is None else f'ticket {ticket}'} of event {self.name!r}"
        await _async.retry(waitable, lambda: waitable.query() or None, seconds(timeout), what)

    def query(self, ticket: int | None = None) -> bool:
        """Whether the ticket has completed. Raises what a wait would if it never can."""
        return self._event.query(optional_ticket(ticket))

    def wait_next(self, after: int, *, timeout: float | None = None) -> int:
        """Waits for a ticket above `after`, and returns the newest that has completed."""
        return self._event.wait_next(whole_number("a ticket", after), seconds(timeout))

    def elapsed_time(self, start: int, end: int, *, end_event: SharedEvent | None = None) -> float:
        """The milliseconds from one completed ticket to another, of this event or of `end_event`.

        Both must have been created with `timing`, and recorded on one GPU, or both from the host. Raises
        `TimingDisabled`, `NotRecorded`, `NotComplete`, or `TicketTooOld` after 1,024 newer records.
        """
        other = self if end_event is None else end_event
        if not isinstance(other, SharedEvent):
            raise wrong_type("end_event", "a SharedEvent or None", other)
        return self._event.elapsed_time(whole_number("a ticket", start), other._event, whole_number("a ticket", end))

    def on_broken(self, callback: Callable[[PeerLost], object]) -> Subscription:
        """Calls `callback` once, on a background thread, when the event is or becomes broken.

        Keep the result: dropping it cancels the subscription.
        """
        return Subscription(self._event, callback)

    @property
    def name(self) -> str:
        """The name that the event was created with."""
        return self._event.name()

    @property
    def kind(self) -> Literal["ipc", "counter"]:
        """Which of the two kinds it is."""
        return "counter" if self._event.gpu() is None else "ipc"

    @property
    def device(self) -> int | str | None:
        """The number of an `ipc` event's GPU, or its UUID if this process cannot see it; None for a counter."""
        return _devices.ordinal_or_uuid(self._event.gpu())

    @property
    def timing(self) -> bool:
        """Whether it was created with `timing`."""
        return self._event.timing()

    @property
    def issued(self) -> int:
        """The newest ticket that has been recorded."""
        return self._event.issued()

    @property
    def completed(self) -> int:
        """The newest ticket that has completed."""
        return self._event.completed()

    def ipc_handle(self) -> bytes:
        """The raw handle of an `ipc` event. Records made through it get no ticket and no promise."""
        return self._event.ipc_handle()

    def share(self) -> Token:
        """A token that keeps the event, but not its name, until first opened or for 10 minutes."""
        return Token(self._event.share())

    def close(self) -> None:
        """Lets go of the event without blocking. Records already queued still complete."""
        self._event.close()

    def abandon(self, cause: str = "") -> None:
        """The same, but to waiters it is a death: they get `PeerLost`, which includes `cause`, and not `Closed`."""
        self._event.abandon(utf8("a cause", cause))

    def __enter__(self) -> SharedEvent:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (cause := cause_of(error)) is None:
            self.close()
        else:
            self._event.abandon(cause)

    def __reduce__(self) -> tuple[Callable[..., SharedEvent], tuple[bytes, Token]]:
        return _open, (self._socket, self.share())

    def __repr__(self) -> str:
        return f"<cuev.SharedEvent {self.name!r}, {self.kind}>"


def _wrap(client: _native.Client, native: _native.SharedEvent) -> SharedEvent:
    event = object.__new__(SharedEvent)
    event._event = native
    event._socket = client.socket()
    return event


def _create(name: str | None, gpu: str | None, recorder: bool, keep: bool, exist_ok: bool, timing: bool) -> SharedEvent:
    text = optional_name(name)
    client = connect()
    return _wrap(client, client.create_event(text, gpu, bool(recorder), bool(keep), bool(exist_ok), bool(timing)))


def _open(socket: bytes, name: str | Token, timeout: float = DEFAULT_TIMEOUT, recorder: bool = False) -> SharedEvent:
    key, is_token = key_of(name)
    client = connect(socket, timeout)
    return _wrap(client, client.open_event(key, is_token, timeout, recorder))


def create_event(
    name: str | None = None,
    *,
    device: DeviceLike | None = None,
    recorder: bool = False,
    keep: bool = False,
    exist_ok: bool = False,
    timing: bool = False,
) -> SharedEvent:
    """Creates an `ipc` event, a CUDA interprocess event, on `device` or else the current GPU.

    The other arguments are those of `create_counter`.
    """
    return _create(name, _devices.uuid_of("cuda" if device is None else device), recorder, keep, exist_ok, timing)


def create_counter(
    name: str | None = None, *, recorder: bool = False, keep: bool = False, exist_ok: bool = False, timing: bool = False
) -> SharedEvent:
    """Creates a `counter` event, which any stream or thread can record. Needs no GPU.

    Args:
        name: 1 to 200 bytes of UTF-8 with no control characters. With None the daemon makes one up.
        recorder: Count as a recorder from now, and not from the first record.
        keep: Keep the event and its name until `remove`.
        exist_ok: If the name exists with the same kind and GPU, open it.
        timing: Stamp each record, for `elapsed_time`. On a stream that launches a kernel.
    """
    return _create(name, None, recorder, keep, exist_ok, timing)


def open_event(name: str | Token, *, timeout: float | None = DEFAULT_TIMEOUT, recorder: bool = False) -> SharedEvent:
    """Opens an event of either kind, waiting for its name to appear. Raises `NotFound` if it does not."""
    return _open(DEFAULT_SOCKET, name, seconds(timeout), bool(recorder))
