"""Runs `on_broken` callbacks on a Python thread, which the library's own thread wakes through a pipe."""

import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable

from . import _native

_KEY_BYTES = 8


class Subscription:
    """Keeps an `on_broken` callback registered, until it is cancelled or dropped."""

    def __init__(self, event: _native.SharedEvent | _native.Channel, notify: Callable[[], None]) -> None:
        self._notify: Callable[[], None] | None = notify
        self._native = _dispatcher.subscribe(event, self)

    def cancel(self) -> None:
        """Ends the subscription. It does not wait for a call that is already under way."""
        self._notify = None
        self._native.cancel()


class _Dispatcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pipe: tuple[int, int] | None = None
        self._keys = itertools.count()
        self._subscriptions: weakref.WeakValueDictionary[int, Subscription] = weakref.WeakValueDictionary()

    def subscribe(
        self, event: _native.SharedEvent | _native.Channel, subscription: Subscription
    ) -> _native.Subscription:
        with self._lock:
            if self._pipe is None:
                pipe = os.pipe()
                threading.Thread(target=self._run, args=(pipe[0],), name="cuev-on-broken", daemon=True).start()
                self._pipe = pipe
            key = next(self._keys)
            self._subscriptions[key] = subscription
        return event.write_when_broken(self._pipe[1], key)

    def close_inherited(self) -> None:
        for descriptor in self._pipe or ():
            os.close(descriptor)

    def _run(self, descriptor: int) -> None:
        while key := os.read(descriptor, _KEY_BYTES):
            self._notify(int.from_bytes(key, sys.byteorder))

    def _notify(self, key: int) -> None:
        subscription = self._subscriptions.get(key)
        notify = None if subscription is None else subscription._notify
        try:
            if notify is not None:
                notify()
        except BaseException:  # not even sys.exit() may end the thread that the other callbacks need
            print(f"cuev: an on_broken callback raised\n{traceback.format_exc()}", end="", file=sys.stderr)


def _start_afresh() -> None:
    global _dispatcher
    inherited, _dispatcher = _dispatcher, _Dispatcher()
    inherited.close_inherited()


_dispatcher = _Dispatcher()
os.register_at_fork(after_in_child=_start_afresh)
