"""Makes a process's exit wait until the GPU has copied in all that it has put, as `multiprocessing`'s queue does."""

import contextlib
import math
import multiprocessing.util
import os
import weakref

from cuev import _native
from cuev._errors import TimeoutError

# That of `multiprocessing.Queue`'s own wait.
_PRIORITY = -5

_queues: set[_native.Queue] = set()
os.register_at_fork(after_in_child=_queues.clear)


def _flush_all() -> None:
    while _queues:
        _queues.pop().flush(math.inf)


def _close(queue: _native.Queue) -> None:
    queue.close()
    with contextlib.suppress(TimeoutError):
        queue.flush(0)
        _queues.discard(queue)


def add(owner: object, queue: _native.Queue) -> None:
    """However long the GPU takes: the library itself would give it only 10 s. The queue still closes with `owner`."""
    if queue in _queues:
        return
    if not _queues:
        multiprocessing.util.Finalize(None, _flush_all, exitpriority=_PRIORITY)
    _queues.add(queue)
    weakref.finalize(owner, _close, queue).atexit = False


def remove(queue: _native.Queue) -> None:
    _queues.discard(queue)
