"""Lets the interpreter end while a stream is stuck on a broken `ipc` event.

Freeing GPU memory or unloading a kernel waits for every stream. So the frameworks' objects are left to the system,
and all others are destroyed as usual.
"""

import atexit
import gc

from . import _native

_FRAMEWORKS = ("cuda", "cupy", "cupy_backends", "cupyx", "torch")


def _keep_gpu_objects_for_good() -> None:
    import ctypes  # some builds of Python lack it

    tracked = gc.get_objects()
    everything = tracked + gc.get_referents(*tracked)
    kinds = {kind for kind in set(map(type, everything)) if str(kind.__module__).partition(".")[0] in _FRAMEWORKS}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([each for each in everything if type(each) in kinds]))


class _AfterExitHandlers:
    """`atexit` drops its arguments once the last handler has run."""

    def __del__(self) -> None:
        if _native.limit_exit():
            _keep_gpu_objects_for_good()


def install() -> None:
    atexit.register(id, _AfterExitHandlers())
