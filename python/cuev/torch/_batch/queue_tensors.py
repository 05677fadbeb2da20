"""The tensors in an item of `cuev.Queue`.

Plain ones that share no memory are each one part. Anything else goes as the loader's batches do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.nn.utils.rnn import PackedSequence

from cuev import _streams
from cuev._queue.transfer import Home, Incoming, Outgoing, home_of
from cuev.torch._base import host_copy

from .packing import Skeleton, pack, unpack

# What `send` takes.
TYPES = torch.Tensor, PackedSequence, torch.Generator

# A dtype's name, a shape and a home.
_Plain: TypeAlias = tuple[str, tuple[int, ...], Home]
# The values of one device: their places, the skeleton, and each range's size, side and whether it stays on the CPU.
_Batch: TypeAlias = tuple[list[int], Skeleton, list[tuple[int, bool, bool]], Home]
Description: TypeAlias = tuple[list[_Plain], list[_Batch]]


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _device(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    """PyTorch would pass a descriptor, which dies with the sender."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return operator.methodcaller("untyped_storage"), (whole,)


def _are_plain(values: list[Any]) -> bool:
    if not all(map(host_copy.is_plain_memory, values)):
        return False
    end = 0
    for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in values):
        if start < end:
            return False
        end = start + size
    return True


def _add(tensor: torch.Tensor, outgoing: Outgoing) -> Home:
    if not tensor.is_cuda:
        outgoing.add(tensor, (tensor.data_ptr(), tensor.nbytes, False))
        return None
    gpu = outgoing.route_through(home := tensor.get_device())
    tensor = tensor if gpu == home else tensor.to(_device(gpu))
    outgoing.add(tensor, (tensor.data_ptr(), tensor.nbytes, True), _streams.torch_current(gpu))
    return home_of(home)


def send(values: list[Any], outgoing: Outgoing) -> Description:
    if _are_plain(values):
        return [(_name_of(tensor.dtype), tuple(tensor.shape), _add(tensor, outgoing)) for tensor in values], []
    places: dict[Home, list[int]] = {}
    for place, value in enumerate(values):
        tensor = value.data if isinstance(value, PackedSequence) else value
        is_on_gpu = isinstance(tensor, torch.Tensor) and tensor.is_cuda
        places.setdefault(home_of(tensor.get_device()) if is_on_gpu else None, []).append(place)
    batches = []
    for home, group in places.items():
        packed = pack([values[place] for place in group], also_on_gpu=True)
        ranges = [(data.nbytes, _add(data, outgoing) is not None, stays) for data, stays in packed.ranges]
        batches.append((group, packed.skeleton, ranges, home))
    return [], batches


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, gpu: int | None, incoming: Incoming) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=_device(gpu))
    memory = tensor.data_ptr(), tensor.nbytes, gpu is not None
    if gpu is None:
        host_copy.prefer_huge_pages(tensor)
    incoming.add(memory, None if gpu is None else _streams.torch_current(gpu))
    return tensor


# A tensor, the GPU that it lands on, and the one that it is to end up on.
_Landed: TypeAlias = tuple[torch.Tensor, int | None, int | None]


def _land(shape: tuple[int, ...], dtype: torch.dtype, is_on_gpu: bool, goal: int | None, incoming: Incoming) -> _Landed:
    gpu = incoming.landing_of(is_on_gpu, goal)
    return _allocate(shape, dtype, gpu, incoming), gpu, goal


def _moved_on(landed: list[_Landed]) -> list[torch.Tensor]:
    return [tensor if gpu == goal else tensor.to(_device(goal)) for tensor, gpu, goal in landed]


def receive(description: Description, incoming: Incoming) -> Callable[[], list[Any]]:
    """Returns what gives the values once they have been copied."""
    plain, batches = description
    if plain:
        tensors = [
            _land(shape, getattr(torch, dtype), home is not None, incoming.goal_of(home), incoming)
            for dtype, shape, home in plain
        ]
        return lambda: _moved_on(tensors)

    landed = []
    for places, skeleton, ranges, home in batches:
        goal = incoming.goal_of(home)
        own = [_land((size,), torch.uint8, side, None if stays else goal, incoming) for size, side, stays in ranges]
        landed.append((places, skeleton, own, goal))

    def build() -> list[Any]:
        values = {}
        for places, skeleton, own, goal in landed:
            values.update(zip(places, unpack(_moved_on(own), skeleton, _device(goal)), strict=True))
        return [values[place] for place in range(len(values))]

    return build
