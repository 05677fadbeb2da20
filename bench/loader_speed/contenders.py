"""The loaders. Each gives an iterator of shuffled batches, ready for use on the workload's device."""

import importlib.util
import itertools
import mmap
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate

import cuev.torch
from cuev._native import gather

from .workloads import Repeated, Workload

Batches: TypeAlias = Generator[Any, None, None]
_SLOTS_A_WORKER = 2


@dataclass(frozen=True)
class Contender:
    family: str
    setting: str
    batches: Callable[[Workload, Repeated], Batches]


def _parts(batch: Any) -> list[Any]:
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _ours(work: Workload, dataset: Repeated, **setting: Any) -> Batches:
    yield from cuev.torch.DataLoader(
        dataset, work.batch_size, True, num_workers=work.workers, device=work.device, **setting
    )


def moved(loader: Any, device: str) -> Batches:
    for batch in loader:
        yield [part.to(device, non_blocking=True) for part in _parts(batch)]


def _stock(work: Workload, dataset: Repeated, **setting: Any) -> Batches:
    return moved(DataLoader(dataset, work.batch_size, True, num_workers=work.workers, **setting), work.device)


def _spdl_processes(work: Workload, dataset: Repeated) -> Batches:
    from spdl.dataloader import get_pytorch_dataloader

    options = {"num_workers": work.workers, "pin_memory": True, "multiprocessing_context": "fork"}
    return moved(get_pytorch_dataloader(dataset, work.batch_size, True, **options), work.device)


def _collate_pinned(samples: list[Any]) -> list[Any]:
    first, *others = zip(*map(_parts, samples), strict=True)
    out = torch.empty((len(first), *first[0].shape), dtype=first[0].dtype, pin_memory=True)
    return [torch.stack(first, out=out), *map(default_collate, others)]


def _spdl_threads(
    work: Workload, dataset: Repeated, collate: Callable[[list[Any]], Any], torch_threads: int
) -> Batches:
    from spdl.io import transfer_tensor_h2d
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(torch_threads)
    builder = PipelineBuilder().add_source(BatchSampler(RandomSampler(dataset), work.batch_size, False))
    builder.pipe(lambda keys: collate([dataset[key] for key in keys]), concurrency=work.workers, output_order="input")
    if work.device == "cuda":
        builder.pipe(transfer_tensor_h2d, executor=ThreadPoolExecutor(1))
    pipeline = builder.add_sink(_SLOTS_A_WORKER * work.workers).build(num_threads=work.workers)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def _fill_slots(
    work: Workload, dataset: Repeated, slots: Any, free: Any, full: Any, seed: int, streaming: bool
) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    for slot in itertools.cycle(slots):
        keys = torch.randint(len(dataset), (work.batch_size,)).tolist()
        samples = [_parts(dataset[key])[0] for key in keys]
        free.acquire()
        if streaming:
            gather(slot.data_ptr(), [sample.data_ptr() for sample in samples], samples[0].nbytes)
        else:
            torch.stack(samples, out=slot)
        full.release()


def _ceiling(work: Workload, dataset: Repeated, streaming: bool) -> Batches:
    """No sampler, labels, allocation or checks: workers stack into pinned slots, which go into one GPU tensor."""
    sample = _parts(dataset[0])[0]
    shape = work.workers, _SLOTS_A_WORKER, work.batch_size, *sample.shape
    memory = mmap.mmap(-1, work.workers * _SLOTS_A_WORKER * work.batch_size * sample.nbytes)
    slots = torch.frombuffer(memory, dtype=sample.dtype).view(shape)
    fork = multiprocessing.get_context("fork")
    queues = [(list(own), fork.Semaphore(_SLOTS_A_WORKER), fork.Semaphore(0)) for own in slots]
    workers = [
        fork.Process(target=_fill_slots, args=(work, dataset, *queue, seed, streaming))
        for seed, queue in enumerate(queues)
    ]
    for worker in workers:
        worker.start()
    try:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(slots.data_ptr(), slots.nbytes, 0))
        target = torch.empty_like(slots[0, 0], device="cuda")
        events = itertools.cycle([torch.cuda.Event(), torch.cuda.Event()])
        uploading: deque[tuple[Any, Any]] = deque()

        def free_all_but(count: int) -> None:
            while len(uploading) > count:
                uploaded, free = uploading.popleft()
                uploaded.synchronize()
                free.release()

        for turn in itertools.cycle(range(_SLOTS_A_WORKER)):
            for own, free, full in queues:
                if not full.acquire(False):
                    free_all_but(0)
                    full.acquire()
                target.copy_(own[turn], non_blocking=True)
                (uploaded := next(events)).record()
                uploading.append((uploaded, free))
                free_all_but(1)
                yield target
    finally:
        for worker in workers:
            worker.kill()


def has_spdl() -> bool:
    return importlib.util.find_spec("spdl") is not None


def _spdl_contenders(work: Workload) -> list[Contender]:
    if work.name == "jpeg":  # on threads, the dataset's Python code would take turns
        return [Contender("SPDL", "processes", _spdl_processes)]
    settings = {
        "threads": (default_collate, 1),
        "threads, each with PyTorch's own": (default_collate, len(os.sched_getaffinity(0))),
    }
    if work.device == "cuda":
        settings["threads, collating into pinned memory"] = _collate_pinned, 1
    return [
        Contender("SPDL", name, partial(_spdl_threads, collate=collate, torch_threads=threads))
        for name, (collate, threads) in settings.items()
    ]


def contenders_for(work: Workload) -> list[Contender]:
    on_gpu = work.device == "cuda"
    found = [Contender("cuev", "defaults", _ours)]
    if work.name == "jpeg":  # a deeper queue evens out the workers' times, for every loader
        found.append(Contender("cuev", "prefetch_factor=4", partial(_ours, prefetch_factor=4)))
    for pinned, prefetch in itertools.product((True, False) if on_gpu else (False,), (2, 4)):
        setting = f"pin_memory={pinned}, prefetch_factor={prefetch}"
        found.append(Contender("stock", setting, partial(_stock, pin_memory=pinned, prefetch_factor=prefetch)))
    if on_gpu:
        found.append(Contender("ceiling", "torch.stack", partial(_ceiling, streaming=False)))
    if on_gpu and work.name in ("uint8", "float32"):
        found.append(Contender("ceiling", "cuev's copy", partial(_ceiling, streaming=True)))
    return found + (_spdl_contenders(work) if has_spdl() else [])
