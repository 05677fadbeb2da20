"""Makes a loader's state. `saved` has its fields, and `resumption` goes on from one.

The sampler is ahead of the program, so a state has the sampler as it is now, and the keys that are pending. Workers are
ahead too, so each notes its place with every batch, and a state has the notes of the batches that were taken.
"""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from cuev._errors import InvalidArgument
from cuev.torch._base import torch_internals

from .fetcher import Place
from .fit import described, is_iterable, sampler_of
from .plain import is_plain, is_stateful
from .progress import Progress
from .randomness import Randomness
from .saved import SavedLoader, as_dict


class Reader(NamedTuple):
    """What a framework between the loader and the training step knows."""

    ahead: int = 0  # batches that it has taken, but not trained on
    has_left_epoch: bool = False
    is_strict: bool = True
    epochs: Mapping[str, int] = MappingProxyType({})  # what it is about to set


def _opened(place: Place, is_strict: bool) -> dict[str, Any]:
    snapshot = pickle.loads(place.snapshot) if place.snapshot else {}
    if "error" in snapshot:
        message = f"the dataset's state_dict() cannot be saved: {snapshot.pop('error')}"
        if is_strict:
            raise InvalidArgument(message)
        warnings.warn(message, stacklevel=1)
    return {"snapshot": snapshot, "batches_since": place.batches_since}


def _places_for_next_epoch(loader: Any, progress: Progress, is_strict: bool) -> list[dict[str, Any]] | None:
    """Only datasets that stay alive carry anything from one epoch to the next."""
    if loader.num_workers and not loader.persistent_workers:
        return None
    places = []
    for place in progress.places_at(0):
        last, first = _opened(place, is_strict)["snapshot"], {"stage": "start"}
        if is_iterable(loader) and last.get("stage") != "end":
            return None  # it was left in the middle, and its state would lead back there
        if "dataset" in last:
            first["dataset"] = last["dataset"] if loader.num_workers else copy.deepcopy(loader.dataset.state_dict())
        if loader.num_workers:
            first["random_at_iter"] = last.get("random") or last.get("random_at_iter", {})
        places.append({"snapshot": first, "batches_since": 0})
    return places


def _current(loader: Any, progress: Progress | None, reader: Reader, checksums: dict[str, int]) -> SavedLoader:
    randomness, sampler = Randomness(loader), sampler_of(loader)
    saved = SavedLoader(
        loader=described(loader),
        rank=torch_internals.world_size_and_rank()[1],
        is_strict=reader.is_strict,
        random=randomness.states(),
        seeds={**checksums, **randomness.seeds()},
        epochs={path: reader.epochs.get(path, epoch) for path, epoch in randomness.epochs().items()},
        epoch=None,
        sampler={},
        worker_seeds=None,
        places=None,
    )
    if progress is not None and not reader.has_left_epoch and (reader.ahead or not progress.is_over):
        places = [_opened(place, reader.is_strict) for place in progress.places_at(reader.ahead)]
        return replace(saved, epoch=progress.epoch_at(reader.ahead), places=places, worker_seeds=progress.worker_seeds)
    if is_stateful(sampler) and (progress is None or progress.is_over or progress.sampling.has_ended()):
        saved.sampler = {"sampler": copy.deepcopy(sampler.state_dict())}
    if progress is not None:
        saved.places = _places_for_next_epoch(loader, progress, reader.is_strict)
        saved.worker_seeds = progress.worker_seeds if saved.places and loader.num_workers else None
    return saved


def current(loader: Any, progress: Progress | None, reader: Reader, checksums: dict[str, int]) -> dict[str, Any]:
    """`checksums` are of the generators when the loader was made, and stand for the seeds that cannot be asked for."""
    saved = _current(loader, progress, reader, checksums)
    state = as_dict(saved)
    if reader.is_strict or is_plain(state):
        return state
    warnings.warn(
        "the checkpoint leaves out the loader's place, since torch.load would refuse it; make the indices, and the "
        "states of the dataset and the sampler, from numbers, strings, tensors, lists and dicts",
        stacklevel=1,
    )
    return as_dict(saved.without_place())
