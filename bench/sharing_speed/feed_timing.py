"""Measures the rate at which one feed gives batches to four trainers at once."""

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
from loader_speed.measure import settle
from loader_speed.workloads import Repeated, Workload, all_workloads

from .crew import FORK, new_crew
from .feeds import TRAINERS, Feed, Job
from .gpu import Meter, finish

_PATIENCE = 40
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


def _train(report: Connection, feed: Feed, job: Job, opens: Any) -> None:
    work = job.work
    total = torch.zeros(work.batch_size, device=work.device)
    batches = iter(feed.batches(job))

    def take(count: int) -> None:
        for _ in range(count):
            images, _labels = next(batches)
            total.add_(images[:, 0, 0, 0])

    take(feed.warm_up)
    report.send(finish(work.device))
    while time.monotonic() < opens.value:
        take(1)
    # Whole periods, so that the count starts and ends at the same point of a burst.
    count, started = 0, finish(work.device)
    while count == 0 or time.monotonic() < opens.value + work.seconds:
        take(feed.period)
        count += feed.period
    report.send(count * work.batch_size / (finish(work.device) - started))
    while True:  # the others must not get its share of the machine
        take(1)


def time_feed(feed: Feed, work: Workload, dataset: Repeated, meter: Meter) -> Rate:
    """Each run has a new daemon, so that only those that give it a CUDA context are charged for one."""
    began = time.monotonic()
    meter.zero()
    settle()
    job, opens = Job(work, dataset, _free_ports(4)), FORK.RawValue("d", math.inf)
    with private_daemon(), new_crew(_PATIENCE) as crew:
        if feed.serve is not None:
            crew.start("server", _serve, feed.serve, job)
        trainers = [crew.start(f"trainer {number}", _train, feed, job, opens) for number in range(TRAINERS)]
        crew.hear(trainers)
        # What piled up while the last of them started is gone by then.
        opens.value = time.monotonic() + min(work.seconds / 4, 1)
        return Rate(sum(crew.hear(trainers)), meter.mib_above_idle(), time.monotonic() - began)
