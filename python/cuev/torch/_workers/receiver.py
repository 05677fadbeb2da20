"""The trainer's end of a worker's channel, which it follows from one set of slots to the next.

An interrupt may end any method at any point, and the next call then finishes what it began.
"""

from __future__ import annotations

import contextlib
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cuev import _native
from cuev._client import connect
from cuev._errors import (
    AlreadyExists,
    Closed,
    DaemonLost,
    EndOfStream,
    InvalidArgument,
    NotFound,
    PeerLost,
    TimeoutError,
)
from cuev.torch._base import native_calls
from cuev.torch._base.interrupts import new_cell, store_result
from cuev.torch._batch import slot_format
from cuev.torch._batch.copiers import CpuCopier, StagedBatch
from cuev.torch._batch.slot_memory import SlotMemory

from . import protocol
from .gpu_receiver import GpuReceiver

_FIRST_SLOT_BYTES = 4096
_MOST_SLOTS = 65536  # a channel's limit
_CHANGE_INTERVAL = 0.02


@dataclass
class _Move:
    metadata: bytes
    channel: _native.Channel | None = None
    consumer: deque[Any] = field(default_factory=new_cell)  # if it were lost, the worker would see the trainer leave


class BatchReceiver:
    def __init__(
        self, slot_count: int, spare: SlotMemory | None, worker_socket: socket.socket, is_alive: Callable[[], bool]
    ) -> None:
        slot_count = min(slot_count, _MOST_SLOTS)
        self._client = connect()
        self._socket = worker_socket
        self._worker_is_alive = is_alive
        self.has_gone = False  # all that the worker sent has been taken, and no more will come
        self.answer = _native.AnswerReader()
        self._gpu: GpuReceiver | None = None
        self._move: _Move | None = None  # kept until the daemon has answered
        self._from_socket: list[bytes] = []
        self._tried: set[bytes] = set()  # the metadata of moves, and of channels on a GPU
        self._make_channel(slot_count, spare)

    def _make_channel(self, slot_count: int, spare: SlotMemory | None) -> None:
        if spare is not None and spare.count == slot_count:
            # The daemon refuses the memory of a killed worker or an earlier daemon, and after a fork it may be gone.
            with contextlib.suppress(AlreadyExists, Closed, InvalidArgument, NotFound):
                return self._create_channel(slot_count, spare.size, spare)
        self._create_channel(slot_count, _FIRST_SLOT_BYTES, None)

    def _create_channel(self, count: int, size: int, spare: SlotMemory | None) -> None:
        def join(channel: _native.Channel) -> None:
            self._switch_to(channel, spare or SlotMemory.of(channel, in_place=True), channel.consumer())

        native_calls.create_and_join(
            self._client,
            join,
            slots=count,
            slot_bytes=size,
            metadata_bytes=slot_format.METADATA_BYTES,
            buffer=None if spare is None else spare.buffer,
        )

    def _switch_to(self, channel: _native.Channel, slots: SlotMemory, consumer: _native.Consumer) -> None:
        self.awaited = ""
        self._consumer, self._channel, self.slots = consumer, channel, slots

    def describe(self, awaited: str) -> None:
        """What the log and `cuevctl why` call the wait for the next answer. It costs a message to the daemon."""
        native_calls.describe_wait(self._consumer, awaited)
        self.awaited = awaited

    def spec(self) -> protocol.ChannelSpec:
        name, slots = self._channel.name().encode(), self.slots
        return protocol.ChannelSpec(self._client.socket(), name, slots.count, slots.size, slots.in_place)

    def peek(self, timeout: float) -> bool:
        """Whether the next answer comes in time. It is then in `answer` until `release`."""
        while not self.has_gone:
            try:
                return self._receive(timeout)
            except TimeoutError:
                has_ended = False
            except (EndOfStream, PeerLost, NotFound, DaemonLost) as error:
                if error._is_for_earlier_wait:
                    raise
                has_ended = True
            has_died = has_ended and not self._worker_is_alive()  # first, so that all it has sent is read below
            if not self._take_change(min(timeout, _CHANGE_INTERVAL) if has_ended else 0.0):
                self.has_gone = has_died or (has_ended and b"" in self._from_socket)
                break
        return False

    def _receive(self, timeout: float) -> bool:
        answer = self.answer
        while True:
            if self._move is not None and not answer.is_held:
                self._follow(self._move)
            if not answer.receive(self._consumer, timeout):
                return False
            if (kind := answer.kind) == slot_format.BATCH:
                return True
            if kind == protocol.MOVED:
                self._move = _Move(answer.metadata())
            elif kind == protocol.GPU_CHANNEL:
                self._join_gpu_channel(answer.metadata())
            elif kind == protocol.GPU_BATCH and self._gpu and answer.task > answer.latest:
                return self._gpu.has_message(timeout)
            else:
                return True
            self.release()

    def _join_gpu_channel(self, metadata: bytes) -> None:
        if metadata not in self._tried:
            if self._gpu is not None and self._gpu.name != metadata[1:]:
                self._gpu.close()
                self._gpu = None
            self._gpu = self._gpu or GpuReceiver(self._client, metadata[1:])
            self._gpu.join()
            self._tried.add(metadata)

    def _follow(self, move: _Move) -> None:
        self._tried.add(move.metadata)
        name, in_place = protocol.decode_move(move.metadata)
        if move.channel is None:
            move.channel = native_calls.open_channel(self._client, name, timeout=0.0)
        slots = SlotMemory.of(move.channel, in_place)
        if move.consumer[0] is None:
            store_result(move.consumer, move.channel.consumer)
        self._switch_to(move.channel, slots, move.consumer[0])
        self._move = None

    def _take_change(self, timeout: float) -> bool:
        """Whether the worker has announced a channel that goes on from the answers taken so far."""
        if self._next_change() is None and b"" not in self._from_socket and protocol.is_readable(self._socket, timeout):
            try:
                store_result(self._from_socket, self._socket.recv, 4096)
            except ConnectionError:
                self._from_socket.append(b"")
        is_waiting_for_gpu = self.answer.is_held
        if is_waiting_for_gpu or (change := self._next_change()) is None or change.after_task > self.answer.latest:
            return False
        if change.metadata.startswith(protocol.FAILED):
            raise DaemonLost(f"a DataLoader worker has lost its daemon: {change.metadata[1:].decode()}")
        self._move = _Move(change.metadata)
        return True

    def _next_change(self) -> protocol.ChannelChange | None:
        changes = map(protocol.ChannelChange.decoded, b"".join(self._from_socket).split(b"\n")[:-1])
        return next((change for change in changes if change.metadata not in self._tried), None)

    def copy_out(self, copier: CpuCopier) -> StagedBatch | None:
        """The batch of the answer in hand, if it has one."""
        answer, slots = self.answer, self.slots
        if (kind := answer.kind) != slot_format.BATCH and kind != protocol.GPU_BATCH:
            return None
        start, index_start, end = answer.extent()
        stream, gpu = copier.reader_for(end - start)
        answer.read_on(stream, gpu)
        staged = copier.copy_out(slots, start, slot_format.load_index(slots.memory[index_start:end]), stream)
        if kind == protocol.GPU_BATCH and self._gpu is not None:
            return staged._replace(from_gpu=self._gpu.copy_out(copier))
        return staged

    def release(self) -> None:
        """Gives back the answer in hand."""
        if self.awaited:
            self.describe("")
        if self._gpu is not None:
            self.answer.count_as_taken()  # or it would wait for the GPU's message again
            self._gpu.release()
        self.answer.release()

    def waitable(self) -> _native.Waitable:
        if self._gpu and self.answer.is_held and self.answer.kind == protocol.GPU_BATCH:
            return self._gpu.waitable()
        return self._consumer.waitable(True)  # for the thread, not a stream

    def progress(self) -> object:
        """Changes whenever the worker answers."""
        return self._channel.name(), self._channel.published()

    def leave(self) -> None:
        self.has_gone = True
        self._move = None
        self.answer.drop()
        self._consumer.close()
        if self._gpu is not None:
            self._gpu.close()

    def close(self) -> None:
        self._channel.close()
