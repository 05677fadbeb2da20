"""Copies a batch out of its slot into tensors of its own, on the CPU or on a GPU."""

from __future__ import annotations

import functools
import gc
import math
import os
import pickle
import time
from collections import deque
from typing import Any, NamedTuple, Protocol

import torch

from .. import _native, _streams
from .._errors import InvalidArgument
from . import _packing, _private, _wire
from ._copies import clone_bytes
from ._stats import Stats
from ._worker import Slots

# The thread may run this many bytes, or batches if they are larger, ahead of the GPU `_MARKS` times over.
_BYTES_PER_MARK = 32 << 20
_MARKS = 2


class Source(Protocol):
    """Whoever holds the message."""

    slots: Slots

    def release(self, stream: int | None = None) -> None: ...


class Staged(NamedTuple):
    spans: list[torch.Tensor]
    recipe: _packing.Recipe
    uploaded: _native.Event | None = None


def checked_device(device: Any) -> torch.device | None:
    """Starts nothing."""
    if device is None:
        return None
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InvalidArgument(f'device must be None, "cpu", "cuda", "cuda:N" or a GPU\'s number, not {device!r}')
    return parsed


def resolve(device: Any) -> torch.device:
    parsed = checked_device(device)
    if parsed is None:
        on_gpu = torch.utils.data.get_worker_info() is None and torch.cuda.is_available()
        parsed = torch.device("cuda" if on_gpu else "cpu")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if (parsed.index or 0) >= torch.cuda.device_count():
        raise InvalidArgument(f'PyTorch sees {torch.cuda.device_count()} GPUs, so not {parsed}; try device="cpu"')
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def _contents(slots: Slots, message: _native.Message) -> tuple[int, list[_wire.SpanPlace], _packing.Recipe]:
    start = message.offset()
    places, recipe = pickle.loads(slots.memory[start + int(message.metadata()[1:]) : start + message.size()])
    return start, places, recipe


class ToCpu:
    looks_ahead = False

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device = device
        self._stats = stats

    def stage(self, source: Source, message: _native.Message) -> Staged:
        """Releases the message, unless it raises."""
        start, places, recipe = _contents(source.slots, message)
        spans = [
            clone_bytes(source.slots.bytes[start + offset : start + offset + count]) for offset, count, _ in places
        ]
        source.release()
        return Staged(spans, recipe)

    def deliver(self, staged: Staged) -> Any:
        return _packing.put_together(staged.spans, staged.recipe, self.device)

    def finish(self) -> None:
        """Waits until nothing reads a slot any more."""


@functools.cache
def _side_stream(device: torch.device) -> Any:
    # One for good, because PyTorch's allocator keeps a separate cache for every stream.
    return torch.cuda.Stream(device)


@functools.cache
def _keep_forks_from_freeing_batches() -> None:
    """Freeing a tensor that two streams have used calls CUDA, which aborts a forked child. Any loader's worker
    could find such a tensor among the garbage that it inherits."""
    os.register_at_fork(after_in_child=gc.freeze)


class ToGpu(ToCpu):
    looks_ahead = True

    def __init__(self, device: torch.device, stats: Stats) -> None:
        super().__init__(device, stats)
        _keep_forks_from_freeing_batches()
        self._streams = _private.StreamSwitch(_side_stream(device))
        self.stream: int = _side_stream(device).cuda_stream
        self._unmarked_bytes = 0
        self._marks: deque[tuple[_native.Event, _native.Event]] = deque()

    def _mark(self, stream: _streams.RawStream) -> _native.Event:
        event = _native.make_event(False, False, False, False, None)
        event.record(*stream)
        return event

    def stage(self, source: Source, message: _native.Message) -> Staged:
        slots = source.slots
        start, places, recipe = _contents(slots, message)
        spans = []
        with self._streams:
            if not slots.pinned:
                slots.buffer.pin()
                slots.pinned = True
            for offset, count, stays_on_cpu in places:
                span = slots.bytes[start + offset : start + offset + count]
                spans.append(clone_bytes(span) if stays_on_cpu else span.to(self.device, non_blocking=True))
        uploaded = self._mark((self.stream, -1))
        source.release(self.stream)
        return Staged(spans, recipe, uploaded)

    def stage_from_gpu(self, source: Source, message: _native.Message, slot: torch.Tensor) -> Staged:
        """The same where the spans that are bound for the GPU are already there, in `slot`, which `stream` reads."""
        start, places, recipe = _contents(source.slots, message)
        with self._streams:
            spans = [
                clone_bytes(source.slots.bytes[start + offset : start + offset + count])
                if stays_on_cpu
                else slot[offset : offset + count].clone()
                for offset, count, stays_on_cpu in places
            ]
        source.release()
        return Staged(spans, recipe, self._mark((self.stream, -1)))

    def deliver(self, staged: Staged) -> Any:
        if staged.uploaded is not None:
            current = self._streams.current()
            raw = current.cuda_stream, self.device.index
            staged.uploaded.block(*raw)
            for span in staged.spans:
                if span.is_cuda:
                    span.record_stream(current)
                    self._unmarked_bytes += span.numel()
            if self._unmarked_bytes >= _BYTES_PER_MARK:
                self._hold_back(staged.uploaded, self._mark(raw))
        return super().deliver(staged)

    def _hold_back(self, uploaded: _native.Event, trained: _native.Event) -> None:
        """Uploads do not wait for the training step, so a loop that never synchronises would fill the GPU."""
        self._unmarked_bytes = 0
        self._marks.append((uploaded, trained))
        if len(self._marks) > _MARKS:
            uploaded, trained = self._marks.popleft()
            uploaded.synchronize(math.inf)
            started = time.perf_counter()
            trained.synchronize(math.inf)
            self._stats.training += time.perf_counter() - started

    def finish(self) -> None:
        self._mark((self.stream, -1)).synchronize(math.inf)


def to(device: torch.device, stats: Stats) -> ToCpu:
    return ToGpu(device, stats) if device.type == "cuda" else ToCpu(device, stats)
