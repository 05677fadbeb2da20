"""Copies of a served loader's plain attributes, such as `batch_size` and `len(loader.dataset)`, for its trainers."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
import sys
from typing import Any, NamedTuple, NoReturn

import torch

from cuev._channel import create_channel
from cuev._channel_ends import Producer
from cuev._streams import HOST

from .state_channel import open_existing_channel
from .wording import loader_label

_PARTS = ("dataset", "sampler", "batch_sampler")
_MAX_DEPTH = 4
_MAX_BYTES = 8 << 20


class AttributeSnapshot(NamedTuple):
    length: int | None
    has_set_epoch: bool
    values: dict[str, bytes]  # pickles
    parts: dict[str, AttributeSnapshot]


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MAX_BYTES:
            raise pickle.PicklingError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    """Numbers, strings and the built-in containers never come to `reducer_override`."""

    def reducer_override(self, value: Any) -> Any:
        if value is pickle.loads:
            return NotImplemented
        numpy = sys.modules.get("numpy")
        if type(value) is torch.Tensor and value.is_cpu and value.untyped_storage().nbytes() <= _MAX_BYTES:
            return pickle.loads, (pickle.dumps(value),)
        is_array = numpy is not None and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
        if is_array and not value.dtype.hasobject and value.nbytes <= _MAX_BYTES:
            return pickle.loads, (pickle.dumps(value),)
        raise pickle.PicklingError


def snapshot_of(value: Any, depth: int = 0) -> AttributeSnapshot:
    """Leaves out whatever fails, since the trainers may never ask for it."""
    length, values, parts = None, {}, {}
    with contextlib.suppress(Exception):
        length = len(value)
    for name in dir(value):
        with contextlib.suppress(Exception):
            if name in _PARTS and depth < _MAX_DEPTH and (part := getattr(value, name)) is not None:
                parts[name] = snapshot_of(part, depth + 1)
            elif not name.startswith("_"):
                # No property is run: it might open a file that the loader's workers would then share.
                _PlainPickler(file := _BoundedFile()).dump(inspect.getattr_static(value, name))
                values[name] = file.getvalue()
    return AttributeSnapshot(length, callable(getattr(value, "set_epoch", None)), values, parts)


def publish_attributes(loader: Any, prefix: str) -> Producer:
    """For as long as the producer is open."""
    pickled = pickle.dumps(snapshot_of(loader))
    with create_channel(f"{prefix}/attributes", len(pickled), slots=3, mode="latest") as channel:
        producer = channel.producer()
    slot = producer.acquire(HOST)
    memoryview(slot.data)[: len(pickled)] = pickled
    slot.publish(HOST, len(pickled))
    return producer


def fetch_attributes(name: str, prefix: str) -> AttributeProxy:
    with (
        open_existing_channel(f"{prefix}/attributes") as channel,
        channel.consumer() as consumer,
        consumer.receive() as message,
    ):
        pickled = bytes(memoryview(message.data))
    return AttributeProxy(pickle.loads(pickled), loader_label(name))


class AttributeProxy:
    """Has the length and the plain attributes of a dataset or a sampler that stays in the server."""

    def __init__(self, snapshot: AttributeSnapshot, what: str) -> None:
        self._snapshot, self._what = snapshot, what

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._snapshot.parts:
            value = AttributeProxy(self._snapshot.parts[name], f"the {name} of {self._what}")
        elif name in self._snapshot.values:
            value = pickle.loads(self._snapshot.values[name])
        elif name == "set_epoch" and self._snapshot.has_set_epoch:
            return _ignore_set_epoch
        else:
            raise AttributeError(
                f"{self._what} has no plain attribute {name!r}; trainers get the server's numbers, strings, arrays "
                f"and containers of those, up to {_MAX_BYTES >> 20} MiB each, but no methods or properties"
            )
        setattr(self, name, value)
        return value

    def __len__(self) -> int:
        if self._snapshot.length is None:
            raise TypeError(f"{self._what} has no len()")
        return self._snapshot.length

    def __bool__(self) -> bool:
        return self._snapshot.length != 0

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"the items of {self._what} stay in its server; take a batch with next(iter(loader))")

    def __repr__(self) -> str:
        return f"<{self._what}>"


def _ignore_set_epoch(epoch: int) -> None:
    """It calls `set_epoch` itself, once for all the trainers."""
