"""Runs `on_broken` callbacks on a Python thread, which takes their errors from a notification queue."""

import itertools
import os
import select
import sys
import threading
import traceback
import weakref
from collections.abc import Callable

from . import _native
from ._arguments import wrong_type
from ._errors import PeerLost

THREAD_NAME = "cuev-on-broken"
_Breakable = _native.SharedEvent | _native.Channel | _native.Producer | _native.Consumer


class Subscription:
    """Keeps an `on_broken` callback registered, until it is cancelled or dropped, even if what it watches is closed."""

    def __init__(self, event: _Breakable, callback: Callable[[PeerLost], object]) -> None:
        if not callable(callback):
            raise wrong_type("a callback", "callable", callback)
        self._callback: Callable[[PeerLost], object] | None = callback
        self._native = _dispatcher.subscribe(event, self)

    def cancel(self) -> None:
        """Ends the subscription. It does not wait for a call that is already under way."""
        self._callback = None
        self._native.cancel()


class _Dispatcher:
    """The first subscription starts its thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: _native.NotificationQueue | None = None
        self._keys = itertools.count()
        self._subscriptions: weakref.WeakValueDictionary[int, Subscription] = weakref.WeakValueDictionary()

    def subscribe(self, event: _Breakable, subscription: Subscription) -> _native.Subscription:
        with self._lock:
            if self._queue is None:
                queue = _native.NotificationQueue()
                threading.Thread(target=self._run, args=(queue,), name=THREAD_NAME, daemon=True).start()
                self._queue = queue
            key = next(self._keys)
            self._subscriptions[key] = subscription
        return event.notify_when_broken(self._queue, key)

    def close_inherited(self) -> None:
        self._subscriptions.clear()
        if self._queue is not None:
            self._queue.close_inherited()

    def _run(self, queue: _native.NotificationQueue) -> None:
        poller, readable = select.poll(), (queue.fd(), select.POLLIN)
        poller.register(*readable)
        # If a callback forks, this thread goes on in the child too, where the queue is closed.
        while self is _dispatcher and poller.poll() == [readable]:
            for key, error in queue.take_all():
                assert error is not None
                self._run_callback(key, error)

    def _run_callback(self, key: int, error: _native.PendingError) -> None:
        subscription = self._subscriptions.get(key)
        try:
            if subscription is not None and (callback := subscription._callback) is not None:
                callback(error.deliver())
        except BaseException:  # not even sys.exit() may end the thread that the other callbacks need
            print(f"cuev: an on_broken callback raised\n{traceback.format_exc()}", end="", file=sys.stderr)


def _reset_after_fork() -> None:
    global _dispatcher
    inherited, _dispatcher = _dispatcher, _Dispatcher()
    inherited.close_inherited()


_dispatcher = _Dispatcher()
os.register_at_fork(after_in_child=_reset_after_fork)
