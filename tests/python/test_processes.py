"""Pickling, exits, the GIL and Ctrl-C."""

import copy
import multiprocessing
import os
import pickle
import signal
import sys
import threading

import pytest

import cuev
from helpers import START_METHODS, TIMEOUT, finish, is_asleep, run_python, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def fill_and_record(memory, ready):
    memoryview(memory)[:5] = b"hello"
    ready.record()


def make_and_send(queue):
    memory, ready = cuev.create_buffer("memory", 5), cuev.create_counter("ready")
    fill_and_record(memory, ready)
    queue.put((memory, ready))


def keep_open_and_record(name):
    global kept
    kept = cuev.open_event(name)
    kept.record()


@pytest.mark.parametrize("method", START_METHODS)
def test_objects_reach_a_child(method):
    memory, ready = cuev.create_buffer(None, 5), cuev.create_counter()
    process = start(fill_and_record, memory, ready, method=method)
    ready.synchronize(1, timeout=TIMEOUT)
    assert bytes(memory) == b"hello"
    finish(process)


@pytest.mark.parametrize("method", START_METHODS)
def test_objects_outlive_their_sender(method):
    inbox = multiprocessing.get_context(method).Queue()
    finish(start(make_and_send, inbox, method=method))
    memory, ready = inbox.get(timeout=TIMEOUT)
    assert ready.query(1)
    assert (bytes(memory), memory.name, ready.name) == (b"hello", "memory", "ready")


@pytest.mark.parametrize("method", START_METHODS)
def test_a_childs_end_is_a_close_and_not_a_death(method):
    ready = cuev.create_counter("ready")
    finish(start(keep_open_and_record, "ready", method=method))
    with pytest.raises(cuev.Closed):
        ready.synchronize(2, timeout=TIMEOUT)


def test_the_same_holds_when_only_the_child_imports_cuev():
    ready = cuev.create_counter("ready")
    result = run_python("""
        from helpers import finish, start
        def record():
            global kept
            import cuev
            kept = cuev.open_event("ready")
            kept.record()
        finish(start(record))
    """)
    assert result.returncode == 0, result.stderr
    with pytest.raises(cuev.Closed):
        ready.synchronize(2, timeout=TIMEOUT)


def test_a_childs_traceback_does_not_wait_for_its_threads(tmp_path):
    release, printed = cuev.create_counter(), tmp_path / "stderr"
    printed.touch()

    def fail():
        sys.stderr = printed.open("w", buffering=1)
        threading.Thread(target=release.synchronize).start()
        raise ValueError("the child's error")

    process = start(fail)
    wait_until(lambda: "ValueError: the child's" in printed.read_text())
    release.record()
    process.join(TIMEOUT)
    assert process.exitcode == 1


def test_a_pickle_carries_its_socket_and_opens_twice():
    ready = cuev.create_counter()
    pickled = pickle.dumps(ready)
    os.environ["CUEV_SOCKET"] = "/dev/null/elsewhere"
    assert [pickle.loads(pickled).record(), pickle.loads(pickled).record(), copy.copy(ready).record()] == [1, 2, 3]
    ready.close()
    with pytest.raises(cuev.NotFound):
        pickle.loads(pickled)
    with pytest.raises(cuev.Closed):
        pickle.dumps(ready)


WAITS = {
    "synchronize": lambda event: event.synchronize(),
    "wait": lambda event: event.wait(),
    "wait_next": lambda event: event.wait_next(0),
    "open_event": lambda _: cuev.open_event("late", timeout=None),
    "open_buffer": lambda _: cuev.open_buffer("late", timeout=None),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(wait):
    event = cuev.create_counter()
    main = threading.get_native_id()
    waiting = threading.Event()

    def interrupt():
        waiting.wait()
        wait_until(lambda: is_asleep(main))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        waiting.set()
        WAITS[wait](event)
    assert event.record() == 1


def test_a_signal_handler_may_use_cuev_and_the_wait_goes_on():
    event = cuev.create_counter()
    signal.signal(signal.SIGALRM, lambda *_: cuev.open_event(event.name).record())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    assert event.wait_next(0, timeout=TIMEOUT) == 1


def test_importing_loads_no_framework_and_no_driver():
    result = run_python("""
        import sys, cuev
        cuev.create_counter().record()
        assert cuev.Event().query()
        assert not {"torch", "cupy", "numpy"} & set(sys.modules)
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_globals_and_waiting_threads_do_not_disturb_exit():
    # The threads' waits keep ending, so that some ask for the GIL while the interpreter shuts down.
    script = """
        import contextlib, threading, time, cuev
        event, memory = cuev.create_counter(), cuev.create_buffer(None, 8)
        view, capsule, subscription = memoryview(memory), memory.__dlpack__(), event.on_broken(print)
        busy = cuev.create_counter()
        def poll():
            while True:
                with contextlib.suppress(cuev.TimeoutError):
                    event.synchronize(timeout=0.001)
        def record():
            while True:
                busy.record()
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        slow = SlowToGo()
        for target in (event.synchronize, poll, record, lambda: cuev.open_event("never", timeout=None)):
            threading.Thread(target=target, daemon=True).start()
        busy.synchronize(100)
    """
    for _ in range(5):
        result = run_python(script)
        assert (result.returncode, result.stderr) == (0, "")
