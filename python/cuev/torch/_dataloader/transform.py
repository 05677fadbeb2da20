"""Runs `device_transform` on a thread and a stream of its own, so that it overlaps the training step."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import torch

from cuev import _native
from cuev.torch._base import gpus, torch_internals
from cuev.torch._base.side_stream import SideStream
from cuev.torch._base.stats import Stats
from cuev.torch._batch.keep_on_cpu import tensors_in
from cuev.torch._resume.randomness import Randomness

# How long the end of an epoch or of the program waits for a call that is under way.
_STOP_TIMEOUT = 10.0

_running: dict[threading.Thread, queue.SimpleQueue[Any]] = {}
os.register_at_fork(after_in_child=_running.clear)


def _held_lock() -> threading.Lock:
    (lock := threading.Lock()).acquire()
    return lock


@dataclass(eq=False)
class TransformCall:
    """Not a `Future`, whose locks an interrupt can leave held."""

    owner: object  # stands for the batch
    make: Callable[[], Any]
    transform: Callable[[Any], Any]  # which the idle thread must not hold, since it may hold the loader
    side: SideStream | None
    after: _native.Event | None
    is_first: bool
    outcome: tuple[Any, BaseException | None] | None = None
    traceback: TracebackType | None = None
    made: _native.Event | None = None
    on_own_gpu: list[torch.Tensor] = field(default_factory=list)  # the result's memory
    elsewhere: list[torch.Tensor] = field(default_factory=list)
    has_drawn: bool | None = None  # from the process's generators, which only the first is watched for
    is_cancelled: bool = False
    infers: bool = field(default_factory=torch.is_inference_mode_enabled)  # as the loop does
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    unfinished: threading.Lock = field(default_factory=_held_lock)


def _random_states(side: SideStream | None) -> object:
    return Randomness().checksums(), side and torch.cuda.get_rng_state(side.gpu).tolist()


def _transformed(call: TransformCall) -> Any:
    if (side := call.side) is not None:
        side.make_current()
        # torchvision's decoder writes to this stream's free memory from another stream, without waiting for this one.
        side.synchronize()
        if call.after is not None:
            call.after.block(side.handle, side.gpu)
    batch = call.make()
    if isinstance(batch, torch_internals.ExceptionWrapper):
        return batch
    before = call.is_first and _random_states(side)
    try:
        batch = call.transform(batch)
    except StopIteration as error:  # which would end the epoch
        raise RuntimeError("device_transform raised StopIteration") from error
    if call.is_first:
        call.has_drawn = before != _random_states(side)
    if batch is None:
        raise TypeError("device_transform returned None; it must return the batch")
    for data in torch_internals.gpu_memory_of(tensors_in(batch)):
        (call.on_own_gpu if side is not None and data.get_device() == side.gpu else call.elsewhere).append(data)
    for device in {data.device for data in call.elsewhere}:
        torch.cuda.current_stream(device).synchronize()
    call.made = None if side is None else side.record()
    return batch


def _serve(calls: queue.SimpleQueue[Any], _owner: object) -> None:
    while isinstance(call := calls.get(), TransformCall):
        if call.outcome is None and not call.is_cancelled:
            try:
                with torch.inference_mode(call.infers), torch.set_grad_enabled(call.has_grad):
                    call.outcome = _transformed(call), None
            except BaseException as error:
                call.traceback, call.outcome = error.__traceback__, (None, error)
            call.unfinished.release()
        del call
    del _running[threading.current_thread()]


def _stop(thread: threading.Thread, timeout: float = _STOP_TIMEOUT) -> None:
    if (calls := _running.get(thread)) is not None:
        calls.put(None)
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside PyTorch when Python ends aborts the process."""
    for thread in list(_running):
        _stop(thread)


class TransformRunner:
    """For one epoch. An interrupt may end any method, and the function still gets each batch once, in order."""

    def __init__(self, transform: Callable[[Any], Any], stats: Stats) -> None:
        # Not if it draws from the process's generators: it would race the step for their numbers.
        self.may_run_ahead = False
        self._is_first = True
        self._transform, self._stats = transform, stats
        self._thread: threading.Thread | None = None
        self._side: SideStream | None = None
        self._calls: list[TransformCall] = []  # that of the current batch, and those that are ahead
        self._current: TransformCall | None = None

    def run_behind_step(self, owner: object, batch: Any, device: torch.device) -> Any:
        """For a batch that the current stream has made."""

        def make() -> Any:
            torch_internals.record_current_streams(tensors_in(batch))
            return batch

        return self.result(self.start(owner, make, device, follows_step=True))

    def start(
        self, owner: object, make: Callable[[], Any], device: torch.device, follows_step: bool = False
    ) -> TransformCall:
        """`make` gives the batch, on the thread. The first call always follows the current stream's work."""
        call = next((each for each in self._calls if each.owner is owner), None)
        if call is None:
            if device.type == "cuda" and self._side is None:
                self._side, follows_step = SideStream(gpus.transform_stream(device), self._stats), True
            after = self._side.record_current() if self._side is not None and follows_step else None
            self._calls.append(call := TransformCall(owner, make, self._transform, self._side, after, self._is_first))
        if call.outcome is None:
            self._queue().put(call)
        return call

    def _queue(self) -> queue.SimpleQueue[Any]:
        if self._thread not in _running:
            calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
            arguments = calls, weakref.ref(self, calls.put)  # which ends it once this is dropped
            thread = threading.Thread(target=_serve, args=arguments, name="device_transform", daemon=True)
            _running[thread] = calls
            thread.start()
            self._thread = thread
        return _running[self._thread]

    def result(self, call: TransformCall) -> Any:
        """The batch, ready on the current stream; or it raises what the function did."""
        self._calls = [each for each in self._calls if each is call or each is not self._current]
        self._current = call
        while call.outcome is None:
            call.unfinished.acquire()
        batch = call.outcome[0]
        if call.outcome[1] is not None:
            raise call.outcome[1].with_traceback(call.traceback)  # a variable or an earlier raise would make a cycle
        if call.has_drawn is not None:
            self.may_run_ahead, self._is_first = not call.has_drawn, False
        if call.side is not None and call.made is not None:
            call.side.hand_over(call.made, call.on_own_gpu)
        torch_internals.record_current_streams(call.elsewhere)
        return batch

    def drop_current(self) -> None:
        """After it has failed. Its error holds the iterator's frames, and so the workers."""
        if self._current is not None:
            self._current.outcome = None, None

    def stop(self, hurry: bool = False) -> None:
        for call in self._calls:
            call.is_cancelled = True
        self._calls, self._current = [], None
        if self._thread is not None:
            _stop(self._thread, 0.0 if hurry else _STOP_TIMEOUT)
