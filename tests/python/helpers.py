import concurrent.futures
import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# For waits that should succeed. Only a failing test waits this long.
TIMEOUT = 60
START_METHODS = ["fork", "spawn", "forkserver"]
SPECIAL_CHARACTERS = 'a"b\\x\u202eé{}'


def wait_until(condition, timeout=TIMEOUT):
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        assert waited < timeout, "gave up waiting"
        time.sleep(min(max(waited / 8, 0.001), 0.05))  # many conditions start a program


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as connection:
        return connection.connect_ex(path) == 0


def start(function, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(target=function, args=arguments)
    process.start()
    return process


def finish(process):
    process.join(TIMEOUT)
    assert process.exitcode == 0


def call_on_another_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(function, *arguments).result(TIMEOUT)


def require(package):
    """Skips the test if it is missing. Importing it here could start threads before the test has forked."""
    import pytest  # the scripts that tests run import this module too, and have no use for it

    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def run_python(source):
    """Runs a script that may import the helpers."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=TIMEOUT)


def ctl(*arguments, code=0):
    """What cuevctl prints, or if it is to fail, its complaint."""
    result = subprocess.run(["cuevctl", *map(str, arguments)], capture_output=True, text=True, timeout=3 * TIMEOUT)
    assert result.returncode == code, result
    return result.stdout if code in (0, 1) else result.stderr


def ctl_json(*arguments, code=0):
    return json.loads(ctl(*arguments, "--json", code=code))


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_asleep(thread_id, pid="self"):
    return state_of(f"{pid}/task/{thread_id}") == "S"


@contextlib.contextmanager
def stopped(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: state_of(process.pid) == "T")
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


@contextlib.contextmanager
def running_daemon():
    """A cuevd on the test's own CUEV_SOCKET."""
    path = os.environ["CUEV_SOCKET"]
    with subprocess.Popen(["cuevd", "--socket", path, "--log-level", "error"]) as process:
        try:
            wait_until(lambda: is_listening(path))
            yield process
        finally:
            process.terminate()
