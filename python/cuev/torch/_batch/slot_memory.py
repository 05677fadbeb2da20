"""A host channel's slots, as the process that reads them sees them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from cuev import _native


@dataclass
class SlotMemory:
    """A channel's memory. It stays mapped and pinned from one epoch's worker to the next."""

    buffer: _native.Buffer
    count: int
    size: int
    in_place: bool  # whether a worker may collate straight into it
    pinned: bool = False

    def __post_init__(self) -> None:
        self.memory = memoryview(_native.Exporter(self.buffer))
        self.address = self.buffer.data()
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)

    @classmethod
    def of(cls, channel: _native.Channel, in_place: bool) -> SlotMemory:
        return cls(channel.buffer(), channel.slots(), channel.slot_bytes(), in_place)
