"""The loader: PyTorch's arguments and samplers, with iterators of our own."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch

from cuev._errors import Closed, InvalidArgument
from cuev.torch._base import torch_internals
from cuev.torch._base.stats import Stats
from cuev.torch._resume import resumption, saved, state

from . import lightning
from .extras import EXTRAS_ATTRIBUTE, ExtraArguments, extras_of, set_extras
from .local_iterator import LocalIterator
from .worker_iterator import WorkerIterator

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch_internals.BaseLoader, Generic[_Sample]):
    """`torch.utils.data.DataLoader`, with the same batches in the same order, already on the GPU.

    Args:
        device: Where the tensors arrive. None is the GPU that this process uses, or the CPU if there is none. Where it
            sees several and uses none yet, batches stay on the CPU until it does.
        keep_on_cpu: What stays on the CPU: keys and attributes at any depth, and positions in the batch itself.
        restart_workers: How many dead workers of a map-style dataset to replace in an epoch, with no batch lost.
        device_transform: Takes each batch once it is on the device, and returns what the loop gets. It runs on a
            thread and a stream of its own, while the previous batch trains.
    """

    device: torch.device | str | int | None
    keep_on_cpu: str | int | Iterable[str | int] | None
    restart_workers: int
    device_transform: Callable[[Any], Any] | None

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
        device_transform: Callable[[Any], Any] | None = None,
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
        set_extras(
            self, ExtraArguments(device, keep_on_cpu, restart_workers, device_transform), type(self) is not DataLoader
        )

    def stats(self) -> Stats:
        """Where the latest epoch's time went, so far."""
        return dataclasses.replace(extras_of(self).stats)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the latest iterator gave, as plain data for `torch.save`."""
        extras = extras_of(self)
        if extras.resumption is not None:
            return saved.as_dict(extras.resumption.loaded)
        if extras.is_untracked and extras.reader.is_strict:
            raise InvalidArgument(f"{type(self).__name__} makes iterators of its own, so cuev cannot know its place")
        return state.current(self, extras.progress, extras.reader, extras.checksums)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from that place, or with an empty dict, begin an epoch.

        It also sets the CPU's random generators back to what they were then, since the coming batches depend on them.
        """
        extras = extras_of(self)
        is_empty = state_dict == {}
        extras.resumption = (
            None if is_empty else resumption.load(self, state_dict, extras.checksums, extras.shares_generators)
        )
        extras.has_loaded_state |= extras.resumption is not None
        extras.progress = None

    def __iter__(self) -> Any:
        extras = extras_of(self)
        lightning.prepare(extras)
        extras.progress = None
        if extras.resumption is not None:
            extras.resumption.set_epochs(self)
        iterator = self._next_iterator(may_reuse=extras.resumption is None)
        for _ in range(extras.resumption.batches_to_drop if extras.resumption else 0):
            next(iterator, None)
        extras.is_untracked, extras.resumption = extras.progress is None, None
        return iterator

    def _next_iterator(self, may_reuse: bool) -> Any:
        last = self._iterator
        if isinstance(last, WorkerIterator):
            if may_reuse and last.is_reusable():
                try:
                    return super().__iter__()
                except Closed:
                    if not last.saw_ctrl_c():  # its workers were still on their way out
                        raise
            last._shutdown_workers()
            self._iterator = last = None
        return super().__iter__()

    def _get_iterator(self) -> WorkerIterator | LocalIterator:
        if self.num_workers == 0:
            return LocalIterator(self, extras_of(self).resumption)
        self.check_worker_number_rationality()
        return WorkerIterator(self, extras_of(self).resumption)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it would rebuild the loader as PyTorch's."""
        if "accelerate" in sys.modules:
            from . import accelerate  # which imports this module

            accelerate.install()
        return False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, EXTRAS_ATTRIBUTE: copy.copy(extras_of(self))}
