"""A trainer's end of a shared loader."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from .. import _devices, _native
from .._arguments import seconds
from .._channel import open_channel
from .._channel_ends import ON_HOST
from .._client import connect
from .._errors import AlreadyExists, Closed, EndOfStream, Error, Evicted, LimitExceeded, NotFound, PeerLost
from .._shared_buffer import wrap
from . import _delivery
from ._notices import SEATS, Listener, Notice, Speaker, Status, seat_name
from ._stats import Stats
from ._worker import Slots

_LOOK_AGAIN = 0.05
_FOR_EVER = float("inf")


class _Inlet:
    """The trainer's end of a leg. Memory that goes on from one leg to the next stays mapped and pinned."""

    slots: Slots

    def __init__(self) -> None:
        self._channels: list[_native.Channel] = []
        self._consumers: list[_native.Consumer] = []
        self._message: _native.Message | None = None
        self._host_memory = self._gpu_memory = -1

    def join(self, channels: dict[str, Any], gpu: str | None) -> None:
        self.leave()
        client = connect()
        for place in ["cpu", gpu] if gpu in channels else ["cpu"]:
            name, memory = channels[str(place)]
            self._channels.append(channel := client.open_channel(name.encode(), False, 0.0))
            self._consumers.append(channel.consumer())
            if place == "cpu" and memory != self._host_memory:
                self.slots = Slots(channel.buffer(), channel.slots(), channel.slot_bytes(), in_place=False)
                self._host_memory = memory
            elif place != "cpu" and memory != self._gpu_memory:
                self._gpu_bytes = torch.from_dlpack(wrap(client.socket(), channel.buffer()))
                self._gpu_memory = memory

    def take(self, delivery: _delivery.ToCpu) -> _delivery.Staged:
        try:
            self._message = message = self._consumers[0].receive(*ON_HOST, _FOR_EVER)
            if len(self._consumers) == 1 or not isinstance(delivery, _delivery.ToGpu):
                return delivery.stage(self, message)
            # The thread waits. On `ipc` events a stream is slow, and would stay stuck if the server died.
            on_gpu = self._consumers[1].receive(*ON_HOST, _FOR_EVER)
            staged = delivery.stage_from_gpu(self, message, self._gpu_bytes[on_gpu.offset() :])
            on_gpu.release(delivery.stream, -1)
            return staged
        finally:
            self._message = message = on_gpu = None  # type: ignore[assignment]  # or a traceback would hold them

    def release(self, stream: int | None = None) -> None:
        if self._message is not None:
            self._message.release(stream, -1)

    def leave(self) -> None:
        for consumer in self._consumers:
            consumer.close()
        for channel in self._channels:
            channel.close()
        self._consumers, self._channels = [], []


class _Loop:
    """Unlike a bare generator, it does not look finished once it has failed."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._failure: tuple[type[Error], str] | None = None

    def __iter__(self) -> _Loop:
        return self

    def __next__(self) -> Any:
        if self._failure is not None:
            raise self._failure[0](self._failure[1])
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except Error as error:
            self._failure = type(error), str(error)
            raise
        except BaseException as error:
            self._failure = Closed, f"this loop has left its epoch after a {type(error).__name__}; begin another"
            raise


class SharedLoader:
    """The batches of a server. Get one from `attach`. Each `for` loop is one epoch. For one thread at a time.

    The server waits for a trainer that has finished an epoch to begin the next, so `close` it when training is over.
    """

    _name: str
    _device: Any
    _server: Listener[Notice]
    _seat: Speaker[Status]
    _inlet: _Inlet
    _pid: int
    _epoch: int | None = None
    _closed = False

    def __init__(self) -> None:
        raise TypeError("get a SharedLoader from cuev.torch.attach")

    @property
    def epoch(self) -> int | None:
        """The server's number for the latest epoch that this trainer has begun, from 0. None before the first."""
        return self._epoch

    def __len__(self) -> int:
        if not self._closed and self._pid == os.getpid():
            self._server.listen()
        if (length := self._server.state.length) is None:
            raise TypeError(f"the loader behind {self._name!r} has no len()")
        return length

    def __iter__(self) -> Iterator[Any]:
        self._require_open()
        return _Loop(self._loop(_delivery.resolve(self._device)))

    def _loop(self, device: torch.device) -> Iterator[Any]:
        self._require_open()
        self._inlet.leave()  # an earlier loop's
        seat, loop = self._seat, self._seat.state.loop + 1
        try:
            seat.say(loop=loop, in_loop=True, gpu=_devices.gpu_or_host(device))
            delivery = _delivery.to(device, Stats())
            self._wait_until(lambda notice: notice.members.get(seat.state.trainer) == loop)
            self._epoch, seat.state.taken = self._server.state.epoch, 0
            while self._join_next_leg():
                while (staged := self._take(delivery)) is not None:
                    seat.say(taken=seat.state.taken + 1, released=seat.state.released + 1)
                    yield delivery.deliver(staged)
                    self._require_open()
                    if seat.state.loop != loop:
                        raise Closed(f"a later loop over {self._name!r} has taken this one's place; use that")
        finally:
            if not self._closed and self._pid == os.getpid() and seat.state.loop == loop:
                self._inlet.leave()
                seat.say(in_loop=False)

    def _join_next_leg(self) -> bool:
        """False at the end of the epoch."""
        last = self._seat.state.leg
        self._inlet.leave()
        self._wait_until(lambda notice: notice.leg > last or notice.over)
        if (notice := self._server.state).leg == last:
            return False
        try:
            self._inlet.join(notice.channels, self._seat.state.gpu)
        except (NotFound, Closed) as error:  # a server waits for every trainer that it has not evicted
            self._fail(error)
        self._seat.say(leg=notice.leg, released=0)
        return True

    def _take(self, delivery: _delivery.ToCpu) -> _delivery.Staged | None:
        """None at the end of the leg."""
        self._server.listen()
        self._require_not_evicted()
        try:
            return self._inlet.take(delivery)
        except EndOfStream:
            return None
        except PeerLost as error:
            if error._is_for_earlier_wait:
                raise
            self._fail(error)

    def _wait_until(self, condition: Callable[[Notice], bool]) -> None:
        self._server.listen()
        self._require_not_evicted()
        while not condition(self._server.state):
            if self._server.ending is EndOfStream:
                raise EndOfStream(f"the server of {self._name!r} has finished; give it more epochs")
            if self._server.ending is not None:
                self._fail(PeerLost(self._server.cause))
            self._server.listen(_FOR_EVER)
            self._require_not_evicted()

    def _fail(self, cause: Exception) -> NoReturn:
        self._server.catch_up()
        self._require_not_evicted()
        why = f"it raised {failure}" if (failure := self._server.state.failure) else str(cause)
        raise PeerLost(f"lost the server of {self._name!r}, so start another and attach again: {why}") from None

    def _require_not_evicted(self) -> None:
        if self._seat.state.trainer in self._server.state.evicted:
            self.close()
            self._require_open()

    def _require_open(self) -> None:
        if self._pid != os.getpid():
            raise Closed(f"this loader came through a fork, and stays with the parent; attach to {self._name!r} here")
        if self._closed and self._seat.state.trainer in self._server.state.evicted:
            raise Evicted(
                f"this trainer held up the others of {self._name!r} for longer than the server's evict_after; "
                "attach again to start with the next epoch"
            )
        if self._closed:
            raise Closed(f"this loader is closed; attach to {self._name!r} again")

    def close(self) -> None:
        """Leaves, so that the server no longer waits for this trainer. Dropping the loader does so too."""
        self._closed = True
        self._inlet.leave()
        self._inlet = _Inlet()
        self._seat.producer.close()
        self._server.consumer.close()

    def __enter__(self) -> SharedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SharedLoader stays in its process; call cuev.torch.attach in the other")


def _find_server(name: str, patience: float) -> Listener[Notice]:
    """One that has gone keeps its name for as long as its trainers listen to it."""
    deadline = time.monotonic() + patience
    while True:
        with open_channel(name, timeout=max(deadline - time.monotonic(), 0)) as channel:
            server = Listener(channel, Notice())
        if server.listen(1.0):
            server.catch_up()
            if server.ending is None:
                return server
        server.consumer.close()
        if not time.monotonic() < deadline:
            raise NotFound(f"the server of {name!r} has ended, and no other came in time; start one")
        time.sleep(_LOOK_AGAIN)


def _take_a_seat(name: str, notice: Notice) -> Speaker[Status]:
    for seat in range(SEATS):
        with contextlib.suppress(AlreadyExists):
            return Speaker(seat_name(notice, seat), Status(trainer=secrets.token_hex(8), pid=os.getpid()), listeners=1)
    raise LimitExceeded(f"the server of {name!r} has its limit of {SEATS} trainers; close one")


def attach(name: str, device: Any = None, *, timeout: float | None = None) -> SharedLoader:
    """Joins the trainers of `serve(loader, name)`, from its next epoch on.

    Args:
        device: Where the tensors arrive. None is the GPU that is current at `iter()`, or the CPU if there is none.
        timeout: How long to wait for the server to appear. Then it raises `NotFound`.
    """
    _delivery.checked_device(device)
    loader = object.__new__(SharedLoader)
    loader._name, loader._device, loader._pid, loader._inlet = name, device, os.getpid(), _Inlet()
    loader._server = _find_server(name, seconds(timeout))
    loader._seat = _take_a_seat(name, loader._server.state)
    return loader
