"""Loads a dataset's batches, notes its place after each, and can begin from such a place.

A place is a snapshot, and the number of batches loaded since. A snapshot is a dict of:

    stage           "start" before `iter(dataset)`, "middle", or "end" once an iterable dataset has run out
    random_at_iter  the generators before `iter(dataset)`
    random          the generators before the next batch
    dataset         the `state_dict()` of the dataset, if it has one
    iterator        that of its iterator, likewise
    error           in place of those two, why a map-style dataset gave none
"""

from __future__ import annotations

import contextlib
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cuev._errors import InvalidArgument
from cuev.torch._base.interrupts import is_interruption

from .plain import is_stateful
from .randomness import GeneratorStates, Randomness

# An iterable dataset with a larger state is saved less often, so that each batch pays for about this much of it.
_SNAPSHOT_BYTES_PER_BATCH = 256 << 10
# A map-style one cannot be, and a program that wants no state must not be slowed by it.
_LARGEST_OF_MAP = 1 << 20
_COUNT = struct.Struct("=Q")


class Place(NamedTuple):
    snapshot: bytes = b""  # a pickle. With none, it counts from a new worker's start
    batches_since: int = 0

    def after(self, note: bytes) -> Place:
        """A note is the count, and then the snapshot if that is new. An empty one changes nothing."""
        return Place(note[_COUNT.size :] or self.snapshot, *_COUNT.unpack_from(note)) if note else self

    def of_dataset_alone(self) -> Place | None:
        """For a worker that replaces a dead one, and has random numbers of its own."""
        snapshot = pickle.loads(self.snapshot) if self.snapshot else {}
        return (
            Place(pickle.dumps({"stage": "middle", "dataset": snapshot["dataset"]})) if "dataset" in snapshot else None
        )


def _forget_loaded_state(dataset: object) -> None:
    """Hugging Face's datasets would otherwise begin every later epoch there."""
    if "_starting_state_dict" in getattr(dataset, "__dict__", {}):
        vars(dataset)["_starting_state_dict"] = None


class Fetcher:
    """For one epoch. `create` makes PyTorch's fetcher, and so calls `iter(dataset)`."""

    def __init__(
        self,
        dataset: Any,
        create: Callable[[], Any],
        place: Place | None,
        *,
        has_loaded_state: bool,
        in_worker: bool,
        report_replay: Callable[[int], None] = lambda batches_left: None,
    ) -> None:
        self._dataset, self._create, self._in_worker, self._report_replay = dataset, create, in_worker, report_replay
        self._is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        self._dataset_is_stateful = is_stateful(dataset)
        self.randomness = Randomness(None if self._dataset_is_stateful else dataset)
        self._fetches = self._to_replay = 0
        self._random_for_replay: GeneratorStates = {}
        self._latest = 0, b""  # how many fetches came before the latest snapshot, and that snapshot
        self._start = b""  # with no workers, an iterable dataset's first snapshot
        self._failure = b""  # the snapshot that says why a map-style dataset has no state
        self._has_ended = False
        self._may_be_spent = has_loaded_state and self._dataset_is_stateful and self._is_iterable
        self._inner: Any = None
        self._iterator: Any = None  # the dataset's, if it has a state of its own
        if place is not None:
            self._begin_from(place)
        else:
            if has_loaded_state:
                _forget_loaded_state(dataset)
            if self._is_iterable and not in_worker:
                self._start = self._snapshot("start")
            self._inner = create()
        iterator = getattr(self._inner, "dataset_iter", dataset)
        self._iterator = iterator if iterator is not dataset and is_stateful(iterator) else None
        self._is_stateful = self._dataset_is_stateful or self._iterator is not None

    def _drawing_from(self, states: GeneratorStates) -> contextlib.AbstractContextManager[None]:
        """A worker's generators are the dataset's alone. The trainer's have gone on since."""
        if not self._in_worker:
            return self.randomness.rewound_to(states)
        self.randomness.restore(states)
        return contextlib.nullcontext()

    def _begin_from(self, place: Place) -> None:
        snapshot: dict[str, Any] = pickle.loads(place.snapshot) if place.snapshot else {"stage": "start"}
        self._has_ended = snapshot["stage"] == "end"
        self._may_be_spent &= snapshot["stage"] == "start"
        self._to_replay = place.batches_since
        self._latest = -place.batches_since, place.snapshot
        with self._drawing_from(snapshot.get("random_at_iter") or snapshot.get("random", {})):
            if "dataset" in snapshot:
                self._dataset.load_state_dict(snapshot["dataset"])
            if not self._has_ended:
                self._inner = self._create()
            if "iterator" in snapshot:
                self._inner.dataset_iter.load_state_dict(snapshot["iterator"])
        if self._in_worker:
            self.randomness.restore(snapshot.get("random", {}))
        else:
            self._random_for_replay = snapshot.get("random", {})

    def fetch(self, key: Any) -> Any:
        if self._to_replay:
            self._replay(key)
        if self._start and self._fetches == 0:
            self._latest = 0, pickle.dumps({**pickle.loads(self._start), "random": self.randomness.states()})
        self._fetches += 1
        return self._fetch(key)

    def _fetch(self, key: Any) -> Any:
        if self._has_ended:
            raise StopIteration
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            batch = self._inner.fetch(key)
        except StopIteration:
            if not may_be_spent:
                self._has_ended = self._is_iterable
                raise
        else:
            self._has_ended = self._is_iterable and self._inner.ended
            return batch
        # A state from an epoch's end means the next epoch to some datasets, and an empty one to others.
        _forget_loaded_state(self._dataset)
        self._inner = self._create()
        self._iterator = None if self._iterator is None else self._inner.dataset_iter
        return self._fetch(key)

    def _replay(self, key: Any) -> None:
        count, self._to_replay = self._to_replay, 0
        try:
            with self._drawing_from(self._random_for_replay):
                for left in range(count, 0, -1):
                    self._report_replay(left)
                    self._skip(key, left)
        finally:
            self._report_replay(0)

    def _skip(self, key: Any, left: int) -> None:
        try:
            self._fetch(key)
        except StopIteration:
            raise InvalidArgument(f"the dataset ended {left} batches before the place in the loader's state") from None
        except Exception as error:  # which the program has had already
            if is_interruption(error):
                raise

    def _snapshot(self, stage: str, *, has_checked_generators: bool = False) -> bytes:
        snapshot: dict[str, Any] = {"stage": stage}
        if self._in_worker or self._is_iterable:
            if not has_checked_generators:
                self.randomness.have_changed()
            snapshot["random_at_iter" if stage == "start" else "random"] = self.randomness.states_to_pickle()
        try:
            states = {"dataset": self._dataset.state_dict()} if self._dataset_is_stateful else {}
            if self._iterator is not None and stage == "middle":
                states["iterator"] = self._iterator.state_dict()
            pickled = pickle.dumps({**snapshot, **states})
            if states and not self._is_iterable and len(pickled) > _LARGEST_OF_MAP:
                raise InvalidArgument(f"it takes {len(pickled)} bytes, and the limit is {_LARGEST_OF_MAP}")
            return pickled
        except Exception as error:
            if is_interruption(error):
                raise
            if not self._is_iterable:
                self._failure = pickle.dumps({**snapshot, "error": f"{type(error).__name__}: {error}"})
                return self._failure
            self._is_stateful = False  # it can still be loaded again, from the latest snapshot on
            return b"" if stage == "middle" else pickle.dumps(snapshot)

    def note_for_next_epoch(self) -> bytes:
        """A persistent worker's, before it makes that epoch's fetcher."""
        return _COUNT.pack(0) + self._snapshot("start")

    def note(self) -> bytes:
        """For `Place.after`, once a fetch has returned or raised. If it is interrupted, call it again."""
        if not self._is_iterable:
            has_drawn = self._in_worker and (self.randomness.have_changed() or self._fetches == 1)
            if not (has_drawn or self._is_stateful):
                return b""
            return _COUNT.pack(0) + (self._failure or self._snapshot("middle", has_checked_generators=True))
        if self._start and self._fetches == 0:
            return _COUNT.pack(0) + self._start
        fetches, snapshot = self._latest
        is_due = self._is_stateful and (self._fetches - fetches) * _SNAPSHOT_BYTES_PER_BATCH >= len(snapshot)
        if (self._has_ended or is_due) and (new := self._snapshot("end" if self._has_ended else "middle")):
            fetches, snapshot = self._latest = self._fetches, new
        is_news = fetches == self._fetches or self._fetches == 1
        return _COUNT.pack(self._fetches - fetches) + (snapshot if is_news else b"")
