"""Where a batch's byte ranges go in a shared loader's slots.

The ranges that are bound for a GPU come first, at the same offsets in the GPU slot and in the host slot. The host slot
has them only if some trainer cannot read the GPU's. Then come the other ranges, and the index.
"""

from __future__ import annotations

from typing import NamedTuple

from cuev.torch._batch import slot_format
from cuev.torch._batch.packing import PackedBatch


class SlotPlan(NamedTuple):
    entries: list[slot_format.RangeEntry]
    gpu_bytes: int
    index_start: int
    encoded_index: bytes

    @property
    def host_bytes(self) -> int:
        return self.index_start + len(self.encoded_index)


def plan_slot(batch: PackedBatch, mirrored: bool) -> SlotPlan:
    """With `mirrored`, the host slot has the GPU's ranges too."""
    gpu_bytes = sum(slot_format.padded(data.numel()) for data, stays_on_cpu in batch.ranges if not stays_on_cpu)
    ends = {False: 0, True: gpu_bytes if mirrored else 0}
    entries = []
    for data, stays_on_cpu in batch.ranges:
        entries.append((ends[stays_on_cpu], data.numel(), stays_on_cpu))
        ends[stays_on_cpu] += slot_format.padded(data.numel())
    return SlotPlan(entries, gpu_bytes, ends[True], slot_format.encode_index(entries, batch.skeleton))
