"""Times a pool's wait for its workers."""

from __future__ import annotations

import time

from cuev import _native

from .worker import WorkerState

LIVENESS_INTERVAL = 0.2
# For waits that something besides the awaited worker can end.
SHORT_WAIT = 0.001


class AnswerWait:
    """Splits a wait into slices. The loader's `timeout`, as in PyTorch, starts again whenever any worker answers."""

    def __init__(self, states: list[WorkerState], tasks: _native.TaskQueue, timeout: float) -> None:
        self._timeout = timeout
        self._states, self._tasks = states, tasks
        self._unsent = 0
        self._started = time.perf_counter()
        self._pause = SHORT_WAIT
        self.renew()

    def _progress(self) -> list[object]:
        if not self._timeout:
            return []
        workers = [state.worker for index, state in enumerate(self._states) if not self._tasks.is_exhausted(index)]
        return [(worker.receiver.progress(), worker.process.status.batches_to_replay) for worker in workers]

    def renew(self) -> None:
        self._deadline = time.perf_counter() + (self._timeout or float("inf"))
        self._seen = self._progress()

    def next_slice(self) -> float:
        """Sends on the tasks that did not fit their sockets, and comes back to them soon while workers read them."""
        unsent = sum(state.worker.task_socket.flush() for state in self._states)
        self._pause = min(1.25 * self._pause, 50 * SHORT_WAIT) if unsent == self._unsent else SHORT_WAIT
        self._unsent = unsent
        return min(self._pause if unsent else LIVENESS_INTERVAL, max(self._deadline - time.perf_counter(), 0.0))

    def so_far(self) -> float:
        return time.perf_counter() - self._started

    def has_timed_out(self) -> bool:
        if self._progress() != self._seen:
            self.renew()
        return time.perf_counter() >= self._deadline
