"""A trainer's connection to a shared loader's server: making it, waiting on it, and its end."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import NoReturn

from cuev._channel import open_channel
from cuev._errors import AlreadyExists, Closed, EndOfStream, Error, Evicted, LimitExceeded, NotFound, PeerLost
from cuev.torch._shared.protocol.attributes import AttributeProxy, fetch_attributes
from cuev.torch._shared.protocol.deadlock import DeadlockDetector
from cuev.torch._shared.protocol.state import (
    MAX_TRAINERS,
    POLL_INTERVAL,
    ServerState,
    TrainerState,
    trainer_channel_name,
)
from cuev.torch._shared.protocol.state_channel import (
    StatePublisher,
    StateReader,
    create_state_channel,
    open_existing_channel,
)
from cuev.torch._shared.protocol.wording import loader_label, reword_for_loader

from .batch_reader import BatchReader

_RETRY_INTERVAL = 0.05

_connections: weakref.WeakValueDictionary[str, Connection] = weakref.WeakValueDictionary()


class Connection:
    server: StateReader[ServerState]
    publisher: StatePublisher[TrainerState]
    attributes: AttributeProxy

    def __init__(self, name: str) -> None:
        self.name, self.label = name, loader_label(name)
        self.thread = threading.get_ident()  # the latest to use it
        # One batch an epoch does not repay pinning.
        self.first_batch, self.segment = BatchReader(pins=False), BatchReader(pins=True)
        self._pid = os.getpid()
        self._closed = False

    def open(self, timeout: float) -> None:
        """A server that has gone keeps its name for as long as its trainers read its state."""
        deadline = time.monotonic() + timeout
        while not self._find_server(max(deadline - time.monotonic(), 0)):
            if not time.monotonic() < deadline:
                raise NotFound(f"the server of {self.label} has ended, and no other came in time; start one")
            time.sleep(_RETRY_INTERVAL)
        self._claim_state_channel()
        self.publisher.publish()
        self.describe("before its first epoch")
        _connections[self.publisher.state.trainer] = self

    def _find_server(self, timeout: float) -> bool:
        try:
            channel = open_channel(self.name, timeout=timeout)
        except NotFound as error:
            raise NotFound(f"{self.label} has no server: {self._reworded(error)}") from None
        with channel:
            try:
                self.server = StateReader(channel, ServerState())
            except LimitExceeded as error:
                raise LimitExceeded(self._reworded(error).replace("consumer", "trainer")) from None
        if self.server.poll(1.0):
            self.server.catch_up()
            if self.server.ending is None:
                with contextlib.suppress(NotFound):  # it has just ended
                    self.attributes = fetch_attributes(self.name, self.server.state.prefix)
                    return True
        self.server.consumer.close()
        return False

    def _claim_state_channel(self) -> None:
        server_state, trainer_state = self.server.state, TrainerState(trainer=secrets.token_hex(8), pid=self._pid)
        for index in range(server_state.reserved):
            with (
                contextlib.suppress(AlreadyExists, NotFound),
                open_existing_channel(trainer_channel_name(server_state, index)) as channel,
            ):
                self.publisher = StatePublisher(channel, trainer_state)
                return
        for index in range(MAX_TRAINERS):
            with (
                contextlib.suppress(AlreadyExists),
                create_state_channel(trainer_channel_name(server_state, index), 1) as channel,
            ):
                self.publisher = StatePublisher(channel, trainer_state)
                return
        raise LimitExceeded(f"{self.label} has its limit of {MAX_TRAINERS} trainers; close one")

    def withdraw(self) -> None:
        """Undoes any part of `open`, so that the server does not take this for a trainer's end."""
        if hasattr(self, "publisher"):
            with contextlib.suppress(Error):
                self.publisher.publish(withdrawn=True)
            self.publisher.producer.close()
        if hasattr(self, "server"):
            self.server.consumer.close()
        self._closed = True

    @property
    def is_open(self) -> bool:
        return not self._closed and self._pid == os.getpid()

    def describe(self, position: str) -> None:
        self.publisher.describe(f"trainer of {self.label}, {position}")

    def poll(self) -> ServerState:
        self.server.poll()
        if self.publisher.state.trainer in self.server.state.evicted:
            self.close()
            self.require_open()
        return self.server.state

    def wait_until(self, condition: Callable[[ServerState], bool], awaited: str) -> ServerState:
        def is_met(timeout: float) -> bool:
            deadline = time.monotonic() + timeout
            while not condition(self.poll()):
                if self.server.ending is EndOfStream:
                    raise EndOfStream
                if self.server.ending is not None:
                    self.fail(PeerLost(self.server.cause))
                self.server.describe(awaited)
                if not self.server.poll(deadline - time.monotonic()) and self.server.ending is None:
                    return False
            return True

        if not is_met(POLL_INTERVAL):
            self.keep_waiting(is_met, awaited)
        return self.server.state

    def keep_waiting(self, attempt: Callable[[float], object], awaited: str) -> None:
        """Until `attempt` gives something. Meanwhile the servers know, so that they can evict, and pass on chains."""
        detector, notified = DeadlockDetector(self.name, awaited), set[Connection]()
        try:
            self.publisher.publish(waiting=True)
            while not attempt(POLL_INTERVAL):
                self._forward_chain(detector, notified)
        finally:
            for other in notified:
                other._publish_if_open(chain=[])
            self._publish_if_open(waiting=False)

    def _forward_chain(self, detector: DeadlockDetector, notified: set[Connection]) -> None:
        others = set(self._others_of_this_thread())
        for other in notified - others:
            other._publish_if_open(chain=[])
            notified.remove(other)
        if others:
            server_state = self.poll()
            chain = detector.extend(server_state.chain if self.publisher.state.trainer in server_state.held_up else [])
            for other in others:
                notified.add(other)
                if other.publisher.state.chain != chain or other.publisher.has_unpublished:
                    other._publish_if_open(chain=chain)

    def _others_of_this_thread(self) -> list[Connection]:
        """With those whose thread has ended."""
        other_threads = sys._current_frames().keys() - {threading.get_ident()}
        every = [reference() for reference in _connections.valuerefs()]
        return [
            each for each in every if each and each is not self and each.is_open and each.thread not in other_threads
        ]

    def _publish_if_open(self, **changes: object) -> None:
        if self.is_open:
            with contextlib.suppress(Closed):  # by another thread
                self.publisher.publish(**changes)

    def fail(self, cause: Exception) -> NoReturn:
        self.require_open()
        self.server.catch_up()
        server_state = self.poll()
        why = f"it raised {server_state.failure}" if server_state.failure else self._reworded(cause)
        when = f" in epoch {server_state.epoch}" if server_state.epoch >= 0 else ""
        raise PeerLost(f"lost the server of {self.label}{when}, so start another and attach again: {why}") from None

    def _reworded(self, error: Exception) -> str:
        return reword_for_loader(str(error), self.name)

    def require_open(self) -> None:
        if self._pid != os.getpid():
            raise Closed(f"{self.label} came through a fork, and stays with the parent; attach to it here") from None
        if self._closed and self.publisher.state.trainer in self.server.state.evicted:
            raise Evicted(
                f"this trainer kept another of {self.label} waiting for longer than the server's evict_after; "
                "attach again to start with the next epoch"
            ) from None
        if self._closed:
            raise Closed(f"{self.label} is closed; attach to it again") from None

    def close(self) -> None:
        self._closed = True
        self.publisher.producer.close()
        self.first_batch.leave()
        self.segment.leave()
        self.first_batch, self.segment = BatchReader(pins=False), BatchReader(pins=True)
        self.server.consumer.close()
