"""Where in the program a loop runs. Only that tells a second peek from a second epoch of one step."""

from __future__ import annotations

import dis
import functools
import sys
import traceback
from types import CodeType, FrameType


class CallSite:
    """Every line on the calling thread's stack, but for those of `cuev.torch`."""

    def __init__(self) -> None:
        frames = traceback.walk_stack(sys._getframe(1))
        self._lines = [(frame.f_code, line) for frame, line in frames if not _is_ours(frame)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallSite) and self._key() == other._key()

    def _key(self) -> list[tuple[int, int]]:
        # A notebook's cell that is run again has equal code, but it is another place.
        return [(id(code), line) for code, line in self._lines]

    @property
    def is_next_of_iter(self) -> bool:
        """Whether it is spelt `next(iter(...))`."""
        return any(_names_next_and_iter(code, line) for code, line in self._lines)


def _is_ours(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__package__')}.".startswith("cuev.torch.")


@functools.lru_cache(maxsize=256)
def _names_next_and_iter(code: CodeType, line: int) -> bool:
    if not {"next", "iter"} <= set(code.co_names):
        return False
    offsets = {offset for start, end, number in code.co_lines() if number == line for offset in range(start, end)}
    loads = [each for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return {"next", "iter"} <= {each.argval for each in loads if each.offset in offsets}
