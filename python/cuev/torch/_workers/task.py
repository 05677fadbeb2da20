"""One batch that a worker has been asked for."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, field
from typing import Any

from cuev.torch._batch.copiers import StagedBatch
from cuev.torch._resume.progress import Step

from . import protocol


@dataclass(eq=False, slots=True)
class Task:
    number: int
    step: Step  # whose key is the encoded task
    answered: bool = False
    batch: StagedBatch | None = None  # an answer with none says that the worker's iterable dataset is exhausted
    # The key and the task that take its place.
    drawn: list[Any] = field(default_factory=list)
    successor: Task | None = None

    def samples(self, most: int = 1024) -> str:
        """Empty if it has no indices."""
        key = protocol.decode_task(self.step.key)[1]
        if key is None or (isinstance(key, list) and all(each is None for each in key)):
            return ""
        printer = reprlib.Repr()
        printer.maxlist = printer.maxtuple = most
        printer.maxstring = printer.maxother = 200
        return f"samples {printer.repr(key)}"
