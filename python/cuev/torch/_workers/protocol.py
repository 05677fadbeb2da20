"""What a trainer and a worker say to each other.

Tasks go down a socket, each a header and a pickle of its key. Answers come back through the worker's channel, in the
same order. An answer's metadata starts with its kind, and ends with three numbers after spaces: where its fetcher's
note starts in the slot, that note's length, and its task's number. A batch is as in `slot_format`.

A worker that makes tensors on a GPU announces a second channel there, and waits until the trainer has joined it. Each
GPU_BATCH answer then has one message in that channel, whose metadata lists its ranges.

A channel that both have joined needs no daemon. If the daemon goes before that, the worker makes another through the
next daemon, sends its answers again there, and says so in a line up the socket: see `ChannelChange`.
"""

import ctypes
import io
import pickle
import reprlib
import select
import socket
import struct
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final, NamedTuple

import torch

from cuev.torch._batch import slot_format

# The task's number, from 1, and the pickle's length. A negated number starts a persistent worker's next epoch.
TASK_HEADER: Final = struct.Struct("=qq")

MOST_METADATA: Final = 65536  # a channel's limit
_GPU_RANGE = struct.Struct("=IQ")

# The kinds of answer besides a batch that is all in the slot.
GPU_BATCH: Final = b"g"
GPU_CHANNEL: Final = b"c"  # then its name
EXHAUSTED: Final = b"e"
RESUMED: Final = b"r"
MOVED: Final = b"m"  # then whether the worker still collates in place, 0 or 1, and the name of its new channel
FAILED: Final = b"f"


class ChannelSpec(NamedTuple):
    """The channel that the trainer has made for a new worker."""

    daemon: bytes
    name: bytes
    slots: int
    slot_bytes: int
    in_place: bool


class WorkerStatus(ctypes.Structure):
    """What a worker leaves in shared memory, since answers in a channel not yet opened die with it."""

    _fields_ = (
        ("begun", ctypes.c_uint64),  # the number of its latest task
        ("batches_to_replay", ctypes.c_uint64),  # before it is at the place in a loaded state
        ("was_interrupted", ctypes.c_bool),
        ("has_returned", ctypes.c_bool),
    )


class ChannelChange(NamedTuple):
    """Announces the channel that a worker has made after losing its daemon."""

    after_task: int  # the number of the last task whose answer is not in the new channel
    metadata: bytes  # as in a MOVED answer; or FAILED, and then why there is no new channel

    def encoded(self) -> bytes:
        return b"%d %s\n" % (self.after_task, self.metadata.replace(b"\n", b" "))

    @staticmethod
    def decoded(line: bytes) -> "ChannelChange":
        count, _, metadata = line.partition(b" ")
        return ChannelChange(int(count), metadata)

    @staticmethod
    def failed(error: Exception) -> "ChannelChange":
        return ChannelChange(0, FAILED + str(error).encode())


def encode_move(name: bytes, in_place: bool) -> bytes:
    return b"%s%d%s" % (MOVED, in_place, name)


def decode_move(metadata: bytes) -> tuple[bytes, bool]:
    return metadata[2:], metadata[1:2] == b"1"


def encode_gpu_ranges(ranges: dict[int, torch.Tensor]) -> bytes:
    """They come by their places among all of the batch's."""
    return b"".join(_GPU_RANGE.pack(place, data.numel()) for place, data in ranges.items())


def gpu_ranges_in(metadata: bytes) -> tuple[dict[int, slice], int]:
    """Where each lies in its slot, and how much of the slot they take."""
    spans, end = {}, 0
    for place, count in _GPU_RANGE.iter_unpack(metadata):
        spans[place], end = slice(end, end + count), end + slot_format.padded(count)
    return spans, end


def is_readable(connection: socket.socket | int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def _tensor(values: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)


class _TaskPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        # A sampler may give views of one long tensor, and PyTorch would send all of it with each.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return _tensor, (value.tolist(), value.dtype, tuple(value.shape))
        return NotImplemented


def encode_key(key: Any) -> bytes:
    first = key[0] if type(key) is list and key else key
    if first is None or type(first) is int:
        return pickle.dumps(key)
    _TaskPickler(file := io.BytesIO()).dump(key)
    return file.getvalue()


def describe_key(encoded: bytes, most: int = 1024) -> str:
    """Empty if it has no indices."""
    key = pickle.loads(encoded)
    if key is None or (isinstance(key, list) and all(each is None for each in key)):
        return ""
    printer = reprlib.Repr()
    printer.maxlist = printer.maxtuple = most
    printer.maxstring = printer.maxother = 200
    return f"samples {printer.repr(key)}"
