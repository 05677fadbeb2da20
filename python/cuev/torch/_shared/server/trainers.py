"""The server's view of a shared loader's trainers: who is there, whom to wait for, and for how long."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from cuev._channel import Channel
from cuev._errors import DaemonLost, NotFound, TimeoutError
from cuev._waiting import wait_any
from cuev.torch._shared.protocol.deadlock import eviction_delay
from cuev.torch._shared.protocol.state import (
    MAX_TRAINERS,
    POLL_INTERVAL,
    ServerState,
    TrainerState,
    trainer_channel_name,
)
from cuev.torch._shared.protocol.state_channel import (
    StatePublisher,
    StateReader,
    create_state_channel,
    open_existing_channel,
)
from cuev.torch._shared.protocol.wording import loader_label

_RETRY_INTERVAL = 0.02


class RemoteTrainer(StateReader[TrainerState]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, TrainerState())
        self.channel = channel  # one that no trainer has claimed lasts only while this is open
        self.moved_at = time.monotonic()
        self.is_finished = False  # it has been evicted, or has had the last epoch
        self.is_evicted = False

    def _position(self) -> tuple[int, ...]:
        return self.state.done, self.state.asking, self.state.reading, self.state.segment, self.state.released

    def poll(self, timeout: float = 0.0) -> bool:
        before = self._position()
        is_new = super().poll(timeout)
        if self._position() != before:
            self.moved_at = time.monotonic()
        return is_new

    @property
    def has_attached(self) -> bool:
        return self.state.pid != 0 and not self.state.withdrawn

    @property
    def is_present(self) -> bool:
        return self.has_attached and self.ending is None and not self.is_finished

    def close(self) -> None:
        self.consumer.close()
        self.channel.close()


def trainers_label(trainers: Iterable[RemoteTrainer]) -> str:
    pids = [str(trainer.state.pid) for trainer in trainers]
    more = f" and {len(pids) - 4} more" if len(pids) > 4 else ""
    return (
        f"the trainer with pid {pids[0]}" if len(pids) == 1 else f"the trainers with pids {', '.join(pids[:4])}{more}"
    )


class TrainerSet:
    def __init__(self, name: str, publisher: StatePublisher[ServerState], evict_after: float) -> None:
        self._name, self.label = name, loader_label(name)
        self._publisher = publisher
        self._evict_after = evict_after
        self._by_index = {
            index: RemoteTrainer(create_state_channel(trainer_channel_name(publisher.state, index), 1))
            for index in range(publisher.state.reserved)
        }
        self._left_early: dict[str, RemoteTrainer] = {}
        self._held_up_since: float | None = None

    def _catch_up(self) -> None:
        for index, trainer in list(self._by_index.items()):
            trainer.catch_up()
            if trainer.ending is not None:
                self._by_index.pop(index).close()
                if trainer.has_attached and self._publisher.state.serial == 0:
                    self._left_early[trainer.state.trainer] = trainer

    def _scan_for_newcomers(self) -> None:
        self._catch_up()
        with contextlib.suppress(DaemonLost, TimeoutError):  # then nobody can attach either
            for index in sorted(set(range(MAX_TRAINERS)) - self._by_index.keys()):
                with contextlib.suppress(NotFound):
                    channel = open_existing_channel(trainer_channel_name(self._publisher.state, index))
                    if channel.published > 0:  # or its maker might die before it is the producer, unnoticed
                        self._by_index[index] = RemoteTrainer(channel)
        self._catch_up()

    def _check_for_newcomers(self, timeout: float = 0.0) -> bool:
        """Whether one is coming. A trainer first joins the server's channel, which is far cheaper to see."""
        self._catch_up()
        known = sum(trainer.state.pid != 0 for trainer in self._by_index.values())
        if known == MAX_TRAINERS:
            time.sleep(timeout)
            return False
        try:
            self._publisher.producer.wait_for_consumers(known + 1, timeout=timeout)
        except TimeoutError:
            return False
        except DaemonLost:
            if timeout > 0:  # nobody can come
                raise
            return False
        self._catch_up()
        if known == sum(trainer.state.pid != 0 for trainer in self._by_index.values()):
            self._scan_for_newcomers()
        return True

    def present(self) -> list[RemoteTrainer]:
        return [trainer for trainer in self._by_index.values() if trainer.is_present]

    def _is_in_epoch(self, trainer: RemoteTrainer) -> bool:
        server_state = self._publisher.state
        return (
            trainer.is_present
            and trainer.state.trainer in server_state.members
            and trainer.state.done < server_state.serial
        )

    def is_reading(self, trainer: RemoteTrainer) -> bool:
        return self._is_in_epoch(trainer) and trainer.state.reading == self._publisher.state.serial

    def is_before_second_batch(self, trainer: RemoteTrainer) -> bool:
        return self._is_in_epoch(trainer) and not self.is_reading(trainer)

    def readers(self) -> list[RemoteTrainer]:
        self._catch_up()
        return list(filter(self.is_reading, self.present()))

    def newcomers(self, scan: bool = False) -> list[RemoteTrainer]:
        """Those that are not of this epoch. Unless `scan`, it may miss one that comes just as another goes."""
        if scan:
            self._scan_for_newcomers()
        else:
            self._check_for_newcomers()
        return [trainer for trainer in self.present() if trainer.state.trainer not in self._publisher.state.members]

    def _wait_for_a_newcomer(self, deadline: float, awaited: str) -> None:
        self._publisher.describe(f"server of {self.label}, waiting for trainers", awaited)
        before = self.present()
        if (
            self._check_for_newcomers(max(min(deadline - time.monotonic(), POLL_INTERVAL), 0))
            and self.present() == before
        ):
            time.sleep(_RETRY_INTERVAL)  # it has yet to claim its state channel

    def _lost_before_start(self) -> list[RemoteTrainer]:
        """Before the first epoch. A process that attaches anew is the same trainer."""
        by_pid = {trainer.state.pid: trainer for trainer in self._left_early.values()}
        for trainer in self.present():
            by_pid.pop(trainer.state.pid, None)
        return list(by_pid.values())

    def wait_until_attached(self, count: int, timeout: float) -> bool:
        """Whether any came in time. One that has gone again counts."""
        self._scan_for_newcomers()
        fewest, deadline = count, time.monotonic() + timeout
        while (missing := count - len(present := self.present()) - len(gone := self._lost_before_start())) > 0:
            if missing < fewest:
                fewest, deadline = missing, time.monotonic() + timeout
            if time.monotonic() >= deadline:
                break
            awaited = f"{missing} more of its {count} trainers to attach to {self.label}"
            self._wait_for_a_newcomer(deadline, awaited + (f" ({trainers_label(gone)} came and went)" if gone else ""))
        if 0 < len(present) < count:
            reasons = [f"{trainers_label(gone)} attached and then went"] if gone else []
            reasons += [f"{missing} did not attach within the start_timeout of {timeout:g} s"] if missing > 0 else []
            text = f"{self.label} starts with {len(present)} of its {count} trainers: {', and '.join(reasons)}"
            warnings.warn(text, stacklevel=3)
        return bool(present or gone)

    def linger(self, timeout: float) -> bool:
        """Whether a new trainer came in time."""
        deadline = time.monotonic() + timeout
        self._scan_for_newcomers()
        with contextlib.suppress(DaemonLost):  # then none can
            while not self.present() and time.monotonic() < deadline:
                self._wait_for_a_newcomer(deadline, f"a new trainer to attach to {self.label}")
        return bool(self.present())

    def finish_members(self) -> None:
        for trainer in self.present():
            trainer.is_finished = trainer.state.trainer in self._publisher.state.members

    def wait_until_one_asks(self, epoch: int) -> bool:
        """False if all have gone. Until then nobody is held up, so nobody is evicted."""
        self._catch_up()
        while (present := self.present()) and not any(trainer.state.asking for trainer in present):
            for trainer in present:
                trainer.describe(f"{trainers_label([trainer])} to begin epoch {epoch} of {self.label}, or close it")
            try:
                wait_any([trainer.consumer for trainer in present], timeout=POLL_INTERVAL)
                self._catch_up()
            except TimeoutError:
                self._check_for_newcomers()
            if not self.present():
                self._scan_for_newcomers()
        self._scan_for_newcomers()
        return bool(self.present())

    def wait_for(
        self,
        is_late: Callable[[RemoteTrainer], bool],
        task: Callable[[RemoteTrainer], str],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> bool:
        """Until none is late with its task. Returns whether that took no eviction."""
        evicted, check_at = False, time.monotonic() + POLL_INTERVAL
        while True:
            self._catch_up()
            meanwhile()
            if not (late := list(filter(is_late, self.present()))):
                self.clear_stall()
                return not evicted
            if (left := check_at - time.monotonic()) > 0:
                longest_idle = min(late, key=lambda trainer: trainer.moved_at)
                longest_idle.describe(f"{trainers_label([longest_idle])} {task(longest_idle)}")
                longest_idle.poll(left)
            else:
                evicted |= self.check_stall(late)
                check_at = time.monotonic() + POLL_INTERVAL

    def check_stall(
        self, late: list[RemoteTrainer], has_batches: Callable[[RemoteTrainer], bool] = lambda _: False
    ) -> bool:
        """To be called now and then while `late` hold the server up. Returns whether it evicted any."""
        self._check_for_newcomers()
        held_up = [each for each in self.present() if each.state.waiting and each not in late and not has_batches(each)]
        if not (late and held_up):
            self.clear_stall()
            return False
        # All of the late are needed, so if the chain of one leads nowhere, that one moves on and another has its turn.
        self._publish_chain(held_up, next((each.state.chain for each in late if each.state.chain), []))
        now = time.monotonic()
        since = self._held_up_since = self._held_up_since or now
        overdue = [
            each
            for each in late
            if now - max(since, each.moved_at) >= self._evict_after + eviction_delay(each.state.chain, self._name)
        ]
        if overdue:
            self._evict(overdue, held_up)
        return bool(overdue)

    def clear_stall(self) -> None:
        self._held_up_since = None
        self._publish_chain([], [])

    def _publish_chain(self, held_up: list[RemoteTrainer], chain: list[Any]) -> None:
        names = [trainer.state.trainer for trainer in held_up] if chain else []
        if (names, chain) != (self._publisher.state.held_up, self._publisher.state.chain):
            self._publisher.publish(held_up=names, chain=chain)

    def _evict(self, trainers: list[RemoteTrainer], held_up: list[RemoteTrainer]) -> None:
        for trainer in trainers:
            trainer.is_evicted = trainer.is_finished = True
        self._publisher.publish(evicted=[each.state.trainer for each in self._by_index.values() if each.is_evicted])
        for trainer in trainers:
            text = (
                f"evicted {trainers_label([trainer])} from {self.label} in epoch {self._publisher.state.epoch}: "
                f"it kept {trainers_label(held_up)} waiting for {self._evict_after:g} s"
            )
            warnings.warn(text, stacklevel=2)

    def close(self) -> None:
        for trainer in self._by_index.values():
            trainer.close()
