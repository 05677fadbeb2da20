"""What a trainer and a worker say to each other.

Tasks go down a socket, each a pickle after its length. Answers come back through the worker's channel, in the same
order. An answer's metadata starts with its kind. A batch's slot holds its spans and then a pickle of where they are,
with the recipe.
"""

import io
import pickle
import struct
from multiprocessing.reduction import ForkingPickler
from typing import Any, Final, TypeAlias

import torch

TASK_LENGTH: Final = struct.Struct("=Q")

BATCH: Final = b"b"  # then where the pickle starts, in decimal
EXHAUSTED: Final = b"e"
RESUMED: Final = b"r"
MOVED: Final = b"m"  # then whether the worker still collates in place, 0 or 1, and the name of its new channel

METADATA_BYTES: Final = 112

# A span's offset in the slot, its length, and whether it stays on the CPU.
SpanPlace: TypeAlias = tuple[int, int, bool]


def _tensor(values: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)


class _TaskPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        # A sampler may give views of one long tensor, and PyTorch would send all of it with each.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            return _tensor, (value.tolist(), value.dtype, tuple(value.shape))
        return NotImplemented


def encode_task(number: int, payload: Any) -> bytes:
    """A key, numbered from 1; or with 0, what starts a persistent worker's next epoch."""
    first = payload[0] if type(payload) is list and payload else payload
    if first is None or type(first) is int:
        encoded = pickle.dumps((number, payload))
    else:
        _TaskPickler(file := io.BytesIO()).dump((number, payload))
        encoded = file.getvalue()
    return TASK_LENGTH.pack(len(encoded)) + encoded


def decode_task(encoded: bytes) -> Any:
    return pickle.loads(encoded[TASK_LENGTH.size :])
