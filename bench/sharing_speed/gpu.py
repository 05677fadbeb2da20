"""Waits for the GPU, and watches how much of its memory is in use."""

import contextlib
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from .process_group import ProcessGroup, new_process_group

_LIFETIME = 1200


def synchronized_time(device: str) -> float:
    """The time at which the current stream's work was done, on a clock that all processes share."""
    if device == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.monotonic()


def _answer(pipe: Connection, device: str) -> None:
    while pipe.recv():
        free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
        pipe.send((total - free) / 2**20)


class MemoryMeter:
    """Reads the whole GPU's memory from another process, whose own context is part of the idle level."""

    def __init__(self, group: ProcessGroup, device: str) -> None:
        self._group, self._reader = group, group.start("meter", _answer, device)
        self._idle = self._used_mib()

    def mib_above_idle(self) -> float:
        return self._used_mib() - self._idle

    def zero(self) -> None:
        """Waits for the last run's memory to come back. What does not is not charged to the next."""
        deadline = time.monotonic() + 3
        while self.mib_above_idle() > 16 and time.monotonic() < deadline:
            time.sleep(0.05)
        self._idle = self._used_mib()

    def _used_mib(self) -> float:
        self._reader.pipe.send(True)
        return float(self._group.receive_from([self._reader])[0])


@contextlib.contextmanager
def new_meter(device: str) -> Iterator[MemoryMeter]:
    with new_process_group(_LIFETIME) as group:
        yield MemoryMeter(group, device)
