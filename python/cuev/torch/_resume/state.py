"""Makes a loader's state, and checks and applies one. `saved` has its fields.

The sampler is ahead of the program, so a state has the sampler as it is now, and the keys that are pending. Workers are
ahead too, so each notes its place with every batch, and a state has the notes of the batches that were taken.
"""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from cuev._arguments import wrong_type
from cuev._errors import InvalidArgument
from cuev.torch._base import torch_internals

from .fetcher import Place
from .plain import from_plain, is_plain, is_stateful, to_plain
from .progress import Progress
from .randomness import GeneratorStates, Randomness
from .sampling import own_sampler
from .saved import FORMAT, VERSION, SavedEpoch, SavedLoader


class Reader(NamedTuple):
    """What a framework between the loader and the training step knows."""

    ahead: int = 0  # batches that it has taken, but not trained on
    has_left_epoch: bool = False
    is_strict: bool = True
    epochs: Mapping[str, int] = MappingProxyType({})  # what it is about to set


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


def _is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _sampler_of(loader: Any) -> Any:
    return own_sampler(torch_internals.index_sampler_of(loader))


def _length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (NotImplementedError, TypeError):  # which a dataset with a sampler of its own may raise
        return None


def _described(loader: Any) -> dict[str, Any]:
    batcher = loader.batch_sampler if type(loader.batch_sampler) is torch.utils.data.BatchSampler else loader
    return {
        "dataset": "iterable" if _is_iterable(loader) else "map-style",
        "len(dataset)": None if _is_iterable(loader) else _length_of(loader.dataset),
        "dataset.state_dict": is_stateful(loader.dataset),
        "sampler": type(_sampler_of(loader)).__name__,
        "batch_size": batcher.batch_size,
        "drop_last": bool(batcher.drop_last),
        "num_workers": int(loader.num_workers),
        "world_size": torch_internals.world_size_and_rank()[0],
    }


def _opened(place: Place, is_strict: bool) -> dict[str, Any]:
    snapshot = pickle.loads(place.snapshot) if place.snapshot else {}
    if "error" in snapshot:
        message = f"the dataset's state_dict() cannot be saved: {snapshot.pop('error')}"
        if is_strict:
            raise InvalidArgument(message)
        warnings.warn(message, stacklevel=1)
    return {"snapshot": snapshot, "batches_since": place.batches_since}


def _closed(place: dict[str, Any]) -> Place:
    return Place(pickle.dumps(place["snapshot"]) if place["snapshot"] else b"", place["batches_since"])


def _places_for_next_epoch(loader: Any, progress: Progress, is_strict: bool) -> list[dict[str, Any]] | None:
    """Only datasets that stay alive carry anything from one epoch to the next."""
    if loader.num_workers and not loader.persistent_workers:
        return None
    places = []
    for place in progress.places_at(0):
        last, first = _opened(place, is_strict)["snapshot"], {"stage": "start"}
        if _is_iterable(loader) and last.get("stage") != "end":
            return None  # it was left in the middle, and its state would lead back there
        if "dataset" in last:
            first["dataset"] = last["dataset"] if loader.num_workers else copy.deepcopy(loader.dataset.state_dict())
        if loader.num_workers:
            first["random_at_iter"] = last.get("random") or last.get("random_at_iter", {})
        places.append({"snapshot": first, "batches_since": 0})
    return places


def _current(loader: Any, progress: Progress | None, reader: Reader, checksums: dict[str, int]) -> SavedLoader:
    randomness, sampler = Randomness(loader), _sampler_of(loader)
    saved = SavedLoader(
        loader=_described(loader),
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


def as_dict(saved: SavedLoader) -> dict[str, Any]:
    fields = {**vars(saved), "epoch": None if saved.epoch is None else vars(saved.epoch)}
    return {"format": FORMAT, "version": VERSION, **to_plain(fields)}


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
    return as_dict(_without_place(saved))


def _without_place(saved: SavedLoader) -> SavedLoader:
    return replace(saved, epoch=None, sampler={}, places=None, worker_seeds=None)


def _damaged(error: Exception) -> InvalidArgument:
    return InvalidArgument(f"the loader's state is damaged: {type(error).__name__}: {error}")


def _parsed(state: Any) -> SavedLoader:
    if not isinstance(state, Mapping):
        raise wrong_type("state_dict", "what a loader's state_dict() gave", state)
    if state.get("format") != FORMAT:
        is_torchdatas = "_iterator_finished" in state
        found = (
            "torchdata's StatefulDataLoader" if is_torchdatas else f"something else, with the keys {list(state)[:8]}"
        )
        raise InvalidArgument(f"this is not the state of a {FORMAT}, but of {found}")
    if state.get("version") != VERSION:
        raise InvalidArgument(f"the loader's state has version {state.get('version')!r}, not {VERSION}; upgrade cuev")
    try:
        fields = {name: from_plain(state[name]) for name in SavedLoader.__annotations__}
        return SavedLoader(**{**fields, "epoch": fields["epoch"] and SavedEpoch(**fields["epoch"])})
    except (KeyError, TypeError) as error:
        raise _damaged(error) from None


def _fitted(loader: Any, saved: SavedLoader) -> SavedLoader:
    """Between two epochs a state fits any loader, unless that would lose a dataset's or a sampler's own state."""
    now = _described(loader)
    changed = [name for name in now if now[name] != saved.loader.get(name)]
    if saved.epoch is None:
        has_states = any("dataset" in place["snapshot"] for place in saved.places or [])
        needed = {"sampler"} if saved.sampler else set()
        needed |= {"dataset", "dataset.state_dict", "num_workers", "world_size"} if has_states else set()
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
    return _without_place(saved)


def _for_this_rank(loader: Any, saved: SavedLoader, checksums: dict[str, int], shares_generators: bool) -> Resumption:
    """Another rank's keys and dataset are not ours, but it has taken as many batches."""
    rank, seeds = torch_internals.world_size_and_rank()[1], {**checksums, **Randomness(loader).seeds()}
    if saved.rank == rank:
        return Resumption(saved, saved)

    def is_shared(name: str) -> bool:
        is_synchronized = shares_generators and "sampler." in name
        return is_synchronized or (name in seeds and seeds[name] == saved.seeds.get(name))

    def shared(states: GeneratorStates | None) -> GeneratorStates:
        return {name: state for name, state in (states or {}).items() if is_shared(name)}

    ours = replace(saved, rank=rank, random=shared(saved.random), sampler={}, places=None)
    if not is_shared(".generator" if loader.generator is not None else "torch"):
        ours.worker_seeds = None
    if saved.epoch is None:
        return Resumption(ours, saved)
    skipped = 0 if _is_iterable(loader) else saved.epoch.batches_taken
    ours.epoch = SavedEpoch(
        batches_taken=skipped,
        keys_drawn=skipped,
        pending=[],
        latest_worker=(skipped - 1) % max(loader.num_workers, 1),
        sampler=None,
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
    resumption = _for_this_rank(loader, _fitted(loader, _parsed(state)), checksums, shares_generators)
    saved, randomness = resumption.saved, Randomness(loader)
    try:
        with randomness.rewound_to(saved.random):  # so that a damaged one changes nothing
            resumption.places = [_closed(place) for place in saved.places or []] or None
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _damaged(error) from error
    randomness.restore(saved.random)
    randomness.set_epochs(saved.epochs)
    if saved.sampler:
        _sampler_of(loader).load_state_dict(copy.deepcopy(saved.sampler["sampler"]))
    if saved.epoch is None and saved.places and not loader.num_workers:  # before the program's own `set_epoch`
        if "dataset" in (snapshot := saved.places[0]["snapshot"]):
            loader.dataset.load_state_dict(copy.deepcopy(snapshot["dataset"]))
        resumption.places = None
    return resumption
