"""Shared events on streams, and which stream an argument means."""

import queue
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import cuev
import driver
from helpers import TIMEOUT, finish, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")
each_kind = pytest.mark.parametrize("create", [cuev.create_counter, cuev.create_event])


@pytest.mark.parametrize("stream", ["0", 1.0, True, b"", object(), [0], SimpleNamespace(ptr="0")])
def test_anything_but_a_stream_is_a_type_error(stream):
    shared, local = cuev.create_counter(), cuev.Event()
    for call in (shared.record, shared.wait, local.record, local.wait):
        with pytest.raises(TypeError, match="a stream"):
            call(stream)


def test_an_unknown_stream_protocol_is_a_type_error():
    with pytest.raises(TypeError, match="__cuda_stream__"):
        cuev.create_counter().record(SimpleNamespace(__cuda_stream__=lambda: (1, 0)))


@pytest.mark.cuda
@each_kind
@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_another_processes_data_only_if_it_waits(create, waits):
    ready, memory, gate = create(), cuev.create_buffer(None, 8, 0), driver.Gate()

    def produce():
        stream, cell = driver.Stream(), memory.data_ptr()
        stream.hold(gate)
        stream.store(cell, 42)
        ready.record(stream)  # still pending as the child ends

    producer = start(produce)
    stream, cell = driver.Stream(), memory.data_ptr()
    if waits:
        ready.wait(stream, 1, timeout=TIMEOUT)
    word = stream.load(cell)
    if waits:
        assert stream.is_held_up()
    else:
        stream.finish()
    gate.open()
    stream.finish()
    assert word.value == (42 if waits else 0)
    ready.synchronize(1, timeout=TIMEOUT)
    finish(producer)


@pytest.mark.cuda
def test_a_childs_end_waits_for_its_other_threads_records():
    ready, gate = cuev.create_counter(), driver.Gate()

    def record_late():
        threading.main_thread().join()
        stream = driver.Stream()
        stream.hold(gate)
        ready.record(stream)

    producer = start(lambda: threading.Thread(target=record_late).start())
    wait_until(lambda: ready.issued == 1)
    producer.join(0.2)
    assert producer.is_alive()
    gate.open()
    finish(producer)
    assert ready.query(1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "wrap",
    [
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle), cuda_stream=0),
        lambda handle: SimpleNamespace(__cuda_stream__=(0, handle)),
        lambda handle: SimpleNamespace(cuda_stream=handle, ptr=0),
        lambda handle: SimpleNamespace(ptr=handle),
        int,
    ],
)
def test_each_form_of_stream_is_the_one_recorded_on(wrap):
    ready, stream = cuev.create_counter(), driver.Stream()
    gate = stream.hold()
    ready.record(wrap(stream.handle))
    with pytest.raises(cuev.TimeoutError):
        ready.synchronize(timeout=0.05)
    gate.open()
    ready.synchronize(timeout=TIMEOUT)


@pytest.mark.cuda
def test_no_stream_means_the_host_until_the_thread_has_a_context():
    ready, ipc = cuev.create_counter(), cuev.create_event()
    assert (ipc.kind, ipc.device, len(ipc.ipc_handle())) == ("ipc", 0, 64)
    assert ready.query(ready.record())
    with pytest.raises(cuev.InvalidArgument, match="only a stream can record"):
        ipc.record()
    assert not driver.has_started()
    gate = driver.Stream(0).hold()
    with pytest.raises(cuev.TimeoutError):
        ready.synchronize(ready.record(), timeout=0.05)
    gate.open()
    ready.synchronize(timeout=TIMEOUT)


@pytest.mark.simulated
def test_a_default_stream_is_that_of_the_gpu_that_it_names():
    ready, local = cuev.create_event(device=1), cuev.Event()
    default_of_second = SimpleNamespace(cuda_stream=0, device_index=1)
    ready.synchronize(ready.record(default_of_second), timeout=TIMEOUT)
    local.record(default_of_second)
    assert (local.device, driver.is_active(0), driver.current_context()) == (1, False, None)
    with pytest.raises(cuev.InvalidArgument, match=r"GPU 1 .* GPU 0"):
        local.record(driver.Stream())


@pytest.mark.simulated
def test_the_current_stream_and_gpu_are_pytorchs_even_without_its_private_calls():
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: 1,
        current_stream=lambda _: SimpleNamespace(cuda_stream=0, device_index=1),
    )
    sys.modules.update({"torch": SimpleNamespace(cuda=cuda), "torch.cuda": cuda})
    ready = cuev.create_event()
    ready.synchronize(ready.record(), timeout=TIMEOUT)
    assert (ready.device, driver.is_active(0)) == (1, False)


@pytest.mark.cuda
@each_kind
def test_on_broken_tells_each_live_subscriber(create, capfd):
    ready = create("ready")

    def record_and_hang():
        stream = driver.Stream()
        stream.hold()
        ready.record(stream)
        time.sleep(TIMEOUT)

    recorder = start(record_and_hang)
    heard = queue.Queue()
    ready.on_broken(lambda _: heard.put("dropped"))
    subscriptions = [ready.on_broken(call) for call in (lambda _: heard.put("cancelled"), sys.exit, heard.put)]
    subscriptions[0].cancel()
    wait_until(lambda: ready.issued == 1)
    recorder.kill()
    error = heard.get(timeout=TIMEOUT)
    assert isinstance(error, cuev.PeerLost)
    assert f"pid {recorder.pid}" in str(error)
    assert "an on_broken callback raised" in capfd.readouterr().err

    def subscribe_late():
        subscription = ready.on_broken(heard.put)
        assert isinstance(heard.get(timeout=TIMEOUT), cuev.PeerLost)
        subscription.cancel()

    finish(start(subscribe_late))


@pytest.mark.cuda
def test_a_child_forked_after_cuda_started_is_told():
    ready, stream = cuev.create_counter(), driver.Stream()

    def child():
        with pytest.raises(cuev.CudaError, match="forked after CUDA started") as caught:
            ready.record(stream)
        assert caught.value.code == 3
        ready.record()

    finish(start(child))
    assert ready.query(1)
