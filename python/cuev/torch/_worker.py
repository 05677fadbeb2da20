"""The trainer's side of one worker: its process, its socket and its channel."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.sharedctypes import RawValue
from typing import Any

import torch

from .. import _native
from .._channel_ends import ON_HOST
from .._client import connect
from .._errors import AlreadyExists, Closed, DaemonLost, EndOfStream, InvalidArgument, NotFound, PeerLost, TimeoutError
from . import _wire, _worker_main

_FIRST_SLOT_BYTES = 4096
_HURRIED_EXIT = 0.25
_DETOUR_INTERVAL = 0.02


@dataclass
class Slots:
    """A channel's memory. It stays mapped and pinned from one epoch's worker to the next."""

    buffer: _native.Buffer
    count: int
    size: int
    in_place: bool
    pinned: bool = False

    def __post_init__(self) -> None:
        self.memory = memoryview(_native.Exporter(self.buffer))
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)


class Worker:
    def __init__(self, slot_count: int, spare: Slots | None) -> None:
        self._client = connect()
        self.has_gone = False  # all that it sent has been taken, and no more will come
        # The number of its latest task. Its answers cannot tell, as those in a channel not yet opened die with it.
        self.begun = RawValue("Q")
        self._backlog = bytearray()
        self._process: Any = None
        self._socket: socket.socket | None = None
        self._answer: _native.Message | None = None
        self._move: bytes | None = None  # kept until the daemon has answered
        self._taken = 0
        self._repeats = 0  # answers at the start of this channel that came through an earlier one too
        self._heard = b""
        self._hung_up = False
        _wire.through_one_daemon(self._client.socket(), lambda: self._make_channel(slot_count, spare))

    def _make_channel(self, slot_count: int, spare: Slots | None) -> None:
        if spare is not None and spare.count == slot_count:
            # The daemon refuses the memory of a killed worker or an earlier daemon, and after a fork it may be gone.
            with contextlib.suppress(AlreadyExists, Closed, InvalidArgument, NotFound):
                self._join(self._create_channel(slot_count, spare.size, spare.buffer), spare)
                return
        self._join_new(self._create_channel(slot_count, _FIRST_SLOT_BYTES, None), in_place=True)

    def _create_channel(self, count: int, size: int, buffer: _native.Buffer | None) -> _native.Channel:
        return self._client.create_channel(None, size, None, buffer, count, _wire.METADATA_BYTES, -1, False, False)

    def _join(self, channel: _native.Channel, slots: Slots) -> None:
        self._consumer, self._channel, self.slots = channel.consumer(), channel, slots

    def _join_new(self, channel: _native.Channel, in_place: bool) -> None:
        self._join(channel, Slots(channel.buffer(), channel.slots(), channel.slot_bytes(), in_place))

    def start(self, context: Any, job: _worker_main.Job) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            for end in self._socket, theirs:
                end.settimeout(None)  # whatever `setdefaulttimeout` says
            # A copy in any forked worker would hide the trainer's death from this one.
            multiprocessing.util.register_after_fork(self._socket, socket.socket.close)
            name, slots = self._channel.name().encode(), self.slots
            route = _wire.Route(self._client.socket(), name, slots.count, slots.size, slots.in_place)
            process = context.Process(target=_worker_main.main, args=(theirs, route, job, self.begun), daemon=True)
            process.start()
            self._process = process

    def send(self, encoded: bytes = b"") -> bool:
        """Never blocks, since the worker may be waiting for the trainer. Returns whether some is left to send."""
        self._backlog += encoded
        if self._backlog and self._socket is not None:
            try:
                del self._backlog[: self._socket.send(self._backlog, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._backlog.clear()  # it has died, which is noticed elsewhere
        return bool(self._backlog)

    def peek(self, patience: float) -> _native.Message | None:
        """The next answer, and the same one again until `release`. None if it does not come in time."""
        while self._answer is None and not self.has_gone:
            try:
                if self._receive(patience):
                    continue
                break
            except TimeoutError:
                has_ended = False
            except (EndOfStream, PeerLost, NotFound, DaemonLost) as error:
                if error._is_for_earlier_wait:
                    raise
                has_ended = True
            has_died = has_ended and not self.is_alive()  # first, so that all it has said is heard below
            if not self._take_detour(min(patience, _DETOUR_INTERVAL) if has_ended else 0.0):
                self.has_gone = has_died or (has_ended and self._hung_up)
                break
        return self._answer

    def _receive(self, patience: float) -> bool:
        """Whether a message came, be it an answer or not."""
        if (move := self._move) is not None:
            self._join_new(self._client.open_channel(move[2:], False, 0.0), move[1:2] == b"1")
            self._move = None
        message = self._consumer.receive(*ON_HOST, patience) if patience else self._consumer.try_receive(*ON_HOST)
        if message is None:
            return False
        if (metadata := message.metadata()).startswith(_wire.MOVED):
            self._move = metadata
        elif self._repeats > 0:
            self._repeats -= 1
        else:
            self._answer = message
            self._taken += 1
        return True

    def _take_detour(self, patience: float) -> bool:
        """Whether the worker has announced a channel that goes on from the answers taken so far."""
        if b"\n" not in self._heard and self._socket is not None and _wire.is_readable(self._socket, patience):
            try:
                more = self._socket.recv(4096)
            except ConnectionError:
                more = b""
            self._heard, self._hung_up = self._heard + more, not more
        line, whole, rest = self._heard.partition(b"\n")
        if not whole or (detour := _wire.Detour.decoded(line)).earlier_answers > self._taken:
            return False
        if detour.move.startswith(_wire.FAILED):
            raise DaemonLost(f"a DataLoader worker has lost its daemon: {detour.move[1:].decode()}")
        self._heard, self._move, self._repeats = rest, detour.move, self._taken - detour.earlier_answers
        return True

    def release(self, stream: int | None = None) -> None:
        if self._answer is not None:
            self._answer.release(stream, -1)
        self._answer = None

    def progress(self) -> object:
        """Changes whenever the worker answers."""
        return self._channel.name(), self._channel.published()

    def is_alive(self) -> bool:
        return self._process is not None and bool(self._process.is_alive())

    def _await_exit(self, deadline: float) -> None:
        # One long `join` would also wait for whatever the worker has forked, which holds its pipe.
        while self.is_alive() and time.monotonic() < deadline:
            self._process.join(0.01)

    def fate(self) -> str:
        """Such as "(pid 42) was killed by SIGKILL"."""
        self._await_exit(time.monotonic() + _worker_main.EXIT_PATIENCE)
        pid, code = self._process.pid, self._process.exitcode
        if code is None or code >= 0:
            return f"(pid {pid}) " + ("stopped answering" if code is None else f"exited unexpectedly with code {code}")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"(pid {pid}) was killed by {name}"

    def _hang_up(self) -> None:
        self._answer = None
        self._consumer.close()
        if self._socket is not None:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        self._socket = None

    def _reap(self) -> None:
        if self._process is not None:
            self._process.join()
        self._process = None
        self._channel.close()

    @staticmethod
    def stop(workers: Sequence[Worker], hurry: bool = False) -> None:
        """Lets them finish the batch that they are at, unless somebody is waiting to hear of a failure."""
        for worker in workers:
            worker._hang_up()
        deadline = time.monotonic() + (_HURRIED_EXIT if hurry else _worker_main.EXIT_PATIENCE)
        for worker in workers:
            worker._await_exit(deadline)
        for worker in workers:
            if worker.is_alive():
                worker._process.kill()
        for worker in workers:
            worker._reap()
