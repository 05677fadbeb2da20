"""Collects the copies of one item's arrays, into the queue or out of it. A GPU is this process's number for it."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

from cuev import _native
from cuev._errors import InvalidArgument
from cuev._streams import DEFAULT_STREAM, HOST, Host, RawStream, order_after

# An object with the buffer protocol; or an address, a size and whether that is on a GPU.
Memory: TypeAlias = Any
# Where arrays are to go; None for where each came from.
Destination: TypeAlias = int | Host | None
# A GPU's UUID; None for the host.
Home: TypeAlias = str | None

home_of = functools.cache(_native.uuid_at)


@functools.cache
def gpu_with(uuid: str) -> int:
    if (gpu := _native.ordinal_of(uuid)) is None:
        raise InvalidArgument(f"this process cannot see {uuid}; pass another device, or check CUDA_VISIBLE_DEVICES")
    return gpu


class Outgoing:
    """An item's GPU data goes through one GPU: that of its first array."""

    def __init__(self) -> None:
        self.parts: list[Memory] = []
        self.gpu: int | None = None
        self._streams: list[RawStream] = []
        self._owners: list[object] = []

    def route_through(self, gpu: int) -> int:
        """The GPU to which an array that is on `gpu` must first move."""
        if self.gpu is None:
            self.gpu = gpu
        return self.gpu

    def add(self, owner: object, memory: Memory, stream: RawStream | None = None) -> None:
        self.parts.append(memory)
        self._owners.append(owner)
        if stream is not None and stream not in self._streams:
            self._streams.append(stream)

    def put(self, queue: _native.Queue, timeout: float | None) -> bool:
        """Two frameworks may each have a stream. Both come before the copies, and go on only after them."""
        stream, *others = self._streams or [DEFAULT_STREAM]
        for other in others:
            order_after(other, stream[0], self.route_through(0))
        try:
            return queue.put(self.parts, *stream, timeout)
        finally:
            for other in others:
                order_after(stream, other[0], self.route_through(0))


class Incoming:
    def __init__(self, item: _native.QueueItem, first_part: int, destination: Destination) -> None:
        self._item = item
        self._next_part = first_part
        self._destination = destination
        self._targets: dict[RawStream | None, list[tuple[int, Memory]]] = {}
        uuid = item.gpu()
        self._gpu = None if uuid is None else gpu_with(uuid)

    def goal_of(self, home: Home) -> int | None:
        """The GPU on which an array is to end up; None for the host."""
        if self._destination is None:
            return None if home is None else gpu_with(home)
        return None if self._destination is HOST else self._destination

    def landing_of(self, is_on_gpu: bool, goal: int | None) -> int | None:
        """Where it is first copied. From one GPU to another it is the framework that moves it."""
        return self._gpu if is_on_gpu and goal is not None else goal

    def add(self, memory: Memory, stream: RawStream | None = None) -> None:
        """The target of the next part. One on a GPU comes with the stream that may use it."""
        self._targets.setdefault(stream, []).append((self._next_part, memory))
        self._next_part += 1

    def copy(self) -> None:
        for stream, targets in self._targets.items():
            self._item.copy(targets, *(stream or (DEFAULT_STREAM if self._gpu is None else (0, self._gpu))))
