"""A worker process: PyTorch's own loop, with a socket and a channel in place of its queues."""

import contextlib
import os
import pickle
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from cuev import _native
from cuev._client import _name_the_program
from cuev._errors import Closed, CudaError, DaemonLost, PeerLost
from cuev.torch._base import gpus, torch_internals
from cuev.torch._batch.keep_on_cpu import KeptNames, find_kept
from cuev.torch._batch.packing import pack
from cuev.torch._resume.fetcher import Fetcher, Place

from . import protocol
from .sender import BatchSender, announce

# How long a worker may take over its last batch.
EXIT_TIMEOUT = 5.0
_IDLE_INTERVAL = 0.05
_PARENT_INTERVAL = 1.0
_READ_BYTES = 65536
_FORK_ADVICE = (
    "A worker that is forked after CUDA has started cannot use the GPU. Give the DataLoader "
    'multiprocessing_context="forkserver", and persistent_workers=True so that workers start CUDA only once.'
)


class WorkerConfig(NamedTuple):
    number: int
    generation: int
    kept: KeptNames
    arguments: dict[str, Any]
    place: Place | None  # where its first epoch begins


class _TrainerGone(BaseException):
    pass


class _QueueAdapter:
    """Takes the place of the loop's two queues and its event."""

    def __init__(
        self, connection: socket.socket, sender: BatchSender, config: WorkerConfig, status: protocol.WorkerStatus
    ) -> None:
        self._connection = connection
        self._received = bytearray()
        self._sender = sender
        self._where = f"in DataLoader worker process {config.number}"
        self._kept = config.kept
        self._status = status
        self._check_names = config.number == 0
        self._stopping = False
        self._place, self._has_loaded_state = config.place, config.place is not None
        # Weakly, so that the dataset's generator is closed when the loop ends.
        self._fetcher: Callable[[], Fetcher | None] = lambda: None

    def make_fetcher(self, dataset: Any, create: Callable[[], Any]) -> Fetcher:
        place, self._place = self._place, None
        report = partial(setattr, self._status, "batches_to_replay")
        fetcher = Fetcher(
            dataset, create, place, has_loaded_state=self._has_loaded_state, in_worker=True, report_replay=report
        )
        self._fetcher = weakref.ref(fetcher)
        return fetcher

    def allocate(self, count: int) -> torch.Tensor:
        if self._status.batches_to_replay:  # they are never sent, and would fill the slot
            return torch.empty(count, dtype=torch.uint8, device="cpu")
        return self._sender.allocate(count)

    def get(self, timeout: float) -> Any:
        try:
            number, length = protocol.TASK_HEADER.unpack(self._read(protocol.TASK_HEADER.size))
            encoded = self._read(length)
        except (EOFError, ConnectionError, Closed):
            self._stopping = True
            return None
        payload = pickle.loads(encoded)
        self._sender.task = abs(number)
        if number < 0:
            resume, self._kept = payload
            return resume
        self._status.begun = number
        return number, payload

    def _read(self, count: int) -> bytearray:
        while len(self._received) < count:
            while not self._sender.is_joined() and not protocol.is_readable(self._connection, _IDLE_INTERVAL):
                pass
            if not (more := self._connection.recv(_READ_BYTES)):
                raise EOFError
            self._received += more
        data = self._received[:count]
        del self._received[:count]
        return data

    def put(self, answer: tuple[Any, Any]) -> None:
        task, result = answer
        fetcher, is_resume = self._fetcher(), isinstance(task, torch_internals.Resume)
        note = b"" if fetcher is None else fetcher.note_for_next_epoch() if is_resume else fetcher.note()
        try:
            if is_resume:
                self._sender.send_without_batch(protocol.RESUMED, note)
            elif isinstance(result, torch_internals.Exhausted):
                self._sender.send_without_batch(protocol.EXHAUSTED, note)
            else:
                self._send(result, note)
        except (Closed, PeerLost, DaemonLost):
            raise _TrainerGone from None

    def _send(self, result: Any, note: bytes) -> None:
        failure = result if isinstance(result, torch_internals.ExceptionWrapper) else None
        if failure is None:
            try:
                warn, self._check_names = self._check_names, False
                return self._send_batch(result, find_kept(result, self._kept, warn), note)
            except Exception:
                failure = torch_internals.ExceptionWrapper(where=self._where)
        if torch_internals.has_forked_after_cuda() and "CUDA" in failure.exc_msg:
            failure.exc_msg += _FORK_ADVICE
        try:
            pickle.dumps(failure)
        except Exception:  # the exception's class is local to a function
            failure.exc_type = RuntimeError
        self._sender.send(pack(failure), note)

    def _send_batch(self, batch: Any, kept: list[torch.Tensor], note: bytes) -> None:
        try:
            self._sender.send(pack(batch, kept, also_on_gpu=self._sender.gpu.carries), note)
        except CudaError as error:
            if not gpus.is_unsupported(error):
                raise
            self._sender.gpu.is_supported = False
            self._sender.send(pack(batch, kept), note)

    def is_set(self) -> bool:
        return self._stopping

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass


def _end_after_hang_up(connection: socket.socket, parent: int, hung_up: threading.Event) -> None:
    """A dead trainer cannot end a worker that is stuck in the dataset's code."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    while not poller.poll(_PARENT_INTERVAL * 1000):
        if os.getppid() != parent:  # and a child that it forked outside Python still has its end
            connection.shutdown(socket.SHUT_RDWR)
    hung_up.set()
    time.sleep(EXIT_TIMEOUT)
    os._exit(1)


def _work(
    connection: socket.socket, spec: protocol.ChannelSpec, config: WorkerConfig, status: protocol.WorkerStatus
) -> None:
    hung_up, parent = threading.Event(), os.getppid()
    watched = socket.socket(fileno=os.dup(connection.fileno()))
    connection.settimeout(None)  # whatever `setdefaulttimeout` has made of the copy
    threading.Thread(target=_end_after_hang_up, args=(watched, parent, hung_up), daemon=True).start()
    _name_the_program()  # or connecting would, over ours
    _native.set_program_name(b"DataLoader worker %d" % config.number)
    try:
        sender = BatchSender(spec, connection, hung_up)
    except DaemonLost as error:
        return announce(connection, protocol.ChannelChange.failed(error))
    except Closed:
        return  # the iterator has ended already
    queues = _QueueAdapter(connection, sender, config, status)
    torch_internals.redirect_collation(queues.allocate)
    try:
        torch_internals.run_worker(config.arguments, config.number, config.generation, queues, queues.make_fetcher)
        status.was_interrupted = not queues.is_set()  # PyTorch's loop ends quietly at Ctrl-C
    except _TrainerGone:
        pass
    finally:
        sender.close()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)


def main(
    connection: socket.socket, spec: protocol.ChannelSpec, config: WorkerConfig, status: protocol.WorkerStatus
) -> None:
    try:
        _work(connection, spec, config, status)
    except KeyboardInterrupt:
        status.was_interrupted = True
    status.has_returned = True
