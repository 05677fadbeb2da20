"""Copies a batch out of its slot into tensors of its own, on the CPU or on a GPU."""

from __future__ import annotations

import functools
import gc
import math
import os
import time
from collections import deque
from typing import Any, NamedTuple

import torch

from cuev import _devices, _native
from cuev._streams import THREADS_GPU
from cuev.torch._base import gpus, native_calls, torch_internals
from cuev.torch._base.host_copy import clone_bytes, copy_bytes
from cuev.torch._base.stats import Stats

from . import slot_format
from .keep_on_cpu import tensors_in
from .packing import Skeleton, unpack
from .slot_memory import SlotMemory

# The thread may run this many bytes, or batches if they are larger, ahead of the GPU `_FENCES` times over.
_BYTES_PER_FENCE = 32 << 20
_FENCES = 2


class StagedBatch(NamedTuple):
    ranges: list[torch.Tensor]
    skeleton: Skeleton
    uploaded: _native.Event | None = None
    # For ranges that are all on the host, where they were in the slot.
    entries: list[slot_format.RangeEntry] | None = None


class CpuCopier:
    """`copy_out` runs early, so that the slot is soon free. `deliver` builds the batch when the program asks for it."""

    looks_ahead = False
    stream: int | None = None  # the one that reads the slots
    gpu: str | None = None  # the UUID of the GPU whose slots it can read

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self._stats = stats

    def resolved(self) -> CpuCopier:
        """The copier for the next batch. It takes what this one has staged."""
        return self

    def copy_out(self, slots: SlotMemory, message: _native.Message) -> StagedBatch:
        """The message is then to be released on `stream`."""
        start, entries, skeleton = slot_format.read_index(slots.memory, message)
        ranges = [clone_bytes(slots.bytes, start + offset, count) for offset, count, _ in entries]
        return StagedBatch(ranges, skeleton, entries=entries)

    def deliver(self, staged: StagedBatch) -> Any:
        return unpack(staged.ranges, staged.skeleton, self.device)

    def deliver_again(self, batch: Any) -> None:
        """For a batch that an interrupt kept from the program, whose current stream may be another by now."""

    def finish(self) -> None:
        """Waits until nothing reads a slot any more."""


class UndecidedCopier(CpuCopier):
    """Until the program uses one of its GPUs."""

    def __init__(self, stats: Stats, warns: bool) -> None:
        super().__init__(gpus.CPU, stats)
        self._warns = warns

    def resolved(self) -> CpuCopier:
        device = gpus.in_use_or_warn(self._warns)
        return self if device is None else copier_for(device, self._stats)


@functools.cache
def _keep_forks_from_freeing_batches() -> None:
    """Freeing a tensor that two streams have used calls CUDA, which aborts a forked child. Any loader's worker
    could find such a tensor among the garbage that it inherits."""
    os.register_at_fork(after_in_child=gc.freeze)


class PinnedMemoryCopier(CpuCopier):
    """Where cuev does not support the GPU: into PyTorch's pinned memory, and from there on the current stream."""

    def __init__(self, device: torch.device, stats: Stats) -> None:
        super().__init__(device, stats)
        _keep_forks_from_freeing_batches()

    def copy_out(self, slots: SlotMemory, message: _native.Message) -> StagedBatch:
        start, entries, skeleton = slot_format.read_index(slots.memory, message)
        ranges = [
            (clone_bytes if stays_on_cpu else _pinned_clone)(slots.bytes, start + offset, count)
            for offset, count, stays_on_cpu in entries
        ]
        return StagedBatch(ranges, skeleton, entries=entries)

    def deliver(self, staged: StagedBatch) -> Any:
        if staged.entries is not None:
            ranges = [
                byte_range if stays_on_cpu else byte_range.to(self.device, non_blocking=True)
                for byte_range, (_, _, stays_on_cpu) in zip(staged.ranges, staged.entries, strict=True)
            ]
            staged = StagedBatch(ranges, staged.skeleton)
        return super().deliver(staged)

    def deliver_again(self, batch: Any) -> None:
        torch.cuda.synchronize(self.device)
        for tensor in tensors_in(batch):
            if tensor.is_cuda and tensor.layout == torch.strided and torch_internals.is_ordinary(tensor):
                tensor.record_stream(torch.cuda.current_stream(self.device))


def _pinned_clone(source: torch.Tensor, start: int, count: int) -> torch.Tensor:
    target = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
    copy_bytes(target, source[start : start + count])
    return target


class SideStreamCopier(PinnedMemoryCopier):
    """Straight from the slots, on a side stream."""

    looks_ahead = True

    def __init__(self, device: torch.device, stats: Stats) -> None:
        super().__init__(device, stats)
        self._streams = torch_internals.StreamSwitch(gpus.side_stream(device))
        self.stream: int = gpus.side_stream(device).cuda_stream
        self.gpu = _devices.uuid_of(device)
        self._unfenced_bytes = 0
        self._fences: deque[tuple[_native.Event, _native.Event]] = deque()

    def copy_out(self, slots: SlotMemory, message: _native.Message) -> StagedBatch:
        start, entries, skeleton = slot_format.read_index(slots.memory, message)

        def upload() -> list[torch.Tensor]:
            if not slots.pinned:
                slots.buffer.pin()
                slots.pinned = True
            return [
                clone_bytes(slots.bytes, start + offset, count)
                if stays_on_cpu
                else slots.bytes[start + offset : start + offset + count].to(self.device, non_blocking=True)
                for offset, count, stays_on_cpu in entries
            ]

        ranges = self._streams.run(upload)
        return StagedBatch(ranges, skeleton, native_calls.record_new_event((self.stream, THREADS_GPU)))

    def copy_out_of_gpu(self, slots: SlotMemory, message: _native.Message, slot: torch.Tensor) -> StagedBatch:
        """The same where the ranges that are bound for the GPU are already there, in `slot`, which `stream` reads.

        The host's message is then to be released by the thread.
        """
        start, entries, skeleton = slot_format.read_index(slots.memory, message)
        ranges = self._streams.run(
            lambda: [
                clone_bytes(slots.bytes, start + offset, count)
                if stays_on_cpu
                else slot[offset : offset + count].clone()
                for offset, count, stays_on_cpu in entries
            ]
        )
        return StagedBatch(ranges, skeleton, native_calls.record_new_event((self.stream, THREADS_GPU)))

    def deliver(self, staged: StagedBatch) -> Any:
        if staged.uploaded is not None:
            current = self._streams.current()
            raw = current.cuda_stream, self.device.index
            staged.uploaded.block(*raw)
            for byte_range in staged.ranges:
                if byte_range.is_cuda:
                    byte_range.record_stream(current)
                    self._unfenced_bytes += byte_range.numel()
            if self._unfenced_bytes >= _BYTES_PER_FENCE:
                self._throttle(staged.uploaded, native_calls.record_new_event(raw))
        return super().deliver(staged)

    def _throttle(self, uploaded: _native.Event, trained: _native.Event) -> None:
        """Uploads do not wait for the training step, so a loop that never synchronises would fill the GPU."""
        self._unfenced_bytes = 0
        self._fences.append((uploaded, trained))
        if len(self._fences) > _FENCES:
            uploaded, trained = self._fences.popleft()
            uploaded.synchronize(math.inf)
            started = time.perf_counter()
            trained.synchronize(math.inf)
            self._stats.training += time.perf_counter() - started

    def finish(self) -> None:
        native_calls.record_new_event((self.stream, THREADS_GPU)).synchronize(math.inf)


def copier_for(device: torch.device | None, stats: Stats, warns: bool = True) -> CpuCopier:
    if device is None:
        return UndecidedCopier(stats, warns)
    if device.type == "cpu":
        return CpuCopier(device, stats)
    return (SideStreamCopier if gpus.is_supported(device) else PinnedMemoryCopier)(device, stats)
