"""Loads a state, which may be that of another rank."""

from __future__ import annotations

import copy
import pickle
from dataclasses import dataclass, replace
from typing import Any

from cuev._errors import InvalidArgument
from cuev.torch._base import torch_internals

from .fetcher import Place
from .fit import fitted, is_iterable, sampler_of
from .randomness import GeneratorStates, Randomness
from .saved import SavedEpoch, SavedLoader, damaged, parsed


@dataclass
class Resumption:
    """A state that the next `iter()` is to go on from."""

    saved: SavedLoader
    loaded: SavedLoader  # before it was made to suit this rank
    batches_to_drop: int = 0
    places: list[Place] | None = None

    def set_epochs(self, loader: Any) -> None:
        """What is to be run again from the epoch's start may count epochs by itself."""
        if (epoch := self.saved.epoch) is not None:
            has_ended = any(place["snapshot"].get("stage") == "end" for place in self.saved.places or [])
            again = {
                path: number
                for path, number in epoch.epochs.items()
                if not (has_ended if path.startswith(".dataset") else epoch.sampler)
            }
            Randomness(loader).set_epochs({**self.saved.epochs, **again})


def _closed(place: dict[str, Any]) -> Place:
    return Place(pickle.dumps(place["snapshot"]) if place["snapshot"] else b"", place["batches_since"])


def _for_this_rank(loader: Any, saved: SavedLoader, checksums: dict[str, int], shares_generators: bool) -> Resumption:
    """Another rank's keys and dataset are not ours, but it has taken as many batches."""
    (ranks, rank), seeds = torch_internals.world_size_and_rank(), {**checksums, **Randomness(loader).seeds()}
    # A framework gives this one state to every rank. If only one restored its dataset, their shards could overlap.
    is_for_all = ranks > 1 and not saved.is_strict and saved.has_dataset_states()
    if saved.rank == rank and not is_for_all:
        return Resumption(saved, saved)
    if saved.is_strict and saved.has_dataset_states():
        raise InvalidArgument(
            f"the state has that of rank {saved.rank}'s dataset, and this is rank {rank}; save and load each rank's own"
        )

    def is_shared(name: str) -> bool:
        is_synchronized = shares_generators and "sampler." in name
        return is_synchronized or (name in seeds and seeds[name] == saved.seeds.get(name))

    def shared(states: GeneratorStates | None) -> GeneratorStates:
        return {name: state for name, state in (states or {}).items() if is_shared(name)}

    ours = replace(saved, rank=rank, random=shared(saved.random), places=None)
    if not is_shared(".generator" if loader.generator is not None else "torch"):
        ours.worker_seeds = None
    if saved.epoch is None:
        return Resumption(ours, saved)
    skipped = 0 if is_iterable(loader) else saved.epoch.batches_taken
    ours.sampler = saved.epoch.sampler_at_start
    ours.epoch = SavedEpoch(
        batches_taken=skipped,
        keys_drawn=skipped,
        pending=[],
        latest_worker=(skipped - 1) % max(loader.num_workers, 1),
        sampler=None,
        sampler_at_start=saved.epoch.sampler_at_start,
        sampler_has_ended=False,
        epochs=saved.epoch.epochs,
        random_at_iter=shared(saved.epoch.random_at_iter),
        random_at_first_key=shared(saved.epoch.random_at_first_key),
        first_key=None,
        last_key=None,
    )
    return Resumption(ours, saved, saved.epoch.batches_taken - skipped)


def load(loader: Any, state: Any, checksums: dict[str, int], shares_generators: bool) -> Resumption:
    """Restores what need not wait for `iter()`. With `shares_generators`, the samplers of all ranks draw alike."""
    resumption = _for_this_rank(loader, fitted(loader, parsed(state)), checksums, shares_generators)
    saved, randomness = resumption.saved, Randomness(loader)
    try:
        with randomness.rewound_to(saved.random):  # so that a damaged one changes nothing
            resumption.places = [_closed(place) for place in saved.places or []] or None
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(error) from error
    randomness.restore(saved.random)
    randomness.set_epochs(saved.epochs)
    if saved.sampler:
        sampler_of(loader).load_state_dict(copy.deepcopy(saved.sampler["sampler"]))
    if saved.epoch is None and saved.places and not loader.num_workers:  # before the program's own `set_epoch`
        if "dataset" in (snapshot := saved.places[0]["snapshot"]):
            loader.dataset.load_state_dict(copy.deepcopy(snapshot["dataset"]))
        resumption.places = None
    return resumption
