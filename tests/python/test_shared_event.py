"""Shared events, as threads use them."""

import os
import pickle
import queue
import signal
import threading
import time
from pathlib import Path

import pytest

import cuev
from helpers import TIMEOUT, ctl, finish, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def test_records_are_numbered_and_seen_under_the_name():
    with cuev.create_counter("job/ready") as ready, cuev.open_event("job/ready") as same:
        assert (same.name, same.kind, same.device) == ("job/ready", "counter", None)
        assert not same.query()
        assert [ready.record(), ready.record(cuev.HOST)] == [1, 2]
        same.wait(ticket=2)
        same.wait(cuev.HOST, 1)
        assert (same.issued, same.completed, same.wait_next(0)) == (2, 2, 2)
        assert same.query(2)
        assert not same.query(3)
    with pytest.raises(cuev.Closed, match="job/ready"):
        ready.query()
    with pytest.raises(cuev.NotFound):
        cuev.open_event("job/ready", timeout=0)


def test_names_follow_keep_exist_ok_and_remove():
    cuev.create_counter("kept", keep=True).record()
    with pytest.raises(cuev.AlreadyExists):
        cuev.create_counter("kept")
    event = cuev.create_counter("kept", exist_ok=True)
    assert event.completed == 1
    cuev.remove("kept")
    assert cuev.create_counter("kept").completed == 0
    assert cuev.open_event(cuev.Token(event.share().text)).completed == 1


def test_open_waits_for_the_name():
    def open_and_record():
        cuev.open_event("late", timeout=None).record()

    process = start(open_and_record)
    cuev.create_counter("late").synchronize(timeout=TIMEOUT)
    finish(process)


def test_a_killed_recorder_is_named():
    event = cuev.create_counter("ready")
    process = start(lambda: (event.record(), time.sleep(TIMEOUT)))
    event.synchronize(1, timeout=TIMEOUT)
    process.kill()
    with pytest.raises(cuev.PeerLost, match=f'ticket 2 of event "ready".*pid {process.pid}'):
        event.synchronize(2, timeout=TIMEOUT)


def test_each_callback_gets_its_own_events_error_even_if_they_queue_up():
    events, errors, may_return = [cuev.create_counter(name) for name in "abc"], queue.SimpleQueue(), threading.Event()
    for event in events:
        ctl("break", event.name)
    subscriptions = [events[0].on_broken(lambda error: (errors.put(("a", error)), may_return.wait(TIMEOUT)))]
    received = [errors.get(timeout=TIMEOUT)]
    subscriptions += [event.on_broken(lambda error, name=event.name: errors.put((name, error))) for event in events[1:]]
    may_return.set()
    received += [errors.get(timeout=TIMEOUT) for _ in events[1:]]
    assert sorted((name, type(error), f'"{name}"' in str(error)) for name, error in received) == [
        (name, cuev.PeerLost, True) for name in "abc"
    ]


def test_a_forked_child_closes_the_descriptor_of_its_parents_callbacks():
    event = cuev.create_counter()
    subscription = event.on_broken(print)
    descriptor = Path(f"/proc/self/fd/{cuev._subscriptions._dispatcher._queue.fd()}")

    def is_open():
        return descriptor.is_symlink() and "eventfd" in os.readlink(descriptor)

    finish(start(lambda: os._exit(is_open())))
    assert is_open()
    subscription.cancel()


def test_a_stopped_daemon_ends_a_wait(daemon):
    event = cuev.create_counter()
    os.kill(daemon.pid, signal.SIGTERM)
    with pytest.raises(cuev.DaemonLost):
        event.synchronize(timeout=TIMEOUT)


def test_errors_are_also_the_built_in_ones_and_pickle():
    with pytest.raises(TimeoutError, match=r"0\.01 s") as caught:
        cuev.create_counter().synchronize(timeout=0.01)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (cuev.TimeoutError, str(caught.value))
    for name in cuev.__all__:
        error = getattr(cuev, name)
        if isinstance(error, type) and issubclass(error, Exception) and error is not cuev.Error:
            assert issubclass(error, cuev.Error)
            assert issubclass(error, TimeoutError | ValueError | RuntimeError)
    assert issubclass(cuev.InvalidArgument, ValueError)


@pytest.mark.parametrize("name", ["", "x" * 201, "new\nline", "nul\0", "\x1b[31m", "\udc80"])
def test_a_bad_name_is_explained_in_plain_text(name):
    for call in (cuev.create_counter, cuev.open_event, cuev.remove):
        with pytest.raises(cuev.InvalidArgument) as caught:
            call(name)
        assert str(caught.value).isprintable()


def test_bad_arguments_are_named():
    event = cuev.create_counter("päß/名")
    assert event.name == "päß/名"
    for call, error, text in [
        (lambda: cuev.create_counter(b"bytes"), TypeError, "a name must be a str"),
        (lambda: cuev.SharedEvent(), TypeError, "create_counter"),
        (lambda: cuev.open_event(cuev.Token("junk")), cuev.InvalidArgument, "not a token"),
        (lambda: cuev.create_event(device="cpu"), cuev.InvalidArgument, "not a GPU"),
        (lambda: cuev.create_event(device=1.5), TypeError, "a device must be"),
        (lambda: cuev.create_event(device=99), cuev.InvalidArgument, "there is no GPU 99"),
        (lambda: event.synchronize(-1), cuev.InvalidArgument, "a ticket must be from 0"),
        (lambda: event.synchronize(2**64), cuev.InvalidArgument, "a ticket must be from 0"),
        (lambda: event.synchronize(1.0), TypeError, "a ticket must be an integer"),
        (lambda: event.synchronize(timeout="1"), TypeError, "a timeout must be"),
        (lambda: event.synchronize(timeout=float("nan")), cuev.InvalidArgument, "not a number"),
        (lambda: event.synchronize(timeout=-1), cuev.TimeoutError, "timed out"),
        (lambda: event.wait(0), cuev.InvalidArgument, "pass ticket=0"),
        (lambda: event.wait(1), cuev.InvalidArgument, "pass ticket=1"),
        (lambda: event.wait(1, 5), cuev.InvalidArgument, "pass ticket=1"),
        (lambda: event.wait(1, timeout=5), cuev.InvalidArgument, "pass ticket=1"),
        (lambda: event.wait(2), cuev.InvalidArgument, "pass ticket=2"),
        (lambda: event.wait(70_000), cuev.InvalidArgument, "pass ticket=70000"),
        (lambda: event.wait(7), cuev.InvalidArgument, "pass ticket=7"),
        (lambda: event.on_broken(None), TypeError, "callable"),
        (event.ipc_handle, cuev.InvalidArgument, "is a counter"),
    ]:
        with pytest.raises(error, match=text):
            call()
    event.synchronize(event.record(), timeout=10**400)


def test_closing_ends_another_threads_wait():
    event = cuev.create_counter()
    errors = queue.Queue()

    def wait():
        with pytest.raises(cuev.Closed) as caught:
            event.synchronize()
        errors.put(caught.value)

    thread = threading.Thread(target=wait)
    thread.start()
    event.close()
    wait_until(lambda: not errors.empty())
