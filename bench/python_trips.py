"""Round trips between two Python processes, for cuev-bench: python_trips.py OUTPUT TRIPS_IN_A_BLOCK.

Writes a line for each method: its name, then p50, p99 and CPU time in microseconds.
Writes nothing if PyTorch cannot use a GPU.
"""

import importlib.util
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cuev

BLOCKS = 10

# How one side tells the other, and how it waits to be told.
Method = tuple[Callable[[], object], Callable[[], object]]


def swap(pipe: Connection, mine: object) -> Any:
    pipe.send(mine)
    return pipe.recv()


def with_cuev(pipe: Connection, mine: cuev.SharedEvent, stream: Any) -> Method:
    theirs = swap(pipe, mine)
    ticket = 0

    def await_next() -> None:
        nonlocal ticket
        ticket += 1
        theirs.synchronize(ticket)

    return lambda: mine.record(stream), await_next


def with_torch(pipe: Connection, stream: Any) -> Method:
    import torch

    mine = torch.cuda.Event(interprocess=True)
    theirs = torch.cuda.Event.from_ipc_handle(0, swap(pipe, mine.ipc_handle()))

    def tell() -> None:
        mine.record(stream)
        pipe.send_bytes(b"x")

    def await_next() -> None:
        pipe.recv_bytes()
        theirs.synchronize()

    return tell, await_next


def play(pipe: Connection, serves: bool, trips: int) -> list[str]:
    import torch

    torch.cuda.init()
    stream = torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    methods = {
        "counter": with_cuev(pipe, cuev.create_counter(), stream),
        "counter-current-stream": with_cuev(pipe, cuev.create_counter(), None),
        "ipc": with_cuev(pipe, cuev.create_event(), stream),
        "torch+pipe": with_torch(pipe, stream),
    }
    times: dict[str, list[float]] = {name: [] for name in methods}
    cpu = dict.fromkeys(methods, 0.0)
    for _ in range(BLOCKS):
        for name, (tell, await_next) in methods.items():
            first, second = (tell, await_next) if serves else (await_next, tell)
            first(), second()  # to warm up
            cpu[name] -= time.process_time()
            for _ in range(trips):
                start = time.perf_counter()
                first()
                second()
                times[name].append((time.perf_counter() - start) * 1e6)
            cpu[name] += time.process_time()

    stream.synchronize()
    their_cpu = swap(pipe, cpu)
    lines = []
    for name, samples in times.items():
        samples.sort()
        p50, p99 = (samples[math.ceil(rank * len(samples)) - 1] for rank in (0.5, 0.99))
        lines.append(f"{name} {p50} {p99} {(cpu[name] + their_cpu[name]) * 1e6 / len(samples)}\n")
    return lines


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    if not torch.cuda.is_available():
        return
    output, trips = Path(sys.argv[1]), int(sys.argv[2])
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    peer = context.Process(target=play, args=(theirs, False, trips), daemon=True)
    peer.start()
    theirs.close()
    output.write_text("".join(play(ours, True, trips)))
    peer.join()
    for left_by_the_driver in Path("/dev/shm").glob(f"cuda.shm.{os.geteuid():x}.{peer.pid:x}.*"):
        left_by_the_driver.unlink()


if __name__ == "__main__":
    main()
