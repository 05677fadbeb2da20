"""The fields of a loader's state, which users store. To change one, raise the version and go on reading the old one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

from cuev._arguments import wrong_type
from cuev._errors import InvalidArgument

from .plain import from_plain, to_plain
from .randomness import GeneratorStates

FORMAT: Final = "cuev.torch.DataLoader"
VERSION: Final = 1


@dataclass
class SavedEpoch:
    """An epoch that has begun, and has not ended."""

    batches_taken: int  # by the program, with the errors that it had in place of a batch
    keys_drawn: int  # from the sampler, which is ahead by those that are pending
    pending: list[dict[str, Any]]  # each a `worker`, a `key`, and with no workers the `random` numbers that it had
    latest_worker: int  # who was given the last key
    sampler: dict[str, Any] | None  # `has_ended`, and the states of the `sampler` and its `iterator` if they have any
    # For running the sampler again, if it has no state or this is another rank:
    sampler_at_start: dict[str, Any]  # as `SavedLoader.sampler`
    sampler_has_ended: bool
    epochs: dict[str, int]
    random_at_iter: GeneratorStates
    random_at_first_key: GeneratorStates | None
    first_key: int | None  # checksums
    last_key: int | None


@dataclass
class SavedLoader:
    loader: dict[str, Any]  # what must be the same for the epoch to go on
    rank: int
    is_strict: bool  # whether a loader that it does not fit refuses it, or begins the epoch again
    random: GeneratorStates
    seeds: dict[str, int]  # or checksums, by which another rank knows the generators that it shares with this one
    epochs: dict[str, int]
    epoch: SavedEpoch | None
    sampler: dict[str, Any]  # between epochs, `sampler` is the state of one that has any
    worker_seeds: list[int | None] | None  # PyTorch's base seed and shared seed, if the next epoch draws no new ones
    places: list[dict[str, Any]] | None  # for each worker, a `snapshot` and `batches_since`: see `fetcher`

    def without_place(self) -> SavedLoader:
        return replace(self, epoch=None, sampler={}, places=None, worker_seeds=None)

    def has_dataset_states(self) -> bool:
        return any({"dataset", "iterator"} & place["snapshot"].keys() for place in self.places or [])


def as_dict(saved: SavedLoader) -> dict[str, Any]:
    fields = {**vars(saved), "epoch": None if saved.epoch is None else vars(saved.epoch)}
    return {"format": FORMAT, "version": VERSION, **to_plain(fields)}


def damaged(error: Exception) -> InvalidArgument:
    return InvalidArgument(f"the loader's state is damaged: {type(error).__name__}: {error}")


def parsed(state: Any) -> SavedLoader:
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
        raise damaged(error) from None
