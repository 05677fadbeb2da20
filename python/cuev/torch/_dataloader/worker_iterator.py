"""One epoch of a loader with workers, or each epoch if they are persistent."""

from __future__ import annotations

import operator
import os
import pickle
import sys
import time
from functools import partial
from typing import Any

import torch

from cuev._arguments import wrong_type
from cuev._errors import Closed, DaemonLost, PeerLost
from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.interrupts import deferred_raise, is_interruption
from cuev.torch._base.stats import Stats
from cuev.torch._batch.copiers import StagedBatch, copier_for
from cuev.torch._resume.fetcher import Place
from cuev.torch._resume.progress import Progress
from cuev.torch._resume.resumption import Resumption
from cuev.torch._workers.pool import PoolSettings, WorkerPool

from .extras import ExtraArguments, current_arguments, extras_of
from .iterator import LoaderIterator
from .transform import TransformCall, TransformRunner


def _integer(name: str, value: Any) -> int:
    """Whatever `range` takes, as in PyTorch."""
    if not hasattr(value, "__index__"):
        raise wrong_type(name, "an integer", value)
    return operator.index(value)


class WorkerIterator(LoaderIterator, torch_internals.BaseWorkerIterator):
    _pid = 0  # until it has a pool
    _was_cancelled = False  # the latest `next()` ended in Ctrl-C

    def __init__(self, loader: Any, resumption: Resumption | None) -> None:
        self._entered = time.perf_counter()
        extras = current_arguments(loader)
        super().__init__(loader, resumption.saved if resumption else None)
        self._num_workers = _integer("num_workers", loader.num_workers)
        self._prefetch_factor = _integer("prefetch_factor", loader.prefetch_factor)
        for name, value in ("num_workers", self._num_workers), ("prefetch_factor", self._prefetch_factor):
            if value <= 0:
                raise AssertionError(f"{name} must be greater than 0 for MultiProcessingDataLoaderIter")
        timeout = loader.timeout if type(loader.timeout) is int else float(loader.timeout)
        settings = PoolSettings(
            context=loader.multiprocessing_context or torch.multiprocessing,
            workers=self._num_workers,
            prefetch_factor=self._prefetch_factor,
            persistent=bool(loader.persistent_workers),
            in_order=bool(getattr(loader, "in_order", True)),
            timeout=timeout if timeout > 0 else 0,
        )
        self._pool = WorkerPool(settings, extras_of(loader).spare_slots, extras.keep_on_cpu)
        self._pid = os.getpid()
        self._begin(loader, extras, resumption, first=True)

    def _restart(self, loader: Any) -> None:
        self._entered = time.perf_counter()
        self._begin(loader, current_arguments(loader), None, first=False)

    def _begin(self, loader: Any, extras: ExtraArguments, resumption: Resumption | None, first: bool) -> None:
        pool, failure = self._pool, (Closed, "this DataLoader's epoch did not start; call iter() again")
        try:
            pool.failure = failure
            self._ready = None
            self._stats = extras_of(loader).stats = Stats()
            self._set_transform(extras.device_transform)
            self._begin_loading(loader, extras, resumption, first)
            # Last, so that the workers load while CUDA starts.
            device = gpus.resolve(extras.device)
            if not first:
                pool.copier.finish()
            pool.copier = copier_for(
                device, self._stats, warns=not extras_of(loader).is_served, pins_kept=self._pin_memory
            )
            self._left = time.perf_counter()
            self._stats.waiting = self._left - self._entered
            pool.failure = None
        except BaseException:
            pool.failure = failure  # again, for an interrupt at either end of the block
            pool.shut_down(hurry=True)
            raise

    def _begin_loading(self, loader: Any, extras: ExtraArguments, resumption: Resumption | None, first: bool) -> None:
        pool, seeds = self._pool, self._seeds()
        saved, places = (resumption.saved, resumption.places) if resumption else (None, None)
        epoch = saved.epoch if saved else None
        # They stand for persistent workers that had finished an epoch, and so need this one's shared seed.
        starts_late = saved is not None and epoch is None and saved.worker_seeds is not None
        if first and not starts_late:
            pool.start(self._worker_arguments(loader), places)
        pool.begin_epoch(self._stats, extras.restart_workers)
        sampling = self._new_sampling(loader, saved)
        if epoch is None:
            resume = self._restart_sampler(loader)
            if starts_late:
                seeds = self._seeds()
                pool.start(self._worker_arguments(loader), places)
            elif not first:
                seeds, places = self._seeds(), pool.continue_workers(resume, extras.keep_on_cpu)
        keys = self._keys_of(sampling, saved)
        places = list(places or [Place()] * self._num_workers)
        progress = Progress(sampling, epoch, places, seeds, extras_of(loader).most_ahead, pickle.loads)
        sampling.before_first_key()
        pool.prefetch(keys, progress, epoch)
        extras_of(loader).progress = progress

    def is_reusable(self) -> bool:
        return self._pid == os.getpid() and not self._was_cancelled and self._pool.is_healthy()

    def saw_ctrl_c(self) -> bool:
        """Whether a worker turned out to have been ended by it."""
        return self._pool.saw_ctrl_c

    def _prepare(self) -> None:
        pool, stats, entered = self._pool, self._stats, time.perf_counter()
        stats.training += entered - self._left
        counted = stats.waiting + stats.training
        try:
            self._was_cancelled = False
            if pool.failure is not None:
                pool.shut_down(hurry=True)
                raise pool.failure[0](pool.failure[1])
            if self._ready is None:
                self._ready = (self._next_batch(),)
            else:
                pool.copier.deliver_again(self._ready[0])
            pool.advance()
        except KeyboardInterrupt:
            self._was_cancelled = True
            raise
        finally:
            self._left = time.perf_counter()
            stats.uploading += self._left - entered - (stats.waiting + stats.training - counted)
        if isinstance(self._ready[0], torch_internals.ExceptionWrapper):
            try:
                torch_internals.reraise(self._ready[0])
            except Exception as error:
                if not is_interruption(error):
                    self._step.is_taken = True
                    self._ready = None
                raise

    def _next_batch(self) -> Any:
        pool = self._pool
        if not pool.is_shut_down:
            pool.copier = pool.copier.resolved()
        try:
            current = None if pool.is_shut_down else pool.current_batch()
        except (Closed, PeerLost, DaemonLost) as error:
            if not is_interruption(error):
                pool.failure = type(error), str(error)
                pool.shut_down(hurry=True)
            raise
        if current is None:
            self._set_transform(None)
            if not self._persistent_workers:
                pool.shut_down()
            raise StopIteration
        staged, self._step = current
        batch = self._build(self._delivered, staged, pool.advance)
        self._look_ahead()
        return batch

    def _look_ahead(self) -> None:
        pool, runner = self._pool, self._runner
        if runner is not None and runner.may_run_ahead and pool.copier.is_decided:
            if (upcoming := pool.look_ahead()) is not None:
                self._start_transform(runner, upcoming)
        elif pool.copier.looks_ahead:
            pool.look_ahead()

    def _start_transform(self, runner: TransformRunner, staged: StagedBatch) -> TransformCall:
        return runner.start(staged, partial(self._pool.copier.deliver, staged), self._pool.copier.device)

    def _delivered(self, staged: StagedBatch) -> Any:
        runner, copier = self._runner, self._pool.copier
        if runner is None:
            batch = copier.deliver(staged)
        else:
            call = self._start_transform(runner, staged)
            self._look_ahead()  # before the wait, so that the thread goes straight on
            batch = runner.result(call)
        device = copier.device
        return self._pinned_for(device, batch) if self._pin_memory and device.type == "cpu" else batch

    # These three names are private in PyTorch, but it has no public way to reach or end a loader's workers.
    @property
    def _workers(self) -> list[Any]:
        return self._pool.processes

    @property
    def _shutdown(self) -> bool:
        return self._pool.is_shut_down

    def _shutdown_workers(self) -> None:
        # At exit, `multiprocessing` has already ended the workers.
        if self._pid == os.getpid() and not sys.is_finalizing():
            self._ready = None
            self._stop(hurry=self._was_cancelled)

    def _stop(self, hurry: bool) -> None:
        self._pool.shut_down(hurry)
        if self._runner is not None:
            self._runner.stop(hurry)

    def _release_workers(self, hurry: bool) -> None:
        if self._pid == os.getpid() and not sys.is_finalizing():
            self._stop(hurry)
            # Their own finalizers would swallow an interrupt, if they ran after ours.
            self._pool.drop_references()
            self._sampler_iter: Any = iter(())

    def __del__(self) -> None:
        try:
            self._release_workers(hurry=self._was_cancelled)
        except BaseException as error:
            # A broken stream wait finds its own way out of a finalizer.
            if not is_interruption(error) or getattr(error, "_is_for_earlier_wait", False):
                raise
            self._release_workers(hurry=True)
            self.__dict__ = {}
            (_,) = deferred_raise(error)
