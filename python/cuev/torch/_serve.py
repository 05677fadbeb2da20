"""The process that loads for several trainers."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from .._arguments import seconds, utf8, whole_number, wrong_type
from .._errors import InvalidArgument
from . import _delivery, _keep_on_cpu
from ._broadcast import Broadcast
from ._notices import SEATS, Notice, Speaker
from ._packing import take_apart
from ._trainers import Trainers

_LONGEST_FAILURE = 500


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _set_epoch(loader: Any, epoch: int) -> None:
    """On whatever a training loop might call it on, since the trainers cannot."""
    parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    for part in {id(part): part for part in (loader, *parts, getattr(parts[1], "sampler", None))}.values():
        if (set_epoch := getattr(part, "set_epoch", None)) is not None:
            set_epoch(epoch)


def _send_epoch(loader: Iterable[Any], broadcast: Broadcast) -> int | None:
    """How many batches it had; None if every trainer left before its end."""
    kept, count = _keep_on_cpu.checked(getattr(loader, "keep_on_cpu", None)), 0
    for batch in loader:
        if not broadcast.send(take_apart(batch, _keep_on_cpu.find(batch, kept, warn=False), also_on_gpu=True)):
            return None
        count += 1
    return count


def serve(
    loader: Iterable[Any],
    name: str,
    *,
    consumers: int = 1,
    epochs: int | None = 1,
    device: Any = None,
    kind: Literal["ipc", "counter"] = "counter",
    evict_after: float | None = None,
) -> int:
    """Gives each of the loader's batches to every trainer that calls `attach` with `name`.

    Returns how many epochs it began: `epochs`, or fewer if every trainer has gone by then.

    Args:
        consumers: How many trainers the first epoch waits for.
        epochs: With None, it goes on for as long as there are trainers.
        device: The GPU that batches are uploaded to, or "cpu". By default the loader's, else the current one.
        kind: The kind of the events that order the GPU's slots.
        evict_after: The seconds for which a trainer may hold up the rest with no progress. Then it gets `Evicted`.
    """
    utf8("a name", name)
    if not isinstance(loader, Iterable):
        raise wrong_type("loader", "a DataLoader, or another iterable of batches", loader)
    if isinstance(loader, Iterator) and epochs != 1:
        raise InvalidArgument("an iterator lasts for one epoch; pass the loader itself, or epochs=1")
    if not 1 <= whole_number("consumers", consumers) <= SEATS:
        raise InvalidArgument(f"consumers must be from 1 to {SEATS}, not {consumers}")
    numbers = itertools.count() if epochs is None else range(whole_number("epochs", epochs))
    if not (patience := seconds(evict_after)) > 0:
        raise InvalidArgument(f"evict_after must be more than 0 seconds, or None, not {evict_after}")
    if kind not in ("ipc", "counter"):
        raise InvalidArgument(f'kind must be "ipc" or "counter", not {kind!r}')
    place = _delivery.resolve(getattr(loader, "device", None) if device is None else device)
    if kind == "ipc" and place.type == "cpu":
        raise InvalidArgument('kind="ipc" orders slots on a GPU, and this server has none; leave it out')

    prefix = f"{name[:40]}/{secrets.token_hex(4)}"  # a name has at most 200 bytes
    board = Speaker(name, Notice(prefix=prefix, length=_length_of(loader)), SEATS)
    trainers = Trainers(board, patience)
    broadcast = Broadcast(board, trainers, place, kind)
    begun, sent = 0, None
    with board.producer:
        try:
            for epoch in numbers:
                if epoch == 0:
                    trainers.wait_until_attached(consumers)
                if not (members := trainers.gather(sent)):
                    break
                begun += 1
                _set_epoch(loader, epoch)
                broadcast.begin_epoch(epoch, members, _length_of(loader))
                sent = _send_epoch(loader, broadcast)
                broadcast.end_epoch()
        except BaseException as error:
            board.say(failure=repr(error)[:_LONGEST_FAILURE])
            raise
        finally:
            broadcast.close(finished=False)
            trainers.close()
    return begun
