"""The daemon dies, and the loader loses no batch."""

import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import time

import pytest
import torch
from procfs import buffers, descriptors, is_running
from rows import Rows

import cuev
from cuev.torch import DataLoader
from helpers import is_listening, wait_until


class Growing(torch.utils.data.IterableDataset):
    """Every few samples outgrow their slot, so the worker keeps needing new channels. It cannot be replayed."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (torch.full((int(600 * 1.1**index),), index) for index in range(worker.id, 70, worker.num_workers))


@contextlib.contextmanager
def new_daemon():
    with subprocess.Popen(["cuevd", "--log-level", "error"]) as process:
        try:
            wait_until(lambda: is_listening(os.environ["CUEV_SOCKET"]))
            yield process
        finally:
            process.kill()


def end(daemon, number=signal.SIGKILL):
    os.kill(daemon.pid, number)
    wait_until(lambda: not is_running(daemon.pid))


def numbers(batches):
    return [int(batch.min()) if batch.min() == batch.max() else "torn" for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_epoch_ends_with_no_daemon_and_the_next_uses_a_new_one(daemon, number, persistent, device):
    loader = DataLoader(Rows(40), num_workers=2, persistent_workers=persistent, device=device)
    batches = iter(loader)
    first = [next(batches), next(batches)]
    end(daemon, number)
    assert numbers([*first, *batches]) == list(range(40))
    with new_daemon():
        assert numbers(loader) == list(range(40))


def test_batches_in_a_channel_that_the_trainer_had_yet_to_open_still_arrive(daemon):
    batches = iter(DataLoader(Rows(10), num_workers=1, device="cpu"))
    (worker,) = multiprocessing.active_children()
    wait_until(lambda: max(buffers(worker.pid).values()) > 240_000)
    end(daemon)
    with new_daemon():
        assert numbers(batches) == list(range(10))


def test_a_worker_that_is_killed_after_the_daemon_is_still_named(daemon):
    batches = iter(DataLoader(Rows(40, fatal=[20]), num_workers=1, device="cpu"))
    next(batches)
    end(daemon)
    with pytest.raises(cuev.PeerLost, match=r"SIGKILL while loading samples \[20\]"):
        list(batches)


@pytest.mark.slow
def test_a_worker_that_needs_a_daemon_and_finds_none_says_so(daemon):
    batches = iter(DataLoader(Rows(10), num_workers=1, device="cpu"))
    (worker,) = multiprocessing.active_children()
    wait_until(lambda: max(buffers(worker.pid).values()) > 240_000)
    started = time.monotonic()
    end(daemon)
    with pytest.raises(cuev.DaemonLost, match="no daemon listens"):
        list(batches)
    assert 15 < time.monotonic() - started < 60, "it must wait its 30 s for a daemon, and only once"


@pytest.mark.slow
def test_daemons_killed_at_random_cost_no_batch_and_leave_nothing(daemon, device):
    loader = DataLoader(Growing(), batch_size=None, num_workers=3, device=device)
    assert numbers(loader) == list(range(70))
    kills, epochs = multiprocessing.Value("i", 0), multiprocessing.Value("i", 0)
    before, chance = descriptors(), random.Random(5)
    end(daemon)
    # In a process of its own, so that no fork of the trainer finds a lock of `subprocess` held.
    done = multiprocessing.Event()

    def see_an_epoch_end():
        earlier = epochs.value
        wait_until(lambda: epochs.value > earlier or done.is_set())

    def start_and_kill_daemons():
        while not done.is_set():
            with new_daemon():
                done.wait(chance.uniform(0.01, 0.15))
                # A loader gives up if five in a row die under one step, as they might on a slow machine.
                if kills.value % 4 == 3:
                    see_an_epoch_end()
            kills.value += 1

    killer = multiprocessing.Process(target=start_and_kill_daemons)
    killer.start()
    try:
        while kills.value < 60:
            assert numbers(loader) == list(range(70))
            epochs.value += 1
    finally:
        done.set()
        killer.join()
    killer.close()
    with new_daemon():
        assert numbers(loader) == list(range(70))
        wait_until(lambda: descriptors() <= before + 1)
