"""Waiting for several things at once, or beside other descriptors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn, TypeAlias

from . import _native
from ._arguments import optional_ticket, seconds, wrong_type
from ._channel_ends import Consumer, Producer
from ._errors import Closed, InvalidArgument
from ._queue import Queue
from ._shared_event import SharedEvent

Target: TypeAlias = SharedEvent | Consumer | Producer | Queue[Any]


def _waitable(target: object, ticket: int | None = None) -> _native.Waitable:
    if isinstance(target, SharedEvent):
        return target._event.waitable(optional_ticket(ticket))
    if not isinstance(target, Consumer | Producer | Queue):
        raise wrong_type("what is waited for", "a SharedEvent, a Consumer, a Producer or a Queue", target)
    if ticket is not None:
        raise InvalidArgument("only an event takes a ticket; pass the consumer, the producer or the queue alone")
    return target._waitable()


def wait_any(targets: Iterable[Target | tuple[SharedEvent, int | None]], *, timeout: float | None = None) -> int:
    """Waits until one of `targets` is ready, and returns the index of the first that is.

    Each is an `(event, ticket)`, an event for its latest record, a consumer, a producer or a queue. If the first that
    is ready is a ticket that can no longer complete, or a queue whose producers have died, this raises what its wait
    would. For an end of a channel, follow with `try_receive` or `try_acquire`, which give the message, the slot or
    the error. For a queue, follow with `get_nowait`.
    """
    if isinstance(targets, Consumer | Queue):  # iterating it would take its messages
        raise wrong_type("targets", "a list", targets)
    targets = list(targets)  # or a generator's events would close
    waitables = [
        _waitable(*each) if isinstance(each, tuple) and len(each) == 2 else _waitable(each) for each in targets
    ]
    return _native.wait_any(waitables, seconds(timeout))


class Pollable:
    """A descriptor for `select`, `selectors` or any event loop. Do not read it.

    It becomes readable when the ticket, the next message or the next slot has come or can no longer come, and stays
    so until `reset`. Then `query`, `try_receive` or `try_acquire` says which.
    """

    def __init__(self, target: Target, ticket: int | None = None) -> None:
        self._target = target
        self._pollable: _native.Pollable | None = _native.Pollable(_waitable(target, ticket))

    def _open(self) -> _native.Pollable:
        if self._pollable is None:
            raise Closed("this Pollable is closed; make another")
        return self._pollable

    def fileno(self) -> int:
        """The same until `close`."""
        return self._open().fd()

    def reset(self, ticket: int | None = None) -> None:
        """Waits anew: for the next message or slot, or for that ticket of the event, by default its latest."""
        self._open().reset(_waitable(self._target, ticket))

    def close(self) -> None:
        """Closes the descriptor, but not the event or the end."""
        self._pollable = None

    def __enter__(self) -> Pollable:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pollable stays in its process; send the event or the channel instead")
