"""The exceptions. The extension module raises them, so none may have an `__init__` in Python."""

import builtins


class Error(Exception):
    """The base of every error that cuev raises, apart from `TypeError` and `BufferError`."""

    # The `PeerLost` of a broken stream wait can come from any call, and cuev's own handlers must let it through.
    _is_for_earlier_wait = False


class TimeoutError(Error, builtins.TimeoutError):
    """The timeout passed first. Nothing changed, so the call can be repeated."""


class PeerLost(Error, RuntimeError):
    """A recorder died before the ticket completed, or a channel or a queue lost its other side."""


class Closed(Error, RuntimeError):
    """The last recorder closed the event before the ticket, or the object itself is closed."""


class EndOfStream(Closed):
    """A channel's producer has closed it, and every message has been received."""


class Evicted(Error, RuntimeError):
    """A shared loader's server has gone on without this trainer, which held it up for too long."""


class DaemonLost(Error, RuntimeError):
    """The daemon cannot be reached, or has gone."""


class NotFound(Error, RuntimeError):
    """No object has that name or token."""


class AlreadyExists(Error, RuntimeError):
    """The name is taken."""


class LimitExceeded(Error, RuntimeError):
    """A limit of the daemon, the driver or the machine is reached."""


class InvalidArgument(Error, ValueError):
    """The call cannot work as it was made."""


class TimingDisabled(InvalidArgument):
    """A time was asked of an event that was created without timing."""


class NotRecorded(InvalidArgument):
    """A time was asked of an event that has not been recorded."""


class TicketTooOld(InvalidArgument):
    """A time was asked of a shared event's ticket whose stamp newer records have replaced."""


class NotComplete(Error, RuntimeError):
    """A time was asked of an event whose record has not completed yet."""


class CudaError(Error, RuntimeError):
    """The CUDA driver is missing, lacks a capability, or failed. `code` is its `CUresult`."""

    code: int
