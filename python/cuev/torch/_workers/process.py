"""A worker's process, as the trainer sees it, whoever reaps it."""

import contextlib
import ctypes
import mmap
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.sharedctypes import RawValue
from typing import Any

from . import protocol

_UNKNOWN_CODE = 255  # as `multiprocessing` has it when a fork server cannot tell


class WorkerProcess:
    def __init__(self) -> None:
        self.status = protocol.WorkerStatus()
        self.handle: Any = None  # the `multiprocessing.Process`
        self._code_is_lost = False

    def start(self, context: Any, main: Callable[..., None], *arguments: object) -> None:
        """`main` gets the status as its last argument."""
        if context.get_start_method() == "fork":  # a `RawValue` has a finalizer, which would swallow an interrupt
            self.status = protocol.WorkerStatus.from_buffer(mmap.mmap(-1, ctypes.sizeof(protocol.WorkerStatus)))
        else:
            self.status = RawValue(protocol.WorkerStatus)
        self.handle = context.Process(target=main, args=(*arguments, self.status), daemon=True)
        self.handle.start()

    def is_alive(self) -> bool:
        popen = getattr(self.handle, "_popen", None)
        if popen is None or popen.returncode is not None:
            return False
        if popen.method == "forkserver":
            return bool(self.handle.is_alive())
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_PID, popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                return True
        if self.handle.is_alive():
            # The program reaps its children, or ignores SIGCHLD. `multiprocessing` would take this one for alive
            # for good, and at exit signal whoever has its pid by then.
            self._code_is_lost = True
            popen.returncode = 0 if self.status.has_returned else _UNKNOWN_CODE
            self.handle.is_alive()  # which takes it off the list of children
        return False

    def await_exit(self, deadline: float) -> None:
        # `join` would also wait for whatever the worker has forked, which holds its pipe.
        while self.is_alive() and time.monotonic() < deadline:
            if protocol.is_readable(self.handle.sentinel, 0.01):
                time.sleep(0.0001)  # the pipe closes just before the process has ended

    def kill(self) -> None:
        if self.is_alive():
            self.handle.kill()

    def was_interrupted(self) -> bool:
        return bool(self.status.was_interrupted or self.handle.exitcode == -signal.SIGINT)

    def describe_exit(self) -> str:
        """Such as "(pid 42) was killed by SIGKILL"."""
        code = self.handle.exitcode
        if self.was_interrupted():
            how = "was interrupted by Ctrl-C"
        elif self._code_is_lost:
            how = "ended unexpectedly (the program reaps its own children, so the cause is unknown)"
        elif code is None:
            how = "stopped answering"
        elif code >= 0:
            how = f"exited unexpectedly with code {code}"
        else:
            how = "was killed by " + next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"(pid {self.handle.pid}) {how}"
