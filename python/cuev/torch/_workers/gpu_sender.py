"""A worker's end of its second channel, which is on a GPU, for the tensors that it has made there."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from cuev import _devices, _native, _streams
from cuev._channel_ends import ON_HOST
from cuev._errors import DaemonLost
from cuev.torch._base import gpus, native_calls, torch_internals
from cuev.torch._batch import slot_format

from . import protocol

_LEAST_METADATA = 1024


class GpuSender:
    """`announce` sends the trainer a new channel's name. `wait` repeats a timed wait until it ends."""

    def __init__(
        self,
        client: _native.Client,
        slots: int,
        announce: Callable[[bytes], None],
        wait: Callable[[Callable[[float], Any]], Any],
    ) -> None:
        self._client, self._slots, self._announce, self._wait = client, slots, announce, wait
        self.is_supported = True  # until the GPU turns out not to share memory
        self._device: torch.device | None = None  # of the first such tensor
        self._producer: _native.Producer | None = None
        self._capacity = self._metadata_bytes = 0

    def carries(self, tensor: torch.Tensor) -> bool:
        if not (self.is_supported and torch_internals.is_ordinary(tensor)):
            return False
        if self._device is None and gpus.is_supported(tensor.device):
            self._device = tensor.device
        return bool(tensor.device == self._device)

    def fill(self, ranges: dict[int, torch.Tensor]) -> Callable[[], None]:
        """Copies them into a slot on the current stream, without waiting for it. Returns what publishes that slot."""
        metadata = protocol.encode_gpu_ranges(ranges)
        spans, size = protocol.gpu_ranges_in(metadata)
        producer, device = self._producer, next(iter(ranges.values())).device
        if producer is None or size > self._capacity or len(metadata) > self._metadata_bytes:
            producer = self._replace_channel(device, size, len(metadata))
        # The thread waits, since a stream would stay stuck if the trainer died.
        slot = self._wait(lambda timeout: producer.acquire(*ON_HOST, timeout))
        memory = self._bytes[slot.offset() :]
        for place, data in ranges.items():
            memory[spans[place]].copy_(data, non_blocking=True)
        stream = _streams.raw_of(torch.cuda.current_stream(device))
        return lambda: slot.publish(*stream, size, metadata)

    def _replace_channel(self, device: torch.device, size: int, metadata_bytes: int) -> _native.Producer:
        """Returns once the trainer has joined it. From then on no batch can be lost with the daemon."""
        is_too_small = self._capacity == 0 or size > self._capacity
        capacity = slot_format.capacity_for(size, self._capacity) if is_too_small else self._capacity
        metadata_bytes = max(metadata_bytes, min(2 * metadata_bytes, protocol.MOST_METADATA), _LEAST_METADATA)
        self.close()
        while True:
            channel, producer = native_calls.create_and_join(
                self._client,
                lambda channel: (channel, channel.producer()),
                slots=self._slots,
                slot_bytes=capacity,
                metadata_bytes=metadata_bytes,
                gpu=_devices.uuid_of(device),
            )
            self._bytes = native_calls.gpu_bytes_of(self._client, channel)
            self._announce(channel.name().encode())
            try:
                self._wait(functools.partial(producer.wait_for_consumers, 1))
            except DaemonLost:
                continue
            self._producer, self._capacity, self._metadata_bytes = producer, capacity, metadata_bytes
            return producer

    def close(self) -> None:
        if self._producer is not None:
            self._producer.close()
        self._producer = None
