"""The loader: PyTorch's arguments and samplers, with iterators of our own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from .._arguments import whole_number
from .._errors import InvalidArgument
from . import _delivery, _keep_on_cpu, _private
from ._iterators import LocalIterator, WorkerIterator
from ._stats import Stats
from ._worker import Slots

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(_private.BaseLoader, Generic[_Sample]):
    """`torch.utils.data.DataLoader`, with the same batches in the same order, already on the GPU.

    Args:
        device: Where the tensors arrive. None is the GPU that is current at `iter()`, or the CPU if there is none.
        keep_on_cpu: What stays on the CPU: keys and attributes at any depth, and positions in the batch itself.
        restart_workers: How many dead workers of a map-style dataset to replace in an epoch, with no batch lost.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        keep_on_cpu: str | int | Iterable[str | int] | None = None,
        restart_workers: int = 0,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # PyTorch takes it only from 2.6 on, and does no more than keep it
        self._take_extras(device, keep_on_cpu, restart_workers)

    def _take_extras(self, device: Any, keep_on_cpu: Any, restart_workers: int) -> None:
        self.device = device
        self.keep_on_cpu = keep_on_cpu
        self.restart_workers = restart_workers
        self._spare_slots: dict[int, Slots] = {}
        self._stats = Stats()
        self._check_extras()

    def _check_extras(self) -> None:
        _delivery.checked_device(self.device)
        _keep_on_cpu.checked(self.keep_on_cpu)
        restarts = whole_number("restart_workers", self.restart_workers)
        if restarts and isinstance(self.dataset, torch.utils.data.IterableDataset):
            raise InvalidArgument("restart_workers needs a map-style dataset: an iterable one's place cannot be known")

    def stats(self) -> Stats:
        """Where the latest epoch's time went, so far."""
        return dataclasses.replace(self._stats)

    def __iter__(self) -> Any:
        self._check_extras()
        self._stats = Stats()
        if (last := self._persistent_iterator) is not None and not last.can_go_again():
            last.close()
            self._forget_persistent_iterator()
        return super().__iter__()

    def _make_iterator(self) -> WorkerIterator | LocalIterator:
        return WorkerIterator(self) if self.num_workers > 0 else LocalIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._state_without_iterator(), "_spare_slots": {}, "_stats": Stats()}
