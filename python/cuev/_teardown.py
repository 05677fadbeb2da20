"""Lets the interpreter end while a stream is stuck on a broken `ipc` event.

Freeing GPU memory or unloading a kernel waits for every stream. So the frameworks' objects are left to the system,
and all others are destroyed as usual.
"""

import atexit
import gc
import threading

from . import _native

GPU_FRAMEWORKS = frozenset({"cuda", "cupy", "cupy_backends", "cupyx", "torch"})


def _leak_gpu_objects() -> None:
    if not _native.has_stuck_stream():
        return
    import ctypes  # some builds of Python lack it

    tracked = gc.get_objects()
    everything = tracked + gc.get_referents(*tracked)
    kinds = {kind for kind in set(map(type, everything)) if str(kind.__module__).partition(".")[0] in GPU_FRAMEWORKS}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([each for each in everything if type(each) in kinds]))


class _AfterExitHandlers:
    """`atexit` drops its arguments once the last handler has run."""

    def __del__(self) -> None:
        _native.limit_exit()


def install() -> None:
    # Registered last, it runs before CuPy's handler, which unloads kernels.
    threading._register_atexit(atexit.register, _leak_gpu_objects)  # type: ignore[attr-defined]
    atexit.register(id, _AfterExitHandlers())
