"""Calls a function on another thread, before the next instruction of one of its frames."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from . import _native

# By thread.
_hooks: dict[int, tuple[FrameType, Callable[[], None]]] = {}


def _run(frame: FrameType) -> None:
    for hooked, callback in list(_hooks.values()):
        if hooked is frame:
            callback()


if sys.version_info >= (3, 12):
    _INSTRUCTION = sys.monitoring.events.INSTRUCTION
    _UNASSIGNED_TOOLS = (4, 3)

    def _on_instruction(_code: CodeType, _offset: int) -> None:
        _run(sys._getframe(1))

    def _update(_thread: int, frame: FrameType) -> None:
        tool = next((each for each in _UNASSIGNED_TOOLS if sys.monitoring.get_tool(each) in (None, "cuev")), None)
        if tool is None:
            return
        if sys.monitoring.get_tool(tool) is None:
            sys.monitoring.use_tool_id(tool, "cuev")
            sys.monitoring.register_callback(tool, _INSTRUCTION, _on_instruction)
        is_wanted = any(hooked.f_code is frame.f_code for hooked, _ in list(_hooks.values()))
        sys.monitoring.set_local_events(tool, frame.f_code, _INSTRUCTION if is_wanted else 0)

else:

    def _update(thread: int, frame: FrameType) -> None:
        frame.f_trace_opcodes = thread in _hooks
        _native.trace_thread(thread, _run if thread in _hooks else None)


def add(thread: int, frame: FrameType, callback: Callable[[], None]) -> None:
    """It is called before every instruction until `remove`. What it raises, the frame raises."""
    _hooks[thread] = frame, callback
    _update(thread, frame)


def remove(thread: int) -> None:
    if (hook := _hooks.pop(thread, None)) is not None:
        _update(thread, hook[0])
