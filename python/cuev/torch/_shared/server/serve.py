"""The process that loads for several trainers."""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from cuev._arguments import seconds, utf8, whole_number, wrong_type
from cuev._errors import AlreadyExists, Error, InvalidArgument, TimeoutError
from cuev.torch._base import gpus
from cuev.torch._base.length import length_of
from cuev.torch._batch.keep_on_cpu import checked_names, find_kept
from cuev.torch._batch.packing import pack
from cuev.torch._dataloader.extras import current_arguments, extras_of
from cuev.torch._dataloader.loader import DataLoader
from cuev.torch._shared.protocol.attributes import publish_attributes
from cuev.torch._shared.protocol.state import MAX_TRAINERS, ServerState
from cuev.torch._shared.protocol.state_channel import StatePublisher, create_state_channel
from cuev.torch._shared.protocol.wording import loader_label, reword_for_loader

from .broadcaster import Broadcaster
from .epochs import set_epoch, skip_epochs
from .trainers import TrainerSet

# A character can take 12 bytes of the server's state.
_LONGEST_FAILURE = 4000


def _text_of(error: BaseException) -> str:
    """A worker's exception comes with its traceback in front of its message, so that goes first."""
    text = "".join(traceback.format_exception_only(error)).strip()
    if len(text) > _LONGEST_FAILURE:
        text = re.sub(r'(?m)^  File ".*\n(    .*\n)*', "", text)
    if len(text) > _LONGEST_FAILURE:
        text = f"{text[: _LONGEST_FAILURE // 2]} [...] {text[-_LONGEST_FAILURE // 2 :]}"
    return text


def _argument_of(loader: object, name: str) -> Any:
    """A subclass of ours may keep something else under that name."""
    return getattr(current_arguments(loader) if isinstance(loader, DataLoader) else loader, name, None)


class _Server:
    def __init__(
        self,
        loader: Iterable[Any],
        publisher: StatePublisher[ServerState],
        trainers: TrainerSet,
        broadcaster: Broadcaster,
        endless: bool,
    ) -> None:
        self._loader, self._publisher, self._trainers, self._broadcaster = loader, publisher, trainers, broadcaster
        self._endless = endless

    def send_epochs(self, first: int, end: int | None) -> None:
        """Or fewer, if every trainer goes."""
        for epoch in itertools.count(first) if end is None else range(first, end):
            if not self._trainers.wait_until_one_asks(epoch):
                return
            self._send_epoch(epoch, is_last=epoch + 1 == end)
            self._broadcaster.end_epoch()
        self._trainers.finish_members()

    def _send_epoch(self, epoch: int, is_last: bool) -> None:
        loader, broadcaster = self._loader, self._broadcaster
        self._publisher.state.epoch = epoch  # for the report of a failure
        self._publisher.describe(f"server of {self._trainers.label}, in epoch {epoch}")
        set_epoch(loader, epoch)
        kept, length = checked_names(_argument_of(loader, "keep_on_cpu")), length_of(loader)
        batches = (pack(batch, find_kept(batch, kept, warn=False), also_on_gpu=True) for batch in loader)
        members = self._trainers.present()
        packed = next(batches, None)
        has_readers = broadcaster.begin_epoch(packed, members, is_last=is_last, length=length)
        missed = 0
        while packed is not None:
            if self._endless and (has_readers or is_last):
                has_readers |= broadcaster.admit_midway(packed, missed, all_have_left=not has_readers)
            if not has_readers:
                return
            del packed  # so that its memory is free for the next
            if (packed := next(batches, None)) is not None:
                has_readers, missed = broadcaster.send(packed), missed + 1
        self._endless = self._publisher.state.may_be_endless = False


def serve(
    loader: Iterable[Any],
    name: str,
    *,
    consumers: int = 1,
    epochs: int | None = 1,
    device: Any = None,
    kind: Literal["ipc", "counter"] = "counter",
    evict_after: float | None = None,
    first_epoch: int = 0,
    start_timeout: float | None = 1800,
    linger: float | None = 0,
    endless: bool | None = None,
) -> int:
    """Gives each of the loader's batches to every trainer that calls `attach` with `name`.

    Returns how many epochs it began. It stops early if every trainer has gone.

    Args:
        consumers: How many trainers the first epoch waits for. One that attaches and ends counts.
        epochs: It stops before the epoch of this number. With None, it goes on for as long as there are trainers.
        device: The GPU that batches are uploaded to, or "cpu". By default the loader's, else the one that this
            process uses, else the one that most trainers share.
        kind: The kind of the events that order the GPU's slots.
        evict_after: The seconds for which a trainer may keep another waiting, with no progress. Then it gets `Evicted`.
        first_epoch: The number of the epoch to begin with, as when a run is resumed.
        start_timeout: The seconds to wait for each of `consumers`, which may have died before it could attach. Then it
            starts with those that are there. If none has come, it lingers, or else raises `TimeoutError`.
        linger: The seconds to wait for a new trainer instead of returning, or None for ever. If one comes, the epochs
            start again from `first_epoch`.
        endless: Whether a late trainer joins at the next batch, instead of the next epoch. By default it does if there
            is only one epoch, and the loader has no `len`.
    """
    utf8("a name", name)
    if not isinstance(loader, Iterable):
        raise wrong_type("loader", "a DataLoader, or another iterable of batches", loader)
    first_epoch = whole_number("first_epoch", first_epoch)
    epochs = None if epochs is None else whole_number("epochs", epochs)
    if epochs is not None and first_epoch > epochs:
        raise InvalidArgument(f"epochs counts from epoch 0, so it cannot be {epochs} with first_epoch={first_epoch}")
    for what, value in ("start_timeout", start_timeout), ("linger", linger):
        if not seconds(value) >= 0:
            raise InvalidArgument(f"{what} must be 0 seconds or more, or None, not {value}")
    if endless is not None and not isinstance(endless, bool):
        raise wrong_type("endless", "True, False or None", endless)
    if isinstance(loader, Iterator) and (epochs != first_epoch + 1 or seconds(linger) > 0):
        raise InvalidArgument("an iterator lasts for one epoch; pass the loader itself, or serve one and do not linger")
    if not 1 <= (consumers := whole_number("consumers", consumers)) <= MAX_TRAINERS:
        raise InvalidArgument(f"consumers must be from 1 to {MAX_TRAINERS}, not {consumers}")
    if not (evict_seconds := seconds(evict_after)) > 0:
        raise InvalidArgument(f"evict_after must be more than 0 seconds, or None, not {evict_after}")
    if kind not in ("ipc", "counter"):
        raise InvalidArgument(f'kind must be "ipc" or "counter", not {kind!r}')
    slot_device = gpus.resolve(_argument_of(loader, "device") if device is None else device)
    if kind == "ipc" and slot_device == gpus.CPU:
        raise InvalidArgument('kind="ipc" orders slots on a GPU, and this server has none; leave it out')

    length = length_of(loader)
    if endless is None:
        endless = length is None and epochs == first_epoch + 1
    prefix = f"{name[:40]}/{secrets.token_hex(4)}"  # a name has at most 200 bytes
    server_state = ServerState(
        prefix=prefix, reserved=consumers, length=length, may_be_endless=endless or length is None
    )
    with contextlib.ExitStack() as stack:
        publisher = _take_name(name, server_state)
        stack.enter_context(publisher.producer)
        trainers = stack.enter_context(contextlib.closing(TrainerSet(name, publisher, evict_seconds)))
        broadcaster = Broadcaster(publisher, trainers, slot_device, kind)
        stack.callback(broadcaster.abandon)
        stack.enter_context(publish_attributes(loader, prefix))
        if isinstance(loader, DataLoader):
            stack.callback(setattr, extras_of(loader), "is_served", False)
            extras_of(loader).is_served = True
        publisher.publish()
        try:
            if epochs != first_epoch:
                if not (isinstance(loader, DataLoader) and extras_of(loader).resumption):  # which is there already
                    skip_epochs(loader, first_epoch)
                server = _Server(loader, publisher, trainers, broadcaster, endless)
                if trainers.wait_until_attached(consumers, seconds(start_timeout)):
                    server.send_epochs(first_epoch, epochs)
                elif seconds(linger) == 0:
                    raise TimeoutError(
                        f"no trainer attached to {trainers.label} within its start_timeout of {start_timeout:g} s; "
                        "check that they started, and use that name and the same CUEV_SOCKET"
                    )
                while seconds(linger) > 0 and trainers.linger(seconds(linger)):
                    server.send_epochs(first_epoch, epochs)
        except BaseException as error:
            if isinstance(error, Error) and prefix in str(error):
                error.args = (reword_for_loader(str(error), name),)
            publisher.publish(failure=_text_of(error))
            raise
    return server_state.serial


def _take_name(name: str, server_state: ServerState) -> StatePublisher[ServerState]:
    try:
        with create_state_channel(name, MAX_TRAINERS) as channel:
            return StatePublisher(channel, server_state)
    except AlreadyExists:
        raise AlreadyExists(f"the name of {loader_label(name)} is taken; end its server, or choose another") from None
