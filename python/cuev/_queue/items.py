"""Turns an object into an item's parts, and back.

An item with one part is a pickle. Otherwise the first part describes the rest: the pieces of the pickle, and then the
memory of the arrays and tensors, for which the pickle has only numbers.
"""

from __future__ import annotations

import enum
import functools
import pickle
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType, SimpleNamespace
from typing import Any

from cuev import _native
from cuev._errors import PeerLost

from . import arrays
from .transfer import Destination, Incoming, Outgoing

# Clearing a pickler's memo takes as long as its largest object ever made it.
_LARGEST_FOR_REUSE = 4096


class _Kind(enum.Enum):
    NUMPY = enum.auto()
    CUPY = enum.auto()
    TORCH = enum.auto()
    TORCH_STORAGE = enum.auto()
    OTHER = enum.auto()


@functools.cache
def _tensors() -> ModuleType:
    from cuev.torch._batch import queue_tensors

    return queue_tensors


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: type) -> _Kind:
    """A framework that has made a value has been imported."""
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _Kind.NUMPY
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return _Kind.CUPY
    if any(str(base.__module__).partition(".")[0] == "torch" for base in kind.__mro__):
        if issubclass(kind, _tensors().TYPES):
            return _Kind.TORCH
        if kind is sys.modules["torch"].UntypedStorage:
            return _Kind.TORCH_STORAGE
    return _Kind.OTHER


class _Loading(threading.local):
    """The arrays of the pickle that this thread is loading, and then the list of its tensors."""

    values: Any = None


_loading = _Loading()


def _array(index: int) -> Any:
    return _loading.values[index]


def _tensor(index: int) -> Any:
    return _loading.values[-1][index]


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.arrays: list[tuple[Any, bool]] = []
        self.tensors: list[Any] = []
        super().__init__(SimpleNamespace(write=self.pieces.append), 5)

    def reducer_override(self, value: Any) -> Any:
        kind = _kind_of(type(value))  # type: ignore[arg-type]
        if kind is _Kind.TORCH:
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        if kind is _Kind.CUPY or (kind is _Kind.NUMPY and not value.dtype.hasobject):
            self.arrays.append((value, kind is _Kind.CUPY))
            return _array, (len(self.arrays) - 1,)
        if kind is _Kind.TORCH_STORAGE:
            return _tensors().reduce_storage(value)
        # Such as that of a connection. Modules go on adding to them.
        reducers: dict[type, Callable[[Any], Any]] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        reduce = reducers.get(type(value))
        return NotImplemented if reduce is None else reduce(value)


_idle_picklers: list[_Pickler] = []


def pack(value: object) -> list[bytes] | Outgoing:
    """The item's one part, or all of them. Arrays are not yet copied."""
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.dump(value)
    pieces = pickler.pieces
    if len(pieces) == 1 and not pickler.arrays and not pickler.tensors:
        packed: list[bytes] | Outgoing = pieces.copy()
    else:
        packed = outgoing = Outgoing()
        outgoing.parts = [b"", *pieces]
        of_arrays = [arrays.send(array, is_cupy, outgoing) for array, is_cupy in pickler.arrays]
        of_tensors = _tensors().send(pickler.tensors, outgoing) if pickler.tensors else None
        outgoing.parts[0] = pickle.dumps((len(pieces), of_arrays, of_tensors), 5)
        pickler.arrays.clear()
        pickler.tensors.clear()
    if len(pieces) == 1 and len(pieces.pop()) <= _LARGEST_FOR_REUSE:
        pickler.clear_memo()
        _idle_picklers.append(pickler)
    return packed


# Most programs send the same few shapes again and again.
_load_description = functools.lru_cache(maxsize=64)(pickle.loads)


def _copy_out(incoming: Incoming, of_arrays: Any, of_tensors: Any) -> list[Callable[[], Any]]:
    """Returns what gives each array, and then what gives the tensors."""
    getters = [arrays.receive(description, incoming) for description in of_arrays]
    getters.append(list if of_tensors is None else _tensors().receive(of_tensors, incoming))
    incoming.copy()
    return getters


def _load_with(body: bytes, getters: list[Callable[[], Any]]) -> Any:
    outer, _loading.values = _loading.values, [get() for get in getters]
    try:
        return pickle.loads(body)
    finally:
        _loading.values = outer


def _unpack_one(
    taken: _native.TakenItems, which: int, destination: Destination, copy_out: Callable[..., Any] = _copy_out
) -> Any:
    first = taken.read(which, 0, 1)
    if taken.parts(which) == 1:
        return pickle.loads(first)
    pieces, *described = (_load_description if len(first) <= _LARGEST_FOR_REUSE else pickle.loads)(first)
    getters = copy_out(Incoming(taken, which, 1 + pieces, destination), *described)
    return _load_with(taken.read(which, 1, 1 + pieces), getters)


def _is_faulty(taken: _native.TakenItems, which: int, destination: Destination) -> bool:
    """By trying again, since an error may also come from a signal's handler. A failed copy is not the item's fault."""
    is_copying = False

    def copy_out(*arguments: Any) -> Any:
        nonlocal is_copying
        is_copying = True
        getters = _copy_out(*arguments)
        is_copying = False
        return getters

    try:
        _unpack_one(taken, which, destination, copy_out)
    except Exception as error:
        is_passing = isinstance(error, MemoryError | PeerLost) or type(error).__name__ == "OutOfMemoryError"
        return isinstance(error, ImportError) or not (is_copying or is_passing)
    return False


def unpack(taken: _native.TakenItems, destination: Destination) -> list[Any]:
    """An item that cannot be unpickled ends the list, and is dropped when it is the first. Any other error leaves every
    item in the queue."""
    values: list[Any] = []
    try:
        if (pickles := taken.sole_parts()) is not None:
            for whole in pickles:
                values.append(pickle.loads(whole))
        else:
            for which in range(len(taken)):
                values.append(_unpack_one(taken, which, destination))
    except BaseException as error:
        done = 0
        try:
            if (
                isinstance(error, Exception)
                and len(values) < len(taken)
                and _is_faulty(taken, len(values), destination)
            ):
                done = max(len(values), 1)
        finally:
            taken.settle(done)
        if not (done and values):
            raise
    taken.settle(len(values))
    return values
