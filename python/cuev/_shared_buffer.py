"""Memory that several processes hold."""

from __future__ import annotations

from collections.abc import Callable

from . import _devices, _native
from ._arguments import optional_name, seconds, whole_number
from ._client import DEFAULT_SOCKET, DEFAULT_TIMEOUT, Token, connect, key_of
from ._devices import DeviceLike
from ._memory import Memory
from ._streams import Host


class SharedBuffer(Memory):
    """Named bytes, on the host or a GPU, that start zeroed, outlive their maker and leave no file.

    Get one from `create_buffer` or `open_buffer`. `memoryview` and NumPy see a host buffer, and `from_dlpack` sees
    either sort, all without a copy. A view keeps the buffer open, even after `close`.
    """

    _socket: bytes

    def __init__(self) -> None:
        raise TypeError("get a SharedBuffer from cuev.create_buffer or cuev.open_buffer")

    @property
    def name(self) -> str:
        """The name that the buffer was created with."""
        return self._name

    def pin(self) -> None:
        """Registers a host buffer with CUDA for fast, asynchronous copies. Starts CUDA."""
        self._buffer.pin()

    def share(self) -> Token:
        """A token that keeps the buffer, but not its name, until first opened or for 10 minutes."""
        return Token(self._buffer.share())

    def close(self) -> None:
        """Lets go of the buffer without blocking. It stays open for views, and mapped for work already queued."""
        self._buffer.close()

    def __enter__(self) -> SharedBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., SharedBuffer], tuple[bytes, Token]]:
        return _open, (self._socket, self.share())

    def __deepcopy__(self, _memo: object) -> SharedBuffer:
        """A new buffer, with no name of its own, and the same bytes."""
        if self._gpu is not None:
            raise TypeError(f"buffer {self.name!r} is on a GPU; create another, and copy with your framework")
        client = connect(self._socket)
        copy = wrap(self._socket, client.create_buffer(None, self.size, gpu=None, keep=False, exist_ok=False))
        memoryview(_native.Exporter(copy._buffer))[:] = memoryview(_native.Exporter(self._buffer))
        return copy

    def __repr__(self) -> str:
        return f"<cuev.SharedBuffer {self.name!r}, {self.size} bytes on {self._gpu or 'the host'}>"


def wrap(socket: bytes, native: _native.Buffer) -> SharedBuffer:
    buffer = SharedBuffer._from_native(native)
    buffer._socket = socket
    return buffer


def _open(socket: bytes, name: str | Token, timeout: float = DEFAULT_TIMEOUT) -> SharedBuffer:
    key, is_token = key_of(name)
    client = connect(socket, timeout)
    return wrap(client.socket(), client.open_buffer(key, is_token, timeout))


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
    gpu = _devices.gpu_or_host(device)
    client = connect()
    return wrap(client.socket(), client.create_buffer(text, size, gpu, bool(keep), bool(exist_ok)))


def open_buffer(name: str | Token, *, timeout: float | None = DEFAULT_TIMEOUT) -> SharedBuffer:
    """Opens a buffer, waiting for its name to appear. Raises `NotFound` if it does not."""
    return _open(DEFAULT_SOCKET, name, seconds(timeout))
