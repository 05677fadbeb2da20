"""What a queue needs of a process's start and end."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import multiprocessing.popen_fork
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, Protocol

from cuev import _native
from cuev._errors import Error, TimeoutError

_DEEPEST_SEARCH = 6
_WIDEST_SEARCH = 1000
# That of `multiprocessing.Queue`'s own wait.
_EXIT_PRIORITY = -5


class Holder(Protocol):
    def _share(self) -> str: ...
    def _reopen(self, token: str) -> None: ...


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_forking = threading.local()
_filling: set[_native.Queue] = set()


def _referents(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__]
    return [] if isinstance(value, ModuleType | type) else gc.get_referents(value)[:_WIDEST_SEARCH]


def _holders_given_to(process: Any) -> Iterator[Holder]:
    """Those among its arguments and attributes, or the globals of what it runs."""
    wanted = {id(holder): holder for holder in list(_holders)}
    runs = getattr(process, "_target", None) or process.run
    level: list[object] = [*vars(process).values(), *getattr(runs, "__globals__", {}).values()]
    seen: set[int] = set()
    for _ in range(_DEEPEST_SEARCH):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        yield from (wanted.pop(key) for key in wanted.keys() & fresh.keys())
        if not wanted:
            return
        level = list(
            itertools.islice(itertools.chain.from_iterable(map(_referents, fresh.values())), _WIDEST_SEARCH**2 // 10)
        )


def _reopen_in_child() -> None:
    global _filling
    _filling = set()
    for holder, token in vars(_forking).pop("tokens", ()):
        with contextlib.suppress(Error):  # its first use then says what is wrong
            holder._reopen(token)


@functools.cache
def _hook_forks() -> None:
    """A forked child gets a token, as a spawned one does by pickling. So the others know that it is coming, and
    the queue lasts until it has come."""
    launch = multiprocessing.popen_fork.Popen._launch  # type: ignore[attr-defined]

    @functools.wraps(launch)
    def hooked(popen: Any, process: Any) -> None:
        _forking.tokens = []
        try:
            for holder in _holders_given_to(process):
                with contextlib.suppress(Error):
                    _forking.tokens.append((holder, holder._share()))
            launch(popen, process)
        finally:
            vars(_forking).pop("tokens", None)

    multiprocessing.popen_fork.Popen._launch = hooked  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=_reopen_in_child)


def hand_to_forks(holder: Holder) -> None:
    _hook_forks()
    _holders.add(holder)


def _flush_all() -> None:
    while _filling:
        _filling.pop().flush(float("inf"))


def flush_at_exit(holder: Holder, queue: _native.Queue) -> None:
    """However long the GPU takes. The library itself would give it only 10 s."""
    if queue in _filling:
        return
    if not _filling:
        multiprocessing.util.Finalize(None, _flush_all, exitpriority=_EXIT_PRIORITY)
    _filling.add(queue)
    weakref.finalize(holder, _close, queue).atexit = False


def _close(queue: _native.Queue) -> None:
    queue.close()
    with contextlib.suppress(TimeoutError):
        queue.flush(0)
        _filling.discard(queue)


def do_not_flush_at_exit(queue: _native.Queue) -> None:
    _filling.discard(queue)
