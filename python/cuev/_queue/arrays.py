"""NumPy and CuPy arrays. `send` adds an array's memory, and returns what `receive` needs to make one like it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from cuev import _streams

from .transfer import Home, Incoming, Outgoing, home_of

# Its dtype, shape, order and home.
Description: TypeAlias = tuple[Any, tuple[int, ...], str, Home]


def send(array: Any, is_cupy: bool, outgoing: Outgoing) -> Description:
    # A dtype's code is much quicker to pickle.
    dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    is_dense = order == "F" or array.flags.c_contiguous
    if not is_cupy:
        dense = array if is_dense else array.copy()
        outgoing.add(dense, [dense])
        return dtype, array.shape, order, None

    gpu = outgoing.route_through(home := array.device.id)
    if not is_dense:
        with array.device:
            array = array.copy()
    if home != gpu:
        array = _moved(array, gpu)
    outgoing.add(array, [(array.data.ptr, array.nbytes, True)], _streams.cupy_current(gpu))
    return dtype, array.shape, order, home_of(home)


def _moved(array: Any, gpu: int) -> Any:
    """CuPy does not order a copy between GPUs with the streams of either."""
    import cupy

    with array.device:
        cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Device(gpu):
        moved = array.copy(order="K")
        cupy.cuda.get_current_stream().synchronize()
    return moved


def receive(description: Description, incoming: Incoming) -> Callable[[], Any]:
    """Returns what gives the array once it has been copied. NumPy's arrays stay on the host."""
    dtype, shape, order, home = description
    goal = None if home is None else incoming.route.goal_of(home)
    if goal is None:
        import numpy

        array = numpy.empty(shape, dtype, order)  # type: ignore[call-overload]
        incoming.add([array])
        return lambda: array

    import cupy

    with cupy.cuda.Device(gpu := incoming.route.landing_of(True, goal)):
        array = cupy.empty(shape, dtype, order)
    incoming.add([(array.data.ptr, array.nbytes, True)], _streams.cupy_current(array.device.id))
    return lambda: array if gpu == goal else _moved(array, goal)
