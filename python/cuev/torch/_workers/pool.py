"""An iterator's workers and their tasks: how answers are waited for and collected, and what a death costs.

An interrupt may come between any two bytecodes. So within an epoch each step is one assignment or can be repeated, and
a step that is neither sets `failure` while it runs.
"""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

from cuev import _native
from cuev._errors import Closed, Error, PeerLost, TimeoutError
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import NO_KEY, SamplerKeys
from cuev.torch._base.stats import Stats
from cuev.torch._batch.copiers import CpuCopier, StagedBatch
from cuev.torch._batch.keep_on_cpu import KeptNames
from cuev.torch._batch.slot_memory import SlotMemory
from cuev.torch._resume.fetcher import Place
from cuev.torch._resume.progress import Progress, Step
from cuev.torch._resume.saved import SavedEpoch

from . import protocol
from .answer_wait import LIVENESS_INTERVAL, SHORT_WAIT, AnswerWait
from .worker import Worker, WorkerState
from .worker_main import EXIT_TIMEOUT, WorkerConfig

_SAMPLES_IN_A_LINE = 24


@dataclass(frozen=True)
class PoolSettings:
    context: Any
    workers: int
    prefetch_factor: int
    persistent: bool
    in_order: bool
    timeout: float


class WorkerPool:
    copier: CpuCopier

    def __init__(self, settings: PoolSettings, spares: dict[int, SlotMemory], kept: KeptNames) -> None:
        self.failure: tuple[type[Error], str] | None = None  # so that an epoch that cannot go on never looks finished
        self.processes: list[Any] = []
        self.is_shut_down = False
        self.saw_ctrl_c = False
        self._settings = settings
        self._most_tasks = settings.prefetch_factor * settings.workers  # but for those that a state had pending
        self._spares = spares
        self._kept = kept
        self._states: list[WorkerState] = []
        self._tasks = _native.TaskQueue(settings.workers, self._most_tasks, settings.in_order)
        self.advance = self._tasks.advance
        self._places: list[Place] = []  # of persistent workers, at the start of an epoch
        self._checked = time.perf_counter()

    def start(self, worker_arguments: dict[str, Any], places: list[Place] | None) -> None:
        self._worker_arguments = worker_arguments
        for index in range(self._settings.workers):
            self._states.append(WorkerState(Worker(self._settings.prefetch_factor, self._spares.pop(index, None))))
            self._start_worker(index, places[index] if places else None)

    def _start_worker(self, index: int, place: Place | None) -> None:
        state = self._states[index]
        config = WorkerConfig(index, state.generation, self._kept, self._worker_arguments, place)
        self._tasks.connect(index, state.worker.task_socket)
        state.worker.start(self._settings.context, config)
        self.processes[index : index + 1] = [state.worker.process.handle]

    def is_healthy(self) -> bool:
        return not (self.is_shut_down or self.failure) and all(
            state.worker.process.is_alive() for state in self._states
        )

    def begin_epoch(self, stats: Stats, restarts: int) -> None:
        self._stats = stats
        self._restarts_left = restarts
        self._tasks.clear()
        for state in self._states:
            if state.worker.receiver.awaited:
                state.worker.receiver.describe("")

    def continue_workers(self, resume: object, kept: KeptNames) -> list[Place]:
        """Persistent workers finish their old tasks first, as PyTorch's do, and so draw the same random numbers."""
        self._places[:] = [Place()] * len(self._states)
        self._kept = kept
        old = [state.worker for state in self._states]
        number = self._tasks.send_to_all(protocol.encode_key((resume, kept)))
        for index, worker in enumerate(old):
            wait = AnswerWait(self._states, self._tasks, self._settings.timeout)
            while worker is self._states[index].worker and worker.receiver.answer.latest < number:
                self._wait_on([index], wait)
        return list(self._places)

    def prefetch(self, keys: SamplerKeys, progress: Progress, saved: SavedEpoch | None) -> None:
        self._keys, self._progress = keys, progress
        if saved is not None:
            for order, pending in enumerate(saved.pending, -len(saved.pending)):
                self._assign(Step(order, pending["worker"], protocol.encode_key(pending["key"])))
            self._tasks.latest_worker = saved.latest_worker
        for _ in range(self._most_tasks - len(self._tasks)):
            if (step := self._next_step([])) is not None:
                self._assign(step)

    def _next_step(self, drawn: list[Any]) -> Step | None:
        key = self._progress.draw(self._keys, drawn)
        if key is NO_KEY or (index := self._tasks.next_worker()) is None:
            return None
        return self._progress.step_for(index, protocol.encode_key(key))

    def _assign(self, step: Step) -> None:
        self._progress.add(step)
        self._tasks.add(step.worker, step.key, step)

    def current_batch(self) -> tuple[StagedBatch, Step] | None:
        """The next batch, and the same one again until `advance`. None at the end of the epoch."""
        tasks = self._tasks
        if time.perf_counter() - self._checked >= LIVENESS_INTERVAL and tasks and not tasks.has_current():
            self._check_liveness()
        while True:
            while (task := tasks.current()) is None:
                if not tasks:
                    self._keys.check_none_is_lost()
                    self._progress.is_over |= not self.is_shut_down  # which another thread may have done
                    return None
                self._await_answer()
            batch, step = task.batch, task.step
            if batch is None:  # the worker's iterable dataset is exhausted
                self._progress.end_worker(step)
                tasks.mark_exhausted(step.worker)
                if not self._settings.persistent:
                    self._states[step.worker].worker.hang_up()
            if tasks.wants_successor():
                task.successor = successor = task.successor or self._next_step(task.drawn)
                if successor is not None:
                    task.drawn.clear()  # the collector cannot see into a task
                    self._assign(successor)
            if batch is not None:
                self._progress.offer(step)
                return batch, step
            tasks.advance()

    def _await_answer(self) -> None:
        if self._poll() is None:
            wait = AnswerWait(self._states, self._tasks, self._settings.timeout)
            while self._poll() is None and (awaited := self._tasks.awaited()):
                self._wait_on(awaited, wait)

    def look_ahead(self) -> StagedBatch | None:
        """Stages the next batch, if it is there. What goes wrong will do so again in its turn."""
        try:
            task = self._poll()
        except (Error, RuntimeError) as error:
            if is_interruption(error):
                raise
            return None
        return None if task is None else task.batch

    def _poll(self) -> _native.Task | None:
        tasks = self._tasks
        while (task := tasks.upcoming()) is None and any(map(self._collect, tasks.awaited())):
            pass
        return task

    def _collect(self, index: int) -> bool:
        """Takes one answer from a worker, if one is there. It drops an old epoch's, and one that it has had."""
        receiver = self._states[index].worker.receiver
        if not receiver.peek(0.0):
            return False
        answer = receiver.answer
        if (task := self._tasks.unanswered(answer.task)) is not None:
            task.batch = receiver.copy_out(self.copier)
            task.step.note = answer.note()
            task.answered = True
        elif answer.kind == protocol.RESUMED:
            self._places[index] = Place().after(answer.note())
        receiver.release()
        return True

    def _wait_on(self, indices: list[int], wait: AnswerWait) -> None:
        """For a short while, or until one of these workers answers."""
        index, timeout = indices[0], wait.next_slice()
        if wait.so_far() >= LIVENESS_INTERVAL:
            for each in indices:
                if not (receiver := self._states[each].worker.receiver).awaited:
                    receiver.describe(self._describe_work(each))
        started = time.perf_counter()
        if len(indices) > 1:
            if wait.so_far() >= SHORT_WAIT:  # for a short wait, watching them all costs more than it saves
                index = self._first_ready(indices, timeout)
            timeout = min(timeout, SHORT_WAIT)
        receiver = self._states[index].worker.receiver
        receiver.peek(timeout)
        self._stats.waiting += time.perf_counter() - started
        if self._collect(index):
            return wait.renew()
        if receiver.has_gone:
            self._replace(index)
            return wait.renew()
        self._check_liveness()
        if wait.has_timed_out():
            awaited = self._describe_work(indices[0])
            raise RuntimeError(f"DataLoader timed out after {self._settings.timeout} seconds, waiting for {awaited}")

    def _first_ready(self, indices: list[int], timeout: float) -> int:
        try:
            waitables = [self._states[index].worker.receiver.waitable() for index in indices]
            return indices[_native.wait_any(waitables, timeout)]
        except TimeoutError:
            return indices[0]

    def _unanswered(self, index: int) -> list[_native.Task]:
        return [task for task in self._tasks.tasks_of(index) if not task.answered]

    def _describe_work(self, index: int) -> str:
        if tasks := self._unanswered(index):
            samples = protocol.describe_key(tasks[0].step.key, _SAMPLES_IN_A_LINE)
            return f"DataLoader worker {index} to load {samples or 'its next batch'}"
        return f"DataLoader worker {index} to finish the previous epoch's batches"

    def _check_liveness(self) -> None:
        now = time.perf_counter()
        if now - self._checked >= LIVENESS_INTERVAL:
            for index, state in enumerate(self._states):
                if not state.worker.process.is_alive() and not self._tasks.is_exhausted(index):  # it reaps those too
                    self._replace(index)
            self._checked = now

    def _fail(self, kind: type[Error], message: str) -> NoReturn:
        self.failure = kind, message
        raise kind(message)

    def _replace(self, index: int) -> None:
        """Keeps what a dead worker had sent, and gives the rest of its tasks to a new one; or raises."""
        state = self._states[index]
        process = state.worker.process
        process.await_exit(time.monotonic() + EXIT_TIMEOUT)
        while self._collect(index):
            pass
        tasks = self._unanswered(index)
        begun = [task.step.key for task in tasks if task.number >= process.status.begun]
        samples = protocol.describe_key(begun[0]) if begun else ""
        message = f"DataLoader worker {index} {process.describe_exit()}{samples and ' while loading '}{samples}"
        if process.was_interrupted() and (self._restarts_left == 0 or not self._tasks):
            self.saw_ctrl_c = True
            self._fail(Closed, f"{message}, so this epoch cannot go on; call iter() again for new workers")
        if self._restarts_left == 0:
            self._fail(PeerLost, f"{message}; look for a crash or a lack of memory, or set restart_workers")
        earlier, self.failure = self.failure, (Closed, f"{message}, and replacing it failed; call iter() again")
        self._restarts_left -= 1
        Worker.stop([state.worker])
        state.worker = Worker(self._settings.prefetch_factor, None)
        state.generation += 1
        self._start_worker(index, self._latest_place(index).of_dataset_alone())
        for task in tasks:
            state.worker.task_socket.send(task.number, task.step.key)
        self.failure = earlier
        warnings.warn(f"{message}; a new one has taken over", stacklevel=1)

    def _latest_place(self, index: int) -> Place:
        place = self._progress.places_at(0)[index]
        for task in self._tasks.tasks_of(index):
            place = place.after(task.step.note)
        return place

    def shut_down(self, hurry: bool = False) -> None:
        """If it is interrupted, a second call finishes it."""
        self.is_shut_down = True
        self._tasks.clear()
        try:
            if self._states and hasattr(self, "copier"):
                self.copier.finish()
        finally:
            Worker.stop([state.worker for state in self._states], hurry)
        states, self._states = self._states, []
        self._spares.update((index, state.worker.receiver.slots) for index, state in enumerate(states))

    def drop_references(self) -> None:
        """Drops what it still holds after `shut_down`."""
        self.processes, self._spares, self._keys = [], {}, SamplerKeys(iter(()))
