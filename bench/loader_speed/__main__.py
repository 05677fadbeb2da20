"""Measures cuev.torch.DataLoader beside PyTorch's, SPDL, and a bare loop over pinned slots."""

import argparse
import dataclasses
import os
import re
from pathlib import Path

import torch

from . import report
from .contenders import Contender, contenders_for, has_spdl
from .machine import gpu_model, private_daemon
from .measure import measure
from .workloads import Repeated, Workload, all_workloads

_COMPARED = "cuev", "stock"


def _measure_each(
    contenders: list[Contender], work: Workload, dataset: Repeated, failures: list[str]
) -> list[report.Result]:
    results = []
    for contender in contenders:
        if (figures := measure(contender, work, dataset)) is None:
            failures.append(f"{work.name}: {contender.family} ({contender.setting}) gave no result")
            continue
        results.append(report.Result(work, contender, figures))
        print(results[-1], flush=True)
    return results


def _compare(
    contenders: list[Contender], work: Workload, dataset: Repeated, failures: list[str]
) -> list[report.Result]:
    """After reruns, cuev and the stock loader are each judged by the median of those alone."""
    results = _measure_each(contenders, work, dataset, failures)
    best = report.best_by_family(results, work)
    if work.reruns == 0 or not best.keys() >= set(_COMPARED):
        return results
    print(f"{work.name}: the best settings again, taking turns")
    best_settings = [best[name].contender for name in _COMPARED]
    again = report.slowest_first(_measure_each(best_settings * work.reruns, work, dataset, failures))
    runs = [[each for each in again if each.contender.family == name] for name in _COMPARED]
    medians = [own[len(own) // 2] for own in runs if own]
    return medians + [each for each in results if each.contender.family not in _COMPARED]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-loader", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help='such as "uint8/(cuev|stock)"')
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios, with Matplotlib")
    parser.add_argument("--quick", action="store_true", help="only check that everything runs")
    arguments = parser.parse_args()

    gpu = gpu_model()
    machine = f"{gpu or 'no GPU'} and {len(os.sched_getaffinity(0))} cores"
    print(f"PyTorch {torch.__version__} on {machine}")
    if not gpu:
        print("The GPU workloads are SKIPPED.")
    if not has_spdl():
        print("SPDL is SKIPPED; pip install spdl")

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    workloads = [work for work in all_workloads(arguments.quick) if gpu or work.device == "cpu"]
    if arguments.quick:
        workloads = [dataclasses.replace(work, seconds=0, reruns=1) for work in workloads]
    results: list[report.Result] = []
    failures: list[str] = []
    print(report.HEADING)
    with private_daemon() as folder:
        for work in workloads:
            chosen = [each for each in contenders_for(work) if arguments.only.search(f"{work.name}/{each.family}")]
            if chosen:
                results += _compare(chosen, work, work.dataset(folder), failures)
    for work in [] if arguments.quick else workloads:
        for line in report.goal_lines(results, work):
            print(line)
    if arguments.chart is not None:
        report.draw(results, workloads, machine, arguments.chart)
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
