"""Takes a batch apart into spans of bytes and a recipe, and puts it together again from copies of the spans.

A pickler finds the tensors, so they may be anywhere in any object. Tensors that overlap share a span, and only the
bytes that they use are in it.
"""

import io
import pickle
from collections.abc import Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.utils.rnn import PackedSequence

from . import _private
from ._keep_on_cpu import tensors_in

# Neighbours in one storage stay together across a gap up to this.
_GAP = 256
# A view that uses less than a quarter of its bytes is made dense, if that saves this many.
_WASTE = 1 << 20

# A tensor: its span, dtype, offset, shape, strides and requires_grad.
View: TypeAlias = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...], bool]
# The views and the pickle.
Recipe: TypeAlias = tuple[list[View], bytes]


class Span(NamedTuple):
    data: torch.Tensor  # of bytes
    stays_on_cpu: bool


class Parts(NamedTuple):
    spans: list[Span]
    recipe: Recipe
    borrowed: list[object]


def _placeholder(*arguments: object) -> Any:
    raise pickle.UnpicklingError("only cuev.torch can load this")


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous() or tensor.numel() == 0:
        return int(tensor.nbytes)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def _sparse(layout: Any, parts: tuple[torch.Tensor, ...], shape: Any, coalesced: bool, grad: bool) -> torch.Tensor:
    options = {"device": parts[-1].device, "requires_grad": grad, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=layout, **options)


class _Dissector(ForkingPickler):
    def __init__(self, file: io.BytesIO, kept: Iterable[torch.Tensor], may_borrow: bool, also_on_gpu: bool) -> None:
        super().__init__(file, 4)  # with 5, a read-only NumPy array would stay read-only
        self.tensors: list[tuple[torch.Tensor, bool]] = []
        self.borrowed: list[object] = []
        self._kept = {id(tensor): tensor for tensor in kept}
        self._may_borrow = may_borrow
        self._also_on_gpu = also_on_gpu

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            reduction = self._reduce_tensor(value, kept := id(value) in self._kept)
            if kept:  # and so are those that a subclass or a sparse tensor is rebuilt from
                self._kept.update((id(part), part) for part in tensors_in(reduction[1]))
            return reduction
        if isinstance(value, PackedSequence):
            self._kept[id(value.batch_sizes)] = value.batch_sizes
        if self._may_borrow and value is not _placeholder and next(tensors_in(value), None) is None:
            self.borrowed.append(value)  # within one process it keeps its identity, and need not be picklable
            return _placeholder, ("borrowed", len(self.borrowed) - 1)
        if isinstance(value, torch.Generator):  # its state is a tensor, which must stay on the CPU
            return pickle.loads, (pickle.dumps(value),)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor, kept: bool) -> Any:
        from_gpu = self._also_on_gpu and tensor.is_cuda
        if not ((from_gpu or tensor.is_cpu) and _private.is_ordinary(tensor)):
            if not self._may_borrow:
                return _placeholder, ("pickled", pickle.dumps(tensor.cpu() if from_gpu else tensor), kept)
            self.borrowed.append(tensor)
            return _placeholder, ("borrowed tensor", len(self.borrowed) - 1, kept)
        if tensor.layout != torch.strided:
            parts = _private.sparse_parts(tensor.detach())
            coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
            return _sparse, (tensor.layout, parts, tuple(tensor.shape), coalesced, tensor.requires_grad)
        if type(tensor) is not torch.Tensor:
            return _private.reduce_subclass(tensor)
        if self._may_borrow and (kept or tensor.grad_fn is not None):
            self.borrowed.append(tensor)
            return _placeholder, ("borrowed tensor", len(self.borrowed) - 1, kept)
        if tensor.is_conj() or tensor.is_neg() or _extent(tensor) > 4 * tensor.nbytes + _WASTE:
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous().requires_grad_(tensor.requires_grad)
        self.tensors.append((tensor, kept))
        return _placeholder, ("view", len(self.tensors) - 1)


class _Place(NamedTuple):
    owner: tuple[bool, int, int]  # whether it stays on the CPU, and its storage
    start: int
    end: int
    number: int


def _neighbours(places: list[_Place]) -> list[list[_Place]]:
    groups: list[list[_Place]] = []
    end = 0
    for place in places:
        if not groups or place.owner != groups[-1][0].owner or place.start > end + _GAP:
            groups.append([])
            end = 0
        groups[-1].append(place)
        end = max(end, place.end)
    return groups


def _lay_out(tensors: list[tuple[torch.Tensor, bool]]) -> tuple[list[Span], list[View]]:
    places = []
    for index, (tensor, kept) in enumerate(tensors):
        storage, extent = tensor.untyped_storage(), _extent(tensor)
        start = tensor.storage_offset() * tensor.itemsize if extent else 0
        places.append(_Place((kept, storage.data_ptr(), storage.nbytes()), start, start + extent, index))

    spans: list[Span] = []
    views: dict[int, View] = {}
    for group in _neighbours(sorted(places)):
        members = [(place, tensors[place.number][0]) for place in group]
        first = group[0].start - group[0].start % max(tensor.itemsize for _, tensor in members)
        for place, tensor in members:
            offset = (place.start - first) // tensor.itemsize
            layout = tuple(tensor.shape), tensor.stride()
            views[place.number] = len(spans), tensor.dtype, offset, *layout, tensor.requires_grad
        data = torch.empty(0, dtype=torch.uint8, device=members[0][1].device)
        data.set_(members[0][1].untyped_storage(), first, (max(place.end for place in group) - first,))
        spans.append(Span(data, group[0].owner[0]))
    return spans, [views[index] for index in range(len(tensors))]


def take_apart(
    batch: object, kept: Iterable[torch.Tensor] = (), *, may_borrow: bool = False, also_on_gpu: bool = False
) -> Parts:
    """With `may_borrow`, the parts are good only in this process. With `also_on_gpu`, a span may be on a GPU."""
    file = io.BytesIO()
    dissector = _Dissector(file, kept, may_borrow, also_on_gpu)
    dissector.dump(batch)
    spans, views = _lay_out(dissector.tensors)
    return Parts(spans, (views, file.getvalue()), dissector.borrowed)


class _Assembler(pickle.Unpickler):
    tensors: list[torch.Tensor]
    borrowed: Sequence[Any]
    device: torch.device

    def find_class(self, module: str, name: str) -> Any:
        if name != "_placeholder" or module != __name__:
            return super().find_class(module, name)
        # Not a method: the memo would then hold the unpickler, and with it the batch, until the next collection.
        tensors, borrowed, device = self.tensors, self.borrowed, self.device

        def fill(kind: str, which: Any, kept: bool = False) -> Any:
            if kind == "view":
                return tensors[which]
            value = pickle.loads(which) if kind == "pickled" else borrowed[which]
            return value.to(device) if kind != "borrowed" and value.is_cpu and not kept else value

        return fill


def put_together(
    spans: Sequence[torch.Tensor], recipe: Recipe, device: torch.device, borrowed: Sequence[object] = ()
) -> Any:
    """Each of `spans` is a whole allocation, and becomes the storage of its tensors."""
    views, body = recipe
    assembler = _Assembler(io.BytesIO(body))
    assembler.tensors, assembler.borrowed, assembler.device = [], borrowed, device
    for index, dtype, offset, shape, strides, requires_grad in views:
        span = spans[index]
        tensor = span.new_empty(0, dtype=dtype).set_(span.untyped_storage(), offset, shape, strides)
        assembler.tensors.append(tensor.requires_grad_() if requires_grad else tensor)
    return assembler.load()
