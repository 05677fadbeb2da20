"""The trainer's end of a worker's channel on a GPU. As in `receiver`, a call finishes what an interrupted one began."""

import contextlib
import functools
from typing import Any

from cuev import _native
from cuev._errors import DaemonLost, NotFound
from cuev._streams import THREADS_GPU
from cuev.torch._base import gpus, native_calls
from cuev.torch._base.interrupts import new_cell, store_result
from cuev.torch._batch.copiers import CpuCopier, WorkersRanges

from . import protocol


class GpuReceiver:
    def __init__(self, client: _native.Client, name: bytes) -> None:
        self._client, self.name = client, name
        self._channel: _native.Channel | None = None
        self._consumer = new_cell()  # if it were lost, the worker would see the trainer leave
        self._message = new_cell()
        self._reader: int | None = None  # the stream that reads the message in hand

    def join(self) -> None:
        """If the name has gone, so has the worker, or else the daemon, and the worker then announces another."""
        with contextlib.suppress(DaemonLost, NotFound):
            if self._channel is None:
                self._channel = native_calls.open_channel(self._client, self.name, timeout=0.0)
            if self._consumer[0] is None:
                store_result(self._consumer, self._channel.consumer)

    def has_message(self, timeout: float) -> bool:
        """Whether the next one is complete. The thread waits for that, so a worker's death holds up no stream."""
        if self._message[0] is None:
            self._reader = None
            native_calls.receive_into_cell(self._message, self._consumer[0], timeout)
        return self._message[0] is not None

    @functools.cached_property
    def _bytes(self) -> Any:
        assert self._channel is not None
        return native_calls.gpu_bytes_of(self._client, self._channel)

    def copy_out(self, copier: CpuCopier) -> WorkersRanges:
        message, memory = self._message[0], self._bytes
        self._reader = gpus.side_stream(memory.device).cuda_stream
        spans, slot = protocol.gpu_ranges_in(message.metadata())[0], memory[message.offset() :]
        return copier.copy_from_worker(list(spans), [slot[span] for span in spans.values()])

    def release(self) -> None:
        if self._message[0] is not None:
            store_result(self._message, self._message[0].release, self._reader, THREADS_GPU)

    def waitable(self) -> _native.Waitable:
        waitable: _native.Waitable = self._consumer[0].waitable(True)
        return waitable

    def close(self) -> None:
        self.release()
        if self._consumer[0] is not None:
            self._consumer[0].close()
        self._channel = self._consumer[0] = None
        vars(self).pop("_bytes", None)
