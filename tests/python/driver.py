"""Just enough of the CUDA driver, simulated or real, to have streams without a framework."""

import ctypes
import functools
import mmap
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

from helpers import wait_until

NOT_READY = 600


@functools.cache
def function(name):
    address = c_void_p()
    ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(name.encode(), byref(address), 12000, c_uint64(1), None)
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)


def call(name, *arguments):
    result = function(name)(*arguments)
    assert result == 0, f"{name} failed with {result}"


def current_context():
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    return context.value


def has_started():
    return function("cuCtxGetCurrent")(byref(c_void_p())) == 0


def is_active(gpu):
    active = ctypes.c_int()
    call("cuDevicePrimaryCtxGetState", gpu, byref(ctypes.c_uint()), byref(active))
    return bool(active.value)


def use_gpu(gpu=0):
    call("cuInit", 0)
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), gpu)
    call("cuCtxPushCurrent", context)


def keep_for_good(thing):
    """A stream may still use it when the interpreter has gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Word:
    """Eight bytes that forked processes share, and that streams can reach once they are registered."""

    def __init__(self, value=0):
        self._cell = c_uint64.from_buffer(keep_for_good(mmap.mmap(-1, mmap.PAGESIZE)))
        self.value = value

    @property
    def value(self):
        return self._cell.value

    @value.setter
    def value(self, value):
        self._cell.value = value

    @functools.cached_property
    def registered(self):
        call("cuMemHostRegister", byref(self._cell), c_size_t(mmap.PAGESIZE), 3)
        return c_uint64(ctypes.addressof(self._cell))


class Gate(Word):
    def open(self):
        self.value = 1


class Stream:
    """A new stream on the thread's GPU, else on GPU 0; or the stream with that handle."""

    def __init__(self, handle=None):
        if not has_started() or current_context() is None:
            use_gpu()
        self._stream = c_void_p(handle)
        if handle is None:
            call("cuStreamCreate", byref(self._stream), 1)
        self.handle = self._stream.value or 0

    def __cuda_stream__(self):
        return 0, self.handle

    def hold(self, gate=None):
        """Later work waits until the gate is opened."""
        gate = gate or Gate()
        call("cuStreamWaitValue64", self._stream, gate.registered, c_uint64(1), 0)
        return gate

    def store(self, address, value):
        call("cuMemcpyHtoDAsync", c_uint64(address), Word(value).registered, c_size_t(8), self._stream)

    def load(self, address):
        word = Word()
        call("cuMemcpyDtoHAsync", word.registered, c_uint64(address), c_size_t(8), self._stream)
        return word

    def is_busy(self):
        return function("cuStreamQuery")(self._stream) == NOT_READY

    def is_held_up(self):
        time.sleep(0.1)  # that something does not happen is no state to wait for
        return self.is_busy()

    def finish(self):
        wait_until(lambda: not self.is_busy())
