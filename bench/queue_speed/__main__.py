"""Measures cuev.Queue beside PyTorch's queue, the standard library's, and faster-fifo."""

import argparse
import os
import re
import signal
from collections.abc import Callable, Iterator
from functools import partial

import torch
from loader_speed.machine import gpu_model, private_daemon
from sharing_speed.process_group import NoResult

from .contenders import Contender, contenders_for, contenders_for_actors, has_faster_fifo
from .timing import items_a_second, steps_a_second
from .workloads import all_workloads


def _runs(has_gpu: bool, quick: bool) -> Iterator[tuple[str, Contender, Callable[[float], float]]]:
    for work in all_workloads("cuda" if has_gpu else "cpu"):
        if has_gpu or quick or work.source is None:
            yield from ((work.name, each, partial(items_a_second, each, work)) for each in contenders_for(work))
    for name, as_numpy in [("actors", False), ("actors-numpy", True)] if has_gpu or quick else []:
        yield from ((name, each, partial(steps_a_second, each, as_numpy)) for each in contenders_for_actors(as_numpy))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-queue", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help='such as "frame|actors/cuev"')
    parser.add_argument("--quick", action="store_true", help="only check that everything runs, on the CPU if need be")
    arguments = parser.parse_args()

    gpu = gpu_model()
    print(f"PyTorch {torch.__version__} on {gpu or 'no GPU'} and {len(os.sched_getaffinity(0))} cores")
    if not gpu and not arguments.quick:
        print("The GPU workloads are SKIPPED.")
    if not has_faster_fifo():
        print("faster-fifo is SKIPPED; pip install faster-fifo")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no process behind
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    best: dict[str, dict[str, float]] = {}
    failures = []
    print(f"{'workload':14}{'contender':13}{'a second':>10}  setting")
    with private_daemon():
        for name, contender, measure in _runs(bool(gpu), arguments.quick):
            if not arguments.only.search(f"{name}/{contender.family}"):
                continue
            try:
                rate = measure(0.01 if arguments.quick else 1.5)
            except NoResult as error:
                failures.append(f"{name}: {contender.family} ({contender.setting}) gave no result: {error}")
                continue
            print(f"{name:14}{contender.family:13}{rate:10.0f}  {contender.setting}", flush=True)
            rates = best.setdefault(name, {})
            rates[contender.family] = max(rate, rates.get(contender.family, 0))
    for name, rates in [] if arguments.quick else best.items():
        for family in rates.keys() - {"cuev"} if "cuev" in rates else []:
            print(f"{name}: {rates['cuev'] / rates[family]:.2f} times as fast as {family}, each at its best")
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
