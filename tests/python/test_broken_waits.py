"""A thread whose stream waits for a producer that dies, in a program that never asks."""

import concurrent.futures
import ctypes
import functools
import io
import logging
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import cuev
import driver
from helpers import TIMEOUT, call_on_another_thread, finish, is_asleep, run_python, start, wait_until
from killed_producer import KilledProducer

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("daemon")]
each_source = pytest.mark.parametrize("source", ["event", "channel"])
reached = [False]  # a line after the blocking call


def synchronize(stream):
    driver.function("cuStreamSynchronize")(ctypes.c_void_p(stream.handle))


def synchronize_with_the_gil(stream):
    address = ctypes.cast(driver.function("cuStreamSynchronize"), ctypes.c_void_p).value
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)(stream.handle)


def synchronize_asleep(stream):
    """As with `torch.cuda.Event(blocking=True)`."""
    event = ctypes.c_void_p()
    driver.call("cuEventCreate", ctypes.byref(event), 1)
    driver.call("cuEventRecord", event, ctypes.c_void_p(stream.handle))
    driver.function("cuEventSynchronize")(event)


def poll(stream):
    while stream.is_busy():
        pass


def sleep(_stream):
    time.sleep(10 * TIMEOUT)


def wait_for_another_event(_stream):
    cuev.create_counter().synchronize(1)


def synchronize_in_a_finalizer(stream):
    """Python drops what a finalizer raises."""

    class Finalized:
        def __del__(self):
            synchronize(stream)

    Finalized()


def synchronize_inside_logging(stream):
    """It catches every exception, as it would while formatting a tensor."""
    call = functools.partial(driver.function("cuStreamSynchronize"), ctypes.c_void_p(stream.handle))
    logging.Logger("log").warning("%s", type("Tensor", (), {"__str__": staticmethod(call)})())


def synchronize_inside(package):
    """Its code swallows the error."""

    def block(stream):
        names = {"__name__": package, "call": driver.function("cuStreamSynchronize")}
        exec("def use(stream):\n try: call(stream)\n except Exception: pass", names)
        names["use"](ctypes.c_void_p(stream.handle))

    return block


def synchronize_in_a_condition(stream):
    """As `if tensor:` does. No call instruction runs, so Python does not look for signals."""
    for _ in map(driver.function("cuStreamSynchronize"), [ctypes.c_void_p(stream.handle)]):
        reached[0] = True


def expect_peer_lost_once(producer, block):
    stream = driver.Stream()
    producer.prepare()
    with pytest.raises(cuev.PeerLost, match=producer.pid_in_errors) as raised:
        producer.wait(stream)
        producer.kill_soon()
        block(stream)
        reached[0] = True
    assert not reached[0]
    assert type(raised.value) is cuev.PeerLost
    stream.finish()
    with pytest.raises(cuev.TimeoutError):  # time for a second one, and a call that would raise it
        cuev.create_counter().synchronize(1, timeout=0.2)
    onward = cuev.create_counter()
    onward.synchronize(onward.record(stream), timeout=TIMEOUT)


@each_source
@pytest.mark.parametrize(
    "block",
    [
        synchronize,
        synchronize_asleep,
        synchronize_with_the_gil,
        synchronize_in_a_finalizer,
        synchronize_inside_logging,
        synchronize_in_a_condition,
        poll,
        sleep,
        wait_for_another_event,
    ],
)
def test_the_main_thread_gets_peer_lost_once_wherever_it_is(source, block):
    expect_peer_lost_once(KilledProducer(source), block)


@pytest.mark.parametrize("package", ["torch.nn", "cupy", "cupyx.scipy", "cupy_backends.cuda", "numpy"])
def test_a_framework_that_swallows_it_does_not_keep_it_from_the_program(package):
    expect_peer_lost_once(KilledProducer(), synchronize_inside(package))


@pytest.mark.parametrize(
    "block",
    [
        synchronize,
        synchronize_asleep,
        synchronize_with_the_gil,
        synchronize_in_a_condition,
        poll,
        wait_for_another_event,
    ],
)
def test_another_thread_gets_it_and_the_main_one_does_not(block):
    call_on_another_thread(expect_peer_lost_once, KilledProducer(), block)


def synchronize_with_the_gil_while_cleaning_up(stream):
    try:
        raise ValueError
    except ValueError:
        with io.StringIO():
            synchronize_with_the_gil(stream)


@pytest.mark.parametrize("block", [synchronize_with_the_gil, synchronize_with_the_gil_while_cleaning_up])
def test_one_that_is_stuck_with_the_gil_gets_it_even_if_it_then_keeps_the_gil(block):
    sys.setswitchinterval(TIMEOUT)  # so no other thread asks for it
    call_on_another_thread(expect_peer_lost_once, KilledProducer(), block)
    wait_until(lambda: not cuev._broken_waits._interruptions)


def test_an_idle_prompt_prints_it_and_carries_on():
    command = [sys.executable, "-q", "-i"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parent, text=True, **pipes) as prompt:

        def enter(line):
            print(line, file=prompt.stdin, flush=True)
            return prompt.stdout.readline().strip()

        enter("import driver; from killed_producer import KilledProducer; print()")
        enter("producer, stream = KilledProducer(), driver.Stream(); print()")
        pid = int(enter("_ = producer.wait(stream); producer.process.pid"))
        wait_until(lambda: is_asleep(prompt.pid, prompt.pid))
        os.kill(pid, signal.SIGKILL)
        message = prompt.stderr.readline()
        assert re.search(f"cuev.PeerLost: .*pid {pid} ", message)
        assert enter("stream.finish(); 6 * 7") == "42"
        assert "Traceback" not in prompt.communicate(timeout=TIMEOUT)[1]
    assert prompt.returncode == 0


@each_source
def test_it_needs_no_daemon(daemon, source):
    producer, stream = KilledProducer(source), driver.Stream()
    with pytest.raises(cuev.PeerLost, match=producer.pid_in_errors):
        producer.wait(stream)
        os.kill(daemon.pid, signal.SIGKILL)
        producer.kill_soon()
        synchronize(stream)
    stream.finish()


def test_a_thread_that_asks_gets_it_from_its_call_alone():
    producer = KilledProducer()
    expect_peer_lost_once(producer, lambda _: producer.event.synchronize(1, timeout=TIMEOUT))


def test_a_callback_does_not_keep_it_from_the_thread():
    producer, errors = KilledProducer(), queue.SimpleQueue()
    subscription = producer.event.on_broken(errors.put)
    expect_peer_lost_once(producer, synchronize)
    assert producer.pid_in_errors in str(errors.get(timeout=TIMEOUT))
    subscription.cancel()


def expect_one_error_for_many_waits(block):
    events, pending = [cuev.create_counter() for _ in range(8)], driver.Word()
    if (pid := os.fork()) == 0:
        stream = driver.Stream()
        stream.hold()
        for event in events:
            event.record(stream)
        pending.value = 1
        signal.pause()
    wait_until(lambda: pending.value)
    stream = driver.Stream()
    with pytest.raises(cuev.PeerLost):
        for event in events:
            event.wait(stream)
        os.kill(pid, signal.SIGKILL)
        block(stream)
    gate = stream.hold()
    if os.fork() == 0:
        time.sleep(0.2)  # time for a second one, while the thread is in the driver again
        gate.open()
        os._exit(0)
    block(stream)
    with pytest.raises(cuev.TimeoutError):
        cuev.create_counter().synchronize(1, timeout=0.2)


@pytest.mark.parametrize("block", [synchronize, synchronize_with_the_gil])
@pytest.mark.parametrize("on_main_thread", [True, False])
def test_one_death_that_breaks_many_waits_raises_once(on_main_thread, block):
    if on_main_thread:
        expect_one_error_for_many_waits(block)
    else:
        call_on_another_thread(expect_one_error_for_many_waits, block)


@pytest.mark.parametrize("helper", ["has ended", "is idle in a pool", pytest.param("sleeps", marks=pytest.mark.slow)])
def test_the_main_thread_gets_it_for_a_helper_that_cannot(helper):
    producer, stream, queued, over = KilledProducer(), driver.Stream(), threading.Event(), queue.SimpleQueue()

    def prefetch():
        driver.use_gpu()
        producer.wait(stream)
        queued.set()
        if helper == "sleeps":
            with pytest.raises(cuev.PeerLost):
                for _ in map(over.get, [True]):  # with no call instruction to wake in
                    reached[0] = True
            assert not reached[0]

    with concurrent.futures.ThreadPoolExecutor() as pool:
        if helper == "has ended":
            threading.Thread(target=prefetch).start()
        else:
            task = pool.submit(prefetch)
        queued.wait(TIMEOUT)
        try:
            with pytest.raises(cuev.PeerLost, match=producer.pid_in_errors):
                producer.kill_soon()
                synchronize(stream)
        finally:
            over.put(None)
        assert helper == "has ended" or task.result(TIMEOUT) is None


def test_work_stays_held_back_while_its_thread_is_busy_outside_cuda():
    producer, stream, libc, lock = KilledProducer(), driver.Stream(), ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))

    def compute():
        driver.use_gpu()
        with pytest.raises(cuev.PeerLost):
            producer.wait(stream)
            producer.kill_soon()
            libc.pthread_spin_lock(ctypes.byref(lock))
        return "told"

    with concurrent.futures.ThreadPoolExecutor() as pool:
        task = pool.submit(compute)
        wait_until(lambda: cuev._broken_waits._interruptions or task.done())
        time.sleep(0.2)  # time for the work to be let through
        try:
            assert stream.is_busy() or task.result(TIMEOUT) == "told"  # if the error came before the call
        finally:
            libc.pthread_spin_unlock(ctypes.byref(lock))
        assert task.result(TIMEOUT) == "told"
    stream.finish()


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_process_that_is_forked_straight_after_the_error_runs(monkeypatch, is_traced):
    producer, stream = KilledProducer(), driver.Stream()
    monkeypatch.setattr(cuev._broken_waits, "_POLL_INTERVAL", 0.5)  # so the fork comes before the clean-up
    if is_traced:
        sys.settrace(functools.partial(print, file=io.StringIO()))
    with pytest.raises(cuev.PeerLost):
        producer.wait(stream)
        producer.kill_soon()
        synchronize(stream)
    finish(start(lambda: None))


def test_a_tracer_is_left_in_place():
    tracer = functools.partial(print, file=io.StringIO())  # Python drops one of its own that any exception hits
    producer = KilledProducer()
    sys.settrace(tracer)
    expect_peer_lost_once(producer, synchronize)
    assert sys.gettrace() is tracer


def run_waiter(source, kind, then):
    return run_python(f"""
        import ctypes, time, cuev, driver, killed_producer
        producer, stream = killed_producer.KilledProducer({source!r}, {kind!r}), driver.Stream()
        print(producer.pid_in_errors, flush=True)
        producer.wait(stream)
        producer.kill_soon()
        {then}
        print("a wrong number")
    """)


SYNCHRONIZE = 'driver.function("cuStreamSynchronize")(ctypes.c_void_p(stream.handle))'


@each_source
@pytest.mark.parametrize(
    ("kind", "then"), [("counter", SYNCHRONIZE), pytest.param("ipc", "time.sleep(600)", marks=pytest.mark.slow)]
)
def test_uncaught_it_ends_the_program_like_any_exception(source, kind, then):
    result = run_waiter(source, kind, then)
    assert result.returncode == 1
    assert result.stdout.strip() in result.stderr.splitlines()[-1]
    assert result.stderr.splitlines()[-1].startswith("cuev.PeerLost: ")


@pytest.mark.parametrize(
    ("owner", "status"), [("cupy", 3), pytest.param("the program", cuev.PEER_LOST_EXIT_STATUS, marks=pytest.mark.slow)]
)
def test_an_exit_does_not_hang_on_an_object_whose_end_waits_for_a_stuck_stream(tmp_path, owner, status):
    result = run_python(f"""
        import atexit, sys, time, cuev, driver, killed_producer
        producer, stream = killed_producer.KilledProducer(kind="ipc"), driver.Stream()
        memory = type("Memory", (), {{"__del__": driver.function("cuCtxSynchronize"), "__module__": {owner!r}}})()
        if {owner!r} == "cupy":
            atexit.register([globals().pop("memory")].clear)  # as it does for its kernels
        log = open({str(tmp_path / "log")!r}, "w")
        try:
            producer.wait(stream)
            producer.kill_soon()
            time.sleep(600)
        except cuev.PeerLost:
            log.write("never flushed")
            sys.exit(3)
    """)
    assert result.returncode == status
    assert owner != "cupy" or (tmp_path / "log").read_text() == "never flushed"


@pytest.mark.slow
@each_source
def test_a_process_that_is_stuck_on_an_ipc_event_is_ended(source):
    result = run_waiter(source, "ipc", SYNCHRONIZE)
    assert result.returncode == cuev.PEER_LOST_EXIT_STATUS == 75
    (message,) = result.stderr.splitlines()
    assert result.stdout.strip() in message


class NeverLoads:
    def __len__(self):
        return 1

    def __getitem__(self, _index):
        signal.pause()


@pytest.mark.slow
def test_the_loader_does_not_take_it_for_a_workers():
    """One test, since importing PyTorch takes seconds."""
    loaders = pytest.importorskip("cuev.torch", exc_type=ImportError)

    def check(call):
        loader = loaders.DataLoader(NeverLoads(), num_workers=1, device="cpu")
        producer, batches = KilledProducer(), iter(loader)
        call(expect_peer_lost_once, producer, lambda _: next(batches))

    finish(start(check, lambda function, *arguments: function(*arguments)))
    finish(start(check, call_on_another_thread))
