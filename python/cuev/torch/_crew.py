"""An iterator's workers and their tasks: who gets the next one, whose answer is due, and what a death costs."""

from __future__ import annotations

import itertools
import reprlib
import time
import warnings
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .._errors import PeerLost
from . import _keep_on_cpu, _wire
from ._delivery import Staged, ToCpu
from ._stats import Stats
from ._worker import Slots, Worker
from ._worker_main import Job

_LIVENESS_INTERVAL = 0.2
# For waits that something besides the awaited worker can end.
_POLL_INTERVAL = 0.001

_indices = reprlib.Repr()
_indices.maxlist = _indices.maxtuple = 1024
_indices.maxstring = _indices.maxother = 200


@dataclass(eq=False)
class _Task:
    number: int
    index: int  # of its worker
    encoded: bytes
    answered: bool = False
    batch: Staged | None = None


@dataclass
class _Post:
    worker: Worker
    unanswered: deque[_Task] = field(default_factory=deque)
    load: int = 0  # tasks not yet delivered
    exhausted: bool = False
    resumes: int = 0  # until it has answered them, its answers are an old epoch's
    generation: int = 0

    def doing(self) -> str:
        task = next((task for task in self.unanswered if task.number >= self.worker.begun.value), None)
        key = None if task is None else _wire.decode_task(task.encoded)[1]
        has_no_indices = key is None or (isinstance(key, list) and all(each is None for each in key))
        return "" if has_no_indices else f" while loading samples {_indices.repr(key)}"


@dataclass(frozen=True)
class Settings:
    context: Any
    prefetch_factor: int
    in_order: bool
    timeout: float
    worker_arguments: dict[str, Any]


class Crew:
    delivery: ToCpu

    def __init__(self, settings: Settings, spares: dict[int, Slots], kept: _keep_on_cpu.Names) -> None:
        self._settings = settings
        self._spares = spares
        self._kept = kept
        self._posts: list[_Post] = []
        self._tasks: deque[_Task] = deque()
        self._numbers = itertools.count(1)
        self._checked = time.perf_counter()

    def hire(self, count: int) -> None:
        for index in range(count):
            self._posts.append(_Post(Worker(self._settings.prefetch_factor, self._spares.pop(index, None))))
            self._start(index)

    def _start(self, index: int) -> None:
        post = self._posts[index]
        post.worker.start(
            self._settings.context, Job(index, post.generation, self._kept, self._settings.worker_arguments)
        )

    def is_whole(self) -> bool:
        return bool(self._posts) and all(post.worker.is_alive() for post in self._posts)

    def begin_epoch(self, stats: Stats, restarts: int) -> None:
        self._stats = stats
        self._restarts_left = restarts
        self._turns = itertools.cycle(range(len(self._posts)))
        self._tasks.clear()
        for post in self._posts:
            post.unanswered.clear()
            post.load, post.exhausted = 0, False

    def resume(self, resume: object, kept: _keep_on_cpu.Names) -> None:
        """Persistent workers finish their old tasks first, as PyTorch's do, and so draw the same random numbers."""
        self._kept = kept
        for post in self._posts:
            post.resumes += 1
            post.worker.send(_wire.encode_task(0, (resume, kept)))
        for index, post in enumerate(self._posts):
            patience = _Patience(self)
            while post.resumes > 0:
                self._wait_on(index, patience, _LIVENESS_INTERVAL)

    def assign(self, key: object) -> None:
        """Round robin, as in PyTorch. Out of order, it passes over workers that have their share."""
        active = len(self._posts) if self._settings.in_order else sum(not post.exhausted for post in self._posts)
        for index in itertools.islice(self._turns, len(self._posts)):
            post = self._posts[index]
            if post.exhausted:
                continue
            if self._settings.in_order or post.load < self._settings.prefetch_factor * len(self._posts) // active:
                number = next(self._numbers)
                task = _Task(number, index, _wire.encode_task(number, key))
                self._tasks.append(task)
                post.unanswered.append(task)
                post.load += 1
                post.worker.send(task.encoded)
                return

    def has_tasks(self) -> bool:
        return bool(self._tasks)

    def take(self) -> Staged | None:
        """The next answer. None is a worker's word that its iterable dataset is exhausted."""
        self._check_liveness()
        if (task := self._poll()) is None:
            patience = _Patience(self)
            interval = _LIVENESS_INTERVAL if self._settings.in_order else _POLL_INTERVAL
            while task is None:
                self._wait_on(self._tasks[0].index, patience, interval)
                task = self._poll()
        self._tasks.remove(task)
        post = self._posts[task.index]
        post.load -= 1
        if task.batch is None:
            post.exhausted = True
            post.unanswered.clear()
            self._tasks = deque(other for other in self._tasks if other.index != task.index)
        return task.batch

    def look_ahead(self) -> None:
        """Starts the next batch's upload, if it is there. What goes wrong will do so again in its turn."""
        if self._tasks and self.delivery.looks_ahead:
            try:
                self._poll()
            except RuntimeError as error:
                if getattr(error, "_is_for_earlier_wait", False):
                    raise

    def _poll(self) -> _Task | None:
        candidates = (self._tasks[0],) if self._settings.in_order else self._tasks
        for task in candidates:
            if task.answered:
                return task
        for task in candidates:
            if task is self._posts[task.index].unanswered[0] and self._collect(task.index):
                return task
        return None

    def _collect(self, index: int) -> bool:
        """Takes one answer from a worker, if one is there."""
        post = self._posts[index]
        message = post.worker.peek(0.0)
        if message is None:
            return False
        kind = message.metadata()[:1]
        if post.resumes > 0:
            post.resumes -= kind == _wire.RESUMED
        else:
            task = post.unanswered[0]
            if kind == _wire.BATCH:
                task.batch = self.delivery.stage(post.worker, message)
            post.unanswered.popleft().answered = True
        post.worker.release()
        return True

    def _wait_on(self, index: int, patience: _Patience, interval: float) -> None:
        backlogged = [post.worker.send() for post in self._posts]
        started = time.perf_counter()
        worker = self._posts[index].worker
        worker.peek(min(_POLL_INTERVAL if any(backlogged) else interval, patience.left()))
        self._stats.waiting += time.perf_counter() - started
        if self._collect(index):
            return patience.renew()
        if worker.has_gone:
            self._replace(index)
            return patience.renew()
        self._check_liveness()
        patience.check()

    def _check_liveness(self) -> None:
        now = time.perf_counter()
        if now - self._checked >= _LIVENESS_INTERVAL:
            self._checked = now
            for index, post in enumerate(self._posts):
                if not post.exhausted and not post.worker.is_alive():
                    self._replace(index)

    def _replace(self, index: int) -> None:
        """Keeps what a dead worker had sent, and gives the rest of its tasks to a new one; or raises."""
        post = self._posts[index]
        fate = post.worker.fate()
        while self._collect(index):
            pass
        message = f"DataLoader worker {index} {fate}{post.doing()}"
        if self._restarts_left == 0:
            raise PeerLost(f"{message}; look for a crash or a lack of memory, or set restart_workers")
        self._restarts_left -= 1
        Worker.stop([post.worker])
        post.worker, post.resumes = Worker(self._settings.prefetch_factor, None), 0
        post.generation += 1
        self._start(index)
        for task in post.unanswered:
            post.worker.send(task.encoded)
        warnings.warn(f"{message}; a new one has taken over", stacklevel=1)

    def dismiss(self, hurry: bool = False) -> None:
        posts, self._posts = self._posts, []
        self._tasks.clear()
        try:
            if posts and hasattr(self, "delivery"):
                self.delivery.finish()
        finally:
            Worker.stop([post.worker for post in posts], hurry)
        self._spares.update((index, post.worker.slots) for index, post in enumerate(posts))


class _Patience:
    """The loader's `timeout`, which as in PyTorch starts again whenever any worker answers."""

    def __init__(self, crew: Crew) -> None:
        self._timeout = crew._settings.timeout
        self._posts = crew._posts
        self.renew()

    def _progress(self) -> list[object]:
        return [post.worker.progress() for post in self._posts] if self._timeout else []

    def renew(self) -> None:
        self._deadline = time.perf_counter() + (self._timeout or float("inf"))
        self._seen = self._progress()

    def left(self) -> float:
        return max(self._deadline - time.perf_counter(), 0.0)

    def check(self) -> None:
        if self._progress() != self._seen:
            self.renew()
        elif self.left() == 0:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
