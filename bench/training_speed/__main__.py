"""Measures whole training jobs, in images a second, with cuev.torch.DataLoader and with PyTorch's."""

import argparse
import multiprocessing
import os
import re
import statistics
import time

import gpu_jpeg
import torch
from loader_speed.machine import gpu_model, private_daemon

from .images import write_jpegs
from .jobs import Feed, Feeds, Scale

# Each is cuev's best rate in one job, against the stock loader's best in a job.
_GOALS = [
    ("gpu-decode", "cpu-decode", 2),
    ("gpu-decode", "gpu-decode", 1),
    ("gpu-uint8", "gpu-uint8", 1),
    ("gpu-float32", "gpu-float32", 1),
]


def _images_a_second(feed: Feed, trainer: gpu_jpeg.Trainer, scale: Scale, seconds: float) -> float:
    batches = iter(feed.batches())

    def run(least: int, seconds: float) -> float:
        count, started = 0, time.perf_counter()
        while count < least or time.perf_counter() - started < seconds:
            for _ in range(scale.workers):  # whole rounds, since the workers finish together
                batch, count = next(batches), count + 1
                if feed.trains:
                    trainer.step(*batch)
        if scale.device == "cuda":
            torch.cuda.synchronize()
        return count * scale.batch_size / (time.perf_counter() - started)

    run(3 * scale.workers if seconds else 1, 0)  # which empties every queue
    return run(1, seconds if feed.trains else seconds / 2)


def _print_goals(rates: dict[Feed, list[float]]) -> None:
    best: dict[tuple[str, str], float] = {}
    for feed, runs in rates.items():
        best[feed.job, feed.family] = max(best.get((feed.job, feed.family), 0), statistics.median(runs))
    for job, baseline, goal in _GOALS:
        if (job, "cuev") in best and (baseline, "stock") in best:
            ratio = best[job, "cuev"] / best[baseline, "stock"]
            verdict = "met" if ratio >= goal else "MISSED"
            print(f"{job}: {ratio:.2f} times the stock loader's {baseline}; goal {goal}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-training", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help='such as "gpu-decode/cuev"')
    parser.add_argument("--runs", type=int, default=1, help="of each row, taking turns")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()

    gpu, cores = gpu_model(), len(os.sched_getaffinity(0))
    print(f"PyTorch {torch.__version__} on {gpu or 'no GPU'} and {cores} cores")
    if not gpu:
        print("The rows that need a GPU are SKIPPED, and the others train on the CPU.")
    batch_size, workers, files, seconds = (2, 1, 10, 0) if arguments.quick else (256, max(cores - 2, 1), 1000, 3)
    multiprocessing.set_forkserver_preload([f"{__package__}.jobs"])
    torch.backends.cudnn.benchmark = not arguments.quick
    rates: dict[Feed, list[float]] = {}
    with private_daemon() as folder:
        scale = Scale(write_jpegs(folder / "jpegs", files), "cuda" if gpu else "cpu", batch_size, workers)
        feeds = [
            each for each in Feeds(scale).all() if arguments.only.search(f"{each.job}/{each.family}/{each.setting}")
        ]
        trainer = gpu_jpeg.Trainer(1000, scale.device)
        print(f"{'job':12}{'loader':7}{'images/s':>10}  setting")
        for feed in feeds * arguments.runs:
            rates.setdefault(feed, []).append(rate := _images_a_second(feed, trainer, scale, seconds))
            print(f"{feed.job:12}{feed.family:7}{rate:10.0f}  {feed.setting}", flush=True)
    if not arguments.quick:
        _print_goals(rates)


if __name__ == "__main__":
    main()
