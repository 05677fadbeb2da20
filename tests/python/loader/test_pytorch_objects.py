"""PyTorch's streams, tensors and versions, as the rest of cuev meets them."""

import importlib
import sys

import pytest
import torch

import cuev
import driver
from cuev.torch._base import torch_internals
from helpers import TIMEOUT

needs_copy_argument = pytest.mark.skipif(torch.__version__ < (2, 9), reason="from_dlpack has no copy argument")


def test_a_cpu_stream_is_refused_with_what_to_do():
    shared, local = cuev.create_counter(), cuev.Event()
    for stream in torch.Stream("cpu"), torch.cpu.current_stream():
        for call in shared.record, shared.wait, local.record, local.wait:
            with pytest.raises(TypeError, match=r"a stream must be of a CUDA GPU, not of PyTorch's 'cpu'.*cuev\.HOST"):
                call(stream)


@pytest.mark.frameworks
def test_events_take_generic_and_external_streams():
    torch.cuda.init()
    ours, own, other = torch.cuda.Stream(), driver.Stream(), driver.Stream()
    external = torch.cuda.ExternalStream(own.handle)
    streams = [(external, own.handle)]
    for stream in ours, external, torch.cuda.default_stream():
        fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        streams.append((torch.Stream(**fields), stream.cuda_stream))
    if hasattr(torch, "accelerator"):
        streams.append((torch.accelerator.current_stream(), 0))
    event = cuev.create_counter()
    event.synchronize(event.record(other), timeout=TIMEOUT)
    for stream, handle in streams:
        theirs = driver.Stream(handle)
        gate = theirs.hold()
        event.record(stream)
        with pytest.raises(cuev.TimeoutError):
            event.synchronize(timeout=0.02)
        gate.open()
        event.synchronize(timeout=TIMEOUT)

        gate = other.hold()
        event.record(other)
        event.wait(stream)
        assert theirs.is_held_up()
        gate.open()
        theirs.finish()


@needs_copy_argument
def test_from_dlpack_copies_if_asked(device):
    buffer = cuev.create_buffer(None, 8, device)
    view = torch.from_dlpack(buffer, copy=False).fill_(1)
    copy = torch.from_dlpack(buffer, copy=True)
    view.fill_(2)
    assert (copy.device, copy.tolist(), view.data_ptr()) == (view.device, [1] * 8, buffer.data_ptr())


def test_pytorch_can_make_the_copy_where_there_is_no_numpy():
    sys.modules["numpy"] = None
    buffer = cuev.create_buffer(None, 2)
    memoryview(buffer)[0] = 1
    copy = torch.from_dlpack(buffer.__dlpack__(copy=True))
    memoryview(buffer)[0] = 2
    assert copy.tolist() == [1, 0]


def test_any_build_of_a_release_counts_as_that_release():
    def load_with(version):
        torch.__version__ = torch.torch_version.TorchVersion(version)
        importlib.reload(torch_internals)

    for version in (
        "2.4.0a0+07cecf4168.nv24.05",
        "2.4.0.dev20240501+cu121",
        "2.4.0rc1",
        "2.4.0",
        "2.10.0+rocm7.0",
        "3.0",
    ):
        load_with(version)
    for version in "2.3.1+cu121", "2.3.0a0+6ddf5cf85e.nv24.04", "1.13.1":
        with pytest.raises(ImportError, match=r"2\.4 or later"):
            load_with(version)
