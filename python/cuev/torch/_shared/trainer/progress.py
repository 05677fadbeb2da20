"""How far a trainer's loops have got."""

from __future__ import annotations

import dataclasses
from typing import Any

from cuev.torch._shared.protocol.state import ServerState

from .call_site import CallSite


@dataclasses.dataclass
class LoopProgress:
    site: CallSite
    is_one_step: bool = False  # the loop before it ran in the same place, and took one batch
    server_state: ServerState | None = None  # as at its first batch
    # How many batches it has made, and the last of them until the program has it.
    made: tuple[int, list[Any]] = dataclasses.field(default_factory=lambda: (0, []))
    segment: tuple[int, int] = (0, 0)  # the latest that it has joined, and how many batches came before
    is_complete: bool = False

    @property
    def taken(self) -> int:
        return self.made[0] - len(self.made[1])

    @property
    def serial(self) -> int:
        return 0 if self.server_state is None else self.server_state.serial


class LoopHistory:
    """What one trainer's loops have had."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout  # for an epoch that may never come
        self.latest: LoopProgress | None = None
        self.server_state: ServerState | None = None  # of the latest epoch
        self.first_epoch: int | None = None
        self.peeks: list[LoopProgress] = []
        self.cut_short: tuple[int, int] | None = None  # the first epoch that a loop left early, and its batches
