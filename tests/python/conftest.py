"""Each test runs in a forked process of its own, which may start CUDA, against a cuevd on a private socket."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from helpers import TIMEOUT, running_daemon, wait_until

# No test may reach the user's own daemon by mistake, or kill a client of their MPS server.
os.environ.update(CUEV_SOCKET="/dev/null/no-socket", CUEV_AUTOSTART="0", CUDA_MPS_PIPE_DIRECTORY="/dev/null/no-mps")


@pytest.fixture
def daemon(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        monkeypatch.setenv("CUEV_SOCKET", f"{folder}/socket")
        with running_daemon() as process:
            yield process


def run_test(function, arguments, report):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as one under nohup does this
    try:
        function(**arguments)
        report.send(("passed", ""))
    except pytest.skip.Exception as skipped:
        report.send(("skipped", skipped.msg))
    except BaseException:
        report.send(("failed", traceback.format_exc()))


def wait_for_report(results, process):
    deadline = time.monotonic() + 3 * TIMEOUT
    # The test's children keep the sentinel open, so it may not show a death.
    while not multiprocessing.connection.wait([results, process.sentinel], 0.25) and process.is_alive():
        assert time.monotonic() < deadline, "gave up waiting"
    if results.poll():
        return results.recv()
    wait_until(lambda: not process.is_alive())
    return "failed", f"it ended with {process.exitcode}"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    context = multiprocessing.get_context("fork")
    results, report = context.Pipe(duplex=False)
    process = context.Process(target=run_test, args=(pyfuncitem.obj, arguments, report))
    process.start()
    try:
        outcome, text = wait_for_report(results, process)
        if outcome == "passed":
            wait_until(lambda: not process.is_alive())
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever the test started
        process.join()
        for left_by_the_driver in Path("/dev/shm").glob(f"cuda.shm.{os.geteuid():x}.{process.pid:x}.*"):
            left_by_the_driver.unlink()
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed" or process.exitcode != 0:
        pytest.fail(text or f"it passed, but then ended with {process.exitcode}", pytrace=False)
    return True
