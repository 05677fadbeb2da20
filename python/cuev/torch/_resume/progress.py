"""The trainer's record of an epoch: the keys that it has drawn, and the batches that the program has taken.

A signal's handler may read it between any two bytecodes, so each step is one assignment or can be repeated. It holds
no batch and no worker, since it outlives the iterator.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuev._errors import Closed
from cuev.torch._base.sampler_keys import NO_KEY, SamplerKeys

from .fetcher import Place
from .plain import checksum
from .randomness import GeneratorStates
from .sampling import Sampling
from .saved import SavedEpoch


@dataclass(eq=False, slots=True)
class Step:
    """A key, and what became of it."""

    number: int  # among the epoch's keys, from 1. Those that were pending in a state have negative ones
    worker: int
    key: Any
    random: GeneratorStates | None = None
    note: bytes = b""  # its fetcher's
    turn: int = 0  # among the epoch's batches, from 1, once it is the next
    is_taken: bool = False


class Progress:
    def __init__(
        self,
        sampling: Sampling,
        saved: SavedEpoch | None,
        places: list[Place],
        worker_seeds: list[int | None],
        most_ahead: int,
        decode: Callable[[Any], Any],
    ) -> None:
        """`most_ahead` is how many taken batches can be put back. `decode` gives the key that a step holds."""
        self.sampling, self.places, self.worker_seeds, self.most_ahead = sampling, places, worker_seeds, most_ahead
        self.is_over = False
        self._decode = decode
        self._first_key, self._last_key = (saved.first_key, saved.last_key) if saved else (None, None)
        self._is_drawing, self._sampler_has_ended = False, bool(saved and saved.sampler_has_ended)
        self._loaded_sampler = saved.sampler if saved else None
        self._origin = self._latest = Step(0, -1, None, is_taken=True)
        if saved is not None:
            self._origin.number, self._origin.worker = saved.keys_drawn, saved.latest_worker
            self._origin.turn = saved.batches_taken
        self._open: dict[int, Step] = {}  # by number, in order: all that are not yet part of `places`
        self._recent = deque([self._origin])  # by turn
        self._final_notes: dict[int, bytes] = {}  # of workers whose datasets have run out

    def draw(self, keys: SamplerKeys, drawn: list[Any]) -> Any:
        self._is_drawing = True
        if (key := keys.draw(drawn)) is NO_KEY:
            self._sampler_has_ended = not keys.is_lost
            self._is_drawing = keys.is_lost
        return key

    def step_for(self, worker: int, key: Any) -> Step:
        return Step(self._latest.number + 1, worker, key)

    def add(self, step: Step) -> None:
        if step.number == 1:
            self._first_key = checksum(self._decode(step.key))
        self._open[step.number] = step
        if step.number > 0:
            self._latest = step
            self._is_drawing = False

    def offer(self, step: Step) -> None:
        """Its batch is the next. The iterator sets `is_taken` as it hands that over."""
        recent = self._recent
        if recent[-1] is not step:
            step.turn = recent[-1].turn + 1
            recent.append(step)
        while len(recent) > self.most_ahead + 2:
            if (oldest := recent[0]).note:
                self.places[oldest.worker] = self.places[oldest.worker].after(oldest.note)
            self._open.pop(oldest.number, None)
            recent.popleft()

    def end_worker(self, step: Step) -> None:
        """In place of that step's batch, its worker found the end of an iterable dataset."""
        self._final_notes[step.worker] = step.note
        self._open.pop(step.number, None)

    def batches_taken(self) -> int:
        return self._recent[-1].turn - (not self._recent[-1].is_taken)

    def _split(self, ahead: int) -> tuple[list[Step], list[Step]]:
        """The recent steps that count as taken if the last `ahead` are put back, and the steps that are pending."""
        turn = max(self.batches_taken() - min(ahead, self.most_ahead), self._origin.turn)
        taken = [step for step in self._recent if step.turn <= turn]
        waiting = [step for step in self._open.values() if step not in self._recent and not step.is_taken]
        offered = [step for step in self._recent if step.turn > turn]
        return taken, offered + [step for step in waiting if step.worker not in self._final_notes]

    def places_at(self, ahead: int) -> list[Place]:
        places, (taken, pending) = list(self.places), self._split(ahead)
        for step in taken:
            places[step.worker] = places[step.worker].after(step.note)
        for worker in self._final_notes.keys() - {step.worker for step in pending}:
            places[worker] = places[worker].after(self._final_notes[worker])
        return places

    def epoch_at(self, ahead: int) -> SavedEpoch:
        if self._is_drawing and self.sampling.is_stateful():
            raise Closed(
                "the loader has no state while its sampler is giving indices, or after that was interrupted; "
                "in a signal's handler, set a flag and save between two batches"
            )
        taken, pending = self._split(ahead)
        latest = max([self._latest, *self._open.values()], key=lambda step: step.number)
        is_untouched = latest is self._origin and not self._sampler_has_ended  # a generator has not read its state yet
        return SavedEpoch(
            batches_taken=taken[-1].turn,
            keys_drawn=latest.number,
            pending=[{"worker": step.worker, "key": self._decode(step.key), "random": step.random} for step in pending],
            latest_worker=latest.worker,
            sampler=self._loaded_sampler if is_untouched and self._loaded_sampler else self.sampling.state(),
            sampler_at_start=self.sampling.state_at_start,
            sampler_has_ended=self._sampler_has_ended,
            epochs=self.sampling.epochs,
            random_at_iter=self.sampling.random_at_iter,
            random_at_first_key=self.sampling.random_at_first_key,
            first_key=self._first_key if latest.number else None,
            last_key=self._last_key if latest is self._origin else checksum(self._decode(latest.key)),
        )
