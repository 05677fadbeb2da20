"""What the log, `cuevctl` and errors say of a loader that waits for a worker."""

import multiprocessing
import os
import subprocess
import threading

import pytest
import torch
from forked import redirect_errors

from cuev.torch import DataLoader
from helpers import TIMEOUT, ctl, wait_until

AWAITED = "DataLoader worker 1 to load samples [3, 4, 5]"


def stuck_at_four(go):
    def collate(numbers):
        assert 4 not in numbers or go.wait(TIMEOUT)
        # Its slots grow twice, so the last worker has to wait for the trainer.
        return [torch.utils.data.default_collate([torch.ones(size)]) for size in (100_000, 300_000)]

    return collate


@pytest.mark.parametrize("in_order", [True, False])
def test_why_names_the_worker_and_its_samples(in_order):
    go = multiprocessing.Event()
    loader = DataLoader(range(9), 3, num_workers=3, collate_fn=stuck_at_four(go), in_order=in_order, device="cpu")
    trainer = threading.Thread(target=list, args=(iter(loader),))
    trainer.start()

    def is_explained():
        answer = subprocess.run(["cuevctl", "why"], capture_output=True, text=True).stdout
        return AWAITED in answer and "unnamed/" not in answer

    try:
        wait_until(is_explained)
    finally:
        go.set()
        trainer.join()


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [True, False])
def test_a_long_wait_is_logged_once(in_order, tmp_path):
    os.environ["CUEV_WARN_AFTER"] = "1"
    log = redirect_errors(tmp_path / "log")

    def collate(numbers):
        if 4 in numbers:
            wait_until(lambda: AWAITED in log.read_text())
        return numbers

    assert len(list(DataLoader(range(12), 3, num_workers=2, collate_fn=collate, in_order=in_order, device="cpu"))) == 4
    (line,) = [line for line in log.read_text().splitlines() if AWAITED in line]
    assert "has waited" in line


def test_a_timeout_names_the_worker_and_its_samples():
    go = multiprocessing.Event()
    batches = iter(DataLoader(range(9), 3, num_workers=2, collate_fn=stuck_at_four(go), timeout=0.1, device="cpu"))

    def has_timed_out_there():
        with pytest.raises(RuntimeError, match=r"DataLoader timed out after 0\.1 seconds") as raised:
            list(batches)
        return AWAITED in str(raised.value)

    wait_until(has_timed_out_there)
    go.set()


def test_workers_have_their_own_names_in_a_timeline(tmp_path):
    os.environ["CUEV_TRACE"] = str(tmp_path / "traces")
    list(DataLoader(range(4), num_workers=2, device="cpu"))
    ctl("trace", tmp_path / "traces", "-o", tmp_path / "run.json")
    assert all(f"DataLoader worker {number}" in (tmp_path / "run.json").read_text() for number in (0, 1))
