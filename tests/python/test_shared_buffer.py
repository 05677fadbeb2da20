import ctypes
import gc

import numpy as np
import pytest

import cuev
import driver
from helpers import TIMEOUT, finish, start

pytestmark = pytest.mark.usefixtures("daemon")


class OldExporter:
    """As a consumer from before DLPack 1.0 sees a buffer."""

    def __init__(self, buffer):
        self.__dlpack_device__ = buffer.__dlpack_device__
        self._buffer = buffer

    def __dlpack__(self, stream=None):
        return self._buffer.__dlpack__(stream=stream)


VIEWS = [memoryview, np.asarray, np.from_dlpack, lambda buffer: np.from_dlpack(OldExporter(buffer))]


@pytest.mark.parametrize("device", [None, cuev.HOST, "cpu"])
def test_every_view_of_a_host_buffer_is_the_same_zeroed_memory(device):
    buffer = cuev.create_buffer("batch", 12, device)
    assert (buffer.name, buffer.size, buffer.device) == ("batch", 12, None)
    views = [view(buffer) for view in VIEWS]
    assert all(list(view) == [0] * 12 for view in views)
    np.frombuffer(cuev.open_buffer("batch"), np.uint32)[2] = 7
    np.from_dlpack(buffer)[0] = 1
    assert all((view[0], view[8]) == (1, 7) for view in views)
    assert views[2].ctypes.data == buffer.data_ptr()


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_keeps_a_closed_buffer_until_it_goes(view):
    with cuev.create_buffer("batch", 8) as buffer:
        memoryview(buffer)[0] = 42
        kept = view(buffer)
    with pytest.raises(cuev.Closed, match="batch"):
        view(buffer)
    assert kept[0] == 42
    cuev.open_buffer("batch", timeout=0).close()
    del kept
    gc.collect()
    with pytest.raises(cuev.NotFound):
        cuev.open_buffer("batch", timeout=0)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="from_dlpack has no copy argument")
def test_a_copy_is_writable_memory_of_its_own_that_holds_nothing():
    channel = cuev.create_channel(None, 2, slots=1)
    producer, consumer = channel.producer(), channel.consumer()
    copies = []
    for number in 1, 2:
        slot = producer.acquire(timeout=TIMEOUT)
        np.from_dlpack(slot.data, copy=False)[:] = number
        slot.publish()
        copies.append(np.from_dlpack(consumer.receive(timeout=TIMEOUT).data, copy=True))
    copies[0][0] = 7
    assert [copy.tolist() for copy in copies] == [[7, 1], [2, 2]]


def test_an_unused_capsule_lets_go():
    cuev.create_buffer("batch", 8).__dlpack__(max_version=(1, 0))
    with pytest.raises(cuev.NotFound):
        cuev.open_buffer("batch", timeout=0)


def test_bad_arguments_are_named():
    buffer = cuev.create_buffer("batch", 8)
    for call, error, text in [
        (lambda: cuev.create_buffer(None, 0), cuev.InvalidArgument, "byte"),
        (lambda: cuev.create_buffer(None, -1), cuev.InvalidArgument, "a size must be"),
        (lambda: cuev.create_buffer(None, 8.0), TypeError, "a size must be an integer"),
        (lambda: cuev.create_buffer("batch", 9, exist_ok=True), cuev.AlreadyExists, "batch"),
        (lambda: cuev.open_event("batch"), cuev.InvalidArgument, "open_buffer"),
        (lambda: cuev.SharedBuffer(), TypeError, "create_buffer"),
        (lambda: buffer.__dlpack__(dl_device=(2, 0)), BufferError, "where it is"),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.cuda
def test_a_gpu_buffer_has_no_host_view():
    buffer = cuev.create_buffer("batch", 8, "cuda:0")
    assert (buffer.device, buffer.__dlpack_device__()) == (0, (2, 0))
    for view in (memoryview, np.asarray):
        with pytest.raises(BufferError, match="from_dlpack"):
            view(buffer)
    assert not driver.has_started()


@pytest.mark.cuda
def test_a_pinned_buffer_is_known_to_the_driver():
    buffer = cuev.create_buffer(None, 4096)
    driver.use_gpu()
    look_up = driver.function("cuMemHostGetDevicePointer")
    arguments = (ctypes.byref(ctypes.c_uint64()), ctypes.c_void_p(buffer.data_ptr()), 0)
    assert look_up(*arguments) != 0
    buffer.pin()
    assert look_up(*arguments) == 0


@pytest.mark.cuda
@pytest.mark.parametrize("ordered", [True, False])
def test_dlpack_makes_the_consumers_stream_wait_for_the_current_one(ordered):
    buffer = cuev.create_buffer(None, 8, 0)
    current, consumer = driver.Stream(0), driver.Stream()
    buffer.data_ptr()
    gate = current.hold()
    buffer.__dlpack__(stream=consumer.handle if ordered else -1)
    assert consumer.is_held_up() == ordered
    gate.open()
    consumer.finish()


@pytest.mark.cuda
def test_a_gpu_copy_with_no_framework_says_what_it_needs():
    with pytest.raises(BufferError, match="needs PyTorch or CuPy"):
        cuev.create_buffer(None, 8, 0).__dlpack__(copy=True)


@pytest.mark.simulated
def test_a_mig_name_goes_wherever_a_uuid_does():
    name = cuev._native.uuid_at(1).replace("GPU-", "MIG-")
    made = cuev.create_buffer(None, 8, name), cuev.create_event(device=name), cuev.create_channel(None, 8, name).buffer
    opened = cuev.Event(device=name), cuev.Event.from_ipc_handle(name, made[1].ipc_handle())
    assert [each.device for each in (*made, *opened)] == [1] * 5


def check_hidden(buffer, ready):
    assert buffer.device.startswith("GPU-")
    assert ready.device == buffer.device
    with pytest.raises(cuev.InvalidArgument, match="CUDA_VISIBLE_DEVICES"):
        buffer.__dlpack__()
    assert cuev.create_event(device=buffer.device).device == buffer.device
    with pytest.raises(cuev.TimeoutError):
        ready.synchronize(timeout=0)


@pytest.mark.cuda
def test_a_hidden_gpu_shows_as_its_uuid(monkeypatch):
    buffer, ready = cuev.create_buffer(None, 8, 0), cuev.create_event()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finish(start(check_hidden, buffer, ready))
