"""Packs a batch into its tensors' byte ranges and a skeleton of the rest, and unpacks it from copies of the ranges.

A pickler finds the tensors, so they may be anywhere in any object. A skeleton names functions of this module and of
`torch_internals`, so moving one changes the shared loader's format.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.utils.rnn import PackedSequence

from cuev.torch._base import torch_internals

from . import flat
from .bundles import BundleSizes, bundle, unbundle
from .keep_on_cpu import tensors_in
from .layout import ByteRange, TensorView, lay_out

# The views, the pickle and the bundles.
Skeleton: TypeAlias = tuple[list[TensorView], bytes, BundleSizes]
# Which of the tensors that are on a GPU become ranges there.
_GpuFilter: TypeAlias = Callable[[torch.Tensor], bool]
# Tensors and their copies, by identity and the copy's device.
_Moved: TypeAlias = dict[tuple[int, torch.device], tuple[torch.Tensor, torch.Tensor]]


class PackedBatch(NamedTuple):
    ranges: list[ByteRange]
    skeleton: Skeleton
    borrowed: list[object]  # what is passed by reference, within one process


def _placeholder(*arguments: object) -> Any:
    raise pickle.UnpicklingError("only cuev.torch can load this")


def _sparse(layout: Any, parts: tuple[torch.Tensor, ...], shape: Any, coalesced: bool, grad: bool) -> torch.Tensor:
    options = {"device": parts[-1].device, "requires_grad": grad, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, shape, layout=layout, **options)


class _WrapperPickler(pickle.Pickler):
    """Pickles a tensor that wraps others, but for those, which then share memory as any do."""

    def __init__(self, file: io.BytesIO, wrapper: torch.Tensor) -> None:
        super().__init__(file)
        self.inner: list[torch.Tensor] = []
        self._cached_metadata = {id(each) for each in torch_internals.cached_metadata_of(wrapper)}
        self._on_cpu = wrapper.is_cpu

    def persistent_id(self, value: Any) -> int | None:
        if (
            type(value) is not torch.Tensor
            or id(value) in self._cached_metadata
            or not torch_internals.is_ordinary(value)
        ):
            return None
        if not (value.is_cpu if self._on_cpu else value.is_cuda):
            return None
        self.inner.append(value)
        return len(self.inner) - 1


class _WrapperUnpickler(pickle.Unpickler):
    inner: list[torch.Tensor]

    def persistent_load(self, number: Any) -> Any:
        return self.inner[number]


def _reduce_wrapper(wrapper: torch.Tensor, kept: bool) -> Any:
    # A jagged tensor can be built wherever its parts are. Others are built on the CPU, and know how to move.
    is_jagged = wrapper.layout == torch.jagged
    wrapper = wrapper if is_jagged else wrapper.cpu()
    pickler = _WrapperPickler(file := io.BytesIO(), wrapper)
    pickler.dump(wrapper)
    return _placeholder, ("wrapper", (file.getvalue(), pickler.inner, is_jagged), kept)


def _load_wrapper(body: bytes, inner: list[torch.Tensor], device: torch.device, moved: _Moved) -> Any:
    # Each moves once in a batch, because jagged tensors combine only if their offsets are one object.
    for tensor in inner:
        if (id(tensor), device) not in moved:
            moved[id(tensor), device] = tensor, tensor.to(device)
    unpickler = _WrapperUnpickler(io.BytesIO(body))
    unpickler.inner = [moved[id(tensor), device][1] for tensor in inner]
    return unpickler.load()


class _BatchPickler(ForkingPickler):
    def __init__(
        self, file: io.BytesIO, kept: Iterable[torch.Tensor], may_borrow: bool, also_on_gpu: bool | _GpuFilter
    ) -> None:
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
        wanted = self._also_on_gpu
        from_gpu = tensor.is_cuda and (wanted if isinstance(wanted, bool) else wanted(tensor))
        if not ((from_gpu or tensor.is_cpu) and torch_internals.is_ordinary(tensor)):
            if not self._may_borrow and type(tensor) is not torch.Tensor and (from_gpu or tensor.is_cpu):
                return _reduce_wrapper(tensor, kept)
            if not self._may_borrow:
                return _placeholder, ("pickled", pickle.dumps(tensor.cpu() if from_gpu else tensor), kept)
            self.borrowed.append(tensor)
            return _placeholder, ("borrowed tensor", len(self.borrowed) - 1, kept)
        if tensor.layout != torch.strided:
            parts = torch_internals.sparse_parts(tensor.detach())
            coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
            return _sparse, (tensor.layout, parts, tuple(tensor.shape), coalesced, tensor.requires_grad)
        if type(tensor) is not torch.Tensor:
            return torch_internals.reduce_subclass(tensor)
        if self._may_borrow and (kept or tensor.grad_fn is not None):
            self.borrowed.append(tensor)
            return _placeholder, ("borrowed tensor", len(self.borrowed) - 1, kept)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous().requires_grad_(tensor.requires_grad)
        self.tensors.append((tensor, kept))
        return _placeholder, ("view", len(self.tensors) - 1)


def pack(
    batch: object,
    kept: Iterable[torch.Tensor] = (),
    *,
    may_borrow: bool = False,
    also_on_gpu: bool | _GpuFilter = False,
) -> PackedBatch:
    """With `may_borrow`, the result is good only in this process. With `also_on_gpu`, a range may be on a GPU."""
    file = io.BytesIO()
    pickler = _BatchPickler(file, kept, may_borrow, also_on_gpu)
    pickler.dump(batch)
    ranges, views, bundles = bundle(*lay_out(pickler.tensors, by_address=may_borrow))
    return PackedBatch(ranges, (views, file.getvalue(), bundles), pickler.borrowed)


class _BatchUnpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]
    borrowed: Sequence[Any]
    device: torch.device

    def find_class(self, module: str, name: str) -> Any:
        if name != "_placeholder" or module != __name__:
            return super().find_class(module, name)
        # Not a method: the memo would then hold the unpickler, and with it the batch, until the next collection.
        tensors, borrowed, device = self.tensors, self.borrowed, self.device
        moved: _Moved = {}

        def fill(kind: str, which: Any, kept: bool = False) -> Any:
            if kind == "view":
                return tensors[which]
            if kind == "wrapper":
                body, inner, is_jagged = which
                value = _load_wrapper(body, inner, device if is_jagged and not kept else torch.device("cpu"), moved)
            else:
                value = pickle.loads(which) if kind == "pickled" else borrowed[which]
            return value.to(device) if kind != "borrowed" and value.is_cpu and not kept else value

        return fill


def forms_of(skeleton: Skeleton, count: int) -> dict[int, tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]:
    """If each of the `count` ranges is just one tensor, their dtypes, shapes and strides. Allocated so, they spare
    `unpack` its work."""
    views = skeleton[0]
    return {view[0]: (view[1], view[3], view[4]) for view in views} if len(views) == count else {}


def needs_no_views(skeleton: Skeleton, count: int) -> bool:
    """Whether `count` ranges of those forms are the batch's tensors, in their order."""
    views, _, bundles = skeleton
    return not bundles and [(view[0], view[2], view[5]) for view in views] == [(at, 0, False) for at in range(count)]


def rebuild(tensors: list[torch.Tensor], body: bytes, device: torch.device, borrowed: Sequence[object] = ()) -> Any:
    """The batch, from its tensors and its skeleton's pickle."""
    if (build := flat.builder_for(body)) is not None:
        return build(tensors)
    unpickler = _BatchUnpickler(io.BytesIO(body))
    unpickler.tensors, unpickler.borrowed, unpickler.device = tensors, borrowed, device
    return unpickler.load()


def unpack(
    ranges: Sequence[torch.Tensor], skeleton: Skeleton, device: torch.device, borrowed: Sequence[object] = ()
) -> Any:
    """Each of `ranges` is a whole allocation. It becomes the storage of its tensors, or is the only one already."""
    views, body, bundles = skeleton
    if bundles:
        ranges = unbundle(list(ranges), bundles)
    tensors, has_one_each = [], len(views) == len(ranges)
    for index, dtype, offset, shape, strides, requires_grad in views:
        tensor = ranges[index]
        is_ready = has_one_each and tensor.dtype == dtype and tensor.shape == shape and tensor.stride() == strides
        if not is_ready or tensor.is_inference():  # it may have been staged in another mode
            tensor = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, shape, strides)
        tensors.append(tensor.requires_grad_() if requires_grad else tensor)
    return rebuild(tensors, body, device, borrowed)
