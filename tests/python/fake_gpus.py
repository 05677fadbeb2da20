"""Makes PyTorch act as if it had two GPUs: the simulated driver's, or with no driver, another maker's.

Their tensors are in host memory, and are known by their storage. Call it only in a process that ends with its test.
"""

import ctypes
import math
import os
from types import SimpleNamespace

import torch

import cuev
import driver


class Gpus:
    def __init__(self, count=2, has_driver=True):
        self.current = 0
        self.copies = []  # into a GPU's slots: from which GPU, or None for the host
        self._count, self._has_driver, self._pid = count, has_driver, os.getpid()
        self._started = set()
        self._storages = {}  # by address: the GPU, whether it is a cuev buffer, and what keeps the address taken
        self._streams = {}
        if has_driver:
            driver.call("cuInit", 0)
        self._patch_cuda()
        self._patch_tensors()

    def contexts(self):
        return {gpu for gpu in range(self._count) if driver.is_active(gpu)} if self._has_driver else self._started

    def use(self, gpu):
        """As `model.to(gpu)` does, which leaves the current GPU as it was."""
        self._started.add(gpu)
        if self._has_driver:
            driver.use_gpu(gpu)
            driver.call("cuCtxPopCurrent", ctypes.byref(ctypes.c_void_p()))

    def of(self, tensor):
        return self._entry(tensor)[0]

    def _entry(self, tensor):
        return self._storages.get(tensor.untyped_storage().data_ptr(), (None, False))

    def _put(self, tensor, gpu, is_buffer=False):
        self.use(gpu)
        self._storages[tensor.untyped_storage().data_ptr()] = gpu, is_buffer, tensor
        return tensor

    def _use_any(self):
        if not self._started:
            self.use(self.current)

    def _new_stream(self, device):
        self.use(device.index)
        if not self._has_driver:
            return SimpleNamespace(cuda_stream=1 << 30, device_index=device.index)
        driver.use_gpu(device.index)
        handle = driver.Stream().handle
        driver.call("cuCtxPopCurrent", ctypes.byref(ctypes.c_void_p()))
        return SimpleNamespace(cuda_stream=handle, device_index=device.index)

    def _current_stream(self, device):
        self._use_any()
        gpu = device if isinstance(device, int) else device.index
        return self._streams.get(gpu, SimpleNamespace(cuda_stream=0, device_index=gpu))

    def _set_stream(self, stream):
        self.current = stream.device_index
        self._streams[self.current] = stream

    def _patch_cuda(self):
        cuda, private = torch.cuda, torch._C
        cuda.is_available = getattr(torch, "accelerator", cuda).is_available = lambda: True
        cuda.is_initialized = lambda: bool(self._started) and os.getpid() == self._pid
        cuda.device_count = private._cuda_getDeviceCount = lambda: self._count
        cuda.current_device = private._cuda_getDevice = lambda: self.current
        cuda.Stream, cuda.current_stream, cuda.set_stream = self._new_stream, self._current_stream, self._set_stream
        cuda._maybe_exchange_device = lambda gpu: setattr(self, "current", gpu)
        cuda.synchronize = lambda _gpu: None
        private._cuda_hasPrimaryContext = lambda gpu: gpu in self.contexts()
        private._cuda_getCurrentRawStream = lambda gpu: self._current_stream(gpu).cuda_stream

    def _patch_tensors(self):
        tensor = torch.Tensor
        plain_empty, plain_view, plain_copy = torch.empty, torch.from_dlpack, tensor.copy_
        plain_new_empty, plain_upload = tensor.new_empty_strided, cuev._native.upload

        def to(source, device, non_blocking=False):
            if source.device == device:
                return source
            return source.clone() if device.type == "cpu" else self._put(source.clone(), device.index)

        def pin(source, device=None):
            self._use_any()
            return source

        def empty(*size, device=None, pin_memory=False, **options):
            if torch.device(device or "cpu").type == "cuda":  # with a byte to be known by
                return self._put(plain_empty(1, **options), device.index)[:0]
            return pin(plain_empty(*size, **options)) if pin_memory else plain_empty(*size, **options)

        def new_empty_strided(like, *layout, **options):
            made = plain_new_empty(like, *layout, **options)
            return self._put(made, self.of(like)) if like.is_cuda and made.numel() else made

        def upload(*arguments):
            (uploaded := plain_upload(*arguments)).synchronize(math.inf)  # the tests read on the host
            return uploaded

        def view(buffer):
            if buffer.device is None:
                return plain_view(buffer)
            memory = (ctypes.c_char * buffer.size).from_address(buffer.data_ptr())
            memory.buffer = buffer
            return self._put(torch.frombuffer(memory, dtype=torch.uint8), buffer.device, is_buffer=True)

        def copy(target, source, non_blocking=False):
            if self._entry(target)[1]:
                assert self.of(source) in (None, self.of(target)), "a GPU with no peer access wrote to another's buffer"
                self.copies.append(self.of(source))
            return plain_copy(target, source)

        def clone(source):
            copied = torch.clone(source)
            return self._put(copied, self.of(source)) if self._entry(source)[1] else copied

        def device(source):
            return torch.device("cpu") if self.of(source) is None else torch.device("cuda", self.of(source))

        torch.empty, torch.from_dlpack = empty, view
        tensor.new_empty_strided, cuev._native.upload = new_empty_strided, upload
        tensor.to, tensor.pin_memory, tensor.copy_, tensor.clone = to, pin, copy, clone
        tensor.record_stream = lambda *_: None
        tensor.device = property(device)
        tensor.is_cuda = property(lambda source: self.of(source) is not None)
        tensor.is_cpu = property(lambda source: self.of(source) is None)


def refuse_with(code):
    """The loader's trial of the GPU fails with that CUresult."""

    def refuse(_stream):
        error = cuev.CudaError(f"cuMemHostRegister failed with {code}")
        error.code = code
        raise error

    cuev.torch._base.gpus._record_on = refuse
