"""Joins a batch's many small ranges into one, so that they cost one copy to the GPU, and parts them again there."""

from typing import TypeAlias

import torch

from cuev.torch._base import torch_internals

from .layout import ByteRange, TensorView

_FEWEST = 16
_LARGEST = 1 << 20

# For each bundle, the sizes of its parts. Bundles are a batch's last ranges.
BundleSizes: TypeAlias = list[list[int]]


def bundle(ranges: list[ByteRange], views: list[TensorView]) -> tuple[list[ByteRange], list[TensorView], BundleSizes]:
    """The views then count the ranges as `unbundle` gives them."""
    if len(ranges) < _FEWEST:
        return ranges, views, []
    small: dict[torch.device, list[int]] = {}
    for index, (data, stays_on_cpu) in enumerate(ranges):
        if not stays_on_cpu and 0 < data.numel() <= _LARGEST:
            small.setdefault(data.device, []).append(index)
    groups = [group for group in small.values() if len(group) >= _FEWEST]
    bundled = [index for group in groups for index in group]
    alone = sorted(set(range(len(ranges))).difference(bundled))
    places = {index: place for place, index in enumerate(alone + bundled)}
    parts = [[ranges[index].data for index in group] for group in groups]
    return (
        [ranges[index] for index in alone] + [ByteRange(torch.cat(each), False) for each in parts],
        [(places[view[0]], *view[1:]) for view in views],
        [[part.numel() for part in each] for each in parts],
    )


def unbundle(ranges: list[torch.Tensor], sizes: BundleSizes) -> list[torch.Tensor]:
    """Each part gets an allocation of its own, or keeping one would keep them all."""
    first = len(ranges) - len(sizes)
    parted = ranges[:first]
    for data, own in zip(ranges[first:], sizes, strict=True):
        parted += torch_internals.clone_each(data.split_with_sizes(own))
    return parted
