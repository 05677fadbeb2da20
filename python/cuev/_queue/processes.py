"""Tells queues what `multiprocessing` knows of its children, for which it has no hooks."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import threading
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

from cuev import _native
from cuev._errors import Error
from cuev._wrapping import wrap

from .reachable import given_to

# After this, a token has expired anyway.
_TOKEN_LIFETIME_MS = 600_000


class Holder(Protocol):
    _queue: _native.Queue
    _client: _native.Client

    def _reopen(self, token: str) -> None: ...


class _Start(threading.local):
    """The tokens for the process that this thread is starting."""

    tokens: list[tuple[Holder, str]] | None = None
    is_fork = False


_start = _Start()
_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
# For each child that has tokens, whether its end will be no failure.
_is_finished: dict[int, bool] = {}


def share(holder: Holder) -> str:
    token = holder._queue.share()
    if _start.tokens is not None:
        _start.tokens.append((holder, token))
    return token


def _revoke_at_end(sentinel: int, pid: int, tokens: list[tuple[_native.Client, str]]) -> None:
    """A child may die before it has its queues, as when its imports fail."""
    watcher = select.poll()
    watcher.register(sentinel)
    has_ended = watcher.poll(_TOKEN_LIFETIME_MS)
    os.close(sentinel)
    died = not _is_finished.pop(pid, False)
    for client, token in tokens if has_ended else []:
        with contextlib.suppress(Error):
            client.revoke(token.encode(), died)


def _start_process(start: Callable[..., None], process: Any) -> None:
    tokens = _start.tokens = []
    try:
        start(process)
    finally:
        _start.tokens = None
    if tokens:
        _is_finished[process.pid] = False
        arguments = os.dup(process.sentinel), process.pid, [(holder._client, token) for holder, token in tokens]
        threading.Thread(target=_revoke_at_end, args=arguments, name="cuev-child", daemon=True).start()


def _launch_by_fork(launch: Callable[..., None], popen: Any, process: Any) -> None:
    """The child gets tokens, as a spawned one does by pickling. So the others know that it is coming, and its queues
    last until it has come. It can use any other too, but nobody waits for it there."""
    for holder in given_to(process, list(_holders)):
        with contextlib.suppress(Error):  # such as a closed one
            share(holder)
    _start.is_fork = True
    try:
        launch(popen, process)
    finally:
        _start.is_fork = False


def _reopen_in_child() -> None:
    tokens = _start.tokens if _start.is_fork else None
    _start.tokens, _start.is_fork = None, False
    for holder, token in tokens or []:
        with contextlib.suppress(Error):  # its first use then says what is wrong
            holder._reopen(token)


def _terminate_pool(terminate: Callable[..., None], pool: Any) -> None:
    """Leaving a pool's `with` block kills its workers, which is no failure once every task is done."""
    # A result wakes its waiter just before it leaves the cache.
    is_done = all(hasattr(job, "ready") and job.ready() for job in list(pool._cache.values()))
    workers = list(pool._pool) if is_done else []
    for pid in (worker.pid for worker in workers if isinstance(worker, BaseProcess) and worker.pid):
        if pid in _is_finished:
            _is_finished[pid] = True
        for holder in list(_holders):
            holder._queue.expect_end_of(pid)
    terminate(pool)


@functools.cache
def _install() -> None:
    from multiprocessing import pool, popen_fork  # a program with no queue need not load them

    wrap(BaseProcess, "start", _start_process)
    wrap(popen_fork.Popen, "_launch", _launch_by_fork)
    wrap(pool.Pool, "terminate", _terminate_pool)
    os.register_at_fork(after_in_child=_reopen_in_child)


def track(holder: Holder) -> None:
    _install()
    _holders.add(holder)
