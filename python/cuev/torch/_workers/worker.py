"""The trainer's side of one worker: its process, its socket and its channel."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuev import _native
from cuev.torch._batch.slot_memory import SlotMemory

from . import worker_main
from .process import WorkerProcess
from .receiver import BatchReceiver

_HURRIED_EXIT = 0.25

# Not a `WeakKeyDictionary`, whose callback is Python code, which would swallow an interrupt.
_trainers_ends: dict[weakref.ref[socket.socket], _native.TaskSocket] = {}


def _close_trainers_ends() -> None:
    """A copy in any forked child would hide the trainer's death from the worker."""
    for reference, task_socket in list(_trainers_ends.items()):
        task_socket.close()
        if (end := reference()) is not None:
            end.close()


os.register_at_fork(after_in_child=_close_trainers_ends)


class Worker:
    def __init__(self, slot_count: int, spare: SlotMemory | None) -> None:
        self.process = WorkerProcess()
        self._socket, self._theirs = socket.socketpair()
        self.task_socket = _native.TaskSocket(self._socket.fileno())
        _trainers_ends[weakref.ref(self._socket, _trainers_ends.pop)] = self.task_socket
        for end in self._socket, self._theirs:
            end.settimeout(None)  # whatever `setdefaulttimeout` says
        self.receiver = BatchReceiver(slot_count, spare, self._socket, self.process.is_alive)

    def start(self, context: Any, config: worker_main.WorkerConfig) -> None:
        with self._theirs:
            self.process.start(context, worker_main.main, self._theirs, self.receiver.spec(), config)

    def hang_up(self) -> None:
        """The worker then ends by itself."""
        self.task_socket.close()
        self.receiver.leave()
        if self._socket.fileno() >= 0:
            with contextlib.suppress(ConnectionError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()

    @staticmethod
    def stop(workers: Sequence[Worker], hurry: bool = False) -> None:
        """Lets them finish the batch that they are at, unless somebody is waiting to hear of a failure."""
        for worker in workers:
            worker.hang_up()
        deadline = time.monotonic() + (_HURRIED_EXIT if hurry else worker_main.EXIT_TIMEOUT)
        for worker in workers:
            worker.process.await_exit(deadline)
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.await_exit(math.inf)
            worker.receiver.close()


@dataclass
class WorkerState:
    """What a pool knows of one worker index. A replacement takes it over."""

    worker: Worker
    generation: int = 0
