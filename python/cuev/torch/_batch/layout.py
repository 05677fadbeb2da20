"""Groups a batch's tensors into ranges of bytes. Those that overlap share one, and only the bytes in use are in it."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

from cuev.torch._base import torch_internals

# Neighbours in one storage stay together across a gap up to this.
_GAP = 256
# A view that uses less than a quarter of its bytes is made dense, if that saves this many.
_WASTE = 1 << 20

# A tensor: its range, dtype, offset, shape, strides and requires_grad.
TensorView: TypeAlias = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...], bool]


class ByteRange(NamedTuple):
    data: torch.Tensor  # of bytes
    stays_on_cpu: bool


class _Extent(NamedTuple):
    owner: tuple[bool, int, int]  # whether it stays on the CPU, and its storage
    start: int
    end: int
    number: int
    tensor: torch.Tensor


def _length_of(tensor: torch.Tensor, period: int = 0) -> int:
    """The bytes from its first to its last, leaving out the dimensions that step by whole periods."""
    steps = [(size - 1, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return int(tensor.itemsize + sum(count * step for count, step in steps if not period or step % period))


def _extent_of(number: int, tensor: torch.Tensor, kept: bool, by_address: bool) -> _Extent:
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    if (length := tensor.nbytes) == 0:
        start = min(start, storage.nbytes() - storage.nbytes() % tensor.itemsize)
    elif not tensor.is_contiguous():
        length = _length_of(tensor)
    if by_address and storage.nbytes() > 0:
        return _Extent((kept, storage.data_ptr(), storage.nbytes()), start, start + length, number, tensor)
    return _Extent((kept, torch_internals.identity_of(storage), 0), start, start + length, number, tensor)


def _group_adjacent(extents: list[_Extent], gap: int) -> list[list[_Extent]]:
    groups: list[list[_Extent]] = []
    end = 0
    for extent in sorted(extents):
        if not groups or extent.owner != groups[-1][0].owner or extent.start > end + gap:
            groups.append([])
            end = 0
        groups[-1].append(extent)
        end = max(end, extent.end)
    return groups


def _is_wasteful(extent: _Extent) -> bool:
    return extent.end - extent.start > _WASTE and bool(extent.end - extent.start > 4 * extent.tensor.nbytes + _WASTE)


def _non_overlapping(extents: list[_Extent]) -> Iterator[int]:
    """The numbers of those that surely share no element with another, such as different columns of a table."""
    for group in _group_adjacent([extent for extent in extents if extent.end > extent.start], gap=-1):
        if len(group) == 1:
            yield group[0].number
            continue
        wasteful = [extent.tensor for extent in group if _is_wasteful(extent)]
        for period in {stride * tensor.itemsize for tensor in wasteful for stride in tensor.stride() if stride}:
            folded = []
            for extent in group:
                start = extent.start % period
                end = start + _length_of(extent.tensor, period)
                folded.append(extent._replace(start=start, end=end))
                if end > period:  # it wraps round
                    folded.append(extent._replace(start=0, end=end - period))
            parts = _group_adjacent(folded, gap=-1)
            overlapping = {extent.number for part in parts if len(part) > 1 for extent in part}
            yield from (extent.number for extent in group if extent.number not in overlapping)


def _made_dense(extent: _Extent, by_address: bool) -> _Extent:
    dense = extent.tensor.detach().contiguous().requires_grad_(extent.tensor.requires_grad)
    return _extent_of(extent.number, dense, extent.owner[0], by_address)


def _each_in_its_own_range(tensors: list[tuple[torch.Tensor, bool]]) -> tuple[list[ByteRange], list[TensorView]] | None:
    """If each is the whole of a storage of its own, as collation leaves them."""
    ranges: list[ByteRange] = []
    views: list[TensorView] = []
    addresses: set[int] = set()
    for tensor, kept in tensors:
        storage = tensor.untyped_storage()
        if not (0 < tensor.nbytes == storage.nbytes() and tensor.is_contiguous()) or storage.data_ptr() in addresses:
            return None
        addresses.add(storage.data_ptr())
        views.append((len(ranges), tensor.dtype, 0, tuple(tensor.shape), tensor.stride(), tensor.requires_grad))
        ranges.append(ByteRange(tensor.new_empty(0, dtype=torch.uint8).set_(storage), kept))
    return ranges, views


def lay_out(tensors: list[tuple[torch.Tensor, bool]], by_address: bool) -> tuple[list[ByteRange], list[TensorView]]:
    """Each comes with whether it stays on the CPU. Two storages over the same memory, as from one NumPy array, are
    parted by PyTorch's workers; `by_address` keeps them together."""
    if (laid_out := _each_in_its_own_range(tensors)) is not None:
        return laid_out
    extents = [_extent_of(number, tensor, kept, by_address) for number, (tensor, kept) in enumerate(tensors)]
    if wasteful := {extent.number for extent in extents if _is_wasteful(extent)}:
        for number in wasteful.intersection(_non_overlapping(extents)):
            extents[number] = _made_dense(extents[number], by_address)

    ranges: list[ByteRange] = []
    views: dict[int, TensorView] = {}
    for group in _group_adjacent(extents, _GAP):
        first = group[0].start - group[0].start % max(extent.tensor.itemsize for extent in group)
        for _, start, _, number, tensor in group:
            layout = tuple(tensor.shape), tensor.stride()
            views[number] = len(ranges), tensor.dtype, (start - first) // tensor.itemsize, *layout, tensor.requires_grad
        data = torch.empty(0, dtype=torch.uint8, device=group[0].tensor.device)
        data.set_(group[0].tensor.untyped_storage(), first, (max(extent.end for extent in group) - first,))
        ranges.append(ByteRange(data, group[0].owner[0]))
    return ranges, [views[number] for number in range(len(tensors))]
