"""A trainer's end of the channels that carry a shared loader's batches."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from cuev import _native
from cuev._channel_ends import ON_HOST
from cuev._client import connect
from cuev._errors import Error
from cuev._streams import THREADS_GPU
from cuev.torch._base import native_calls
from cuev.torch._batch import slot_format
from cuev.torch._batch.copiers import CpuCopier, SideStreamCopier, StagedBatch
from cuev.torch._batch.slot_memory import SlotMemory


class BatchReader:
    """Memory that goes on from one channel to the next stays mapped and pinned.

    After an exception anywhere, the same call carries on where that one stopped.
    """

    slots: SlotMemory

    def __init__(self, pins: bool) -> None:
        self._pins = pins
        self._channels: list[_native.Channel] = []
        self._consumers: list[_native.Consumer] = []
        self._messages: list[_native.Message] = []  # one of each consumer
        self._stream: int | None = None  # that reads the host's slot
        self._staged: tuple[int, StagedBatch] | None = None
        self._host_memory = self._gpu_memory = -1

    def join(self, channels: dict[str, Any], gpu: str | None, awaited: str = "") -> None:
        self.leave()
        client = connect()
        for device in ["cpu", gpu] if gpu in channels else ["cpu"]:
            name, memory = channels[str(device)]
            self._channels.append(channel := native_calls.open_channel(client, name.encode()))
            self._consumers.append(channel.consumer())
            if awaited:
                native_calls.describe_wait(self._consumers[-1], awaited)
            if device == "cpu" and memory != self._host_memory:
                slots = SlotMemory.of(channel, in_place=False)
                slots.pinned = not self._pins
                self.slots, self._host_memory = slots, memory
            elif device != "cpu" and memory != self._gpu_memory:
                self._gpu_bytes = native_calls.gpu_bytes_of(client, channel)
                self._gpu_memory = memory

    def take(self, number: int, copier: CpuCopier, timeout: float = math.inf) -> StagedBatch:
        """The next batch, and the same one again for the same `number`."""
        if self._staged is None or self._staged[0] != number:
            # The thread waits. On `ipc` events a stream is slow, and would stay stuck if the server died.
            for consumer in self._consumers[len(self._messages) :]:
                native_calls.receive_into(self._messages, consumer, timeout)
            self._staged = number, self._stage(copier)
        # Only once the copy is stored, since nothing but the message could give it again.
        for message, stream in zip(self._messages, (self._stream, copier.stream), strict=False):
            if message.is_held():
                message.release(stream, THREADS_GPU)
        self._messages.clear()
        return self._staged[1]

    def _stage(self, copier: CpuCopier) -> StagedBatch:
        start, index = slot_format.read_index(self.slots.memory, self._messages[0])
        if len(self._messages) == 1 or not isinstance(copier, SideStreamCopier):
            self._stream = copier.stream
            return copier.copy_out(self.slots, start, index)
        self._stream = None
        return copier.copy_out_of_gpu(self.slots, start, index, self._gpu_bytes[self._messages[1].offset() :])

    def leave(self) -> None:
        self._staged = None
        for consumer in self._consumers:
            consumer.close()
        # A traceback may hold them too.
        for message in self._messages:
            with contextlib.suppress(Error):  # it is released already, or its destructor will try again
                message.release(*ON_HOST)
        for channel in self._channels:
            channel.close()
        self._messages, self._consumers, self._channels = [], [], []
