"""What a loader has besides PyTorch's attributes. It is kept under one name, so that a subclass may use any other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuev._arguments import whole_number, wrong_type
from cuev._errors import InvalidArgument
from cuev.torch._base import gpus
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.stats import Stats
from cuev.torch._batch.keep_on_cpu import checked_names
from cuev.torch._batch.slot_memory import SlotMemory
from cuev.torch._resume.fit import is_iterable
from cuev.torch._resume.progress import Progress
from cuev.torch._resume.randomness import Randomness
from cuev.torch._resume.resumption import Resumption
from cuev.torch._resume.state import Reader

EXTRAS_ATTRIBUTE = "_cuev_extras"


def _checked_transform(transform: Any) -> Any:
    if transform is not None and not callable(transform):
        raise wrong_type("device_transform", "a function that takes a batch and returns one", transform)
    return transform


_CHECKS: dict[str, Callable[[Any], object]] = {
    "device": gpus.resolve,
    "keep_on_cpu": checked_names,
    "restart_workers": lambda value: whole_number("restart_workers", value),
    "device_transform": _checked_transform,
}


class ExtraArguments(NamedTuple):
    device: Any = None
    keep_on_cpu: Any = None
    restart_workers: Any = 0
    device_transform: Any = None


@dataclass
class Extras:
    given: ExtraArguments = field(default_factory=ExtraArguments)
    shadowed: frozenset[str] = frozenset()  # names under which a subclass keeps something of its own
    is_subclass: bool = False
    is_served: bool = False  # its batches then suit the server wherever they are
    spare_slots: dict[int, SlotMemory] = field(default_factory=dict)
    stats: Stats = field(default_factory=Stats)
    progress: Progress | None = None  # of the latest epoch
    is_untracked: bool = False  # a subclass gave that epoch an iterator of its own
    checksums: dict[str, int] = field(default_factory=dict)  # of the generators when the loader was made
    resumption: Resumption | None = None  # for the next
    has_loaded_state: bool = False
    most_ahead: int = 0  # how many batches a framework may take before it trains on them
    shares_generators: bool = False  # a framework keeps those of its sampler the same on all ranks
    reader: Reader = field(default_factory=Reader)  # the framework that is asking for the state

    @contextlib.contextmanager
    def read_by(self, reader: Reader) -> Iterator[None]:
        try:
            self.reader = reader
            yield
        finally:
            self.reader = Reader()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: getattr(self, name) for name in ("resumption", "has_loaded_state", "checksums")}
        return Extras, (self.given, self.shadowed, self.is_subclass), kept


def extras_of(loader: Any) -> Extras:
    extras: Extras = vars(loader).get(EXTRAS_ATTRIBUTE) or vars(loader).setdefault(EXTRAS_ATTRIBUTE, Extras())
    return extras


def set_extras(loader: Any, given: ExtraArguments, is_subclass: bool) -> None:
    """Makes each an attribute, unless the subclass has one of that name. One that it has passed on serves both."""
    shadowed = set()
    for name, value in given._asdict().items():
        if is_subclass and (name in vars(loader) or hasattr(type(loader), name)):
            if name not in vars(loader) or vars(loader)[name] is not value:
                shadowed.add(name)
        else:
            setattr(loader, name, value)
    if is_subclass and given.device_transform is None:
        shadowed.add("device_transform")  # one that it sets later, it may well run itself
    vars(loader)[EXTRAS_ATTRIBUTE] = Extras(
        given, frozenset(shadowed), is_subclass, checksums=Randomness(loader).checksums()
    )
    current_arguments(loader)


def _value_of(name: str, loader: Any, extras: Extras) -> Any:
    given = getattr(extras.given, name)
    value = given if name in extras.shadowed else vars(loader).get(name, given)
    if extras.is_subclass and value is not given:
        try:
            _CHECKS[name](value)
        except (InvalidArgument, TypeError) as error:
            if is_interruption(error):
                raise
            return given  # it was set later, and not for us
    return value


def current_arguments(loader: Any) -> ExtraArguments:
    """The extra arguments as they are now, checked."""
    device, kept, restarts, transform = (_value_of(name, loader, extras_of(loader)) for name in ExtraArguments._fields)
    now = ExtraArguments(
        gpus.checked_device(device),
        checked_names(kept),
        whole_number("restart_workers", restarts),
        _checked_transform(transform),
    )
    if now.restart_workers and is_iterable(loader):
        raise InvalidArgument("restart_workers needs a map-style dataset: an iterable one's place cannot be known")
    return now
