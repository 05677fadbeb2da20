"""One epoch of a sampler: what it takes to bring the sampler back to a place in it.

A sampler with a `state_dict`, or whose iterator has one, is trusted to know its place. Any other is run again from the
epoch's start, with the random numbers that it had then.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from cuev._errors import InvalidArgument
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import NO_KEY

from .plain import checksum, is_stateful
from .randomness import GeneratorStates, Randomness
from .saved import SavedEpoch


def own_sampler(index_sampler: Any) -> Any:
    """The one whose state is the place. Other wrappers may read ahead of what they give, so it looks into none."""
    return index_sampler.sampler if type(index_sampler) is BatchSampler else index_sampler


class _Watched:
    """Stands in for a sampler, to see its iterator, which `BatchSampler` hides."""

    def __init__(self, sampler: Any, may_be_spent: bool) -> None:
        self.sampler = sampler
        self.is_stateful = is_stateful(sampler)
        self.iterator: Any = None  # only one with a state of its own, since holding a generator keeps it open
        self.has_ended = False
        self._resumed: list[Iterator[Any]] = []
        self._state_when_left: dict[str, Any] | None = None
        self._may_be_spent = may_be_spent and self.is_stateful

    def __iter__(self) -> Iterator[Any]:
        return self._resumed.pop() if self._resumed else self.watch(iter(self.sampler))

    def load(self, state: dict[str, Any]) -> None:
        if "sampler" in state:
            self.sampler.load_state_dict(state["sampler"])
        self.has_ended = state["has_ended"]
        self._resumed = [iter(()) if self.has_ended else iter(self)]
        if "iterator" in state and not self.has_ended:
            self.iterator.load_state_dict(state["iterator"])

    def state(self) -> dict[str, Any] | None:
        if self._state_when_left or not (self.is_stateful or self.iterator is not None or self.has_ended):
            return self._state_when_left
        state = {"has_ended": self.has_ended}
        if self.is_stateful:
            state["sampler"] = self.sampler.state_dict()
        if self.iterator is not None:
            state["iterator"] = self.iterator.state_dict()
        return state

    def _note(self, iterator: Iterator[Any]) -> Iterator[Any]:
        self.iterator = iterator if iterator is not self.sampler and is_stateful(iterator) else None
        return iterator

    def watch(self, iterator: Iterator[Any]) -> Iterator[Any]:
        self._note(iterator)
        return self._keys(iterator) if self.is_stateful or self.iterator is not None else iterator

    def _keys(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """With `next` alone, since another `iter` would start some samplers again."""
        key = next(iterator, NO_KEY)
        if key is NO_KEY and self._may_be_spent:
            # A state from an epoch's end means the next epoch to some samplers, and an empty one to others.
            key = next(iterator := self._note(iter(self.sampler)), NO_KEY)
        while key is not NO_KEY:
            try:
                yield key
            except GeneratorExit:  # the sampler's generator is closed next, and may reset it
                with contextlib.suppress(Exception):  # which `state` then meets again
                    self._state_when_left = copy.deepcopy(self.state())
                raise
            key = next(iterator, NO_KEY)
        self.has_ended = True


class _Batches:
    """A `BatchSampler` with another sampler. Its batch size may change in the middle of an epoch."""

    def __init__(self, batch_sampler: Any, sampler: _Watched) -> None:
        self._batch_sampler, self.sampler = batch_sampler, sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch_sampler, name)


class Sampling:
    """Make it just before PyTorch calls `iter` on the sampler."""

    def __init__(self, loader: Any, index_sampler: Any, saved: SavedEpoch | None, has_loaded_state: bool) -> None:
        self._randomness = Randomness(loader)
        self._index_sampler = index_sampler
        is_at_start = saved is None or saved.keys_drawn == 0 or saved.sampler is None
        self._watched = _Watched(own_sampler(index_sampler), may_be_spent=has_loaded_state and is_at_start)
        self.state_at_start = {} if saved is None else saved.sampler_at_start
        if saved is None and self._watched.is_stateful:
            try:
                self.state_at_start = {"sampler": copy.deepcopy(self._watched.sampler.state_dict())}
            except Exception as error:  # it may have none until it has begun
                if is_interruption(error):
                    raise
        self.epochs = self._randomness.epochs() if saved is None else saved.epochs
        self.random_at_iter = self._randomness.states() if saved is None else saved.random_at_iter
        self.random_at_first_key: GeneratorStates | None = None if saved is None else saved.random_at_first_key

    def keys(self, begun: Iterator[Any] | None = None) -> Iterator[Any]:
        """In place of the iterator that PyTorch has made."""
        if self._watched.sampler is not self._index_sampler:
            batches: Iterator[Any] = BatchSampler.__iter__(_Batches(self._index_sampler, self._watched))
            return batches
        return iter(self._watched) if begun is None else self._watched.watch(begun)

    def before_first_key(self) -> None:
        """A generator draws its random numbers only now."""
        if self.random_at_first_key is None:
            self.random_at_first_key = self._randomness.states()

    def resumed_keys(self, saved: SavedEpoch, is_strict: bool) -> Iterator[Any]:
        """The keys that had not been drawn."""
        if saved.sampler is not None:
            process = Randomness()  # the sampler's own generators are its to restore
            with process.rewound_to(saved.random_at_iter) if saved.keys_drawn else contextlib.nullcontext():
                self._watched.load(copy.deepcopy(saved.sampler))
            return self.keys()
        with self._randomness.rewound_to(saved.random_at_iter):
            keys = self.keys()
            self._randomness.restore(saved.random_at_first_key or {})
            self._skip(keys, saved, is_strict)
        return iter(()) if saved.sampler_has_ended else keys

    def _skip(self, keys: Iterator[Any], saved: SavedEpoch, is_strict: bool) -> None:
        name, count, first, last = type(self._watched.sampler).__name__, 0, None, None
        while count < saved.keys_drawn and (key := next(keys, NO_KEY)) is not NO_KEY:
            count += 1
            first = checksum(key) if count == 1 else first
            last = checksum(key) if count == saved.keys_drawn else None
        if saved.sampler_has_ended:
            next(keys, None)  # which may count its epochs
        advice = "seed it as before, or give it state_dict and load_state_dict"
        if is_strict and (count < saved.keys_drawn or saved.first_key not in (None, first)):
            raise InvalidArgument(f"the loader's state does not fit its sampler: {name} gives other indices; {advice}")
        if saved.last_key not in (None, last):
            message = f"{name} gives other indices than before, so this epoch may repeat or miss samples; {advice}"
            warnings.warn(message, stacklevel=1)

    def is_stateful(self) -> bool:
        return self._watched.is_stateful or self._watched.iterator is not None

    def state(self) -> dict[str, Any] | None:
        """None if the place is to be found by running the sampler again."""
        return copy.deepcopy(self._watched.state())

    def has_ended(self) -> bool:
        """Known only of a sampler with a state."""
        return self._watched.has_ended
