"""Starts jobs under `cuevctl run`, and finds what they leave."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from helpers import TIMEOUT

MARK = "CUEV_TEST_JOB"


def processes():
    """The others that have this test's mark in their environment, as a dict from pid to name."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{MARK}={os.environ[MARK]}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                found[int(entry.name)] = (entry / "comm").read_text().strip()
    return found


def pid_of(name):
    [pid] = [pid for pid, found in processes().items() if found == name]
    return pid


def leftovers():
    return [*processes().items(), *os.listdir(os.environ[MARK])]


@contextlib.contextmanager
def nothing_left():
    """The block's jobs get their folders in a private one, and must leave neither a file nor a process."""
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        os.environ.update({"CUEV_SOCKET": f"{folder}/usual", MARK: folder})
        try:
            yield Path(folder)
            assert leftovers() == []
        finally:
            for pid in processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def require_real_mps():
    if shutil.which("nvidia-cuda-mps-control") is None:
        pytest.skip("MPS is not installed")


def python(source):
    """The command for a script that may import the helpers."""
    return [
        sys.executable,
        "-uc",
        f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}\n{textwrap.dedent(source)}",
    ]


def run(*arguments, **options):
    return subprocess.run(["cuevctl", "run", *arguments], capture_output=True, text=True, timeout=TIMEOUT, **options)


def start_job(*arguments, **options):
    """Returns once it has printed a line, with the words of that."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = subprocess.Popen(["cuevctl", "run", *arguments], text=True, **pipes, **options)
    line = job.stdout.readline()
    assert line, job.communicate()
    return job, line.split()


def end_of(job):
    """Its status, and what else it has printed on each stream. It gets the end of its input."""
    output, errors = job.communicate(timeout=TIMEOUT)
    return job.returncode, output, errors
