"""The queues, each with the settings that may suit it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.multiprocessing
from sharing_speed.process_group import FORK

import cuev

from .workloads import Item, Workload

_MAXSIZE = 64
_BATCH = 32
# What faster-fifo's own default of 1 MB holds of these objects.
_MAXSIZE_FOR_OBJECTS = 16_000


@dataclass(frozen=True)
class Contender:
    family: str
    setting: str
    make: Callable[[], Any]
    take: Callable[[Any], list[Item]]
    sharing: str = "file_descriptor"


def has_faster_fifo() -> bool:
    return importlib.util.find_spec("faster_fifo") is not None


def _faster_fifo() -> Any:
    import faster_fifo

    return faster_fifo.Queue()


def _take_one(queue: Any) -> list[Item]:
    return [queue.get()]


def _for_objects() -> list[Contender]:
    def ours() -> Any:
        return cuev.Queue(_MAXSIZE_FOR_OBJECTS)

    found = [
        Contender("cuev", "get", ours, _take_one),
        Contender("cuev", "get_many", ours, lambda queue: queue.get_many(1000)),
        Contender("stock", "multiprocessing.Queue", lambda: FORK.Queue(_MAXSIZE_FOR_OBJECTS), _take_one),
    ]
    if has_faster_fifo():
        found.append(Contender("faster-fifo", "get", _faster_fifo, _take_one))
        found.append(
            Contender("faster-fifo", "get_many", _faster_fifo, lambda queue: queue.get_many(max_messages_to_get=1000))
        )
    return found


def contenders_for(work: Workload) -> list[Contender]:
    if work.source is None:
        return _for_objects()

    def ours() -> Any:
        return cuev.Queue(_MAXSIZE)

    def take_and_move(queue: Any) -> list[Item]:
        item = queue.get()
        return [
            {
                key: value.to(work.target, non_blocking=True) if torch.is_tensor(value) else value
                for key, value in item.items()
            }
        ]

    found = [
        Contender("cuev", "get", ours, lambda queue: [queue.get(device=work.target)]),
        Contender("cuev", "get_many", ours, lambda queue: queue.get_many(_BATCH, device=work.target)),
    ]
    for sharing in ["file_descriptor", "file_system"] if work.source == "cpu" else ["file_descriptor"]:
        setting = f"torch.multiprocessing.Queue, {sharing}"
        found.append(Contender("stock", setting, lambda: FORK.Queue(_MAXSIZE), take_and_move, sharing))
    return found


def contenders_for_actors(as_numpy: bool) -> list[Contender]:
    found = [Contender("cuev", "defaults", cuev.Queue, _take_one)]
    for sharing in ["file_descriptor"] if as_numpy else ["file_descriptor", "file_system"]:
        found.append(Contender("stock", f"torch.multiprocessing.Queue, {sharing}", FORK.Queue, _take_one, sharing))
    return found
