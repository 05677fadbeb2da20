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

from .crew import NoResult
from .feed_timing import shared_workloads, time_feed
from .feeds import feeds_for, has_tensorsocket
from .gpu import new_meter
from .report import FEEDS_HEADING, WEIGHTS_HEADING, Report
from .weight_links import all_links
from .weight_timing import model_to_send, time_link


def _race_links(report: Report, only: re.Pattern[str], device: str, quick: bool) -> None:
    links = [link for link in all_links() if only.search(f"weights/{link.family}")]
    if not links:
        return
    print(WEIGHTS_HEADING, flush=True)
    model = model_to_send(quick)
    for link in links:
        try:
            report.add("weights", link.family, link.setting, time_link(link, model, device, 0 if quick else 1.2))
        except NoResult as error:
            report.fail("weights", link.family, link.setting, error)


def _race_feeds(report: Report, only: re.Pattern[str], device: str, quick: bool) -> None:
    races = [
        (work, feeds)
        for work in shared_workloads(device, quick)
        if (feeds := [feed for feed in feeds_for(work) if only.search(f"{work.name}/{feed.family}")])
    ]
    if not races:
        return
    print(FEEDS_HEADING, flush=True)
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder, new_meter(device) as meter:
        for work, feeds in races:
            dataset = work.dataset(Path(folder))
            for feed in feeds:
                try:
                    report.add(work.name, feed.family, feed.setting, time_feed(feed, work, dataset, meter))
                except NoResult as error:
                    report.fail(work.name, feed.family, feed.setting, error)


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
    for race in _race_links, _race_feeds:
        race(report, arguments.only, "cuda" if gpu else "cpu", arguments.quick)
    for verdict in [] if arguments.quick else report.verdicts():
        print(verdict)
    if report.failures:
        raise SystemExit("\n".join(report.failures))


if __name__ == "__main__":
    main()
