"""Makes a `multiprocessing` child's end a normal exit. Forked ones leave through `os._exit`, which is dying."""

import multiprocessing
import multiprocessing.util
import threading

from . import _native

# After the finalizers that flush queues, which may still pickle events.
_LAST_PRIORITY = -1000


def _threads_to_join() -> list[threading.Thread]:
    this = threading.current_thread()
    return [
        thread for thread in threading.enumerate() if thread is not this and not thread.daemon and thread.is_alive()
    ]


def _prepare_after_other_threads() -> None:
    while others := _threads_to_join():
        others[0].join()
    _native.prepare_for_exit()


def _prepare_for_exit() -> None:
    # Before 3.12.4, a child joins its threads only after this, and they may still record. It then joins ours too.
    if _threads_to_join():
        threading.Thread(target=_prepare_after_other_threads, name="cuev-exit", daemon=False).start()
    else:
        _native.prepare_for_exit()


def _register(_module: object = None) -> None:
    multiprocessing.util.Finalize(None, _prepare_for_exit, exitpriority=_LAST_PRIORITY)


def install() -> None:
    # A new child drops the finalizers that it inherits, and then runs the after-fork calls.
    multiprocessing.util.register_after_fork(_native, _register)
    if multiprocessing.parent_process() is not None:
        _register()
