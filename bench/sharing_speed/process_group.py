"""The processes of one measurement, which fail together and end together."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

FORK = multiprocessing.get_context("fork")


class NoResult(Exception):
    """A process raised, died or ran out of time."""


@dataclass
class Member:
    process: BaseProcess
    pipe: Connection


def _run(job: Callable[..., None], arguments: tuple[Any, ...], pipe: Connection, folder: str, timeout: int) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.alarm(timeout + 5)  # in case the benchmark itself is killed
    tempfile.tempdir = folder  # a killed process does not remove its files
    try:
        job(pipe, *arguments)
    except Exception:
        pipe.send(NoResult(f"{multiprocessing.current_process().name}: {traceback.format_exc().strip()}"))
    while True:  # others may still be using its memory
        signal.pause()


def _processes_in(groups: set[int]) -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(pid := int(folder.name)) in groups:
                yield pid


class ProcessGroup:
    def __init__(self, folder: str, timeout: int) -> None:
        self._folder, self._timeout = folder, timeout
        self._deadline = time.monotonic() + timeout
        self._members: list[Member] = []

    def start(self, name: str, job: Callable[..., None], *arguments: Any) -> Member:
        """Forks `job(pipe, *arguments)` into a process group of its own, which its workers will share."""
        ours, theirs = FORK.Pipe()
        process = FORK.Process(target=_run, name=name, args=(job, arguments, theirs, self._folder, self._timeout))
        process.start()
        theirs.close()
        self._members.append(Member(process, ours))
        return self._members[-1]

    def receive_from(self, senders: list[Member]) -> list[Any]:
        """Gives the next message of each sender, unless any member fails first."""
        received: dict[str, Any] = {}
        while missing := [each.process.name for each in senders if each.process.name not in received]:
            if time.monotonic() > self._deadline:
                raise NoResult(f"no message from {', '.join(missing)} within {self._timeout} s")
            pending = [each for each in self._members if each.process.name not in received]
            ready = wait([each.pipe for each in pending], 0.2)
            for member in pending:
                if member.pipe in ready:
                    received[member.process.name] = self._read(member)
                elif not member.process.is_alive():  # its workers keep its pipe open
                    raise self._death_of(member)
        return [received[each.process.name] for each in senders]

    def end(self) -> None:
        leaders = {member.process.pid for member in self._members if member.process.pid}
        pids = leaders | set(_processes_in(leaders))
        for member in self._members:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(member.process.pid or 0, signal.SIGKILL)
            member.process.kill()  # it may not have its group yet
        for member in self._members:
            member.process.join(10)
            member.pipe.close()
        for pid in pids:
            for pattern in f"cuda.shm.{os.geteuid():x}.{pid:x}.*", f"torch_{pid}_*":
                for left_behind in Path("/dev/shm").glob(pattern):
                    left_behind.unlink(missing_ok=True)

    def _read(self, member: Member) -> Any:
        try:
            message = member.pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death_of(member) from None
        if isinstance(message, NoResult):
            raise message
        return message

    @staticmethod
    def _death_of(member: Member) -> NoResult:
        member.process.join(1)
        return NoResult(f"{member.process.name} ended with {member.process.exitcode}")


@contextlib.contextmanager
def new_process_group(timeout: int) -> Iterator[ProcessGroup]:
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-", ignore_cleanup_errors=True) as folder:
        group = ProcessGroup(folder, timeout)
        try:
            yield group
        finally:
            group.end()
