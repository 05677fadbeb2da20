"""One epoch of a loader with no workers."""

from __future__ import annotations

import copy
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from cuev._errors import Closed
from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import NO_KEY
from cuev.torch._base.stats import Stats
from cuev.torch._batch.keep_on_cpu import find_kept
from cuev.torch._batch.packing import pack, unpack
from cuev.torch._resume.fetcher import Fetcher, Place
from cuev.torch._resume.fit import is_iterable
from cuev.torch._resume.progress import Progress, Step
from cuev.torch._resume.resumption import Resumption
from cuev.torch._resume.sampling import Sampling
from cuev.torch._resume.saved import SavedLoader

from .extras import current_arguments, extras_of
from .iterator import LoaderIterator


@dataclass(slots=True)
class _Fetch:
    drawn: list[Any] = field(default_factory=list)
    step: Step | None = None
    has_begun: bool = False
    result: tuple[Any] | None = None


class LocalIterator(LoaderIterator, torch_internals.BaseLocalIterator):
    """With no workers, PyTorch's own fetcher loads, and this only moves the tensors."""

    def __init__(self, loader: Any, resumption: Resumption | None) -> None:
        entered = time.perf_counter()
        extras = current_arguments(loader)
        saved, places = (resumption.saved, resumption.places) if resumption else (None, None)
        sampling = self._new_sampling(loader, saved)
        super().__init__(loader, saved)
        self._check_and_shard()
        self._is_iterable = is_iterable(loader)
        self._fetcher = Fetcher(
            self._dataset,
            self._fetcher_factory(),
            places[0] if places and (places[0].snapshot or places[0].batches_since) else None,
            has_loaded_state=extras_of(loader).has_loaded_state,
            in_worker=False,
        )
        self._begin(loader, sampling, saved, places[0] if places else Place())
        self._device, self._warns = gpus.resolve(extras.device), not extras_of(loader).is_served
        self._kept = extras.keep_on_cpu
        self._pinned = bool(loader.pin_memory)
        self._stats = extras_of(loader).stats = Stats()
        self._set_transform(extras.device_transform)
        self._left = time.perf_counter()
        self._stats.waiting = self._left - entered

    def _restart(self, loader: Any) -> None:
        sampling = self._new_sampling(loader, None)
        self._restart_sampler(loader)
        self._begin(loader, sampling, None, Place())

    def _begin(self, loader: Any, sampling: Sampling, saved: SavedLoader | None, place: Place) -> None:
        epoch = saved.epoch if saved else None
        self._keys, self._fetch, self._ready = self._keys_of(sampling, saved), _Fetch(), None
        place = place if place.snapshot else place.after(self._fetcher.note())
        self._progress = Progress(
            sampling, epoch, [place], self._seeds(), extras_of(loader).most_ahead, lambda key: key
        )
        pending = epoch.pending if epoch else []
        self._pending = [
            Step(order, 0, each["key"], each["random"]) for order, each in enumerate(pending, -len(pending))
        ]
        for step in self._pending:
            self._progress.add(step)
        extras_of(loader).progress = self._progress

    def _advance(self) -> None:
        self._fetch = _Fetch()

    def _prepare(self) -> None:
        if self._ready is None:
            entered = time.perf_counter()
            self._stats.training += entered - self._left
            try:
                batch = self._fetched(self._fetch)
                device = self._device = self._device or gpus.in_use_or_warn(self._warns)
                if self._pin_memory:
                    batch = self._build(partial(self._pinned_for, device), batch, self._advance)
            finally:
                self._left = fetched = time.perf_counter()
                self._stats.waiting += fetched - entered
            if self._runner is not None or (device is not None and device.type == "cuda"):
                batch = self._build(partial(self._on_device, device or gpus.CPU), batch, self._advance)
                self._left = time.perf_counter()
                self._stats.uploading += self._left - fetched
            self._ready = (batch,)
        self._advance()

    def _fetched(self, fetch: _Fetch) -> Any:
        if fetch.result is None:
            if fetch.has_begun and self._is_iterable:
                raise Closed(
                    "the DataLoader's dataset was interrupted, and cannot finish this epoch; call iter() again"
                )
            try:
                if fetch.step is None:
                    fetch.step = self._next_step(fetch.drawn)
                self._step = fetch.step
                self._progress.add(fetch.step)
                fetch.has_begun = True
                fetch.result = (self._load(fetch.step),)
            except Exception as error:
                # A handler that the dataset sets for the time of a sample is its own way to fail.
                if not is_interruption(error, by_passing_handlers=not fetch.has_begun):
                    self._end_step(fetch, error)
                raise
        self._step.note = self._fetcher.note()
        self._progress.offer(self._step)
        return fetch.result[0]

    def _next_step(self, drawn: list[Any]) -> Step:
        if self._pending and not self._pending[-1].is_taken:
            return next(step for step in self._pending if not step.is_taken)
        self._progress.sampling.before_first_key()
        if (key := self._progress.draw(self._keys, drawn)) is NO_KEY:
            self._keys.check_none_is_lost()
            raise StopIteration
        if not self._progress.most_ahead:
            return self._progress.step_for(0, key)
        # It may be put back. A sampler may reuse its list, and the training step may draw random numbers meanwhile.
        step = self._progress.step_for(0, copy.copy(key) if type(key) is list else key)
        step.random = self._fetcher.randomness.states()
        return step

    def _load(self, step: Step) -> Any:
        if step.number > 0 or step.random is None:
            return self._fetcher.fetch(step.key)
        with self._fetcher.randomness.rewound_to(step.random):
            return self._fetcher.fetch(step.key)

    def _end_step(self, fetch: _Fetch, error: Exception) -> None:
        """For an error that takes the place of a batch, or ends the epoch."""
        step = fetch.step
        is_end = isinstance(error, StopIteration) and (step is None or self._is_iterable)
        if step is not None:
            step.note = self._fetcher.note()
            if is_end:
                self._progress.end_worker(step)
            else:
                self._progress.offer(step)
                step.is_taken = True
        self._progress.is_over |= is_end
        self._advance()

    def _on_device(self, device: torch.device, batch: Any) -> Any:
        if device.type == "cuda":
            packed = pack(batch, find_kept(batch, self._kept, warn=self._stats.batches == 0), may_borrow=True)
            ranges = [byte_range.data.to(device, non_blocking=self._pinned) for byte_range in packed.ranges]
            batch = unpack(ranges, packed.skeleton, device, packed.borrowed)
        return batch if self._runner is None else self._runner.run_behind_step(self._step, batch, device)
