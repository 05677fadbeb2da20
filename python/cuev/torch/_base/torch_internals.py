"""All that touches PyTorch's private names. They are the same from 2.4 on, but where this says otherwise."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._tensor import _rebuild_from_type_v2
from torch._utils import ExceptionWrapper as ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate, pin_memory, worker

from cuev._wrapping import wrap

from . import host_copy

# By its numbers alone, since PyTorch puts 2.4.0a0, as in NVIDIA's containers, before 2.4.
if [int(number) for number in re.findall(r"\d+", torch.__version__)[:2]] < [2, 4]:
    raise ImportError(f"cuev.torch needs PyTorch 2.4 or later, not {torch.__version__}; upgrade it")

# What the worker's loop takes and gives besides tasks and batches.
Resume = worker._ResumeIteration
Exhausted = worker._IterableDatasetStopIteration


class BaseLoader(dataloader.DataLoader):
    _iterator: Any  # the persistent one, which `__iter__` takes from `_get_iterator`


class _ResumedLoader:
    """What an iterator that the unbroken run had made already sees, so that it starts no sampler and draws no seed."""

    _index_sampler = ()

    def __init__(self, loader: Any, has_seeds: bool) -> None:
        self._loader, self.generator = loader, torch.Generator() if has_seeds else loader.generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class BaseLocalIterator(dataloader._SingleProcessDataLoaderIter):
    """Without PyTorch's fetcher, since a state may have to be loaded before that is made."""

    def _check_and_shard(self) -> None:
        if self._timeout != 0:
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)

    def _fetcher_factory(self) -> Callable[[], Any]:
        arguments = self._dataset_kind, self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        return partial(dataloader._DatasetKind.create_fetcher, *arguments)


class BaseWorkerIterator(dataloader._MultiProcessingDataLoaderIter):
    """Only its type, by which Lightning and others tell that there are workers to shut down."""


class BaseIterator(dataloader._BaseDataLoaderIter):
    """PyTorch's own draws of seeds, its sampler and its count of batches. A subclass gives the batches."""

    def __init__(self, loader: Any, is_resumed: bool, seeds: list[int | None] | None) -> None:
        dataloader._BaseDataLoaderIter.__init__(self, _ResumedLoader(loader, bool(seeds)) if is_resumed else loader)
        self._index_sampler = loader._index_sampler
        if seeds:
            self._base_seed, self._shared_seed = seeds
            if isinstance(self._dataset, IterDataPipe):
                graph_settings.apply_random_seed(self._dataset, torch.Generator().manual_seed(self._shared_seed))

    def _call_instrumented(self, prepare: Callable[[], None]) -> None:
        """Calls it within PyTorch's profiler range, and with its warning about a dataset that outruns its length."""
        # PyTorch opens the range even when nobody is profiling, which costs as much as a small upload.
        length = self._IterableDataset_len_called
        if (length is not None and self._num_yielded >= length) or torch.autograd._profiler_enabled():
            dataloader._BaseDataLoaderIter.__next__(SimpleNamespace(**vars(self), _next_data=prepare))
        else:
            prepare()

    def _next_data(self) -> Any:
        return next(self)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._restart(loader)

    def _restart(self, loader: Any) -> None:
        raise NotImplementedError

    def _restart_sampler(self, loader: Any) -> Any:
        """Returns what tells a persistent worker of the new epoch."""
        dataloader._BaseDataLoaderIter._reset(self, loader)
        return Resume(self._shared_seed)

    def _seeds(self) -> list[int | None]:
        return [self._base_seed, self._shared_seed]

    def _pinned_by_pytorch(self, batch: Any) -> Any:
        return pin_memory.pin_memory(batch, self._pin_memory_device)

    def _worker_arguments(self, loader: Any) -> dict[str, Any]:
        init_fn = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init_fn = partial(dataloader._sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        return {
            "dataset_kind": self._dataset_kind,
            "dataset": self._dataset,
            "auto_collation": self._auto_collation,
            "collate_fn": self._collate_fn,
            "drop_last": self._drop_last,
            "base_seed": self._base_seed,
            "init_fn": init_fn,
            "num_workers": self._num_workers,
            "persistent_workers": self._persistent_workers,
            "shared_seed": self._shared_seed,
        }


def index_sampler_of(loader: Any) -> Any:
    """The sampler whose keys are the loader's: its batch sampler, unless it does not batch."""
    return loader._index_sampler


def world_size_and_rank() -> tuple[int, int]:
    size, rank = dataloader._get_distributed_settings()
    return size, rank


def reraise(failure: ExceptionWrapper) -> None:
    try:
        failure.reraise()
    except BaseException as error:
        # PyTorch's frame holds the exception, a cycle that would keep the iterator and its workers alive.
        traceback.clear_frames(error.__traceback__)
        raise


def run_worker(
    arguments: dict[str, Any], index: int, generation: int, queues: object, make_fetcher: Callable[..., Any]
) -> None:
    """Seeds the process and fetches until `queues` gives None. Each generation of replacements has its own seeds.

    For each epoch, `make_fetcher` gets the dataset, and a function that makes PyTorch's fetcher.
    """
    collate_fn, marker = arguments["collate_fn"], object()

    def create_fetcher(create: Any, kind: int, dataset: Any, batches: bool, collate: Any, drop_last: bool) -> Any:
        if collate is not marker:  # a loader inside the dataset
            return create(kind, dataset, batches, collate, drop_last)
        return make_fetcher(dataset, partial(create, kind, dataset, batches, collate_fn, drop_last))

    wrap(dataloader._DatasetKind, "create_fetcher", create_fetcher)
    arguments["collate_fn"] = marker
    arguments["base_seed"] += generation * arguments["num_workers"]
    if "dataset_holder" in inspect.signature(worker._worker_loop).parameters:  # as in 2.16
        arguments["dataset_holder"] = [arguments.pop("dataset")]
    worker._worker_loop(index_queue=queues, data_queue=queues, done_event=queues, worker_id=index, **arguments)


def redirect_collation(allocate: Callable[[int], torch.Tensor]) -> None:
    """In a worker, `default_collate` and its imitators stack into memory from a method that uses /dev/shm."""

    def new_untyped(count: int, *, device: Any = None) -> Any:
        on_cpu = torch.device(device or "cpu").type == "cpu"
        return (allocate(count) if on_cpu else torch.empty(count, dtype=torch.uint8, device=device)).untyped_storage()

    def new_shared(storage: Any, size: int, *, device: Any = None) -> Any:
        untyped = new_untyped(size * storage.dtype.itemsize, device=device)
        return torch.storage.TypedStorage(wrap_storage=untyped, dtype=storage.dtype, _internal=True)

    def collate_tensors(samples: Any, *, collate_fn_map: Any = None) -> Any:
        stacked = host_copy.stack(samples, allocate)
        return collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map) if stacked is None else stacked

    torch.storage.TypedStorage._new_shared = new_shared
    torch.UntypedStorage._new_shared = staticmethod(new_untyped)  # which PyTorch Geometric calls
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = collate_tensors


def gpu_count() -> int:
    """The public call asks NVML afresh each time, until CUDA has started."""
    return int(torch._C._cuda_getDeviceCount())


def has_context(gpu: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(gpu))


class StreamSwitch:
    """`torch.cuda.stream` and `current_stream` for one GPU, without their checks, which cost more than an upload."""

    def __init__(self, stream: Any) -> None:
        self._stream = self._last_current = stream
        self.gpu: int = stream.device_index

    def current(self) -> Any:
        current = self._last_current  # which another thread may change
        if torch._C._cuda_getCurrentRawStream(self.gpu) != current.cuda_stream:
            current = self._last_current = torch.cuda.current_stream(self.gpu)
        return current

    def make_current(self) -> None:
        """With its GPU."""
        torch.cuda.set_stream(self._stream)

    def run(self, work: Callable[[], Any]) -> Any:
        """Not a `with`, which an interrupt in `__enter__` or `__exit__` would leave on our stream."""
        before = self.current(), torch._C._cuda_getDevice()
        try:
            self.make_current()
            result = work()
            self._restore(*before)
        except BaseException:
            self._restore(*before)
            raise
        return result

    def _restore(self, stream: Any, gpu: int) -> None:
        torch.cuda.set_stream(stream)
        if gpu != self.gpu:
            torch.cuda._maybe_exchange_device(gpu)  # which creates no context


def has_forked_after_cuda() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


def clone_each(ranges: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """On a GPU, with one kernel for many."""
    clones: Sequence[torch.Tensor] = torch._foreach_add(ranges, 0)
    return clones


def gpu_memory_of(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Dense tensors over all the GPU memory of these, whatever their kinds."""
    for tensor in tensors:
        if not tensor.is_cuda:
            continue
        if hasattr(tensor, "__tensor_flatten__"):
            yield from gpu_memory_of(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif is_ordinary(tensor):
            yield from [tensor] if tensor.layout == torch.strided else sparse_parts(tensor.detach())
        elif tensor.is_nested or tensor.is_quantized:
            yield torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def record_current_streams(tensors: Iterable[torch.Tensor]) -> None:
    for data in gpu_memory_of(tensors):
        data.record_stream(torch.cuda.current_stream(data.device))


def identity_of(storage: Any) -> int:
    return int(storage._cdata)


def cached_metadata_of(tensor: torch.Tensor) -> list[object]:
    """What a jagged tensor has noted of its lengths. They may be tensors, but belong on the CPU."""
    return list(getattr(tensor, "_metadata_cache", {}).values())


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is no more than numbers in memory, dense or sparse."""
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps_others or tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn)


def _same(value: object) -> object:
    return value


def reduce_subclass(tensor: torch.Tensor) -> Any:
    """Its usual reduction, but around a plain tensor instead of a storage."""
    reduction = tensor.__reduce_ex__(4)
    if reduction[0] is not _rebuild_from_type_v2:
        return reduction
    _, kind, _, state = reduction[1]
    return _rebuild_from_type_v2, (_same, kind, (tensor.as_subclass(torch.Tensor),), state)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The indices, then the values."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
