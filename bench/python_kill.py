"""From a producer's kill until `PeerLost` leaves its consumer's `.item()`, for cuev-bench: python_kill.py OUTPUT KILLS.

Writes a line: `kill`, then p50 and p99 in milliseconds, and 0. Writes nothing if PyTorch cannot use a GPU.
"""

import importlib.util
import math
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import cuev

_CYCLES_IN_A_MINUTE = 10**11


def produce(ready: cuev.SharedEvent, pipe: Connection) -> None:
    import torch

    torch.cuda._sleep(_CYCLES_IN_A_MINUTE)
    ready.record(torch.cuda.current_stream())
    pipe.recv()
    time.sleep(0.05 + os.getpid() % 20 / 1000)  # for the consumer to be in `.item()`, at any point between two looks
    pipe.send(time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def time_a_kill() -> float:
    import torch

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    ready, batch = cuev.create_counter(), torch.zeros(1024, device="cuda")
    batch.mean().item()
    ours, theirs = context.Pipe()
    producer = context.Process(target=produce, args=(ready, theirs), daemon=True)
    producer.start()
    try:
        ready.wait(ticket=1)
        ours.send(None)
        batch.mean().item()
    except cuev.PeerLost:
        return (time.monotonic() - float(ours.recv())) * 1000
    finally:
        producer.join()
    raise RuntimeError("a killed producer's ticket completed")


def main() -> None:
    if importlib.util.find_spec("torch") is None:
        return
    import torch

    if torch.cuda.is_available():
        times = sorted(time_a_kill() for _ in range(int(sys.argv[2])))
        p50, p99 = (times[math.ceil(rank * len(times)) - 1] for rank in (0.5, 0.99))
        Path(sys.argv[1]).write_text(f"kill {p50} {p99} 0\n")


if __name__ == "__main__":
    main()
