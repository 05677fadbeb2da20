"""Memory that several processes hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _devices, _native, _streams
from ._arguments import optional_name, seconds, whole_number
from ._client import DEFAULT_SOCKET, DEFAULT_TIMEOUT, Token, connect, key_of
from ._devices import DeviceLike
from ._errors import InvalidArgument
from ._streams import HOST, Host

# DLPack's numbers.
_CPU = 1
_CUDA = 2
_NO_ORDERING = -1
_LEGACY_STREAM = 1


class SharedBuffer(_native.Exporter):
    """Named bytes, on the host or a GPU, that start zeroed, outlive their maker and leave no file.

    Get one from `create_buffer` or `open_buffer`. `memoryview` and NumPy see a host buffer, and `from_dlpack` sees
    either sort, all without a copy. A view keeps the buffer open, even after `close`.
    """

    _buffer: _native.Buffer
    _socket: bytes
    _name: str
    _size: int
    _gpu: str | None

    def __init__(self) -> None:
        raise TypeError("get a SharedBuffer from cuev.create_buffer or cuev.open_buffer")

    @property
    def name(self) -> str:
        """The name that the buffer was created with."""
        return self._name

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self._size

    @property
    def device(self) -> int | str | None:
        """The number of the GPU, or its UUID if this process cannot see it; None for host memory."""
        return _devices.shown(self._gpu)

    def data_ptr(self) -> int:
        """The memory's address, valid until `close`. For a GPU buffer this starts CUDA."""
        return self._buffer.data()

    def pin(self) -> None:
        """Registers a host buffer with CUDA for fast, asynchronous copies. Starts CUDA."""
        self._buffer.pin()

    def share(self) -> Token:
        """A token that keeps the buffer, but not its name, until first opened or for 10 minutes."""
        return Token(self._buffer.share())

    def close(self) -> None:
        """Lets go of the buffer without blocking. It stays open for views, and mapped for work already queued."""
        self._buffer.close()

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self.device
        if isinstance(device, str):
            raise InvalidArgument(
                f"buffer {self.name!r} is on {device}, which this process cannot see; check CUDA_VISIBLE_DEVICES"
            )
        return (_CPU, 0) if device is None else (_CUDA, device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The bytes as a one-dimensional uint8 tensor. `stream` is made to wait for the GPU's current stream."""
        place = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != place):
            raise BufferError(f"buffer {self.name!r} can only be viewed where it is; make the view, then copy that")
        capsule = self._buffer.dlpack(*place, max_version is not None and max_version[0] >= 1)
        if place[0] == _CUDA and stream != _NO_ORDERING:
            _order_after_current(_streams.of(stream or _LEGACY_STREAM)[0], place[1])
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # NumPy ignores an error from the buffer protocol, and would make an array of this one object.
        import numpy

        array = numpy.asarray(memoryview(self), dtype=dtype)
        return array.copy() if copy else array

    def __enter__(self) -> SharedBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., SharedBuffer], tuple[bytes, Token]]:
        return _open, (self._socket, self.share())

    def __repr__(self) -> str:
        return f"<cuev.SharedBuffer {self.name!r}, {self.size} bytes on {self._gpu or 'the host'}>"


def _order_after_current(consumer: int, gpu: int) -> None:
    producer = _streams.current(gpu)
    if producer is None or (producer[0] or _LEGACY_STREAM) == consumer:
        return
    event = _native.make_event(False, False, False, False, None)
    event.record(*producer)
    event.block(consumer, gpu)


def _wrap(client: _native.Client, native: _native.Buffer) -> SharedBuffer:
    buffer = SharedBuffer.__new__(SharedBuffer)
    _native.Exporter.__init__(buffer, native)
    buffer._buffer = native
    buffer._socket = client.socket()
    buffer._name, buffer._size, buffer._gpu = native.name(), native.size(), native.gpu()
    return buffer


def _open(socket: bytes, name: str | Token, timeout: float = DEFAULT_TIMEOUT) -> SharedBuffer:
    key, is_token = key_of(name)
    client = connect(socket, timeout)
    return _wrap(client, client.open_buffer(key, is_token, timeout))


def create_buffer(
    name: str | None,
    size: int,
    device: DeviceLike | Host | None = None,
    *,
    keep: bool = False,
    exist_ok: bool = False,
) -> SharedBuffer:
    """Creates `size` zeroed bytes on a GPU, or on the host for None, `cuev.HOST` or "cpu".

    `name`, `keep` and `exist_ok` are as in `create_counter`. With `exist_ok`, the size must match too.
    """
    text, size = optional_name(name), whole_number("a size", size)
    gpu = None if device is None or device is HOST or _devices.is_cpu(device) else _devices.uuid_of(device)
    client = connect()
    return _wrap(client, client.create_buffer(text, size, gpu, bool(keep), bool(exist_ok)))


def open_buffer(name: str | Token, *, timeout: float | None = DEFAULT_TIMEOUT) -> SharedBuffer:
    """Opens a buffer, waiting for its name to appear. Raises `NotFound` if it does not."""
    return _open(DEFAULT_SOCKET, name, seconds(timeout))
