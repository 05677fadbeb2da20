"""The server's end of one channel of batches."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Literal

import torch

from cuev._channel import create_channel
from cuev._channel_ends import Producer, Slot
from cuev._errors import AlreadyExists, InvalidArgument, NotFound
from cuev._shared_buffer import SharedBuffer
from cuev.torch._batch import slot_format

from .slot_plan import SlotPlan

SLOTS = 4
_memory_numbers = itertools.count()


class BatchWriter:
    """The slots on one device. Their memory goes on from one segment to the next where it can."""

    def __init__(self, gpu: str | None, kind: Literal["ipc", "counter"], **options: Any) -> None:
        self.producer: Producer | None = None
        self.capacity = 0
        self._gpu = gpu
        self._options = {"slots": SLOTS, "metadata_bytes": slot_format.METADATA_BYTES, "kind": kind, **options}
        self._buffer: SharedBuffer | None = None

    def open(self, name: str, needed: int) -> tuple[str, int]:
        if needed > self.capacity or self._buffer is None:
            self._buffer, self.capacity = None, slot_format.capacity_for(needed, self.capacity)
        channel = None
        if self._buffer is not None:
            # The daemon refuses memory that a trainer may still read, or that was an earlier daemon's.
            with contextlib.suppress(AlreadyExists, InvalidArgument, NotFound):
                channel = create_channel(name, self.capacity, buffer=self._buffer, **self._options)
        if channel is None:
            channel = create_channel(name, self.capacity, self._gpu, **self._options)
            self._buffer, self._number, self._pinned = channel.buffer, next(_memory_numbers), False
            self._bytes = torch.from_dlpack(self._buffer)
            self._memory = None if self._gpu else memoryview(self._buffer)
        with channel:
            self.producer, self._awaited = channel.producer(), ""
            return name, self._number

    def describe(self, awaited: str) -> None:
        if self.producer is not None and awaited != self._awaited:
            self.producer._describe("", awaited)
            self._awaited = awaited

    def pin(self) -> None:
        if self._buffer is not None and not self._pinned:
            self._buffer.pin()
            self._pinned = True

    def part(self, slot: Slot, offset: int, count: int) -> torch.Tensor:
        start = slot._slot.offset() + offset
        return self._bytes[start : start + count]

    def publish_with_index(self, slot: Slot, plan: SlotPlan, stream: Any) -> None:
        assert self._memory is not None
        start = slot._slot.offset()
        self._memory[start + plan.index_start : start + plan.host_bytes] = plan.encoded_index
        slot.publish(stream, plan.host_bytes, slot_format.batch_metadata(plan.index_start))

    def close(self, finished: bool = True) -> None:
        if self.producer is not None:
            (self.producer.close if finished else self.producer.abandon)()
        self.producer = None
