"""What both of a loader's iterators do. A `next()` that is interrupted has taken nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import SamplerKeys
from cuev.torch._base.stats import Stats
from cuev.torch._resume.progress import Step
from cuev.torch._resume.sampling import Sampling
from cuev.torch._resume.saved import SavedLoader

from .extras import extras_of
from .transform import TransformRunner


class LoaderIterator(torch_internals.BaseIterator):
    _stats: Stats
    _ready: tuple[Any] | None = None  # the batch, from when it is whole until it is returned
    _step: Step  # that batch's
    _runner: TransformRunner | None = None

    def __init__(self, loader: Any, saved: SavedLoader | None) -> None:
        seeds = saved.worker_seeds if saved else None
        super().__init__(loader, is_resumed=bool(saved and (saved.epoch or seeds)), seeds=seeds)

    def __next__(self) -> Any:
        try:
            self._call_instrumented(self._prepare)
        except Warning:  # made an error by a filter; PyTorch drops the batch
            if self._ready is not None:
                self._step.is_taken = True
            self._ready = None
            raise
        # No call from here on, so Python runs no handler; and nothing to free, so there is hardly time for a signal.
        (batch,) = self._ready or (None,)
        self._num_yielded += 1
        self._stats.batches += 1
        self._step.is_taken = True
        self._ready = None
        return batch

    def _prepare(self) -> None:
        """Sets `_ready`, or raises."""
        raise NotImplementedError

    def _set_transform(self, transform: Callable[[Any], Any] | None) -> None:
        """At the start and the end of each epoch."""
        if self._runner is not None:
            self._runner.stop()
        self._runner = None if transform is None else TransformRunner(transform, self._stats)

    def _new_sampling(self, loader: Any, saved: SavedLoader | None) -> Sampling:
        index_sampler = torch_internals.index_sampler_of(loader)
        return Sampling(loader, index_sampler, saved.epoch if saved else None, extras_of(loader).has_loaded_state)

    def _keys_of(self, sampling: Sampling, saved: SavedLoader | None) -> SamplerKeys:
        if saved is None or saved.epoch is None:
            return SamplerKeys(sampling.keys(self._sampler_iter))
        return SamplerKeys(sampling.resumed_keys(saved.epoch, saved.is_strict))

    def _pinned_for(self, device: torch.device | None, batch: Any) -> Any:
        return self._pinned_by_pytorch(batch) if gpus.prepare_to_pin(device) else batch

    def _build(self, make: Callable[[Any], Any], source: Any, skip: Callable[[], None]) -> Any:
        """Only a failure that is the batch's own costs the batch, and such a one happens twice."""
        try:
            return make(source)
        except Exception as error:
            if not is_interruption(error):
                try:
                    make(source)
                except Exception as again:
                    if is_interruption(again):
                        raise
                    skip()
                    if self._runner is not None:
                        self._runner.drop_current()
                    self._step.is_taken = True
            raise
