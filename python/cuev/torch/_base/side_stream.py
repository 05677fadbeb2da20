"""A stream that makes tensors ahead of the training step, and hands them over to the stream that uses them."""

import functools
import gc
import math
import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from cuev import _native
from cuev._streams import THREADS_GPU

from . import native_calls, torch_internals
from .stats import Stats

# The thread may run this many bytes, or batches if they are larger, ahead of the GPU `_FENCES` times over.
_BYTES_PER_FENCE = 32 << 20
_FENCES = 2


@functools.cache
def keep_forks_from_freeing_batches() -> None:
    """Freeing a tensor that two streams have used calls CUDA, which aborts a forked child. Any loader's worker
    could find such a tensor among the garbage that it inherits."""
    os.register_at_fork(after_in_child=gc.freeze)


class SideStream(torch_internals.StreamSwitch):
    def __init__(self, stream: Any, stats: Stats) -> None:
        super().__init__(stream)
        keep_forks_from_freeing_batches()
        self.handle: int = stream.cuda_stream
        self._stats = stats
        self._unfenced_bytes = 0
        self._fences: deque[tuple[_native.Event, _native.Event]] = deque()

    def record(self) -> _native.Event:
        return native_calls.record_new_event((self.handle, THREADS_GPU))

    def record_current(self) -> _native.Event:
        return native_calls.record_new_event((self.current().cuda_stream, self.gpu))

    def hand_over(self, made: _native.Event, tensors: Iterable[torch.Tensor]) -> None:
        """Makes the current stream wait for `made`, and keeps the memory of those on a GPU until it has used them."""
        current = self.current()
        made.block(current.cuda_stream, self.gpu)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(current)
                self._unfenced_bytes += tensor.nbytes
        if self._unfenced_bytes >= _BYTES_PER_FENCE:
            self._throttle(made, self.record_current())

    def _throttle(self, made: _native.Event, trained: _native.Event) -> None:
        """This stream does not wait for the training step, so a loop that never synchronises would fill the GPU."""
        self._unfenced_bytes = 0
        self._fences.append((made, trained))
        if len(self._fences) > _FENCES:
            made, trained = self._fences.popleft()
            made.synchronize(math.inf)
            started = time.perf_counter()
            trained.synchronize(math.inf)
            self._stats.training += time.perf_counter() - started

    def synchronize(self) -> None:
        self.record().synchronize(math.inf)
