"""Raises `PeerLost` in the thread whose stream wait has broken, before that thread can use a result.

The work behind the wait is held back, so the thread may be stuck in the driver, and only letting the work run gets it
out. So the exception is made ready first, in three ways that together raise it once:

- An asynchronous exception, which Python raises as soon as the call that is under way returns.
- A hook on the program's frame. Python does not look for that exception after `if tensor:`, and a `__del__` or
  a library's `except Exception` may swallow it.
- A signal. It needs no GIL, which a stuck thread may have, and it ends the main thread's sleep.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

from . import _frame_hook, _native
from ._errors import PeerLost
from ._native import BrokenWait
from ._teardown import GPU_FRAMEWORKS

_POLL_INTERVAL = 0.002
# For a thread in a long call. It must be well short of the 4 s after which the library ends the process.
_LONG_CALL_TIMEOUT = 3.0
_LIBRARIES = sys.stdlib_module_names | GPU_FRAMEWORKS | {"cuev", "numpy"}


class _Interruption:
    """One exception on its way to one thread, for all of that thread's waits that break meanwhile."""

    def __init__(self, thread: int, top: FrameType) -> None:
        self._thread = thread
        self._waits: list[BrokenWait] = []
        self._error = PeerLost()
        self._error._is_for_earlier_wait = True
        self._is_thrown = False
        stack = _stack(top)
        finalizers = [depth for depth, frame in enumerate(stack[:-1]) if frame.f_code.co_name == "__del__"]
        self._is_in_finalizer = bool(finalizers)
        callers = stack[finalizers[-1] + 1 :] if finalizers else stack
        self._frame = next((frame for frame in callers if _package_of(frame) not in _LIBRARIES), callers[0])

    def is_due(self) -> bool:
        return not self._is_thrown and not all(wait.has_reached(self._thread) for wait in self._waits)

    def add(self, waits: list[BrokenWait]) -> None:
        self._waits += waits
        messages = dict.fromkeys(wait.message().decode(errors="backslashreplace") for wait in self._waits)
        self._error.args = ("\n".join(messages),)
        _frame_hook.add(self._thread, self._frame, self._before_instruction)
        if not self._is_in_finalizer:
            # Only a class can be thrown. Calling this one gives the error.
            kind = type("PeerLost", (PeerLost,), {"__new__": lambda *_: self._mark_thrown(), "__module__": "cuev"})
            _native.throw_in(self._thread, kind, self._waits)

    def _mark_thrown(self) -> PeerLost:
        with _lock:
            self._is_thrown = True
            for wait in self._waits:
                wait.mark_reached(self._thread)
        return self._error

    def _before_instruction(self) -> None:
        if not self.end():
            return
        has_arrived = any(frame is self._frame for frame, _ in traceback.walk_tb(self._error.__traceback__))
        if self.is_due() or (self._is_thrown and not has_arrived):
            raise self._mark_thrown()

    def is_in_progress(self) -> bool:
        return _interruptions.get(self._thread) is self and self._frame in _stack_of(self._thread)

    def end(self) -> bool:
        """False if it had ended before."""
        with _lock:
            if _interruptions.get(self._thread) is not self:
                return False
            _native.withdraw_throw(self._thread)
            _frame_hook.remove(self._thread)
            del _interruptions[self._thread]
            return True


def _stack(top: FrameType | None) -> list[FrameType]:
    return [] if top is None else [frame for frame, _ in traceback.walk_stack(top)]


def _stack_of(thread: int) -> list[FrameType]:
    return _stack(sys._current_frames().get(thread))


def _interrupt(thread: int, top: FrameType, waits: list[BrokenWait]) -> _Interruption | None:
    with _lock:
        current = _interruptions.get(thread)
        if waits := [wait for wait in waits if not wait.has_reached(thread)]:
            if current is None or not current.is_due():
                if current is not None:
                    current.end()
                current = _interruptions[thread] = _Interruption(thread, top)
            current.add(waits)
        return current


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _runs_user_code(stack: list[FrameType]) -> bool:
    """An idle worker of a pool does not, and an exception would only break the pool."""
    return any(_package_of(frame) not in sys.stdlib_module_names for frame in stack)


def _is_at_a_prompt(stack: list[FrameType]) -> bool:
    return hasattr(sys, "ps1") and all(frame.f_globals is not vars(sys.modules["__main__"]) for frame in stack)


def _is_running(thread_id: int) -> bool:
    try:
        return Path(f"/proc/self/task/{thread_id}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"R"
    except OSError:
        return False


def _clear_async_exception_flag() -> None:
    """Before 3.13, a throw that is withdrawn leaves the interpreter looking for it until some thread takes one.
    That slows every thread, and under a tracer it is an endless loop."""
    with contextlib.suppress(StopIteration):
        _native.throw_here(StopIteration)


def _wait_until_finished(interruption: _Interruption | None) -> None:
    if interruption is not None:
        while interruption.is_in_progress():
            _clear_async_exception_flag()
            time.sleep(_POLL_INTERVAL)
        interruption.end()
    _clear_async_exception_flag()


def _deliver_to_main(wait: BrokenWait) -> None:
    thread = threading.main_thread().ident or 0
    while not wait.has_reached(thread):
        stack = _stack_of(thread)
        if _is_at_a_prompt(stack):
            print(f"cuev.PeerLost: {wait.message().decode(errors='backslashreplace')}", file=sys.stderr)
            wait.mark_reached(thread)
        elif _runs_user_code(stack):
            interruption = _interrupt(thread, stack[0], [wait])
            del stack  # or its variables would outlast their frames
            if interruption is not None and interruption.is_in_progress():
                _native.signal_main_thread()
                wait.release()
            _wait_until_finished(interruption)
        else:
            return  # the program is over
    _wait_until_finished(_interruptions.get(thread))  # if the signal's handler came first


def _deliver_to_its_thread(wait: BrokenWait, interruption: _Interruption) -> None:
    """While the thread is in a call outside CUDA, others could use the results. So the work is held back until the
    call ends, and if it does not, the main thread is told too."""
    start, next_probe = time.monotonic(), 0.0
    while not wait.has_reached(wait.thread()) and interruption.is_in_progress():
        waited = time.monotonic() - start
        if waited > _LONG_CALL_TIMEOUT:
            _deliver_to_main(wait)
            break
        is_running = _is_running(wait.thread_id())
        if is_running or waited >= next_probe:
            is_in_driver = wait.thread_is_in_driver()
            # With no way to ask, go by the driver's habit of spinning while it waits.
            if is_running if is_in_driver is None else is_in_driver:
                break
            next_probe = 2 * waited  # each one interrupts a sleeping thread's system call
        _clear_async_exception_flag()
        time.sleep(_POLL_INTERVAL)
    if interruption.is_in_progress():
        wait.release()
    _wait_until_finished(interruption)


def _deliver(wait: BrokenWait) -> None:
    """Runs on a thread of its own."""
    thread, main = wait.thread(), threading.main_thread().ident or 0
    if thread == main:
        _deliver_to_main(wait)
        return
    while not wait.has_reached(thread):
        stack = _stack_of(thread)
        if not wait.thread_is_alive() or not _runs_user_code(stack):
            del stack
            _deliver_to_main(wait)
            if wait.has_reached(main):
                wait.mark_reached(thread)
            return
        interruption = _interrupt(thread, stack[0], [wait])
        del stack
        if interruption is not None:
            _deliver_to_its_thread(wait, interruption)
    _wait_until_finished(_interruptions.get(thread))  # if the placeholder came first


def _on_signal(_number: int, frame: FrameType | None) -> None:
    """Running any Python code raises an asynchronous exception that is ready."""
    if frame is not None:
        _interrupt(threading.get_ident(), frame, _native.signalled_waits())


class _PlaceholderError(PeerLost):
    """For any other thread that is stuck with the GIL. Making one does the signal handler's work, and gives the
    real error."""

    def __new__(cls, made: PeerLost | None = None) -> PeerLost:  # type: ignore[misc]
        if made is not None:
            return made  # before 3.12, Python may ask again
        try:
            _on_signal(0, sys._getframe())
        except PeerLost as error:
            return error
        return PeerLost("a wait has broken")  # in a finalizer, whose caller then gets the real one


def _reserve_signal() -> int:
    """0 if none can be had. Libraries tend to take real-time signals from the ends of the range."""
    if threading.current_thread() is threading.main_thread():
        for number in range(signal.SIGRTMIN + 13, signal.SIGRTMAX):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, _on_signal)
                return number
    return 0


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for interruption in list(_interruptions.values()):
        interruption.end()
        _clear_async_exception_flag()


def install() -> None:
    _native.install_interrupts(_deliver, _PlaceholderError, _reserve_signal())
    os.register_at_fork(after_in_child=_reset_after_fork)
    atexit.register(_native.stop_interrupts)


_lock = threading.RLock()
_interruptions: dict[int, _Interruption] = {}
