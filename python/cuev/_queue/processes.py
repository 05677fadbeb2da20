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
from types import CodeType, FunctionType, ModuleType
from typing import Any, Protocol

from cuev import _native
from cuev._errors import Error, TimeoutError

# A child that the search misses can still use the queue, but nobody waits for its first put.
_DEEPEST_SEARCH = 8
_WIDEST_SEARCH = 1000
_LARGEST_LEVEL = 20_000
# That of `multiprocessing.Queue`'s own wait.
_EXIT_PRIORITY = -5


class Holder(Protocol):
    def _share(self) -> str: ...
    def _reopen(self, token: str) -> None: ...


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_forking = threading.local()
_filling: set[_native.Queue] = set()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _referents(value: object) -> list[object]:
    """A function leads only to the globals that it names."""
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, *map(value.__globals__.get, _names_in(value.__code__))]
    return [] if isinstance(value, ModuleType | type) else gc.get_referents(value)[:_WIDEST_SEARCH]


def _holders_given_to(process: Any) -> Iterator[Holder]:
    """Those that its arguments, its attributes and its code lead to."""
    wanted = {id(holder): holder for holder in list(_holders)}
    level: list[object] = [*vars(process).values(), type(process).run]
    seen: set[int] = set()
    for _ in range(_DEEPEST_SEARCH):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        yield from (wanted.pop(key) for key in wanted.keys() & fresh.keys())
        if not wanted:
            return
        level = list(itertools.islice(itertools.chain.from_iterable(map(_referents, fresh.values())), _LARGEST_LEVEL))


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
