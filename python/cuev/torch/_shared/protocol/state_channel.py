"""Each side's `latest` channel, through which it publishes its whole state."""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any, Generic

from cuev import _native
from cuev._channel import Channel, _wrap, create_channel
from cuev._channel_ends import ON_HOST
from cuev._client import connect
from cuev._errors import EndOfStream, PeerLost, TimeoutError
from cuev.torch._base import native_calls

from .state import State, decode_state, encode_state, not_a_shared_loader

_STATE_BYTES = 64 << 10


def create_state_channel(name: str, readers: int) -> Channel:
    return create_channel(name, 1, slots=readers + 2, metadata_bytes=_STATE_BYTES, mode="latest")


def open_existing_channel(name: str) -> Channel:
    """Asks once, and spares the daemon its search for similar names."""
    client = connect(timeout=0)
    return _wrap(client, native_calls.open_channel(client, name.encode()))


class StatePublisher(Generic[State]):
    def __init__(self, channel: Channel, state: State) -> None:
        self.state: State = state
        self.has_unpublished = True  # an interrupt has kept the state from being published
        self._version = 0
        self._lock = threading.RLock()  # a thread that waits for one loader publishes for the others too
        self._description = "", ""
        self.producer = channel.producer()

    def describe(self, role: str, awaited: str = "") -> None:
        """For `cuevctl` and the long-wait line."""
        if (role, awaited) != self._description:
            self.producer._describe(role, awaited)
            self._description = role, awaited

    def publish(self, **changes: Any) -> None:
        with self._lock:
            self.has_unpublished = True
            vars(self.state).update(changes)
            self._version += 1
            published = None
            while published != self._version:  # a finalizer or a signal handler may publish in the middle
                published = self._version
                text = encode_state(self.state)
                # The native slot is in no frame, so no traceback can hold it, and with it every later state.
                self.producer._end.acquire(*ON_HOST, math.inf).publish(*ON_HOST, 0, text)
            self.has_unpublished = False


class StateReader(Generic[State]):
    def __init__(self, channel: Channel, state: State) -> None:
        self.state: State = state
        self.ending: type[EndOfStream | PeerLost] | None = None
        self.cause = ""
        self._name = channel.name
        self._unread: list[_native.Message] = []
        self._awaited = ""
        if channel.mode != "latest":
            raise not_a_shared_loader(self._name)
        self.consumer = channel.consumer()

    def describe(self, awaited: str) -> None:
        """What its waits are for, to `cuevctl why` and the long-wait line."""
        if awaited != self._awaited:
            self.consumer._describe("", awaited)
            self._awaited = awaited

    def poll(self, timeout: float = 0.0) -> bool:
        """Whether the state is new. If the publisher has gone, that sets `ending`."""
        if self.ending is not None:
            return False
        if not self._unread and not self._receive(timeout):
            return False
        self.state = decode_state(type(self.state), self._unread[0].metadata(), self._name)
        self._unread.clear()  # which releases it
        return True

    def _receive(self, timeout: float) -> bool:
        consumer = self.consumer._end
        try:
            if timeout > 0:
                native_calls.receive_into(self._unread, consumer, timeout)
            else:
                self._unread.extend(filter(None, itertools.starmap(consumer.try_receive, [ON_HOST])))
        except TimeoutError:
            pass
        except (EndOfStream, PeerLost) as error:
            if error._is_for_earlier_wait:
                raise
            self.cause, self.ending = str(error), type(error)
        return bool(self._unread)

    def catch_up(self) -> bool:
        """The same without waiting, and an ending right behind the newest state shows too."""
        is_new = False
        while self.poll():
            is_new = True
        return is_new
