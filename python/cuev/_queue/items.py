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


_loading = threading.local()


def _array(index: int) -> Any:
    return _loading.values[0][index]


def _tensor(index: int) -> Any:
    return _loading.values[1][index]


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


def pack(value: object) -> bytes | Outgoing:
    """Arrays are not yet copied."""
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.dump(value)
    pieces = pickler.pieces
    if len(pieces) == 1 and not pickler.arrays and not pickler.tensors:
        packed: bytes | Outgoing = pieces[0]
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


def _unpack(item: _native.QueueItem, destination: Destination, may_drop: bool) -> Any:
    """Only an error in unpickling is the item's own fault, which no other try would cure."""
    is_unpickling = True
    try:
        first = pickle.loads(item.read(0, 1))
        if item.parts() == 1:
            return first
        pieces, of_arrays, of_tensors = first
        is_unpickling = False
        incoming = Incoming(item, 1 + pieces, destination)
        getters = [arrays.receive(description, incoming) for description in of_arrays]
        get_tensors = list if of_tensors is None else _tensors().receive(of_tensors, incoming)
        incoming.copy()
        is_unpickling = True
        return _load_with(item.read(1, 1 + pieces), [get() for get in getters], get_tensors())
    except Exception as error:
        is_passing = isinstance(error, MemoryError | PeerLost) or type(error).__name__ == "OutOfMemoryError"
        if may_drop and is_unpickling and not is_passing:
            item.release()
        raise


def _load_with(body: bytes, *values: list[Any]) -> Any:
    outer, _loading.values = getattr(_loading, "values", None), values
    try:
        return pickle.loads(body)
    finally:
        _loading.values = outer


def unpack(item: _native.QueueItem, destination: Destination) -> Any:
    """An item that fails goes back to the queue, unless the fault is its own."""
    try:
        value = _unpack(item, destination, True)
    except BaseException:
        item.put_back()
        raise
    item.release()
    return value


def unpack_all(taken: list[_native.QueueItem], destination: Destination) -> list[Any]:
    """One that fails after the first ends the list, and the next call meets it again."""
    values: list[Any] = []
    try:
        for item in taken:
            values.append(_unpack(item, destination, not values))  # noqa: PERF401
    except BaseException as error:
        keeps_values = values and isinstance(error, Exception) and not isinstance(error, PeerLost)
        for item in reversed(taken[len(values) if keeps_values else 0 :]):
            item.put_back()
        if not keeps_values:
            raise
    for item in taken:
        item.release()
    return values
