"""Runs one loader on one workload, in a process of its own."""

import contextlib
import multiprocessing
import os
import re
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from .contenders import Contender
from .workloads import Repeated, Workload

_TIMEOUT = 60


@dataclass
class Figures:
    batches_a_second: float
    first_batch_ms: float
    trainer_cores: float
    gpu_mib: float
    host_mib: float


def _available_mib() -> float:
    return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) / 1024


def _synchronized_time(work: Workload) -> float:
    if work.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _run(contender: Contender, work: Workload, dataset: Repeated, report: Connection) -> None:
    os.setpgid(0, 0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.zeros(1, device=work.device)
    available = _available_mib()
    started = _synchronized_time(work)
    batches = contender.batches(work, dataset)
    next(batches)
    first = _synchronized_time(work) - started
    # Whole rounds of the workers, after enough of them to have emptied every queue.
    warm_from, rounds = time.perf_counter() + work.seconds / 4, 0
    while rounds < 4 or time.perf_counter() < warm_from:
        rounds += 1
        for _ in range(work.workers):
            next(batches)
    count, started, cpu = 0, _synchronized_time(work), time.process_time()
    while count == 0 or (time.perf_counter() - started < work.seconds and count < work.batches // 2):
        count += work.workers
        for _ in range(work.workers):
            next(batches)
    elapsed, cpu = _synchronized_time(work) - started, time.process_time() - cpu
    gpu_mib = torch.cuda.max_memory_reserved() / 2**20 if work.device == "cuda" else 0
    report.send(Figures(count / elapsed, 1000 * first, cpu / elapsed, gpu_mib, available))
    batches.close()


def measure(contender: Contender, work: Workload, dataset: Repeated) -> Figures | None:
    """Host memory is the machine's, so that it counts shared pages once, and those that nobody has mapped."""
    fork = multiprocessing.get_context("fork")
    results, report = fork.Pipe(duplex=False)
    process = fork.Process(target=_run, args=(contender, work, dataset, report))
    process.start()
    try:
        least, deadline = _available_mib(), time.monotonic() + _TIMEOUT
        while not results.poll(0.05):
            least = min(least, _available_mib())
            if not process.is_alive() or time.monotonic() > deadline:
                return None
        figures: Figures = results.recv()
        figures.host_mib = max(figures.host_mib - least, 0)
        process.join(10)
        return figures
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)  # with its workers
        process.join()
        wait_for_freed_memory()


def wait_for_freed_memory() -> None:
    """The last run's memory takes a moment to come back."""
    before = -1.0
    while (now := _available_mib()) > before + 16:
        before = now
        time.sleep(0.15)
