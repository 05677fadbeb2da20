"""For code that a signal handler's exception may leave between any two bytecodes."""

import functools
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from itertools import starmap
from types import FrameType
from typing import Any

from cuev import _native


def new_cell() -> deque[Any]:
    """Holds one value, as `cell[0]`, for `store_result` to replace."""
    return deque([None], maxlen=1)


def store_result(into: deque[Any] | list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """Appends a native call's result. Python runs handlers just as a call returns, so an assignment could lose it."""
    into.extend(starmap(function, (arguments,)))


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_called_as_a_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts."""
    arguments = (each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value]))
    return frame.f_back is not None and any(each is frame.f_back for each in arguments)


def is_interruption(error: BaseException, *, by_passing_handlers: bool = True) -> bool:
    """Whether it came from outside the code that it ended. A passing handler is one that is no longer installed."""
    if not isinstance(error, Exception) or getattr(error, "_is_for_earlier_wait", False):
        return True
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    # Not the first, whose locals, once looked at, would hold the error in a cycle.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    return any(
        frame.f_code in installed or (by_passing_handlers and _was_called_as_a_handler(frame)) for frame in frames
    )


def deferred_raise(error: BaseException) -> Iterator[None]:
    """Unpack it as the last step of a `__del__`, which would swallow `error`, and the code that runs next raises it."""
    traceback.clear_frames(error.__traceback__)  # now, since a finalizer that ran later would swallow it again
    kind = type(error)
    if kind is not KeyboardInterrupt:  # only a class can be thrown
        kind = type(kind.__name__, (kind,), {"__new__": lambda *_: error})
    return map(_native.throw_here, [kind])
