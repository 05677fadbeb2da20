"""How a batch lies in a slot.

The slot holds the batch's byte ranges, and then an index: a pickle of where each range is, with the batch's skeleton.
The message's metadata says where the index starts.
"""

from __future__ import annotations

import functools
import pickle
from typing import Final, TypeAlias

from cuev import _native

from .packing import Skeleton

BATCH: Final = b"b"  # then where the index starts, in decimal
METADATA_BYTES: Final = 112
GROWTH: Final = 1.5

# A range's offset in the slot, its length, and whether it stays on the CPU.
RangeEntry: TypeAlias = tuple[int, int, bool]

_ALIGNMENT = 256
_SPARE_BYTES = 64 << 10
_LARGEST_CACHED = 4096

# Batches of one shape have one index, which nobody changes.
_load_repeated = functools.lru_cache(maxsize=16)(pickle.loads)


def padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def capacity_for(needed: int, outgrown: int, growth: float = GROWTH) -> int:
    return max(needed + needed // 64 + _SPARE_BYTES, int(outgrown * growth))


def encode_index(entries: list[RangeEntry], skeleton: Skeleton) -> bytes:
    return pickle.dumps((entries, skeleton))


def batch_metadata(index_start: int, kind: bytes = BATCH) -> bytes:
    """A sender may use a kind of its own, and add a space and anything after it."""
    return b"%s%d" % (kind, index_start)


def read_index(memory: memoryview, message: _native.Message) -> tuple[int, list[RangeEntry], Skeleton]:
    """Where the message's slot starts in its channel's memory, and its index."""
    start = message.offset()
    index_start = int(message.metadata()[1:].partition(b" ")[0])
    index = memory[start + index_start : start + message.size()]
    entries, skeleton = _load_repeated(bytes(index)) if len(index) <= _LARGEST_CACHED else pickle.loads(index)
    return start, entries, skeleton
