"""One epoch of a loader, with workers or without."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

import torch

from .._errors import Closed, DaemonLost, Error, PeerLost
from . import _delivery, _keep_on_cpu, _packing, _private
from ._crew import Crew, Settings
from ._stats import Stats


class WorkerIterator(_private.BaseIterator):
    _pid = 0  # until it has a crew

    def __init__(self, loader: Any) -> None:
        self._entered = time.perf_counter()
        super().__init__(loader)
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0 for MultiProcessingDataLoaderIter")
        self._prefetch = loader.prefetch_factor * loader.num_workers
        self._persistent = loader.persistent_workers
        self._failure: tuple[type[Error], str] | None = None  # so that it never looks finished
        settings = Settings(
            context=loader.multiprocessing_context or torch.multiprocessing,
            prefetch_factor=loader.prefetch_factor,
            in_order=loader.in_order,
            timeout=loader.timeout,
            worker_arguments=self._worker_arguments(loader),
        )
        self._crew = Crew(settings, loader._spare_slots, _keep_on_cpu.checked(loader.keep_on_cpu))
        self._pid = os.getpid()
        self._begin(loader, first=True)

    def _restart(self, loader: Any) -> None:
        self._entered = time.perf_counter()
        self._begin(loader, first=False)

    def _begin(self, loader: Any, first: bool) -> None:
        crew = self._crew
        self._stats: Stats = loader._stats
        try:
            if first:
                crew.hire(loader.num_workers)
            crew.begin_epoch(self._stats, loader.restart_workers)
            resume = self._restart_sampler(loader)
            if not first:
                crew.resume(resume, _keep_on_cpu.checked(loader.keep_on_cpu))
            for _ in range(self._prefetch):
                self._assign()
            # Last, so that the workers load while CUDA starts.
            device = _delivery.resolve(loader.device)
            if not first:
                crew.delivery.finish()
            crew.delivery = _delivery.to(device, self._stats)
        except BaseException:
            crew.dismiss(hurry=True)
            raise
        self._left = time.perf_counter()
        self._stats.waiting = self._left - self._entered

    def can_go_again(self) -> bool:
        return self._pid == os.getpid() and self._crew.is_whole()

    def _assign(self) -> None:
        try:
            key = self._next_key()
        except StopIteration:
            return
        self._crew.assign(key)

    def _fetch(self) -> Any:
        stats, entered = self._stats, time.perf_counter()
        stats.training += entered - self._left
        counted = stats.waiting + stats.training
        try:
            batch = self._next_batch()
        except KeyboardInterrupt:
            # It may have struck between any two steps.
            self._failure = Closed, "this iterator was interrupted, and its workers have ended; call iter() again"
            self._crew.dismiss(hurry=True)
            raise
        finally:
            self._left = time.perf_counter()
            stats.uploading += self._left - entered - (stats.waiting + stats.training - counted)
        if isinstance(batch, _private.ExceptionWrapper):
            _private.reraise(batch)
        stats.batches += 1
        return batch

    def _next_batch(self) -> Any:
        crew = self._crew
        if self._failure is not None:
            raise self._failure[0](self._failure[1])
        while crew.has_tasks():
            try:
                staged = crew.take()
            except (PeerLost, DaemonLost) as error:
                self._failure = type(error), str(error)
                crew.dismiss(hurry=True)
                raise
            self._assign()
            if staged is not None:
                batch = crew.delivery.deliver(staged)
                crew.look_ahead()
                return self._pinned_if_asked(batch) if crew.delivery.device.type == "cpu" else batch
        if not self._persistent:
            crew.dismiss()
        raise StopIteration

    def close(self) -> None:
        # At exit, `multiprocessing` has already ended the workers.
        if self._pid == os.getpid() and not sys.is_finalizing():
            self._crew.dismiss()

    def __del__(self) -> None:
        self.close()


class LocalIterator:
    """With no workers, PyTorch's own iterator fetches, and this only moves the tensors."""

    def __init__(self, loader: Any) -> None:
        entered = time.perf_counter()
        self._batches = _private.single_process_iterator(loader)
        self._device = _delivery.resolve(loader.device)
        self._kept = _keep_on_cpu.checked(loader.keep_on_cpu)
        self._pinned = bool(loader.pin_memory)
        self._stats: Stats = loader._stats
        self._left = time.perf_counter()
        self._stats.waiting = self._left - entered

    def __iter__(self) -> LocalIterator:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        entered = time.perf_counter()
        self._stats.training += entered - self._left
        try:
            batch = next(self._batches)
        finally:
            self._left = fetched = time.perf_counter()
            self._stats.waiting += fetched - entered
        if self._device.type == "cuda":
            batch = self._uploaded(batch)
            self._left = time.perf_counter()
            self._stats.uploading += self._left - fetched
        self._stats.batches += 1
        return batch

    def _uploaded(self, batch: Any) -> Any:
        kept = _keep_on_cpu.find(batch, self._kept, warn=self._stats.batches == 0)
        parts = _packing.take_apart(batch, kept, may_borrow=True)
        spans = [span.data.to(self._device, non_blocking=self._pinned) for span in parts.spans]
        return _packing.put_together(spans, parts.recipe, self._device, parts.borrowed)
