"""Makes a `multiprocessing` child's end a normal exit. Forked ones leave through `os._exit`, which is dying."""

import multiprocessing
import multiprocessing.util
import threading

from . import _native

# After the finalizers that flush queues, which may still pickle events.
_LAST = -1000


def _finish() -> None:
    # The child would join its other threads only after this, and they may still record.
    getattr(threading, "_shutdown", lambda: None)()
    _native.prepare_for_exit()


def _register(_module: object = None) -> None:
    multiprocessing.util.Finalize(None, _finish, exitpriority=_LAST)


def install() -> None:
    # A new child drops the finalizers that it inherits, and then runs the after-fork calls.
    multiprocessing.util.register_after_fork(_native, _register)
    if multiprocessing.parent_process() is not None:
        _register()
