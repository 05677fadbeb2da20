"""The states that a server and its trainers publish, and their encoding as JSON."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Final, TypeVar

from cuev._errors import InvalidArgument

MAX_TRAINERS: Final = 64
# A wait that lasts this long is reported to the other side, whose state is then read this often.
POLL_INTERVAL: Final = 0.1

# Of these states, the attributes and the batches. A field may be added without changing it.
_FORMAT = 4


@dataclasses.dataclass
class ServerState:
    prefix: str = ""  # of the names of its other channels
    reserved: int = 0  # how many trainers' state channels it has made
    length: int | None = None
    may_be_endless: bool = False
    serial: int = 0  # how many epochs it has begun. Their numbers may start anywhere, and repeat.
    epoch: int = -1
    is_last: bool = False
    over: bool = False  # all of the epoch has been sent
    members: dict[str, int] = dataclasses.field(default_factory=dict)  # how many batches each has missed
    first: tuple[str, int] | None = None  # where the first batch is: the channel's name, and the number of its memory
    segment: int = 0
    channels: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same for the segment, by "cpu" or UUID
    evicted: list[str] = dataclasses.field(default_factory=list)
    held_up: list[str] = dataclasses.field(default_factory=list)  # those that wait for the first in `chain`
    chain: list[Any] = dataclasses.field(default_factory=list)  # see deadlock.py
    failure: str = ""


@dataclasses.dataclass
class TrainerState:
    trainer: str = ""
    pid: int = 0
    gpu: str | None = None  # whose slots it can read. It does not change after an epoch's first batch.
    withdrawn: bool = False  # `attach` did not return
    done: int = 0  # the serial of the latest epoch that it has finished or left
    asking: bool = False  # for the first batch of a later one. It stays so after a peek.
    missed: str = ""  # a channel with a first batch, which it could not open
    reading: int = 0  # the serial of the latest epoch whose second batch it has asked for
    segment: int = 0  # the latest that it has joined, or that was before its time
    released: int = 0  # messages of that segment
    waiting: bool = False
    chain: list[Any] = dataclasses.field(default_factory=list)


State = TypeVar("State", ServerState, TrainerState)


def trainer_channel_name(server_state: ServerState, index: int) -> str:
    return f"{server_state.prefix}/trainer{index}"


def encode_state(state: ServerState | TrainerState) -> bytes:
    return json.dumps({"shared_loader": _FORMAT, **vars(state)}).encode()


def decode_state(kind: type[State], text: bytes, channel_name: str) -> State:
    """It ignores fields that it does not know, and missing ones keep their defaults."""
    try:
        fields = json.loads(text)
        version = fields["shared_loader"]
    except (ValueError, TypeError, KeyError):
        raise not_a_shared_loader(channel_name) from None
    if version != _FORMAT:
        raise InvalidArgument(
            f"{channel_name!r} shares batches in format {version!r}, and this release of cuev in {_FORMAT}; "
            "give the server and the trainers the same release"
        )
    return kind(**{name: fields[name] for name in kind.__dataclass_fields__ if name in fields})


def not_a_shared_loader(channel_name: str) -> InvalidArgument:
    return InvalidArgument(f"channel {channel_name!r} is not a shared loader's; check the name")
