"""A trainer's loops over a shared loader, and which epoch each gets.

An interrupt may come between any two bytecodes. So each step is done again unless one store says that it is complete.
"""

from __future__ import annotations

import math
import threading
import time
import warnings
from typing import Any

import torch

from cuev._errors import Closed, DaemonLost, EndOfStream, Error, NotFound, PeerLost, TimeoutError
from cuev.torch._base.stats import Stats
from cuev.torch._batch.copiers import CpuCopier, StagedBatch, copier_for
from cuev.torch._shared.protocol.state import POLL_INTERVAL, ServerState

from .call_site import CallSite
from .connection import Connection
from .progress import LoopHistory, LoopProgress

# One line that peeks this often in one epoch is likely to want new batches.
_MANY_PEEKS = 4


class Loop(map):  # type: ignore[type-arg]
    """A batch leaves `_BatchIterator` in a list, which keeps it until C code hands it to the program."""

    _batches: _BatchIterator

    @classmethod
    def over(cls, connection: Connection, history: LoopHistory, device: torch.device | None) -> Loop:
        loop = cls(list.pop, batches := _BatchIterator(connection, history, device))
        loop._batches = batches
        return loop

    def __del__(self) -> None:
        if hasattr(self, "_batches"):
            self._batches.drop()


class _BatchIterator:
    def __init__(self, connection: Connection, history: LoopHistory, device: torch.device | None) -> None:
        self._connection, self._history, self._device = connection, history, device
        self._progress: LoopProgress | None = None
        self._copier: CpuCopier  # from `_begin` on
        self._has_begun = False

    def __iter__(self) -> _BatchIterator:
        return self

    def __next__(self) -> list[Any]:
        connection, progress = self._connection, self._progress
        if progress is None:
            progress = self._progress = LoopProgress(CallSite())
        if progress.is_complete:
            return self._stop(progress)
        connection.require_open()
        connection.thread = threading.get_ident()
        if not self._has_begun:
            self._begin(progress)
        elif self._history.latest is not progress:
            raise Closed(f"a later loop over {connection.label} has taken this one's place; use that")
        if connection.publisher.has_unpublished:
            connection.publisher.publish()
        count, ready = progress.made
        if ready:
            return ready
        self._copier = self._copier.resolved()
        try:
            staged = self._take_next(progress, count) if count else self._take_first(progress)
        except (Error, IndexError):
            connection.require_open()  # a signal handler or another thread may have closed it
            raise
        if staged is None:
            progress.is_complete = True
            return self._stop(progress)
        progress.made = count + 1, [self._copier.deliver(staged)]
        return progress.made[1]

    def _stop(self, progress: LoopProgress) -> list[Any]:
        connection = self._connection
        if connection.is_open and self._history.latest is progress:
            self._leave(progress)
        server = progress.server_state
        if server is not None and (missed := server.members[connection.publisher.state.trainer]):
            raise EndOfStream(
                f"{connection.label} was taken to be endless, but epoch {server.epoch} has ended, and this "
                f"trainer joined it after {missed} batches; attach sooner, or serve it with endless=False"
            )
        raise StopIteration

    def _begin(self, progress: LoopProgress) -> None:
        history, publisher = self._history, self._connection.publisher
        self._copier = copier_for(self._device, Stats())
        if (earlier := history.latest) is not progress:
            if earlier is not None:
                self._conclude(earlier)
                self._leave_if_repeated(earlier, progress)
            history.latest = progress
        publisher.publish(asking=True, gpu=self._copier.gpu, chain=[])
        self._has_begun = True

    def _conclude(self, progress: LoopProgress) -> None:
        """The loop is over. Its epoch goes with it, unless it was a peek or got nothing."""
        has_gone_on = progress.serial == self._connection.publisher.state.reading
        if progress.is_complete or has_gone_on or (progress.taken and progress.is_one_step):
            self._leave(progress)
        elif progress.taken and not any(each is progress for each in self._history.peeks[-1:]):
            self._history.peeks = [*self._peeks()[-_MANY_PEEKS:], progress]

    def _peeks(self) -> list[LoopProgress]:
        return [each for each in self._history.peeks if each.serial > self._connection.publisher.state.done]

    def _leave_if_repeated(self, earlier: LoopProgress, progress: LoopProgress) -> None:
        """A loop that runs again in the same place after one batch is no peek, but an epoch of one step."""
        repeats = [each for each in self._peeks() if each.site == progress.site]
        follows_itself = earlier.taken == 1 and not earlier.is_complete and earlier.site == progress.site
        if not (repeats or follows_itself):
            return
        if progress.site.is_next_of_iter and not (follows_itself and earlier.is_one_step):
            if len(repeats) + 1 < _MANY_PEEKS:
                return
            text = (
                f"this line has peeked at the same batch of {self._connection.label} {len(repeats)} times, so from "
                "now on it uses up an epoch each time; to go through the batches, keep one iterator"
            )
            warnings.warn(text, stacklevel=4)
        progress.is_one_step = follows_itself
        if repeats:
            self._leave(repeats[-1])

    def _leave(self, progress: LoopProgress) -> None:
        publisher, history = self._connection.publisher, self._history
        if progress.server_state is None or (progress.serial <= publisher.state.done and not publisher.has_unpublished):
            return
        if not progress.is_complete and progress.taken != progress.server_state.length:
            history.cut_short = history.cut_short or (progress.server_state.epoch, progress.taken)
        self._connection.segment.leave()
        publisher.publish(done=progress.serial, asking=False)
        self._connection.describe(f"after epoch {progress.server_state.epoch}")

    def drop(self) -> None:
        if self._progress is not None and self._connection.is_open and self._history.latest is self._progress:
            self._conclude(self._progress)

    def _take_first(self, progress: LoopProgress) -> StagedBatch | None:
        """None if the epoch is empty."""
        connection, history = self._connection, self._history
        while True:
            server_state = self._wait_for_an_epoch()
            progress.server_state = history.server_state = server_state
            if history.first_epoch is None:
                history.first_epoch = server_state.epoch
            connection.describe(f"in epoch {server_state.epoch}")
            if server_state.first is None:
                return None
            try:
                connection.first_batch.join({"cpu": server_state.first}, None)
                staged = connection.first_batch.take(0, self._copier)
            except (NotFound, DaemonLost):  # it went with its daemon, or with the server
                connection.publisher.publish(missed=server_state.first[0])
                continue
            except (Closed, PeerLost) as error:
                if error._is_for_earlier_wait:
                    raise
                connection.fail(error)
            finally:
                connection.first_batch.leave()
            connection.poll()  # after an eviction, the memory may have had another batch
            return staged

    def _wait_for_an_epoch(self) -> ServerState:
        connection, history = self._connection, self._history
        trainer_state, deadline = connection.publisher.state, math.inf
        if (
            history.server_state is not None
            and history.server_state.is_last
            and history.server_state.serial <= trainer_state.done
        ):
            connection.poll()
            raise self._no_more_epochs()

        def has_begun(server_state: ServerState) -> bool:
            nonlocal deadline
            if server_state.serial > trainer_state.done and trainer_state.trainer in server_state.members:
                return server_state.first is None or server_state.first[0] != trainer_state.missed
            if (
                history.server_state is None
                and server_state.may_be_endless
                and server_state.serial
                and not server_state.over
            ):
                deadline = min(deadline, time.monotonic() + history.timeout)
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"timed out after {history.timeout:g} s waiting for epoch {server_state.epoch} of "
                        f"{connection.label} to end, since this trainer attached during it; if it never ends, serve "
                        "it with endless=True, or else give attach a longer timeout"
                    )
            return False

        which = "its first epoch"
        if history.server_state is not None:
            which = f"epoch {history.server_state.epoch + (history.server_state.serial <= trainer_state.done)}"
        try:
            return connection.wait_until(has_begun, f"{which} of {connection.label}")
        except EndOfStream:
            raise self._no_more_epochs() from None

    def _no_more_epochs(self) -> EndOfStream:
        history, label = self._history, self._connection.label
        if history.server_state is None:
            return EndOfStream(
                f"the server of {label} finished before this trainer had an epoch; attach sooner, or have the "
                "server wait, with consumers or linger"
            )
        last = history.server_state.epoch
        text = f"{label} has no epoch after {last}, and this trainer's first was {history.first_epoch}"
        if history.cut_short is not None:
            epoch, taken = history.cut_short
            text += f". A loop that is left early uses its epoch up, as one did after {taken} batches of epoch {epoch}"
        return EndOfStream(f"{text}; give the server more epochs")

    def _take_next(self, progress: LoopProgress, count: int) -> StagedBatch | None:
        """None at the end of the epoch."""
        connection, publisher = self._connection, self._connection.publisher
        assert progress.server_state is not None
        if publisher.state.reading != progress.serial:
            publisher.publish(
                reading=progress.serial, asking=False, segment=progress.server_state.segment, gpu=self._copier.gpu
            )
        while progress.segment[0] or self._join_next_segment(progress, count):
            if publisher.state.segment != progress.segment[0]:
                publisher.publish(segment=progress.segment[0], released=count - progress.segment[1])
            connection.poll()
            try:
                staged = self._take_from_segment(progress.server_state, count)
            except EndOfStream:
                progress.segment = 0, 0
                continue
            except PeerLost as error:
                if error._is_for_earlier_wait:
                    raise
                connection.fail(error)
            publisher.publish(released=count + 1 - progress.segment[1], waiting=False)
            return staged
        return None

    def _take_from_segment(self, server_state: ServerState, count: int) -> StagedBatch:
        segment, copier = self._connection.segment, self._copier
        try:
            return segment.take(count, copier, POLL_INTERVAL)
        except TimeoutError:
            pass

        def attempt(timeout: float) -> bool:
            self._connection.poll()
            try:
                segment.take(count, copier, timeout)
            except TimeoutError:
                return False
            return True

        self._connection.keep_waiting(attempt, self._next_batch(server_state))
        return segment.take(count, copier)

    def _next_batch(self, server_state: ServerState) -> str:
        return f"the next batch of epoch {server_state.epoch} of {self._connection.label}"

    def _join_next_segment(self, progress: LoopProgress, count: int) -> bool:
        """False at the end of the epoch."""
        connection, last = self._connection, self._connection.publisher.state.segment
        assert progress.server_state is not None
        awaited = self._next_batch(progress.server_state)
        connection.segment.leave()
        server_state = connection.wait_until(
            lambda new: new.segment > last or new.over or new.serial > progress.serial, awaited
        )
        if server_state.segment == last:
            return False
        try:
            connection.segment.join(server_state.channels, connection.publisher.state.gpu, awaited)
        except (NotFound, Closed) as error:  # a server waits for every trainer that it has not evicted
            connection.fail(error)
        progress.segment = server_state.segment, count
        return True
