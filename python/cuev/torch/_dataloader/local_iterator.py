"""One epoch of a loader with no workers."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from cuev._errors import Closed
from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import NO_KEY, SamplerKeys
from cuev.torch._base.stats import Stats
from cuev.torch._batch.keep_on_cpu import find_kept
from cuev.torch._batch.packing import pack, unpack

from .extras import current_arguments, extras_of
from .iterator import LoaderIterator


@dataclass(slots=True)
class _Fetch:
    drawn: list[Any] = field(default_factory=list)
    has_begun: bool = False
    result: tuple[Any] | None = None


class LocalIterator(LoaderIterator, torch_internals.BaseLocalIterator):
    """With no workers, PyTorch's own fetcher loads, and this only moves the tensors."""

    def __init__(self, loader: Any) -> None:
        entered = time.perf_counter()
        extras = current_arguments(loader)
        super().__init__(loader)
        self._device, self._warns = gpus.resolve(extras.device), not extras_of(loader).is_served
        self._kept = extras.keep_on_cpu
        self._pinned = bool(loader.pin_memory)
        self._keys, self._fetch = SamplerKeys(self._sampler_iter), _Fetch()
        self._stats = extras_of(loader).stats = Stats()
        self._left = time.perf_counter()
        self._stats.waiting = self._left - entered

    def _restart(self, loader: Any) -> None:
        self._restart_sampler(loader)
        self._keys, self._fetch, self._ready = SamplerKeys(self._sampler_iter), _Fetch(), None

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
            if device is not None and device.type == "cuda":
                batch = self._build(partial(self._uploaded, device), batch, self._advance)
                self._left = time.perf_counter()
                self._stats.uploading += self._left - fetched
            self._ready = (batch,)
        self._advance()

    def _fetched(self, fetch: _Fetch) -> Any:
        if fetch.result is None:
            if fetch.has_begun and isinstance(self._dataset, torch.utils.data.IterableDataset):
                raise Closed(
                    "the DataLoader's dataset was interrupted, and cannot finish this epoch; call iter() again"
                )
            try:
                if (key := self._keys.draw(fetch.drawn)) is NO_KEY:
                    self._keys.check_none_is_lost()
                    raise StopIteration
                fetch.has_begun = True
                fetch.result = (self._load(key),)
            except Exception as error:
                # A handler that the dataset sets for the time of a sample is its own way to fail.
                if not is_interruption(error, by_passing_handlers=not fetch.has_begun):
                    self._advance()
                raise
        return fetch.result[0]

    def _uploaded(self, device: torch.device, batch: Any) -> Any:
        kept = find_kept(batch, self._kept, warn=self._stats.batches == 0)
        packed = pack(batch, kept, may_borrow=True)
        ranges = [byte_range.data.to(device, non_blocking=self._pinned) for byte_range in packed.ranges]
        return unpack(ranges, packed.skeleton, device, packed.borrowed)
