"""Rings of slots that carry messages between processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from . import _devices, _native, _shared_buffer
from ._arguments import optional_name, seconds, whole_number, wrong_type
from ._channel_ends import Consumer, Producer
from ._client import DEFAULT_SOCKET, DEFAULT_TIMEOUT, Token, connect, key_of
from ._devices import DeviceLike
from ._errors import InvalidArgument, PeerLost
from ._shared_buffer import SharedBuffer
from ._streams import THREADS_GPU, Host, started_torch
from ._subscriptions import Subscription


class Channel:
    """A ring of slots in one shared buffer, with one producer and up to 64 consumers.

    Get one from `create_channel` or `open_channel`. Any process that holds it can take either part.
    """

    _channel: _native.Channel
    _socket: bytes

    def __init__(self) -> None:
        raise TypeError("get a Channel from cuev.create_channel or cuev.open_channel")

    def producer(self) -> Producer:
        """Becomes the producer. Raises `AlreadyExists` if the channel has ever had one."""
        return Producer(self._channel)

    def consumer(self) -> Consumer:
        """Joins as a consumer. The first gets every message, and so does one whose `open_channel` was waiting.

        One that finds no other starts with the oldest that nobody has received, and any other with the next to be
        published. In `latest` mode each starts with the newest.
        """
        return Consumer(self._channel)

    def synchronize(self, ticket: int, *, timeout: float | None = None) -> None:
        """Waits until a message's data is complete. Raises `PeerLost` if it never will be."""
        self._channel.synchronize(whole_number("a ticket", ticket), seconds(timeout))

    def on_broken(self, callback: Callable[[PeerLost], object]) -> Subscription:
        """As `SharedEvent.on_broken`: the producer died with a message's data unfinished."""
        return Subscription(self._channel, callback)

    @property
    def published(self) -> int:
        """The ticket of the newest message."""
        return self._channel.published()

    @property
    def buffer(self) -> SharedBuffer:
        """The memory of the slots. `pin` a host buffer before streams copy to or from it."""
        return _shared_buffer.wrap(self._socket, self._channel.buffer())

    @property
    def name(self) -> str:
        """The name that the channel was created with."""
        return self._channel.name()

    @property
    def slots(self) -> int:
        """How many messages can be under way."""
        return self._channel.slots()

    @property
    def slot_bytes(self) -> int:
        """The size of the largest message."""
        return self._channel.slot_bytes()

    @property
    def kind(self) -> Literal["ipc", "counter"]:
        """The kind of its events."""
        return "ipc" if self._channel.is_ipc() else "counter"

    @property
    def mode(self) -> Literal["queue", "latest"]:
        """Whether consumers get every message, or the newest."""
        return "latest" if self._channel.is_latest() else "queue"

    def share(self) -> Token:
        """A token that keeps the channel, but not its name, until first opened or for 10 minutes."""
        return Token(self._channel.share())

    def close(self) -> None:
        """Lets go of the channel without blocking. Its producer and consumers carry on."""
        self._channel.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Channel], tuple[bytes, Token]]:
        return _open, (self._socket, self.share())

    def __repr__(self) -> str:
        return f"<cuev.Channel {self.name!r}, {self.slots} slots of {self.slot_bytes} bytes, {self.kind}>"


def _wrap(client: _native.Client, native: _native.Channel) -> Channel:
    channel = object.__new__(Channel)
    channel._channel = native
    channel._socket = client.socket()
    return channel


def _open(socket: bytes, name: str | Token, timeout: float = DEFAULT_TIMEOUT) -> Channel:
    key, is_token = key_of(name)
    client = connect(socket, timeout)
    return _wrap(client, client.open_channel(key, is_token, timeout))


def create_channel(
    name: str | None,
    slot_bytes: int,
    device: DeviceLike | Host | None = None,
    *,
    slots: int = 4,
    metadata_bytes: int = 1024,
    kind: Literal["ipc", "counter"] = "counter",
    mode: Literal["queue", "latest"] = "queue",
    buffer: SharedBuffer | None = None,
    keep: bool = False,
) -> Channel:
    """Creates a channel with its slots on a GPU, or on the host for None, `cuev.HOST` or "cpu".

    Args:
        name: As in `create_counter`.
        slot_bytes: The size of the largest message.
        slots: How many messages can be under way.
        metadata_bytes: The most that one message can carry.
        kind: The kind of its events. `ipc` events are on the slots' GPU, else on the current one.
        mode: In a "queue", each consumer gets every message. With "latest" it gets the newest that is complete, the
            producer waits for no consumer, and together they hold up to `slots - 2` messages.
        buffer: In place of `device`, existing memory, such as that of a channel whose ends have closed.
        keep: It stays, with its messages, when nobody holds it, until `remove`.
    """
    if kind not in ("ipc", "counter"):
        raise InvalidArgument(f'kind must be "ipc" or "counter", not {kind!r}')
    if mode not in ("queue", "latest"):
        raise InvalidArgument(f'mode must be "queue" or "latest", not {mode!r}')
    if buffer is not None and not isinstance(buffer, SharedBuffer):
        raise wrong_type("buffer", "a SharedBuffer", buffer)
    if buffer is not None and device is not None:
        raise InvalidArgument("a buffer already has its place; pass either device or buffer")
    gpu, torch = _devices.gpu_or_host(device), started_torch()
    on_host = (gpu if buffer is None else buffer._gpu) is None
    follows_torch = kind == "ipc" and on_host and torch is not None  # which makes a context on its current GPU
    text, slot_bytes = optional_name(name), whole_number("slot_bytes", slot_bytes)
    slots, metadata_bytes = whole_number("slots", slots), whole_number("metadata_bytes", metadata_bytes)
    ipc_gpu = torch.cuda.current_device() if follows_torch else THREADS_GPU
    client = connect(DEFAULT_SOCKET if buffer is None else buffer._socket)
    native = client.create_channel(
        name=text,
        slot_bytes=slot_bytes,
        gpu=gpu,
        buffer=None if buffer is None else buffer._buffer,
        slots=slots,
        metadata_bytes=metadata_bytes,
        ipc_gpu=ipc_gpu,
        ipc=kind == "ipc",
        latest=mode == "latest",
        keep=bool(keep),
    )
    return _wrap(client, native)


def open_channel(name: str | Token, *, timeout: float | None = DEFAULT_TIMEOUT) -> Channel:
    """Opens a channel, waiting for its name to appear. Raises `NotFound` if it does not.

    Once this process has had `EndOfStream` or `PeerLost` from a channel, its name means the next one.
    """
    return _open(DEFAULT_SOCKET, name, max(seconds(timeout), 0.0))
