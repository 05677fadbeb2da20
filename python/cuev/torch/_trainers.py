"""The server's view of a shared loader's trainers: who is there, whom to wait for, and for how long."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from functools import partial

from .._channel import Channel, open_channel
from .._errors import DaemonLost, NotFound, TimeoutError
from .._waiting import wait_any
from ._notices import SEATS, Listener, Notice, Speaker, Status, seat_name

# For a trainer that has left its loop early to begin the next, if it does so at once.
_GRACE = 0.5
_LOOK_AGAIN = 0.02
_IDLE = 0.5


class Trainer(Listener[Status]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, Status())
        self.heard_at = time.monotonic()
        self.served_loop = 0
        self.is_evicted = False

    def listen(self, patience: float = 0.0) -> bool:
        is_new = super().listen(patience)
        if is_new:
            self.heard_at = time.monotonic()
        return is_new

    @property
    def is_present(self) -> bool:
        return self.ending is None and not self.is_evicted

    @property
    def is_asking(self) -> bool:
        return self.is_present and self.state.in_loop and self.state.loop > self.served_loop

    @property
    def is_reading(self) -> bool:
        return self.is_present and self.state.in_loop and self.state.loop == self.served_loop


class Trainers:
    def __init__(self, board: Speaker[Notice], evict_after: float) -> None:
        self.evict_after = evict_after
        self._board = board
        self._seats: dict[int, Trainer] = {}
        self._members: list[Trainer] = []

    def _catch_up(self) -> None:
        for seat, trainer in list(self._seats.items()):
            trainer.catch_up()
            if trainer.ending is not None:
                self._seats.pop(seat).consumer.close()

    def _find_newcomers(self) -> None:
        self._catch_up()
        with contextlib.suppress(DaemonLost, TimeoutError):  # then nobody can attach either
            for seat in sorted(set(range(SEATS)) - self._seats.keys()):
                name = seat_name(self._board.state, seat)
                with contextlib.suppress(NotFound), open_channel(name, timeout=0) as channel:
                    if channel.published > 0:  # or its maker might die before it is the producer, unnoticed
                        self._seats[seat] = Trainer(channel)
        self._catch_up()

    def _present(self) -> list[Trainer]:
        return [trainer for trainer in self._seats.values() if trainer.is_present]

    def readers(self) -> list[Trainer]:
        self._catch_up()
        return [trainer for trainer in self._members if trainer.is_reading]

    def evict(self, trainers: list[Trainer]) -> None:
        for trainer in trainers:
            trainer.is_evicted = True
        self._board.say(evicted=[each.state.trainer for each in self._seats.values() if each.is_evicted])
        for trainer in trainers:
            text = (
                f"evicted the trainer with pid {trainer.state.pid}, which held up the rest for {self.evict_after:g} s"
            )
            warnings.warn(text, stacklevel=2)

    def wait_for(self, is_late: Callable[[Trainer], bool]) -> bool:
        """Until none is late. Returns whether that took no eviction."""
        started, evicted = time.monotonic(), False
        while True:
            self._catch_up()
            late = list(filter(is_late, self._present()))
            if not late:
                return not evicted
            quietest = min(late, key=lambda trainer: trainer.heard_at)
            left = max(started, quietest.heard_at) + self.evict_after - time.monotonic()
            if left > 0:
                quietest.listen(left)
            else:
                self.evict([quietest])
                evicted = True

    def wait_until_attached(self, count: int) -> None:
        self._find_newcomers()
        while len(self._seats) < count:
            # Each listens to the server a moment before it takes a seat.
            self._board.producer.wait_for_consumers(count, timeout=math.inf)
            time.sleep(_LOOK_AGAIN)
            self._find_newcomers()

    def _wait_until_one_asks(self) -> bool:
        """False if all have gone. Until then nobody is held up, so nobody is evicted."""
        self._find_newcomers()
        while (present := self._present()) and not any(trainer.is_asking for trainer in present):
            try:
                wait_any([trainer.consumer for trainer in present], timeout=_IDLE)
                self._catch_up()
            except TimeoutError:
                self._find_newcomers()
            if not self._present():
                self._find_newcomers()
        return bool(present)

    def _is_expected(self, trainer: Trainer, last_length: int | None) -> bool:
        """Whether the next epoch waits for it, now that the last has no reader left."""
        if trainer.is_asking or trainer not in self._members:
            return not trainer.is_asking and trainer.served_loop == 0
        furthest = max(each.state.taken for each in self._members)
        # Those that all stop at the same step stay together.
        is_awaited_by_a_peer = trainer.state.taken == furthest and any(each.is_asking for each in self._members)
        return trainer.state.taken == last_length or is_awaited_by_a_peer

    def gather(self, last_length: int | None) -> list[Trainer]:
        """Those of the next epoch; none if all have gone. `last_length` is None if all left the last before its end."""
        is_expected = partial(self._is_expected, last_length=last_length)
        while self._wait_until_one_asks():
            self.wait_for(lambda trainer: trainer.is_reading)
            self.wait_for(is_expected)
            for trainer in self._members:
                if trainer.is_present and not trainer.is_asking:
                    trainer.listen(trainer.heard_at + _GRACE - time.monotonic())
            self._find_newcomers()
            asking = [trainer for trainer in self._present() if trainer.is_asking]
            if asking and not any(map(is_expected, self._present())):
                for trainer in asking:
                    trainer.served_loop = trainer.state.loop
                self._members = asking
                return asking
        return []

    def close(self) -> None:
        for trainer in self._seats.values():
            trainer.consumer.close()
