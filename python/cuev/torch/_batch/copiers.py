"""Copies a batch out of its slot into tensors of its own, on the CPU or on a GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from cuev import _devices, _native
from cuev._slots import ON_HOST, RawStreamOrHost
from cuev._streams import THREADS_GPU
from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.host_copy import clone_bytes, copy_bytes
from cuev.torch._base.side_stream import SideStream, keep_forks_from_freeing_batches
from cuev.torch._base.stats import Stats

from .keep_on_cpu import tensors_in
from .packing import Skeleton, rebuild, unpack
from .slot_format import Index, RangeEntry
from .slot_memory import SlotMemory

# So small that its upload hardly delays the step.
_SMALL_BATCH = 512 << 10


class WorkersRanges(NamedTuple):
    """Copies of the ranges that a worker made on a GPU."""

    places: list[int]  # among all of the batch's
    ranges: list[torch.Tensor]
    side: SideStream
    copied: _native.Event


class Upload(NamedTuple):
    side: SideStream
    stream: int  # that has allocated and filled the ranges
    done: _native.Event


class StagedBatch(NamedTuple):
    ranges: list[torch.Tensor]
    skeleton: Skeleton
    uploaded: Upload | None = None
    is_formed: bool = False  # its ranges are its tensors
    # For ranges that are all on the host, where they were in the slot.
    entries: list[RangeEntry] | None = None
    from_gpu: WorkersRanges | None = None


class CpuCopier:
    """`copy_out` runs early, so that the slot is soon free. `deliver` builds the batch when the program asks for it."""

    looks_ahead = False
    is_decided = True
    stream: int | None = None  # the one that reads the slots
    gpu: str | None = None  # the UUID of the GPU whose slots it can read

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self._stats = stats
        self._side_streams: dict[torch.device, SideStream] = {}

    def _side_stream(self, device: torch.device) -> SideStream:
        if device not in self._side_streams:
            self._side_streams[device] = SideStream(gpus.side_stream(device), self._stats)
        return self._side_streams[device]

    def resolved(self) -> CpuCopier:
        """The copier for the next batch. It takes what this one has staged."""
        return self

    def reader_for(self, size: int) -> RawStreamOrHost:
        """What is best to copy out a slot with that many bytes."""
        return ON_HOST

    def copy_out(self, slots: SlotMemory, start: int, index: Index, reader: int | None = None) -> StagedBatch:
        """The slot at `start` is then to be released on `reader`, which `reader_for` gave, or else on `stream`."""
        ranges = [clone_bytes(slots.bytes, start + offset, count) for offset, count, _ in index.entries]
        return StagedBatch(ranges, index.skeleton, entries=index.entries)

    def copy_from_worker(self, places: list[int], views: list[torch.Tensor]) -> WorkersRanges:
        """They stay on their GPU, whose side stream reads them."""
        side = self._side_stream(views[0].device)
        return WorkersRanges(places, side.run(lambda: [view.clone() for view in views]), side, side.record())

    def deliver(self, staged: StagedBatch) -> Any:
        ranges = staged.ranges
        if (upload := staged.uploaded) is not None and upload.stream != upload.side.current().cuda_stream:
            upload.side.hand_over(upload.done, ranges)
        if (from_gpu := staged.from_gpu) is not None:
            from_gpu.side.hand_over(from_gpu.copied, from_gpu.ranges)
            ranges = list(ranges)
            for place, data in zip(from_gpu.places, from_gpu.ranges, strict=True):
                ranges.insert(place, data)
        elif staged.is_formed:
            return rebuild(ranges, staged.skeleton[1], self.device)
        return unpack(ranges, staged.skeleton, self.device)

    def deliver_again(self, batch: Any) -> None:
        """For a batch that an interrupt kept from the program, whose current stream may be another by now."""
        tensors = list(tensors_in(batch))
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        torch_internals.record_current_streams(tensors)

    def finish(self) -> None:
        """Waits until nothing reads a slot any more."""
        for side in self._side_streams.values():
            side.synchronize()


class UndecidedCopier(CpuCopier):
    """Until the program uses one of its GPUs."""

    is_decided = False

    def __init__(self, stats: Stats, warns: bool, pins_kept: bool) -> None:
        super().__init__(gpus.CPU, stats)
        self._warns, self._pins_kept = warns, pins_kept

    def resolved(self) -> CpuCopier:
        device = gpus.in_use_or_warn(self._warns)
        return self if device is None else copier_for(device, self._stats, pins_kept=self._pins_kept)


class PinnedMemoryCopier(CpuCopier):
    """Where cuev does not support the GPU: into PyTorch's pinned memory, and from there on the current stream."""

    def __init__(self, device: torch.device, stats: Stats, pins_kept: bool) -> None:
        super().__init__(device, stats)
        self._clone_kept = _pinned_clone if pins_kept else clone_bytes
        keep_forks_from_freeing_batches()

    def copy_out(self, slots: SlotMemory, start: int, index: Index, reader: int | None = None) -> StagedBatch:
        ranges = [
            (self._clone_kept if stays_on_cpu else _pinned_clone)(slots.bytes, start + offset, count)
            for offset, count, stays_on_cpu in index.entries
        ]
        return StagedBatch(ranges, index.skeleton, entries=index.entries)

    def deliver(self, staged: StagedBatch) -> Any:
        if staged.entries is not None:
            ranges = [
                byte_range if stays_on_cpu else byte_range.to(self.device, non_blocking=True)
                for byte_range, (_, _, stays_on_cpu) in zip(staged.ranges, staged.entries, strict=True)
            ]
            staged = staged._replace(ranges=ranges, entries=None)
        return super().deliver(staged)


def _pinned_clone(source: torch.Tensor, start: int, count: int) -> torch.Tensor:
    target = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
    copy_bytes(target, source[start : start + count])
    return target


class SideStreamCopier(PinnedMemoryCopier):
    """Straight from the slots, on a side stream."""

    looks_ahead = True

    def __init__(self, device: torch.device, stats: Stats, pins_kept: bool) -> None:
        super().__init__(device, stats, pins_kept)
        self._side = self._side_stream(device)
        self._no_bytes = torch.empty(0, dtype=torch.uint8, device=device)
        self.stream: int = self._side.handle
        self.gpu = _devices.uuid_of(device)
        self._latest_uploads: dict[int, _native.Event] = {}  # by stream

    def reader_for(self, size: int) -> RawStreamOrHost:
        """A small batch costs the thread fewer calls on the current stream. If that is busy, the slot would wait."""
        if size <= _SMALL_BATCH:
            current = self._side.current().cuda_stream, self._side.gpu
            if _native.is_idle(*current):
                return current
        return self.stream, THREADS_GPU

    def copy_out(self, slots: SlotMemory, start: int, index: Index, reader: int | None = None) -> StagedBatch:
        if reader is not None and reader != self.stream:
            return self._upload(slots, start, index, reader)
        staged: StagedBatch = self._side.run(lambda: self._upload(slots, start, index, self.stream))
        return staged

    def _upload(self, slots: SlotMemory, start: int, index: Index, current: int) -> StagedBatch:
        if not slots.pinned:
            slots.buffer.pin()
            slots.pinned = True
        allocate = self._no_bytes.new_empty_strided
        ranges = [allocate(shape, strides, dtype=dtype) for dtype, shape, strides in index.forms]
        targets = [target.data_ptr() for target in ranges]
        uploaded = _native.upload(slots.address + start, index.spans, targets, current, self._side.gpu)
        self._latest_uploads[current] = uploaded
        for place, offset, count in index.kept:
            ranges.insert(place, self._clone_kept(slots.bytes, start + offset, count))
        is_formed = index.is_formed and not torch.is_inference_mode_enabled()
        return StagedBatch(ranges, index.skeleton, Upload(self._side, current, uploaded), is_formed)

    def finish(self) -> None:
        super().finish()
        for uploaded in self._latest_uploads.values():
            uploaded.synchronize(math.inf)

    def copy_out_of_gpu(self, slots: SlotMemory, start: int, index: Index, slot: torch.Tensor) -> StagedBatch:
        """The same where the ranges that are bound for the GPU are already there, in `slot`, which `stream` reads.

        The host's message is then to be released by the thread.
        """
        ranges = self._side.run(
            lambda: [
                clone_bytes(slots.bytes, start + offset, count)
                if stays_on_cpu
                else slot[offset : offset + count].clone()
                for offset, count, stays_on_cpu in index.entries
            ]
        )
        return StagedBatch(ranges, index.skeleton, Upload(self._side, self.stream, self._side.record()))


def copier_for(device: torch.device | None, stats: Stats, warns: bool = True, pins_kept: bool = False) -> CpuCopier:
    if device is None:
        return UndecidedCopier(stats, warns, pins_kept)
    if device.type == "cpu":
        return CpuCopier(device, stats)
    return (SideStreamCopier if gpus.is_supported(device) else PinnedMemoryCopier)(device, stats, pins_kept)
