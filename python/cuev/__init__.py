"""Makes GPU work in one process wait for work in another.

Importing needs neither PyTorch nor a GPU, and starts neither CUDA nor the daemon.
"""

from . import _broken_waits, _child_exit, _errors, _failure, _native, _teardown
from ._channel import Channel, create_channel, open_channel
from ._channel_ends import Consumer, Producer
from ._client import Token, remove
from ._errors import (
    AlreadyExists,
    Closed,
    CudaError,
    DaemonLost,
    EndOfStream,
    Error,
    Evicted,
    InvalidArgument,
    LimitExceeded,
    NotComplete,
    NotFound,
    NotRecorded,
    PeerLost,
    TicketTooOld,
    TimeoutError,
    TimingDisabled,
)
from ._event import Event
from ._memory import Memory
from ._private_daemon import private_daemon
from ._queue import Queue
from ._shared_buffer import SharedBuffer, create_buffer, open_buffer
from ._shared_event import SharedEvent, create_counter, create_event, open_event
from ._slots import Message, Slot
from ._streams import HOST
from ._subscriptions import Subscription
from ._waiting import Pollable, wait_any

__all__ = [
    "HOST",
    "PEER_LOST_EXIT_STATUS",
    "AlreadyExists",
    "Channel",
    "Closed",
    "Consumer",
    "CudaError",
    "DaemonLost",
    "EndOfStream",
    "Error",
    "Event",
    "Evicted",
    "InvalidArgument",
    "LimitExceeded",
    "Memory",
    "Message",
    "NotComplete",
    "NotFound",
    "NotRecorded",
    "PeerLost",
    "Pollable",
    "Producer",
    "Queue",
    "SharedBuffer",
    "SharedEvent",
    "Slot",
    "Subscription",
    "TicketTooOld",
    "TimeoutError",
    "TimingDisabled",
    "Token",
    "create_buffer",
    "create_channel",
    "create_counter",
    "create_event",
    "open_buffer",
    "open_channel",
    "open_event",
    "private_daemon",
    "remove",
    "wait_any",
]
__version__ = _native.version

PEER_LOST_EXIT_STATUS = _native.peer_lost_exit_status
"""The exit status of a process that is ended because it cannot be told of a broken wait."""

# Tracebacks and pickles then show the errors' public names.
for _error in vars(_errors).values():
    if isinstance(_error, type):
        _error.__module__ = __name__

_child_exit.install()
_failure.install()
_broken_waits.install()
_teardown.install()
