"""Measures sending weights to another process, and sharing one loader between four trainers, beside other ways."""

import argparse
import os
import re
import signal
import tempfile
import warnings
from pathlib import Path

import torch
from loader_speed.machine import gpu_model

from .batch_sources import has_tensorsocket, sources_for
from .batch_timing import shared_workloads, time_source
from .gpu import new_meter
from .process_group import NoResult
from .report import BATCHES_HEADING, WEIGHTS_HEADING, Report
from .weight_timing import model_to_send, time_transport
from .weight_transports import all_transports


def _measure_transports(report: Report, only: re.Pattern[str], device: str, quick: bool) -> None:
    transports = [transport for transport in all_transports() if only.search(f"weights/{transport.family}")]
    if not transports:
        return
    print(WEIGHTS_HEADING, flush=True)
    model = model_to_send(quick)
    for transport in transports:
        try:
            report.add(
                "weights",
                transport.family,
                transport.setting,
                time_transport(transport, model, device, 0 if quick else 1.2),
            )
        except NoResult as error:
            report.fail("weights", transport.family, transport.setting, error)


def _measure_sources(report: Report, only: re.Pattern[str], device: str, quick: bool) -> None:
    runs = [
        (work, sources)
        for work in shared_workloads(device, quick)
        if (sources := [source for source in sources_for(work) if only.search(f"{work.name}/{source.family}")])
    ]
    if not runs:
        return
    print(BATCHES_HEADING, flush=True)
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder, new_meter(device) as meter:
        for work, sources in runs:
            dataset = work.dataset(Path(folder))
            for source in sources:
                try:
                    report.add(work.name, source.family, source.setting, time_source(source, work, dataset, meter))
                except NoResult as error:
                    report.fail(work.name, source.family, source.setting, error)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-sharing", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help='such as "weights|jpeg/cuev$"')
    parser.add_argument("--quick", action="store_true", help="only check that everything runs, on the CPU if need be")
    arguments = parser.parse_args()

    gpu = gpu_model()
    print(f"PyTorch {torch.__version__} on {gpu or 'no GPU'} and {len(os.sched_getaffinity(0))} cores")
    if not gpu and not arguments.quick:
        print("Everything is SKIPPED; --quick runs without a GPU.")
        return
    if not has_tensorsocket():
        print("TensorSocket is SKIPPED; pip install tensorsocket==0.0.5")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no process behind
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.filterwarnings("ignore", "TypedStorage is deprecated|This DataLoader will create")
    report = Report()
    for measure in _measure_transports, _measure_sources:
        measure(report, arguments.only, "cuda" if gpu else "cpu", arguments.quick)
    for line in [] if arguments.quick else report.goal_lines():
        print(line)
    if report.failures:
        raise SystemExit("\n".join(report.failures))


if __name__ == "__main__":
    main()
