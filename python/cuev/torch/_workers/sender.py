"""A worker's end of its channel: it lends slots to collation, sends batches, and moves when they outgrow it."""

import contextlib
import math
import os
import socket
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch

from cuev import _native
from cuev._channel_ends import ON_HOST
from cuev._client import connect
from cuev._errors import Closed, DaemonLost, Error, LimitExceeded, NotFound, TimeoutError
from cuev.torch._base import native_calls
from cuev.torch._base.host_copy import copy_bytes, tune_malloc_for_samples
from cuev.torch._batch import slot_format
from cuev.torch._batch.packing import PackedBatch

from . import protocol
from .gpu_sender import GpuSender

_WAIT_SLICE = 0.1
_IDLE_SLEEP = 0.01

_Result = TypeVar("_Result")


def announce(trainer: socket.socket, change: protocol.ChannelChange) -> None:
    with contextlib.suppress(ConnectionError):  # it has gone, which is noticed elsewhere
        trainer.sendall(change.encoded(), socket.MSG_NOSIGNAL)


class BatchSender:
    def __init__(self, spec: protocol.ChannelSpec, trainer: socket.socket, hung_up: threading.Event) -> None:
        self._client = connect(spec.daemon)
        self._spec = spec
        self._trainer = trainer
        self._in_place = spec.in_place
        self._hung_up = hung_up
        self._owner = os.getpid(), threading.get_ident()
        self._growth = slot_format.GROWTH
        self._capacity = spec.slot_bytes
        self.task = 0  # the number of the one that is being answered
        self._answered = self._last_in_joined_channel = 0
        # The metadata and the bytes of the answers in a channel that the trainer has yet to join. None once it has.
        self._unjoined_answers: list[tuple[bytes, memoryview]] | None = None
        self.gpu = GpuSender(self._client, spec.slots, self._announce_gpu_channel, self._wait_on_gpu_channel)
        try:
            channel = self._wait_until_hang_up(
                lambda _: native_calls.open_channel(self._client, spec.name, timeout=0.0)
            )
            self._switch_to(channel, channel.producer())
        except (DaemonLost, NotFound):
            self._recreate_channel()

    def _wait_until_hang_up(self, wait: Callable[[float], _Result]) -> _Result:
        """A channel that the trainer has not opened yet cannot say that it has gone."""
        timeout = _WAIT_SLICE
        while not self._hung_up.is_set():
            try:
                return wait(timeout)
            except TimeoutError:
                # A worker that is ahead of the trainer is idle, and not a wait for `cuevctl why` to list.
                timeout = 0.0
                self._hung_up.wait(_IDLE_SLEEP)
        raise Closed("the loader's iterator has ended")

    def _wait_for_trainer(self, wait: Callable[[float], _Result]) -> _Result:
        """For a wait that fails if the trainer can no longer join the channel."""
        while True:
            try:
                return self._wait_until_hang_up(wait)
            except DaemonLost:
                self._recreate_channel()

    def _create_channel(self, capacity: int, join: Callable[[_native.Channel], _Result]) -> _Result:
        return native_calls.create_and_join(
            self._client, join, slots=self._spec.slots, slot_bytes=capacity, metadata_bytes=slot_format.METADATA_BYTES
        )

    def _move_metadata(self) -> bytes:
        return protocol.encode_move(self._channel.name().encode(), self._in_place)

    def _recreate_channel(self) -> None:
        if self._unjoined_answers is None:
            self._last_in_joined_channel = self._answered
        answers = self._unjoined_answers or []

        def send_again(channel: _native.Channel) -> None:
            self._switch_to(channel, channel.producer())
            for metadata, contents in answers:
                slot = self._producer.acquire(*ON_HOST, math.inf)
                self._memory[slot.offset() : slot.offset() + len(contents)] = contents
                slot.publish(*ON_HOST, len(contents), metadata)

        try:
            self._create_channel(self._capacity, send_again)
        except Error as error:
            announce(self._trainer, protocol.ChannelChange.failed(error))
            raise Closed("the worker has no channel") from error
        self._unjoined_answers = answers
        announce(self._trainer, protocol.ChannelChange(self._last_in_joined_channel, self._move_metadata()))

    def is_joined(self) -> bool:
        """Whether the trainer has joined the channel. Until it has, call this now and then."""
        if self._unjoined_answers is not None:
            try:
                self._producer.wait_for_consumers(1, 0.0)
                self._unjoined_answers = None
            except TimeoutError:
                pass
            except DaemonLost:
                self._recreate_channel()
        return self._unjoined_answers is None

    def _switch_to(self, channel: _native.Channel, producer: _native.Producer) -> None:
        self._channel, self._producer = channel, producer
        self._capacity = channel.slot_bytes()
        tune_malloc_for_samples(self._capacity)
        buffer = channel.buffer()
        self._memory = memoryview(_native.Exporter(buffer))
        self._address = buffer.data()
        self._slot: _native.Slot | None = None
        self._used = 0
        self._lent: list[weakref.ref[memoryview]] = []

    def _acquire(self) -> _native.Slot:
        if self._slot is None:
            still_in_use = any(reference() is not None for reference in self._lent)
            self._slot = self._wait_for_trainer(lambda timeout: self._producer.acquire(*ON_HOST, timeout))
            self._used, self._lent = 0, []
            if still_in_use:
                # The dataset has kept a collated tensor. Its memory is left to it, and no more is lent.
                self._in_place = False
                return self._move(self._capacity)
        return self._slot

    def _move(self, capacity: int) -> _native.Slot:
        # Or this channel's name would go before it is opened.
        if self._unjoined_answers is not None:
            self._wait_for_trainer(lambda timeout: self._producer.wait_for_consumers(1, timeout))
        created = self._create_channel(capacity, lambda channel: (channel, channel.producer()))
        slot, producer = self._acquire(), self._producer
        self._switch_to(*created)
        self._unjoined_answers, self._last_in_joined_channel = [], self._answered
        slot.publish(*ON_HOST, 0, self._move_metadata())
        producer.close()
        return self._acquire()

    def _grow(self, needed: int) -> _native.Slot:
        growth, self._growth = self._growth, 1.0  # once a batch, however many steps it takes to learn its size
        return self._move(slot_format.capacity_for(needed, self._capacity, growth))

    def _wait_on_gpu_channel(self, wait: Callable[[float], _Result]) -> _Result:
        def attempt(timeout: float) -> _Result:
            self.is_joined()  # or the trainer might never learn of it
            return wait(timeout)

        return self._wait_until_hang_up(attempt)

    def _announce_gpu_channel(self, name: bytes) -> None:
        slot, metadata = self._acquire(), protocol.GPU_CHANNEL + name
        if self._used:  # the batch's other tensors are in it
            slot = self._move(self._capacity)
        if self._unjoined_answers is not None:
            self._unjoined_answers.append((metadata, memoryview(b"")))
        slot.publish(*ON_HOST, 0, metadata)
        self._slot = None

    def allocate(self, count: int) -> torch.Tensor:
        """Bytes for collation: in the slot if they fit, which saves the batch a copy."""
        if self._in_place and count > 0 and self._owner == (os.getpid(), threading.get_ident()):
            slot = self._acquire()
            if self._in_place and self._used == 0 and count > self._capacity:
                slot = self._grow(count)
            if self._in_place and self._used + count <= self._capacity:
                start = slot.offset() + self._used
                memory = self._memory[start : start + count]
                self._used += slot_format.padded(count)
                self._lent.append(weakref.ref(memory))
                return torch.frombuffer(memory, dtype=torch.uint8)
        return torch.empty(count, dtype=torch.uint8, device="cpu")

    def _plan(
        self, batch: PackedBatch, note: bytes, slot: _native.Slot | None, end: int
    ) -> tuple[list[slot_format.RangeEntry], int, bytes]:
        """Places the ranges from `end` on, but for those already in `slot`. The note and the index follow them."""
        entries = []
        for data, stays_on_cpu in batch.ranges:
            offset = -1 if slot is None else data.data_ptr() - self._address - slot.offset()
            if not 0 <= offset < self._used:
                offset, end = end, end + slot_format.padded(data.numel())
            entries.append((offset, data.numel(), stays_on_cpu))
        return entries, end, note + slot_format.encode_index(entries, batch.skeleton)

    def send(self, batch: PackedBatch, note: bytes) -> None:
        publish_on_gpu = None
        if on_gpu := {place: data for place, (data, _) in enumerate(batch.ranges) if data.is_cuda}:
            publish_on_gpu = self.gpu.fill(on_gpu)
            batch = batch._replace(ranges=[each for each in batch.ranges if not each.data.is_cuda])
        slot = self._acquire()
        entries, end, contents = self._plan(batch, note, slot, self._used)
        if end + len(contents) > self._capacity:
            entries, end, contents = self._plan(batch, note, None, 0)
            if end + len(contents) > self._capacity:
                slot = self._grow(end + len(contents))
            else:  # what collation left in the slot was not the batch, and only takes its room
                self._in_place = False
                slot = self._move(self._capacity)
        start = slot.offset()
        for (offset, count, _), byte_range in zip(entries, batch.ranges, strict=True):
            if count > 0 and byte_range.data.data_ptr() != self._address + start + offset:
                copy_bytes(
                    torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=start + offset),
                    byte_range.data,
                )
        self._memory[start + end : start + end + len(contents)] = contents
        if publish_on_gpu is not None:  # last, so that no error can take this answer's place afterwards
            publish_on_gpu()
        kind = protocol.GPU_BATCH if on_gpu else slot_format.BATCH
        self._publish(slot_format.batch_metadata(end + len(note), kind), end + len(contents), end, len(note))

    def send_without_batch(self, kind: bytes, note: bytes) -> None:
        slot = self._acquire()
        if len(note) > self._capacity:
            slot = self._grow(len(note))
        self._memory[slot.offset() : slot.offset() + len(note)] = note
        self._publish(kind, len(note), 0, len(note))

    def _publish(self, metadata: bytes, size: int, note_start: int, note_length: int) -> None:
        slot, metadata = self._acquire(), b"%s %d %d %d" % (metadata, note_start, note_length, self.task)
        if self._unjoined_answers is not None:
            self._unjoined_answers.append((metadata, self._memory[slot.offset() : slot.offset() + size]))
        slot.publish(*ON_HOST, size, metadata)
        self._slot, self._growth = None, slot_format.GROWTH
        self._answered = self.task
        if self._unjoined_answers is not None:
            with contextlib.suppress(LimitExceeded):  # the answer has gone, and must not be followed by an error
                self.is_joined()

    def close(self) -> None:
        self._slot = None
        self.gpu.close()
        self._producer.close()
