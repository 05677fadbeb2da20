"""The process-local Event, which needs no daemon."""

import multiprocessing
import pickle
import signal

import pytest

import cuev
import driver
from helpers import TIMEOUT, finish, run_python, start


def test_an_unrecorded_event_is_complete():
    event = cuev.Event()
    event.wait()
    event.synchronize()
    assert (event.query(), event.is_done, event.is_timing_disabled, event.is_sync_busy_waited) == (True,) * 4
    assert (event.device, event.context, event.handle, event.cuda_event) == (None, None, 0, 0)
    other = cuev.Event(True, True)
    assert (other.is_timing_disabled, other.is_sync_busy_waited) == (False, False)


def test_bad_arguments_are_named():
    event = cuev.Event()
    for call, error, text in [
        (lambda: cuev.Event(enable_timing=True, interprocess=True), ValueError, "time an interprocess event"),
        (lambda: cuev.Event.from_ipc_handle(0, "text"), TypeError, "a handle must be bytes"),
        (lambda: event.elapsed_time(3), TypeError, "cuev.Event"),
        (lambda: event - 3, TypeError, "unsupported operand"),
        (lambda: event.record(cuev.HOST), TypeError, "a stream"),
        (lambda: pickle.dumps(event), cuev.InvalidArgument, "interprocess=True"),
        (event.ipc_handle, cuev.InvalidArgument, "interprocess"),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.cuda
def test_it_is_created_by_its_first_record_or_on_a_given_device():
    lazy, eager = cuev.Event(), cuev.Event(device="cuda:0")
    lazy.record()
    driver.use_gpu()
    for event in (lazy, eager):
        assert (event.device, event.context) == (0, driver.current_context())
        assert event.handle == event.cuda_event != 0
        driver.call("cuEventSynchronize", event)


@pytest.mark.cuda
@pytest.mark.parametrize("blocking", [False, True])
def test_a_pending_record_holds_up_streams_and_threads_but_not_ctrl_c(blocking):
    first, second, event = driver.Stream(), driver.Stream(), cuev.Event(blocking=blocking)
    gate = first.hold()
    event.record(first)
    event.wait(second)
    assert second.is_held_up()
    assert not event.is_done
    with pytest.raises(cuev.TimeoutError):
        event.synchronize(timeout=0.01)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        event.synchronize()
    gate.open()
    event.synchronize()
    second.finish()


@pytest.mark.cuda
def test_timing_has_three_distinct_errors():
    stream = driver.Stream()
    begin, end = cuev.Event(enable_timing=True), cuev.Event(enable_timing=True)
    begin.record(stream)
    with pytest.raises(cuev.TimingDisabled):
        begin.elapsed_time(cuev.Event())
    with pytest.raises(cuev.NotRecorded):
        begin.elapsed_time(end)
    begin.synchronize()
    gate = stream.hold()
    end.record(stream)
    with pytest.raises(cuev.NotComplete):
        begin.elapsed_time(end)
    assert stream.is_held_up()  # for 100 ms
    gate.open()
    end.synchronize()
    assert 99 < end - begin == begin.elapsed_time(end) < TIMEOUT * 1000


def await_pickled(pipe):
    event = pipe.recv()
    pipe.send((event.query(), event.device, event.is_sync_busy_waited, event.ipc_handle()))
    event.synchronize(timeout=TIMEOUT)


@pytest.mark.cuda
def test_an_interprocess_event_pickles_to_another_process_only():
    stream, event = driver.Stream(), cuev.Event(blocking=True, interprocess=True)
    gate = stream.hold()
    event.record(stream)
    ours, theirs = multiprocessing.Pipe()
    process = start(await_pickled, theirs, method="spawn")
    ours.send(event)
    assert ours.poll(TIMEOUT)
    assert ours.recv() == (False, 0, False, event.ipc_handle())
    gate.open()
    finish(process)
    with pytest.raises(cuev.InvalidArgument, match="this process made it"):
        pickle.loads(pickle.dumps(event))
    with pytest.raises(cuev.InvalidArgument, match="64 bytes"):
        cuev.Event.from_ipc_handle(0, b"short")


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.usefixtures("daemon")
def test_gpu_objects_in_globals_and_a_waiting_thread_do_not_disturb_exit():
    result = run_python("""
        import threading, cuev, driver
        stream, event, shared = driver.Stream(), cuev.Event(), cuev.create_event()
        memory = cuev.create_buffer(None, 8, 0)
        capsule = memory.__dlpack__()
        shared.record(stream)
        stream.hold()
        event.record(stream)
        threading.Thread(target=event.synchronize, daemon=True).start()
        assert stream.is_held_up()
    """)
    assert (result.returncode, result.stderr) == (0, "")
