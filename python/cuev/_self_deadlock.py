"""Ends the wait of a producer or a consumer that holds every slot itself. The library has the rule for any language;
this adds what Python knows: that garbage can hold a slot, and whether there are other threads."""

import gc
import threading
import time

from . import _native, _subscriptions
from ._errors import LimitExceeded, TimeoutError

_COLLECT_AFTER = 0.05
# The producer may be about to close, and the end of the stream is no error.
_THREAD_GRACE_PERIOD = 1.0
TASK_GRACE_PERIOD = 10.0

End = _native.Producer | _native.Consumer


def error(end: End, name: str) -> LimitExceeded:
    if isinstance(end, _native.Producer):
        return LimitExceeded(
            f"the producer's own unpublished slots, or views of them, block every slot of channel {name!r}; "
            "publish or discard the oldest, or create the channel with more slots"
        )
    return LimitExceeded(
        f"this consumer's own messages, or views of them, block every slot of channel {name!r}, so no more can come; "
        "copy what must be kept and drop the view, release the oldest, or create the channel with more slots"
    )


def _is_the_only_thread() -> bool:
    return sum(thread.name != _subscriptions.THREAD_NAME for thread in threading.enumerate()) == 1


def wait(end: End, name: str, timeout: float) -> float:
    """Returns what is left of `timeout`, for the call itself."""
    started = time.monotonic()

    def stays_blocked(period: float) -> bool:
        if timeout <= period:
            return False
        try:
            _native.wait_any([end.waitable(True)], started + period - time.monotonic())
        except TimeoutError:
            return end.is_blocked_by_itself()
        return False

    if stays_blocked(_COLLECT_AFTER):
        gc.collect()
        if end.is_blocked_by_itself() and _is_the_only_thread() and stays_blocked(_THREAD_GRACE_PERIOD):
            raise error(end, name)
    return timeout - (time.monotonic() - started)
