"""Collects the copies of one item's arrays, into the queue or out of it. A GPU is this process's number for it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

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

    def add(self, owner: object, memories: list[Memory], stream: RawStream | None = None) -> None:
        """`owner` keeps the memories, and those on a GPU come with the stream that has written them."""
        self.parts += memories
        self._owners.append(owner)
        if stream is not None and stream not in self._streams:
            self._streams.append(stream)

    def put(self, queue: _native.Queue, timeout: float | None) -> bool:
        """Two frameworks may each have a stream. Both come before the copies, and go on only after them."""
        stream, *others = self._streams or [DEFAULT_STREAM]
        for other in others:
            order_after(other, stream[0], self.route_through(0))
        try:
            return queue.put(self.parts, timeout, *stream)
        finally:
            for other in others:
                order_after(stream, other[0], self.route_through(0))


class Route(NamedTuple):
    """Where an incoming item's arrays go. None stands for the host."""

    gpu: int | None  # that its GPU data comes through
    destination: Destination

    def goal_of(self, home: Home) -> int | None:
        """Where an array is to end up."""
        if self.destination is None:
            return None if home is None else gpu_with(home)
        return None if self.destination is HOST else self.destination

    def landing_of(self, is_on_gpu: bool, goal: int | None) -> int | None:
        """Where it is first copied. From one GPU to another it is the framework that moves it."""
        return self.gpu if is_on_gpu and goal is not None else goal


class Incoming:
    def __init__(self, taken: _native.TakenItems, which: int, first_part: int, destination: Destination) -> None:
        self._taken, self._which = taken, which
        self._next_part = first_part
        self._targets: dict[RawStream | None, list[tuple[int, Memory]]] = {}
        uuid = taken.gpu(which)
        self.route = Route(None if uuid is None else gpu_with(uuid), destination)

    def add(self, memories: list[Memory], stream: RawStream | None = None) -> None:
        """The targets of the next parts. Those on a GPU come with the stream that may use them."""
        self._targets.setdefault(stream, []).extend(enumerate(memories, self._next_part))
        self._next_part += len(memories)

    def copy(self) -> None:
        for_downloads = DEFAULT_STREAM if self.route.gpu is None else (0, self.route.gpu)
        for stream, targets in self._targets.items():
            self._taken.copy(self._which, targets, *(stream or for_downloads))
