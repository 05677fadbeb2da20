"""The ways to feed four trainers with the same dataset."""

import importlib.util
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from loader_speed.workloads import Repeated, Workload
from torch.utils.data import DataLoader

import cuev.torch

TRAINERS = 4
_NAME = "bench/batches"
_TENSORSOCKET_POOL = 10  # its default number of GPU buffers
_TENSORSOCKET_GROUP = 8  # its default producer_batch_size


@dataclass(frozen=True)
class Job:
    work: Workload
    dataset: Repeated
    ports: list[int]


MakeLoader: TypeAlias = Callable[[Job, int], Any]  # takes the number of workers


@dataclass(frozen=True)
class BatchSource:
    family: str
    setting: str
    batches: Callable[[Job], Iterable[Any]]  # runs in each trainer
    serve: Callable[[Job], None] | None  # runs in a process of its own
    period: int  # batches after which the pattern of bursts repeats
    warm_up: int  # batches that empty every queue and use every buffer


def _prefetch(work: Workload) -> int:
    return 4 if work.name == "jpeg" else 2  # a deeper queue evens out the decoders' times


def _ours(job: Job, workers: int) -> Any:
    work = job.work
    return cuev.torch.DataLoader(
        job.dataset, work.batch_size, True, num_workers=workers, prefetch_factor=_prefetch(work), device=work.device
    )


def _stock(job: Job, workers: int, pinned: bool = True) -> Any:
    work = job.work
    pinned = pinned and work.device == "cuda"
    return DataLoader(
        job.dataset, work.batch_size, True, num_workers=workers, prefetch_factor=_prefetch(work), pin_memory=pinned
    )


class _Uploaded:
    """A stock loader whose batches go from pinned memory to the device."""

    def __init__(self, job: Job, workers: int) -> None:
        self._loader, self._device = _stock(job, workers), job.work.device

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return ([part.to(self._device, non_blocking=True) for part in batch] for batch in self._loader)


def _serve(job: Job, loader: MakeLoader, workers: int, kind: Literal["ipc", "counter"]) -> None:
    cuev.torch.serve(loader(job, workers), _NAME, consumers=TRAINERS, device=job.work.device, kind=kind)


def _attach(job: Job) -> Iterable[Any]:
    return cuev.torch.attach(_NAME, device=job.work.device)


def _tensorsocket_ports(job: Job) -> dict[str, Any]:
    return {"port": job.ports[0], "ack_port": job.ports[1], "heart_ports": tuple(job.ports[2:])}


def _tensorsocket_serve(job: Job, loader: MakeLoader, workers: int, group: int) -> None:
    logging.disable(logging.INFO)  # importing it turns on every library's debug log
    import tensorsocket

    tensorsocket.producer.LOCALHOST = "tcp://127.0.0.1"  # it would listen on every interface
    # Nobody joins late, so it need not keep old batches.
    producer = tensorsocket.TensorProducer(
        loader(job, workers), producer_batch_size=group, rubber_band_pct=0, **_tensorsocket_ports(job)
    )
    while len(producer.hb.consumers) < TRAINERS:
        time.sleep(0.01)
    # With every core busy a trainer can miss a heartbeat, and would then be left out for the rest of the epoch.
    producer.loop.add_callback(producer.hb.caller.stop)
    for _ in producer:
        pass


def _tensorsocket_attach(job: Job) -> Iterable[Any]:
    logging.disable(logging.INFO)
    import tensorsocket

    consumer: Iterable[Any] = tensorsocket.TensorConsumer(batch_size=job.work.batch_size, **_tensorsocket_ports(job))
    return consumer


def has_tensorsocket() -> bool:
    return importlib.util.find_spec("tensorsocket") is not None


def _tensorsocket_sources(work: Workload, workers: int) -> list[BatchSource]:
    def source(family: str, setting: str, loader: MakeLoader, group: int) -> BatchSource:
        serve = partial(_tensorsocket_serve, loader=loader, workers=workers, group=group)
        setting = f"{workers} workers, producer_batch_size={group}{setting}"
        warm_up = max(_prefetch(work) * workers, _TENSORSOCKET_POOL * group)
        return BatchSource(family, setting, _tensorsocket_attach, serve, math.lcm(workers, group), warm_up)

    # It concatenates batches where it finds them, so pinning helps only if they are uploaded before it sees them.
    # The least producer_batch_size is 2: with 1, version 0.0.5 raises IndexError.
    pageable = partial(_stock, pinned=False)
    # On the CPU it pickles the whole group with every batch, which would take --quick minutes.
    large = _TENSORSOCKET_GROUP if work.device == "cuda" else 2
    found = [
        source("TensorSocket", "", pageable, large),
        source("TensorSocket", ", pinned and uploaded first", _Uploaded, 2),
    ]
    if work.name == "uint8":
        found += [source("TensorSocket", "", pageable, 2)] if large != 2 else []
        found.append(source("TensorSocket+cuev", ", over cuev's loader", _ours, large))
    return found


def sources_for(work: Workload) -> list[BatchSource]:
    share = max(len(os.sched_getaffinity(0)) // TRAINERS, 1)
    if work.name == "jpeg":  # decoding is the limit, so a shared loader has as many workers as the four together
        workers, splits = TRAINERS * share, {share, share + 1}
    else:  # copying is, and each stock loader's pinning thread wants a core
        workers, splits = work.workers, {max(share - 1, 1), share}

    def served(
        family: str, setting: str, loader: MakeLoader, kind: Literal["ipc", "counter"] = "counter"
    ) -> BatchSource:
        serve = partial(_serve, loader=loader, workers=workers, kind=kind)
        return BatchSource(family, f"{workers} workers{setting}", _attach, serve, workers, _prefetch(work) * workers)

    found = [served("cuev", "", _ours)]
    if work.name == "uint8" and work.device == "cuda":
        found.append(served("cuev-ipc", ', kind="ipc"', _ours, "ipc"))
    found.append(served("cuev+stock", ", serving a stock loader with pin_memory", _stock))
    for own in sorted(splits):
        setting = f"{TRAINERS} loaders of {own} workers, pin_memory"
        found.append(BatchSource("stock", setting, partial(_Uploaded, workers=own), None, own, _prefetch(work) * own))
    return found + (_tensorsocket_sources(work, workers) if has_tensorsocket() else [])
