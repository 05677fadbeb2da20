"""A worker's end of its channel: it lends slots to collation, sends batches, and moves when they outgrow it."""

import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from .. import _native
from .._channel_ends import ON_HOST
from .._client import connect
from .._errors import Closed, TimeoutError
from . import _wire
from ._copies import copy_bytes, keep_room_for_samples
from ._packing import Parts

_ALIGNMENT = 256
_SPARE_BYTES = 64 << 10
_GROWTH = 1.5
_SLICE = 0.1

_Result = TypeVar("_Result")


def _padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


class Outbox:
    def __init__(self, socket: bytes, name: bytes, in_place: bool, hung_up: threading.Event) -> None:
        self._client = connect(socket)
        self._in_place = in_place
        self._hung_up = hung_up
        self._owner = os.getpid(), threading.get_ident()
        self._growth = _GROWTH
        self._adopt(self._patiently(lambda: self._client.open_channel(name, False, 0.0)))

    def _patiently(self, wait: Callable[[], _Result]) -> _Result:
        """A channel that the trainer has not opened yet cannot say that it has gone."""
        while not self._hung_up.is_set():
            try:
                return wait()
            except TimeoutError:
                continue
        raise Closed("the loader's iterator has ended")

    def _adopt(self, channel: _native.Channel) -> None:
        self._channel = channel
        self._producer = channel.producer()
        self._capacity = channel.slot_bytes()
        keep_room_for_samples(self._capacity)
        buffer = channel.buffer()
        self._memory = memoryview(_native.Exporter(buffer))
        self._address = buffer.data()
        self._slot: _native.Slot | None = None
        self._used = 0
        self._lent: list[weakref.ref[memoryview]] = []

    def _acquire(self) -> _native.Slot:
        if self._slot is None:
            still_in_use = any(reference() is not None for reference in self._lent)
            self._slot = self._patiently(lambda: self._producer.acquire(*ON_HOST, _SLICE))
            self._used, self._lent = 0, []
            if still_in_use:
                # The dataset has kept a collated tensor. Its memory is left to it, and no more is lent.
                self._in_place = False
                return self._move(self._capacity)
        return self._slot

    def _move(self, capacity: int) -> _native.Slot:
        # Or this channel's name would go before it is opened.
        self._patiently(lambda: self._producer.wait_for_consumers(1, _SLICE))
        shape = self._channel.slots(), _wire.METADATA_BYTES
        channel = self._client.create_channel(None, capacity, None, None, *shape, -1, False)
        slot, producer = self._acquire(), self._producer
        self._adopt(channel)
        slot.publish(*ON_HOST, 0, b"%s%d%s" % (_wire.MOVED, self._in_place, channel.name().encode()))
        producer.close()
        return self._acquire()

    def _grow(self, needed: int) -> _native.Slot:
        growth, self._growth = self._growth, 1.0  # once a batch, however many steps it takes to learn its size
        return self._move(max(needed + needed // 64 + _SPARE_BYTES, int(self._capacity * growth)))

    def allocate(self, count: int) -> torch.Tensor:
        """Bytes for collation: in the slot if they fit, which saves the batch a copy."""
        if self._in_place and count > 0 and self._owner == (os.getpid(), threading.get_ident()):
            slot = self._acquire()
            if self._in_place and self._used == 0 and count > self._capacity:
                slot = self._grow(count)
            if self._in_place and self._used + count <= self._capacity:
                start = slot.offset() + self._used
                memory = self._memory[start : start + count]
                self._used += _padded(count)
                self._lent.append(weakref.ref(memory))
                return torch.frombuffer(memory, dtype=torch.uint8)
        return torch.empty(count, dtype=torch.uint8, device="cpu")

    def _plan(self, parts: Parts, slot: _native.Slot | None, end: int) -> tuple[list[_wire.SpanPlace], int, bytes]:
        """Places the spans from `end` on, but for those already in `slot`. The pickle follows them."""
        places = []
        for data, stays_on_cpu in parts.spans:
            offset = -1 if slot is None else data.data_ptr() - self._address - slot.offset()
            if not 0 <= offset < self._used:
                offset, end = end, end + _padded(data.numel())
            places.append((offset, data.numel(), stays_on_cpu))
        return places, end, pickle.dumps((places, parts.recipe))

    def send(self, parts: Parts) -> None:
        slot = self._acquire()
        places, end, contents = self._plan(parts, slot, self._used)
        if end + len(contents) > self._capacity:
            places, end, contents = self._plan(parts, None, 0)
            if end + len(contents) > self._capacity:
                slot = self._grow(end + len(contents))
            else:  # what collation left in the slot was not the batch, and only takes its room
                self._in_place = False
                slot = self._move(self._capacity)
        start = slot.offset()
        for (offset, count, _), span in zip(places, parts.spans, strict=True):
            if count > 0 and span.data.data_ptr() != self._address + start + offset:
                copy_bytes(
                    torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=start + offset), span.data
                )
        self._memory[start + end : start + end + len(contents)] = contents
        self.signal(b"%s%d" % (_wire.BATCH, end), end + len(contents))

    def signal(self, metadata: bytes, size: int = 0) -> None:
        self._acquire().publish(*ON_HOST, size, metadata)
        self._slot, self._growth = None, _GROWTH

    def close(self) -> None:
        self._slot = None
        self._producer.close()
