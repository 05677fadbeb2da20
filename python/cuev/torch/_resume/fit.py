"""Decides whether a state fits a loader."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch

from cuev._errors import InvalidArgument
from cuev.torch._base import torch_internals
from cuev.torch._base.length import length_of

from .plain import is_stateful
from .sampling import own_sampler
from .saved import SavedLoader


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def sampler_of(loader: Any) -> Any:
    return own_sampler(torch_internals.index_sampler_of(loader))


def described(loader: Any) -> dict[str, Any]:
    batcher = loader.batch_sampler if type(loader.batch_sampler) is torch.utils.data.BatchSampler else loader
    return {
        "dataset": "iterable" if is_iterable(loader) else "map-style",
        "len(dataset)": None if is_iterable(loader) else length_of(loader.dataset),
        "dataset.state_dict": is_stateful(loader.dataset),
        "sampler": type(sampler_of(loader)).__name__,
        "batch_size": batcher.batch_size,
        "drop_last": bool(batcher.drop_last),
        "num_workers": int(loader.num_workers),
        "world_size": torch_internals.world_size_and_rank()[0],
    }


def fitted(loader: Any, saved: SavedLoader) -> SavedLoader:
    """Between two epochs a state fits any loader, unless that would lose a dataset's or a sampler's own state."""
    now = described(loader)
    changed = [name for name in now if now[name] != saved.loader.get(name)]
    if saved.epoch is None:
        needed = {"sampler"} if saved.sampler else set()
        if saved.has_dataset_states():
            needed |= {"dataset", "dataset.state_dict", "num_workers", "world_size"}
        if not needed.intersection(changed):
            keeps_workers = not {"dataset", "num_workers"}.intersection(changed)
            keeps_workers &= bool(loader.persistent_workers) or not loader.num_workers
            return saved if keeps_workers else replace(saved, places=None, worker_seeds=None)
    if not changed:
        return saved
    differences = ", ".join(f"{name} was {saved.loader.get(name)!r} and is {now[name]!r}" for name in changed)
    if saved.is_strict:
        raise InvalidArgument(
            f"the state does not fit this loader: {differences}; build it as before, or leave the state out to begin "
            "the epoch again"
        )
    warnings.warn(f"the loader begins its epoch again, because {differences}", stacklevel=1)
    return saved.without_place()
