"""Measures the rate at which one source gives batches to four trainers at once."""

import contextlib
import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from loader_speed.machine import private_daemon
from loader_speed.measure import wait_for_freed_memory
from loader_speed.workloads import Repeated, Workload, all_workloads

from .batch_sources import TRAINERS, BatchSource, Job
from .gpu import MemoryMeter, synchronized_time
from .process_group import FORK, new_process_group

_TIMEOUT = 40
_SECONDS = {"jpeg": 7.0, "uint8": 2.5}
_BATCHES = {"jpeg": 4096, "uint8": 16384}  # one epoch outlasts a run


@dataclass
class Rate:
    samples_a_second: float
    gpu_mib: float
    run_seconds: float


def shared_workloads(device: str, quick: bool) -> list[Workload]:
    known = {work.name: work for work in all_workloads(quick)}
    return [
        dataclasses.replace(known[name], device=device, seconds=0.1 if quick else seconds, batches=_BATCHES[name])
        for name, seconds in _SECONDS.items()
    ]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _serve(_report: Connection, serve: Callable[[Job], None], job: Job) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.zeros(1, device=job.work.device)
    serve(job)


def _train(report: Connection, source: BatchSource, job: Job, starts_at: Any) -> None:
    work = job.work
    total = torch.zeros(work.batch_size, device=work.device)
    batches = iter(source.batches(job))

    def take(count: int) -> None:
        for _ in range(count):
            images, _labels = next(batches)
            total.add_(images[:, 0, 0, 0])

    take(source.warm_up)
    report.send(synchronized_time(work.device))
    while time.monotonic() < starts_at.value:
        take(1)
    # Whole periods, so that the count starts and ends at the same point of a burst.
    count, started = 0, synchronized_time(work.device)
    while count == 0 or time.monotonic() < starts_at.value + work.seconds:
        take(source.period)
        count += source.period
    report.send(count * work.batch_size / (synchronized_time(work.device) - started))
    while True:  # the others must not get its share of the machine
        take(1)


def time_source(source: BatchSource, work: Workload, dataset: Repeated, meter: MemoryMeter) -> Rate:
    """Each run has a new daemon, so that only those that give it a CUDA context are charged for one."""
    began = time.monotonic()
    meter.zero()
    wait_for_freed_memory()
    job, starts_at = Job(work, dataset, _free_ports(4)), FORK.RawValue("d", math.inf)
    with private_daemon(), new_process_group(_TIMEOUT) as group:
        if source.serve is not None:
            group.start("server", _serve, source.serve, job)
        trainers = [group.start(f"trainer {number}", _train, source, job, starts_at) for number in range(TRAINERS)]
        group.receive_from(trainers)
        # What piled up while the last of them started is gone by then.
        starts_at.value = time.monotonic() + min(work.seconds / 4, 1)
        return Rate(sum(group.receive_from(trainers)), meter.mib_above_idle(), time.monotonic() - began)
