"""Beside PyTorch, CuPy and cuda.core, on a real GPU."""

import multiprocessing
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import cuev
import driver
from helpers import TIMEOUT, finish, start

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("daemon")]


def torch_with_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    return torch


def torch_stream():
    stream = torch_with_cuda().cuda.Stream()
    return stream, stream.cuda_stream


def generic_torch_stream():
    torch = torch_with_cuda()
    stream = torch.Stream("cuda")
    with stream:
        return stream, torch.cuda.current_stream().cuda_stream


def cupy_stream():
    stream = pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
    return stream, stream.ptr


def core_stream():
    device = pytest.importorskip("cuda.core").Device(0)
    device.set_current()
    stream = device.create_stream()
    return stream, int(stream.handle)


def current_torch_stream():
    stream, handle = torch_stream()
    torch_with_cuda().cuda.set_stream(stream)
    return None, handle


def current_stream_of_a_started_torch():
    torch_with_cuda().cuda.init()
    return current_torch_stream()


def current_cupy_stream():
    stream, handle = cupy_stream()
    driver.keep_for_good(stream).use()
    return None, handle


def current_cupy_stream_beside_torch():
    torch_with_cuda().cuda.init()
    return current_cupy_stream()


def default_torch_stream():
    return torch_with_cuda().cuda.default_stream(), 0


def default_cupy_stream():
    return pytest.importorskip("cupy").cuda.Stream.null, 0


@pytest.mark.parametrize(
    "make",
    [
        torch_stream,
        generic_torch_stream,
        cupy_stream,
        core_stream,
        current_torch_stream,
        current_stream_of_a_started_torch,
        current_cupy_stream,
        current_cupy_stream_beside_torch,
        default_torch_stream,
        default_cupy_stream,
    ],
)
def test_events_record_and_wait_on_the_frameworks_stream(make):
    stream, handle = make()
    theirs, other = driver.Stream(handle), driver.Stream()
    for event in (cuev.Event(), cuev.create_counter(), cuev.create_event()):
        gate = theirs.hold()
        event.record(stream)
        with pytest.raises(cuev.TimeoutError):
            event.synchronize(timeout=0.05)
        gate.open()
        event.synchronize(timeout=TIMEOUT)

        gate = other.hold()
        event.record(other)
        event.wait(stream)
        assert theirs.is_held_up()
        gate.open()
        theirs.finish()


def test_torch_cuda_streams_take_cuev_events_even_on_a_new_thread():
    torch = torch_with_cuda()
    first, second = torch.cuda.Stream(), torch.cuda.default_stream()
    for event in (cuev.Event(), cuev.create_counter(), cuev.create_event()):
        gate = driver.Stream(first.cuda_stream).hold()
        assert first.record_event(event) is event
        thread = threading.Thread(target=second.wait_event, args=(event,))
        thread.start()
        thread.join()
        assert driver.Stream(0).is_held_up()
        gate.open()
        second.synchronize()


def test_other_framework_objects_are_not_streams_but_devices_are_devices():
    torch, cupy, core = torch_with_cuda(), pytest.importorskip("cupy"), pytest.importorskip("cuda.core")
    for wrong in (cupy.cuda.Event(), cupy.zeros(1).data, torch.cuda.Event(), torch.zeros(()), torch.Stream("cpu")):
        with pytest.raises(TypeError, match="a stream"):
            cuev.Event().record(wrong)
    for device in (torch.device("cuda"), torch.device("cuda", 0), cupy.cuda.Device(0), core.Device(0)):
        assert cuev.Event(device=device).device == cuev.create_event(device=device).device == 0


def test_tensors_are_views_of_the_buffer():
    torch, cupy = torch_with_cuda(), pytest.importorskip("cupy")
    with cuev.create_buffer(None, 16, "cuda") as buffer:
        tensor, array = torch.from_dlpack(buffer).view(torch.float32), cupy.from_dlpack(buffer).view("float32")
        assert tensor.data_ptr() == array.data.ptr == buffer.data_ptr()
    tensor += 3
    assert array.tolist() == [3] * 4

    host = cuev.create_buffer(None, 16)
    host.pin()
    assert torch.from_dlpack(host).is_pinned()
    torch.from_dlpack(host).view(torch.float32).copy_(tensor)
    assert memoryview(host).cast("f").tolist() == [3] * 4


def test_cupy_makes_a_gpu_copy_where_pytorch_has_not_started():
    cupy = pytest.importorskip("cupy")
    buffer = cuev.create_buffer(None, 8, 0)
    view = cupy.from_dlpack(buffer)
    view.fill(1)
    exporter = SimpleNamespace(
        __dlpack_device__=buffer.__dlpack_device__,
        __dlpack__=lambda stream=None, **_: buffer.__dlpack__(stream=stream, copy=True),
    )
    copy = cupy.from_dlpack(exporter)
    view.fill(2)
    assert copy.tolist() == [1] * 8


def open_and_await(pipe, with_torch):
    torch = torch_with_cuda()
    event = (torch.cuda.Event if with_torch else cuev.Event).from_ipc_handle(torch.device("cuda:0"), pipe.recv())
    pipe.send(event.query())
    event.synchronize()


@pytest.mark.parametrize("maker", ["torch", "local", "shared"])
def test_handles_pass_both_ways(maker):
    ours, theirs = multiprocessing.Pipe()
    process = start(open_and_await, theirs, maker != "torch")
    torch = torch_with_cuda()
    torch.cuda.init()
    make = SimpleNamespace(torch=torch.cuda.Event, local=cuev.Event, shared=lambda **_: cuev.create_event())
    event = getattr(make, maker)(interprocess=True)
    gate = driver.Stream(0).hold()
    event.record()
    ours.send(event.ipc_handle())
    assert ours.poll(TIMEOUT)
    assert ours.recv() is False
    gate.open()
    finish(process)


def test_half_a_second_is_timed_to_within_20_ms():
    torch = torch_with_cuda()
    ours = [cuev.Event(enable_timing=True) for _ in range(2)]
    theirs = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    stream = driver.Stream(torch.cuda.current_stream().cuda_stream)
    first, second = stream.hold(), driver.Gate()
    ours[0].record(), theirs[0].record()
    stream.hold(second)
    ours[1].record(), theirs[1].record()
    first.open()
    opened = time.perf_counter()
    time.sleep(0.5)
    second.open()
    interval = (time.perf_counter() - opened) * 1000
    torch.cuda.synchronize()
    print(f"host {interval:.3f} ms, cuev {ours[1] - ours[0]:.3f}, torch {theirs[0].elapsed_time(theirs[1]):.3f}")
    assert ours[1] - ours[0] == pytest.approx(interval, abs=20)
    assert ours[1] - ours[0] == pytest.approx(theirs[0].elapsed_time(theirs[1]), abs=1)


def test_a_torch_graph_signals_another_process_at_each_replay():
    shared, memory = cuev.create_event(), cuev.create_buffer(None, 4, 0)
    ours, theirs = multiprocessing.Pipe()

    def replay():
        torch = torch_with_cuda()
        count = torch.from_dlpack(memory).view(torch.int32)
        ready = cuev.Event.from_ipc_handle(shared.device, shared.ipc_handle())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with pytest.raises(cuev.InvalidArgument, match="capturing"):
                shared.record()
            torch.cuda._sleep(200_000_000)
            count += 1
            ready.record()
        while theirs.recv():
            graph.replay()
            theirs.send("launched")
        torch.cuda.synchronize()

    process = start(replay)
    torch = torch_with_cuda()
    count = torch.from_dlpack(memory).view(torch.int32)
    ready = cuev.Event.from_ipc_handle(shared.device, shared.ipc_handle())
    for number in (1, 2, 3):
        ours.send(True)
        assert ours.poll(TIMEOUT)
        ours.recv()
        ready.wait()
        assert count.item() == number
    ours.send(False)
    finish(process)


def test_the_example_adds_up_every_round():
    torch_with_cuda()
    example = Path(__file__).parents[2] / "examples/reused_tensor.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert (result.returncode, result.stdout) == (0, "every element adds up to [5050.0]\n"), result.stderr
