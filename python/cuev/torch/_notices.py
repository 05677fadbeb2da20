"""What a shared loader's server and its trainers tell each other.

Each side keeps its whole state in a `latest` channel of its own, so that neither waits for the other to read it, and
a death shows at once. The server's has the loader's name. A trainer's has the name of the first free seat.

The batches travel in legs. A leg is a host channel, and a GPU channel if any trainer shares the server's GPU, which
all of an epoch's trainers join before anything is sent. An epoch needs another leg when the batches outgrow their
slots, and after an eviction, so that the evicted trainer's slots are never written again.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Final, Generic, TypeVar

from .._channel import Channel, create_channel
from .._errors import EndOfStream, InvalidArgument, PeerLost, TimeoutError
from .._streams import HOST

SEATS: Final = 64

# Of these states and of the batches. A field may be added without changing it.
_FORMAT = 1


@dataclasses.dataclass
class Notice:
    """The server's state."""

    prefix: str = ""  # of the names of its other channels
    length: int | None = None
    epoch: int = -1
    over: bool = False  # all of the epoch has been sent
    members: dict[str, int] = dataclasses.field(default_factory=dict)  # which loop of each trainer gets the epoch
    leg: int = 0
    channels: dict[str, Any] = dataclasses.field(default_factory=dict)  # by "cpu" or UUID: name, number of the memory
    evicted: list[str] = dataclasses.field(default_factory=list)
    failure: str = ""


@dataclasses.dataclass
class Status:
    """A trainer's state."""

    trainer: str = ""
    pid: int = 0
    gpu: str | None = None
    loop: int = 0  # how many it has begun
    in_loop: bool = False
    taken: int = 0  # batches of its latest epoch
    leg: int = 0  # the latest that it has joined
    released: int = 0  # messages of that leg


_State = TypeVar("_State", Notice, Status)


def seat_name(notice: Notice, seat: int) -> str:
    return f"{notice.prefix}/trainer{seat}"


class Speaker(Generic[_State]):
    def __init__(self, name: str, state: _State, listeners: int) -> None:
        self.state: _State = state
        with create_channel(name, 1, slots=listeners + 2, metadata_bytes=16 << 10, mode="latest") as channel:
            self.producer = channel.producer()
        self.say()

    def say(self, **changes: Any) -> None:
        vars(self.state).update(changes)
        text = json.dumps({"shared_loader": _FORMAT, **vars(self.state)})
        self.producer.acquire(HOST).publish(HOST, 0, text.encode())


class Listener(Generic[_State]):
    def __init__(self, channel: Channel, state: _State) -> None:
        self.state: _State = state
        self.ending: type[EndOfStream | PeerLost] | None = None
        self.cause = ""
        self._name = channel.name
        if channel.mode != "latest":
            raise self._not_ours()
        self.consumer = channel.consumer()

    def _not_ours(self) -> InvalidArgument:
        return InvalidArgument(f"channel {self._name!r} is not a shared loader's; check the name")

    def listen(self, patience: float = 0.0) -> bool:
        """Whether the state is new. If the speaker has gone, that sets `ending`."""
        if self.ending is not None:
            return False
        try:
            message = self.consumer.receive(HOST, timeout=patience) if patience > 0 else self.consumer.try_receive(HOST)
        except TimeoutError:
            return False
        except (EndOfStream, PeerLost) as error:
            if error._is_for_earlier_wait:
                raise
            self.ending, self.cause = type(error), str(error)
            return False
        if message is None:
            return False
        message.release(HOST)
        self._adopt(message.metadata)
        return True

    def catch_up(self) -> bool:
        """The same without waiting, and an ending right behind the newest state shows too."""
        is_new = self.listen()
        if is_new:
            self.listen()
        return is_new

    def _adopt(self, text: bytes) -> None:
        try:
            fields = json.loads(text)
            version = fields["shared_loader"]
        except (ValueError, TypeError, KeyError):
            raise self._not_ours() from None
        if version != _FORMAT:
            raise InvalidArgument(
                f"{self._name!r} shares batches in format {version!r}, and this release of cuev in {_FORMAT}; "
                "give the server and the trainers the same release"
            )
        self.state = type(self.state)(**{name: fields[name] for name in vars(self.state) if name in fields})
