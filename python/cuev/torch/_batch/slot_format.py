"""How a batch lies in a slot.

The slot holds the batch's byte ranges, and then an index: a pickle of where each range is, with the batch's skeleton.
The message's metadata says where the index starts.
"""

from __future__ import annotations

import functools
import pickle
from typing import Final, TypeAlias

import torch

from cuev import _native

from .packing import Skeleton, forms_of, needs_no_views

BATCH: Final = b"b"  # then where the index starts, in decimal
METADATA_BYTES: Final = 112
GROWTH: Final = 1.5

# A range's offset in the slot, its length, and whether it stays on the CPU.
RangeEntry: TypeAlias = tuple[int, int, bool]

_ALIGNMENT = 256
_SPARE_BYTES = 64 << 10
_LARGEST_CACHED = 4096


class Index:
    """A slot's index, and what an upload needs to know of it. Batches of one shape share one, so nobody changes it."""

    def __init__(self, encoded: bytes | memoryview) -> None:
        self.entries: list[RangeEntry]
        self.skeleton: Skeleton
        self.entries, self.skeleton = pickle.loads(encoded)
        forms = forms_of(self.skeleton, len(self.entries))
        uploaded = [(place, entry) for place, entry in enumerate(self.entries) if not entry[2]]
        self.spans = [(offset, count) for _, (offset, count, _) in uploaded]
        self.forms = [forms.get(place) or (torch.uint8, (entry[1],), (1,)) for place, entry in uploaded]
        self.kept = [(place, offset, count) for place, (offset, count, stays) in enumerate(self.entries) if stays]
        # Whether ranges of those forms are the batch's tensors.
        self.is_formed = not self.kept and needs_no_views(self.skeleton, len(self.entries))


_load_repeated = functools.lru_cache(maxsize=256)(Index)  # padding to a batch's longest sample gives many shapes


def padded(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def capacity_for(needed: int, outgrown: int, growth: float = GROWTH) -> int:
    return max(needed + needed // 64 + _SPARE_BYTES, int(outgrown * growth))


def encode_index(entries: list[RangeEntry], skeleton: Skeleton) -> bytes:
    return pickle.dumps((entries, skeleton))


def batch_metadata(index_start: int, kind: bytes = BATCH) -> bytes:
    """A sender may use a kind of its own, and add a space and anything after it."""
    return b"%s%d" % (kind, index_start)


def load_index(encoded: memoryview) -> Index:
    return _load_repeated(bytes(encoded)) if len(encoded) <= _LARGEST_CACHED else Index(encoded)


def read_index(memory: memoryview, message: _native.Message) -> tuple[int, Index]:
    """Where the message's slot starts in its channel's memory, and its index."""
    start = message.offset()
    index_start = int(message.metadata()[1:].partition(b" ")[0])
    return start, load_index(memory[start + index_start : start + message.size()])
