"""The fields of a loader's state, which users store. To change one, raise the version and go on reading the old one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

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
    # For a sampler that has no state, and is run again:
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
