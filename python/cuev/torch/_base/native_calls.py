"""The loaders' calls to `cuev._native` whose arguments need names.

The loaders use native objects in place of cuev's public ones. That saves checks for every batch, and lets a result be
stored before any bytecode runs, so that no interrupt can drop it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from cuev import _native
from cuev._channel_ends import ON_HOST
from cuev._errors import DaemonLost, NotFound
from cuev._shared_buffer import wrap
from cuev._streams import THREADS_GPU, RawStream

from .interrupts import store_result

_Result = TypeVar("_Result")

_JOIN_ATTEMPTS = 5
_AT_ONCE = -1.0  # as an open's timeout: ask once, and spare the daemon its search for similar names


def create_and_join(
    client: _native.Client,
    join: Callable[[_native.Channel], _Result],
    *,
    slots: int,
    slot_bytes: int,
    metadata_bytes: int,
    buffer: _native.Buffer | None = None,
    gpu: str | None = None,
) -> _Result:
    """Creates an unnamed queue, in host memory unless `gpu` is given, and returns what `join` makes of it.

    The library waits for a daemon, and starts again if one dies, until the channel exists. Only that daemon can let
    anyone join it, so if it dies before `join` returns, this creates another.
    """

    def create() -> _native.Channel:
        name, ipc, latest = None, False, False
        return client.create_channel(name, slot_bytes, gpu, buffer, slots, metadata_bytes, THREADS_GPU, ipc, latest)

    for _ in range(_JOIN_ATTEMPTS - 1):
        channel = create()
        with contextlib.suppress(DaemonLost, NotFound):
            return join(channel)
    return join(create())


def open_channel(client: _native.Client, name: bytes, *, timeout: float = _AT_ONCE) -> _native.Channel:
    is_token = False
    return client.open_channel(name, is_token, timeout)


def gpu_bytes_of(client: _native.Client, channel: _native.Channel) -> torch.Tensor:
    """All of the slots of a channel on a GPU."""
    return torch.from_dlpack(wrap(client.socket(), channel.buffer()))


def describe_wait(consumer: _native.Consumer, awaited: str) -> None:
    """What the log and `cuevctl why` call the consumer's waits. It costs a message to the daemon."""
    role = b""
    consumer.describe(role, awaited.encode(errors="backslashreplace"))


def receive_into(messages: list[_native.Message], consumer: _native.Consumer, timeout: float) -> None:
    """The thread waits for the message. No bytecode runs between receiving and appending it."""
    messages.extend(itertools.starmap(consumer.receive, [(*ON_HOST, timeout)]))


def receive_into_cell(cell: deque[Any], consumer: _native.Consumer, timeout: float) -> None:
    """The same, but with no time to wait it stores None in place of raising `TimeoutError`."""
    if timeout:
        store_result(cell, consumer.receive, *ON_HOST, timeout)
    else:
        store_result(cell, consumer.try_receive, *ON_HOST)


def create_counter(client: _native.Client) -> _native.SharedEvent:
    """One with no name."""
    name, gpu, recorder, keep, exist_ok, timing = None, None, False, False, False, False
    return client.create_event(name, gpu, recorder, keep, exist_ok, timing)


def record_new_event(stream: RawStream) -> _native.Event:
    """A plain CUDA event, on the stream's GPU."""
    timing, blocking, interprocess, external, gpu = False, False, False, False, None
    event = _native.make_event(timing, blocking, interprocess, external, gpu)
    event.record(*stream)
    return event
