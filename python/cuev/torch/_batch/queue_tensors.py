"""The tensors in an item of `cuev.Queue`.

Plain ones that share no memory are each one part. Anything else goes as the loader's batches do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.utils.rnn import PackedSequence

from cuev import _streams
from cuev._queue.transfer import Home, Incoming, Outgoing, Route, home_of
from cuev.torch._base import host_copy

from .packing import Skeleton, pack, unpack

# What `send` takes.
TYPES = torch.Tensor, PackedSequence, torch.Generator

# Each tensor's dtype by name, its shape, and whether it travels on a GPU.
_Forms: TypeAlias = tuple[tuple[str, tuple[int, ...], bool], ...]
# The values that come from one device: their places among all, their tensors' forms, and that device. Unless the
# values are those tensors, there is also a skeleton, and which of the tensors stay on the CPU.
_Group: TypeAlias = tuple[list[int], _Forms, Home, tuple[Skeleton, tuple[bool, ...]] | None]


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
    for start, size in sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in values]):
        if start < end:
            return False
        end = start + size
    return True


def _add(tensors: list[torch.Tensor], outgoing: Outgoing) -> _Forms:
    stream = None
    if homes := [tensor.get_device() for tensor in tensors if tensor.is_cuda]:
        if homes.count(gpu := outgoing.route_through(homes[0])) != len(homes):
            tensors = [tensor.to(_device(gpu)) if tensor.is_cuda else tensor for tensor in tensors]
        stream = _streams.torch_current(gpu)
    outgoing.add(tensors, [(tensor.data_ptr(), tensor.nbytes, tensor.is_cuda) for tensor in tensors], stream)
    return tuple([(_name_of(tensor.dtype), tuple(tensor.shape), tensor.is_cuda) for tensor in tensors])


def _gpu_of(value: Any) -> int:
    tensor = value.data if type(value) is PackedSequence else value
    return tensor.get_device() if getattr(tensor, "is_cuda", False) else -1


def send(values: list[Any], outgoing: Outgoing) -> list[_Group]:
    places_by_gpu: dict[int, list[int]] = {}
    for place, value in enumerate(values):
        places_by_gpu.setdefault(_gpu_of(value), []).append(place)
    groups: list[_Group] = []
    for gpu, places in places_by_gpu.items():
        tensors, as_batch = [values[place] for place in places], None
        if not _are_plain(tensors):
            packed = pack(tensors, also_on_gpu=True)
            tensors = [each.data for each in packed.ranges]
            as_batch = packed.skeleton, tuple(each.stays_on_cpu for each in packed.ranges)
        groups.append((places, _add(tensors, outgoing), home_of(gpu) if gpu >= 0 else None, as_batch))
    return groups


class _Run(NamedTuple):
    """Neighbours among a group's tensors that land on one device."""

    makers: list[Callable[[], torch.Tensor]]
    gpu: int | None
    goal: int | None


@functools.lru_cache(maxsize=64)
def _runs_of(forms: _Forms, stays: tuple[bool, ...] | None, goal: int | None, route: Route) -> list[_Run]:
    runs: list[_Run] = []
    for index, (dtype, shape, is_on_gpu) in enumerate(forms):
        own_goal = None if stays is not None and stays[index] else goal
        gpu = route.landing_of(is_on_gpu, own_goal)
        if not runs or (runs[-1].gpu, runs[-1].goal) != (gpu, own_goal):
            runs.append(_Run([], gpu, own_goal))
        like = torch.empty(0, dtype=getattr(torch, dtype), device=_device(gpu))
        runs[-1].makers.append(functools.partial(like.new_empty, shape))
    return runs


def _allocate(run: _Run, incoming: Incoming) -> list[torch.Tensor]:
    tensors = [make() for make in run.makers]
    if run.gpu is None:
        for tensor in tensors:
            host_copy.prefer_huge_pages(tensor)
    memories = [(tensor.data_ptr(), tensor.nbytes, run.gpu is not None) for tensor in tensors]
    incoming.add(memories, None if run.gpu is None else _streams.torch_current(run.gpu))
    return tensors


def receive(groups: list[_Group], incoming: Incoming) -> Callable[[], dict[int, Any]]:
    """Returns what gives the values, by their places, once they have been copied."""
    landed = []
    for places, forms, home, as_batch in groups:
        goal = incoming.route.goal_of(home)
        runs = _runs_of(forms, as_batch and as_batch[1], goal, incoming.route)
        landed.append((places, as_batch, goal, [(run, _allocate(run, incoming)) for run in runs]))

    def build() -> dict[int, Any]:
        values: dict[int, Any] = {}
        for places, as_batch, goal, runs in landed:
            tensors: list[Any] = []
            for run, own in runs:
                tensors += own if run.gpu == run.goal else [tensor.to(_device(run.goal)) for tensor in own]
            values.update(
                zip(places, unpack(tensors, as_batch[0], _device(goal)) if as_batch else tensors, strict=True)
            )
        return values

    return build
