"""Finds trainers that wait for each other through shared loaders, by edge chasing.

A thread that waits for one loader tells the servers of its other loaders, in a chain that starts with its own wait. A
server that is held up by such a trainer passes the chain to those that it keeps waiting, and they put their own waits
in front. A thread that finds its own wait in a chain is in a cycle. No wait has the id of another, so a chain that is
out of date closes no cycle.
"""

from __future__ import annotations

import os
import secrets
import sys
import sysconfig
import threading
import time
import traceback
from typing import Any, NamedTuple

from cuev._errors import Error

from .wording import loader_label

_LONGEST_CHAIN = 32
# One trainer's error ends a cycle. The others raise theirs only if it has not, as when that one is stopped.
_OTHER_TRAINER_DELAY = 3.0
# Another thread might yet take up the loader that holds the rest up.
_OTHER_THREAD_DELAY = 30.0

# How much longer than `evict_after` a server gives a trainer that waits for another loader.
_TO_FIND_A_CYCLE = 3.0
_TO_END_A_CYCLE = 2 * _OTHER_THREAD_DELAY


class Deadlock(Error, RuntimeError):
    """Trainers wait for each other, each on a different shared loader. Nothing was taken."""


class Wait(NamedTuple):
    id: str
    pid: int
    loader: str
    awaited: str
    is_only_thread: bool


def _waits(chain: list[Any]) -> list[Wait]:
    return [Wait(*each) for each in chain]


def eviction_delay(chain: list[Any], loader: str) -> float:
    """An eviction would end a cycle too, but hide its cause."""
    if any(wait.loader == loader for wait in _waits(chain)):
        return _TO_END_A_CYCLE
    return _TO_FIND_A_CYCLE if chain else 0.0


def _is_library(path: str) -> bool:
    return path.startswith((sysconfig.get_path("stdlib"), "<frozen")) or "-packages/" in path


def _is_only_thread() -> bool:
    """Apart from libraries' helpers, such as a progress bar's or a queue's."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or (frame := frames.get(thread.ident or 0)) is None:
            continue
        if not thread.daemon or not all(
            _is_library(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)
        ):
            return False
    return True


class DeadlockDetector:
    """For one wait of one thread."""

    def __init__(self, loader: str, awaited: str) -> None:
        self._id, self._loader, self._awaited = secrets.token_hex(8), loader, awaited
        self._found_at: float | None = None

    def extend(self, chain: list[Any]) -> list[Wait]:
        """The chain that starts with this wait, given the one that it waits for. Raises if that is a cycle."""
        waits = _waits(chain)
        ids = [wait.id for wait in waits]
        own = Wait(self._id, os.getpid(), self._loader, self._awaited, _is_only_thread())
        if self._id not in ids:
            self._found_at = None
            return [own, *waits][:_LONGEST_CHAIN]
        cycle = [own, *waits[: ids.index(self._id)]]
        self._found_at = self._found_at or time.monotonic()
        delay = 0.0 if all(wait.is_only_thread for wait in cycle) else _OTHER_THREAD_DELAY
        if self._id != max(wait.id for wait in cycle):
            delay += _OTHER_TRAINER_DELAY
        if time.monotonic() - self._found_at >= delay:
            raise Deadlock(_explain(cycle))
        return cycle


def _explain(cycle: list[Wait]) -> str:
    steps = [f"waits for {wait.awaited}, which is held up by" for wait in cycle]
    holders = [f"the trainer with pid {wait.pid}, which" for wait in cycle[1:]]
    path = " ".join(f"{step} {holder}" for step, holder in zip(steps, [*holders, "this one"], strict=True))
    loaders = " and ".join(dict.fromkeys(loader_label(wait.loader) for wait in cycle))
    advice = f"have every trainer turn to {loaders} at the same steps, or give each a loader of its own"
    if len(cycle) == 1:
        advice = "it has attached twice, so close one of the two"
    return f"deadlock: this trainer (pid {cycle[0].pid}) {path}; {advice}"
