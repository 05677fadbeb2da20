"""A CUDA event that belongs to this process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from . import _devices, _native, _streams
from ._arguments import seconds, wrong_type
from ._devices import DeviceLike
from ._errors import InvalidArgument
from ._streams import DEFAULT_STREAM, THREADS_GPU, RawStream, StreamLike


def _raw(stream: StreamLike | None) -> RawStream:
    return (_streams.current() or DEFAULT_STREAM) if stream is None else _streams.raw_of(stream)


class Event:
    """Works as `torch.cuda.Event` does, with any framework's streams. It needs no daemon.

    Args:
        enable_timing: Allow `elapsed_time`.
        blocking: `synchronize` sleeps instead of spinning.
        interprocess: Allow `ipc_handle` and pickling. Cannot go with `enable_timing`.
        external: On a capturing stream, records and waits become nodes of the graph.
        device: Create the event now, on this GPU. By default the first record creates it, on its stream's GPU.
    """

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
        *,
        device: DeviceLike | None = None,
    ) -> None:
        gpu = None if device is None else _devices.uuid_of(device)
        self._event = _native.make_event(bool(enable_timing), bool(blocking), bool(interprocess), bool(external), gpu)

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes, *, blocking: bool = False) -> Event:
        """Opens the `ipc_handle()` of another process's `Event` or `torch.cuda.Event`, or of a `SharedEvent`."""
        if not isinstance(handle, bytes | bytearray | memoryview):
            raise wrong_type("a handle", "bytes", handle)
        event = cls.__new__(cls)
        event._event = _native.open_handle(_devices.uuid_of(device), bytes(handle), bool(blocking))
        return event

    def record(self, stream: StreamLike | None = None) -> None:
        """Makes the event stand for the work now on `stream`, which must be of the event's GPU."""
        self._event.record(*_raw(stream))

    def wait(self, stream: StreamLike | None = None) -> None:
        """Makes later work on `stream`, of any GPU, wait for the latest record."""
        self._event.block(*_raw(stream))

    def query(self) -> bool:
        """Whether the latest record has completed; True if there is none."""
        return self._event.query()

    def synchronize(self, *, timeout: float | None = None) -> None:
        """Makes this thread wait, for up to `timeout` seconds, until the latest record has completed."""
        self._event.synchronize(seconds(timeout))

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to `end_event`. Raises `TimingDisabled`, `NotRecorded` or `NotComplete`."""
        if not isinstance(end_event, Event):
            raise wrong_type("the end event", "a cuev.Event", end_event)
        return self._event.elapsed_time(end_event._event)

    def __sub__(self, start: Event) -> float:
        return start.elapsed_time(self) if isinstance(start, Event) else NotImplemented

    def ipc_handle(self) -> bytes:
        """The 64 bytes that open this event in another process. Creates it on the current GPU if need be."""
        torch = _streams.started_torch()
        creates_it = torch is not None and self._event.is_interprocess() and self._event.gpu() is None
        return self._event.ipc_handle(torch.cuda.current_device() if creates_it else THREADS_GPU)

    @property
    def is_done(self) -> bool:
        """The same as `query()`."""
        return self.query()

    @property
    def is_timing_disabled(self) -> bool:
        """Whether it was created without `enable_timing`."""
        return not self._event.is_timing()

    @property
    def is_sync_busy_waited(self) -> bool:
        """Whether `synchronize` spins, as it does without `blocking`."""
        return not self._event.is_blocking()

    @property
    def device(self) -> int | None:
        """The number of the event's GPU; None until the event is created."""
        gpu = self._event.gpu()
        return None if gpu is None else _native.ordinal_of(gpu)

    @property
    def context(self) -> int | None:
        """The event's `CUcontext`; None until the event is created."""
        return self._event.context() or None

    @property
    def handle(self) -> int:
        """The raw `cudaEvent_t`; 0 until the event is created."""
        return self._event.handle()

    @property
    def cuda_event(self) -> int:
        """PyTorch's name for `handle`."""
        return self.handle

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.handle)

    def __reduce__(self) -> tuple[Callable[..., Event], tuple[bytes, str | None, bool]]:
        if not self._event.is_interprocess():
            raise InvalidArgument("only an Event with interprocess=True can be pickled; or use cuev.create_counter")
        return _reopen, (self.ipc_handle(), self._event.gpu(), self._event.is_blocking())

    def __repr__(self) -> str:
        gpu = self.device
        return "<cuev.Event, not created>" if gpu is None else f"<cuev.Event on GPU {gpu}>"


def _reopen(handle: bytes, gpu: str, blocking: bool) -> Event:
    return Event.from_ipc_handle(gpu, handle, blocking=blocking)
