"""Sends a shared loader's batches to an epoch's trainers.

The spans that are bound for a GPU come first, at the same offsets in the GPU slot and in the host slot. The host slot
has them only if some trainer cannot read the GPU's. It goes on as a worker's slot does: the other spans, then a pickle.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from typing import Any, Literal, NamedTuple

import torch

from .. import _devices
from .._channel import create_channel
from .._channel_ends import Producer, Slot
from .._errors import AlreadyExists, Closed, InvalidArgument, NotFound, PeerLost, TimeoutError
from .._shared_buffer import SharedBuffer
from .._streams import HOST
from . import _wire
from ._copies import copy_bytes
from ._notices import Notice, Speaker
from ._packing import Parts, take_apart
from ._trainers import Trainer, Trainers

_SLOTS = 4
_memory_numbers = itertools.count()


class _Layout(NamedTuple):
    places: list[_wire.SpanPlace]
    gpu_bytes: int
    pickle_start: int
    pickled: bytes

    @property
    def host_bytes(self) -> int:
        return self.pickle_start + len(self.pickled)


def _lay_out(parts: Parts, mirrored: bool) -> _Layout:
    gpu_bytes = sum(_wire.padded(data.numel()) for data, stays_on_cpu in parts.spans if not stays_on_cpu)
    ends = {False: 0, True: gpu_bytes if mirrored else 0}
    places = []
    for data, stays_on_cpu in parts.spans:
        places.append((ends[stays_on_cpu], data.numel(), stays_on_cpu))
        ends[stays_on_cpu] += _wire.padded(data.numel())
    return _Layout(places, gpu_bytes, ends[True], pickle.dumps((places, parts.recipe)))


class _Outlet:
    """The slots in one place. Their memory goes on from one leg to the next where it can."""

    def __init__(self, gpu: str | None, kind: Literal["ipc", "counter"]) -> None:
        self.producer: Producer | None = None
        self.capacity = 0
        self._gpu, self._kind = gpu, kind
        self._buffer: SharedBuffer | None = None

    def open(self, name: str, needed: int) -> tuple[str, int]:
        if needed > self.capacity or self._buffer is None:
            self._buffer, self.capacity = None, _wire.capacity_for(needed, self.capacity)
        options: dict[str, Any] = {"slots": _SLOTS, "metadata_bytes": _wire.METADATA_BYTES, "kind": self._kind}
        channel = None
        if self._buffer is not None:
            # The daemon refuses memory that a trainer may still read, or that was an earlier daemon's.
            with contextlib.suppress(AlreadyExists, InvalidArgument, NotFound):
                channel = create_channel(name, self.capacity, buffer=self._buffer, **options)
        if channel is None:
            channel = create_channel(name, self.capacity, self._gpu, **options)
            self._buffer, self._number, self._pinned = channel.buffer, next(_memory_numbers), False
            self._bytes = torch.from_dlpack(self._buffer)
        with channel:
            self.producer = channel.producer()
            return name, self._number

    def pin(self) -> None:
        if self._buffer is not None and not self._pinned:
            self._buffer.pin()
            self._pinned = True

    def part(self, slot: Slot, offset: int, count: int) -> torch.Tensor:
        start = slot._slot.offset() + offset
        return self._bytes[start : start + count]

    def close(self, finished: bool = True) -> None:
        if self.producer is not None:
            (self.producer.close if finished else self.producer.abandon)()
        self.producer = None


class Broadcast:
    def __init__(
        self, board: Speaker[Notice], trainers: Trainers, device: torch.device, kind: Literal["ipc", "counter"]
    ) -> None:
        self._board, self._trainers, self._device = board, trainers, device
        self._uuid = _devices.gpu_or_host(device) or ""
        self._host, self._gpu = _Outlet(None, "counter"), _Outlet(self._uuid, kind)
        self._epoch: dict[str, Any] = {}
        self._mirrored = False
        self._sent = 0

    def begin_epoch(self, number: int, members: list[Trainer], length: int | None) -> None:
        """Its first leg announces it, once the size of a batch is known."""
        loops = {trainer.state.trainer: trainer.served_loop for trainer in members}
        self._epoch = {"epoch": number, "over": False, "members": loops, "length": length}

    def _shares_gpu(self, trainer: Trainer) -> bool:
        return trainer.state.gpu == self._uuid

    def _begin_leg(self, parts: Parts) -> bool:
        """False if no trainer is left in the epoch."""
        leg = self._board.state.leg + 1
        self.close()
        if not (readers := self._trainers.readers()):
            return False
        self._mirrored = not all(map(self._shares_gpu, readers))
        layout = _lay_out(parts, self._mirrored)
        name = f"{self._board.state.prefix}/leg{leg}"
        channels = {"cpu": self._host.open(f"{name}/host", layout.host_bytes)}
        if any(map(self._shares_gpu, readers)):
            channels[self._uuid] = self._gpu.open(f"{name}/gpu", layout.gpu_bytes)
        self._sent = 0
        self._board.say(**self._epoch, leg=leg, channels=channels)
        if not self._trainers.wait_for(lambda trainer: trainer.is_reading and trainer.state.leg < leg):
            return self._begin_leg(parts)  # the evicted one could still join this leg, and stop again
        # A channel that nobody has ever joined would keep its messages for the first who does.
        readers = self._trainers.readers()
        if not any(map(self._shares_gpu, readers)):
            self._gpu.close()
        return bool(readers)

    def _acquire(self, outlet: _Outlet, stream: Any) -> Slot | None:
        """None if the outlet has closed: for want of consumers, or with the whole leg after an eviction."""
        while outlet.producer is not None:
            try:
                return outlet.producer.acquire(stream, timeout=self._trainers.evict_after)
            except (Closed, PeerLost) as error:
                if error._is_for_earlier_wait:
                    raise
                outlet.close(finished=False)
            except TimeoutError:
                if late := [each for each in self._trainers.readers() if each.state.released <= self._sent - _SLOTS]:
                    self._trainers.evict(late)
                    self.close()
        return None

    def _fits(self, layout: _Layout) -> bool:
        fits_gpu = self._gpu.producer is None or layout.gpu_bytes <= self._gpu.capacity
        return self._host.producer is not None and layout.host_bytes <= self._host.capacity and fits_gpu

    def send(self, parts: Parts) -> bool:
        """False if no trainer is left in the epoch."""
        stream = torch.cuda.current_stream(self._device) if self._uuid else HOST
        while True:
            if self._fits(layout := _lay_out(parts, self._mirrored)):
                host_slot = self._acquire(self._host, HOST)
                gpu_slot = None if host_slot is None else self._acquire(self._gpu, stream)
                if host_slot is not None and self._host.producer is not None:
                    break
            if not self._begin_leg(parts):
                return False
        if gpu_slot is not None:
            for (offset, count, stays_on_cpu), span in zip(layout.places, parts.spans, strict=True):
                if not stays_on_cpu:
                    # The loader may refill its host memory as soon as it is asked for the next batch.
                    self._gpu.part(gpu_slot, offset, count).copy_(span.data, non_blocking=span.data.is_cuda)
            gpu_slot.publish(stream, layout.gpu_bytes)
        is_downloading = self._fill_host_slot(host_slot, parts, layout)
        metadata = b"%s%d" % (_wire.BATCH, layout.pickle_start)
        host_slot.publish(stream if is_downloading else HOST, layout.host_bytes, metadata)
        self._sent += 1
        return True

    def _fill_host_slot(self, slot: Slot, parts: Parts, layout: _Layout) -> bool:
        """Whether some of it is left to the current stream."""
        is_downloading = False
        for (offset, count, stays_on_cpu), (data, _) in zip(layout.places, parts.spans, strict=True):
            if count == 0 or not (stays_on_cpu or self._mirrored):
                continue
            target = self._host.part(slot, offset, count)
            if data.is_cpu:
                copy_bytes(target, data)
            else:
                self._host.pin()
                target.copy_(data, non_blocking=data.device == self._device)
                is_downloading |= data.device == self._device
        memoryview(slot.data)[layout.pickle_start : layout.host_bytes] = layout.pickled
        return is_downloading

    def end_epoch(self) -> None:
        if self._board.state.epoch != self._epoch["epoch"]:  # its trainers have yet to hear of it
            self._begin_leg(take_apart(None))
        self._board.say(over=True)
        self.close()

    def close(self, finished: bool = True) -> None:
        self._host.close(finished)
        self._gpu.close(finished)
