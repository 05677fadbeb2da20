"""Workers dying, ending, and leaving nothing behind."""

import contextlib
import gc
import multiprocessing
import os
import resource
import signal
import socket
import statistics
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from forked import redirect_errors
from procfs import buffers, descriptors, is_running
from rows import Rows

import cuev
from cuev.torch import DataLoader
from cuev.torch._workers import worker_main
from helpers import TIMEOUT, finish, start, wait_until


def test_a_killed_worker_is_named_with_its_signal_and_samples(device):
    batches = iter(DataLoader(Rows(40, fatal=[14]), 4, num_workers=2, device=device))
    wait_until(lambda: len(multiprocessing.active_children()) == 1)
    with pytest.raises(RuntimeError, match=r"worker 1 \(pid \d+\) was killed by SIGKILL .* \[12, 13, 14, 15\]"):
        list(batches)
    assert not multiprocessing.active_children()
    with pytest.raises(cuev.PeerLost, match="worker 1"):
        next(batches)


def test_a_death_is_noticed_while_waiting_for_another_worker():
    def collate(number):
        return os._exit(7) if number == 1 else threading.Event().wait()

    with pytest.raises(cuev.PeerLost, match=r"worker 1 .* code 7 while loading samples 1;"):
        next(iter(DataLoader(range(2), None, num_workers=2, collate_fn=collate, device="cpu")))


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("in_order", [True, False])
def test_restarted_workers_lose_no_batch(device, persistent, in_order):
    rows = Rows(60, fatal=[0, 33], deaths=2)
    loader = DataLoader(
        rows, 4, num_workers=2, persistent_workers=persistent, in_order=in_order, restart_workers=2, device=device
    )
    for _ in range(2):
        rows.deaths.value = 2
        with pytest.warns(UserWarning, match="SIGKILL .* taken over"):
            got = torch.cat(list(loader))[:, -1].tolist()
        assert (got if in_order else sorted(got)) == list(range(60))
    rows.deaths.value = 1000
    with pytest.raises(cuev.PeerLost, match="SIGKILL"), pytest.warns(UserWarning, match="taken over"):
        list(loader)
    rows.deaths.value = 0
    assert len(list(loader)) == 15


def test_workers_that_are_still_growing_end_by_themselves():
    batches = iter(DataLoader([(torch.ones(90_000), torch.ones(90_000))] * 9, num_workers=3, device="cpu"))
    workers = multiprocessing.active_children()
    wait_until(lambda: all(max(buffers(worker.pid).values()) > 360_000 for worker in workers))
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


@pytest.mark.slow
def test_a_pause_of_the_daemon_loses_no_batch(daemon):
    batches = iter(DataLoader(Rows(4), num_workers=1, device="cpu"))
    (worker,) = multiprocessing.active_children()
    wait_until(lambda: max(buffers(worker.pid).values()) > 240_000)
    daemon.send_signal(signal.SIGSTOP)
    threading.Timer(1.5, daemon.send_signal, [signal.SIGCONT]).start()  # longer than one request is given
    assert [int(batch[0, 0]) for batch in batches] == [0, 1, 2, 3]


def test_a_forked_trainer_outlives_its_parents_loader():
    loaders, dropped = [DataLoader(Rows(4), num_workers=1, device="cpu")], multiprocessing.Event()
    list(loaders[0])
    trainer = start(lambda: dropped.wait() and sys.exit(len(list(loaders[0])) - 4))
    loaders.clear()
    dropped.set()
    finish(trainer)


def test_an_iterator_that_has_raised_still_ends_when_dropped():
    gc.disable()
    batches = iter(DataLoader([0, 1], None, num_workers=1, collate_fn=lambda number: 1 / number, device="cpu"))
    with contextlib.suppress(ZeroDivisionError):
        next(batches)
    del batches
    assert not multiprocessing.active_children()


@pytest.mark.frameworks
@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
def test_a_worker_survives_inheriting_batches_as_garbage(make):
    gc.disable()
    cycle = list(DataLoader(Rows(2), num_workers=1))
    cycle.append(cycle)
    del cycle
    assert len(list(make([0], num_workers=1, collate_fn=lambda _: gc.collect()))) == 1


def test_memory_is_bounded_and_serves_every_epoch(device):
    loader = DataLoader(Rows(200), 4, num_workers=2, prefetch_factor=3, device=device)
    list(loader)
    slots = 2 * 3 * 4 * 30_000 * 8
    wait_until(lambda: len(buffers()) == 2)
    first = buffers()
    assert slots <= sum(first.values()) <= 1.1 * slots
    list(loader)
    assert buffers() == first
    del loader
    wait_until(lambda: not buffers())


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"])
def test_a_worker_keeps_its_samples_memory_unless_malloc_is_set_otherwise(setting):
    if setting:
        os.environ[setting] = "glibc.malloc.trim_threshold=131072" if setting == "GLIBC_TUNABLES" else "131072"

    def collate(_):
        before = resource.getrusage(resource.RUSAGE_SELF)
        samples = [b"x" * (600 << 10) for _ in range(128)]  # more than glibc ever keeps by itself
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before.ru_minflt
        return torch.empty(128 * len(samples[0]), dtype=torch.uint8), faults

    faults = [count for _, count in DataLoader(range(7), None, num_workers=1, collate_fn=collate, device="cpu")]
    share_faulted_in_again = statistics.mean(faults[4:]) / faults[0]
    assert (share_faulted_in_again > 1 / 8) == bool(setting), faults


def test_workers_use_neither_dev_shm_nor_cuda(device):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        maps = Path("/proc/self/maps").read_text()
        return batch, "/dev/shm/torch_" in maps, torch.cuda.is_initialized()

    loader = DataLoader(Rows(8), 2, num_workers=1, collate_fn=collate, device=device)
    assert [facts for _, *facts in loader] == [[False, False]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_that_end_in_break_leave_nothing(device, daemon, persistent):
    loader = DataLoader(Rows(40), 2, num_workers=2, persistent_workers=persistent, device=device)
    list(loader)

    def held():
        return descriptors(), descriptors(daemon.pid), sum(buffers().values()), len(multiprocessing.active_children())

    gc.disable()  # nothing may depend on it
    wait_until(lambda: len(buffers()) == (4 if persistent else 2))
    before = held()
    # One leak would show, but on a GPU only many exceed the limit below. Forking new workers is slow.
    for _ in range(200 if persistent or device == "cuda" else 25):
        for batch in loader:
            assert batch[:, 0].tolist() == [0, 1]
            break
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert before[-1] == (2 if persistent else 0)
    del loader
    assert not multiprocessing.active_children()
    wait_until(lambda: not buffers())
    assert device == "cpu" or torch.cuda.memory_reserved() < 64 << 20


SCRIPT = """
    import multiprocessing, signal, time, torch, cuev.torch
    def collate(number):
        return time.sleep(600) if number >= {stuck_from} else torch.ones(100_000)
    arguments = dict(num_workers=2, collate_fn=collate, device="{device}")
    loader = cuev.torch.DataLoader(range(99), None, **arguments, persistent_workers=True)
    batches = iter(loader)
    next(batches), next(batches)
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    {then}
"""


def start_trainer(**fields):
    """In an interpreter of its own, for tests of how that exits."""
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT.format(**fields))]
    trainer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    workers = [int(pid) for pid in trainer.stdout.readline().split()]
    assert len(workers) == 2, trainer.stderr.read()
    return trainer, workers


@pytest.mark.slow
def test_ctrl_c_ends_the_trainer_and_its_workers(device):
    trainer, workers = start_trainer(stuck_from=2, device=device, then="next(batches)")
    for pid in [*workers, trainer.pid]:  # as a terminal does
        os.kill(pid, signal.SIGINT)
    errors = trainer.communicate(timeout=TIMEOUT)[1]
    assert (trainer.returncode, errors.count("Traceback")) == (-signal.SIGINT, 1), errors
    assert not any(map(is_running, workers))


@pytest.mark.parametrize("stuck_from", [2, 99])
def test_workers_end_when_the_trainer_is_killed(stuck_from, tmp_path):
    log, pids = tmp_path / "log", multiprocessing.SimpleQueue()
    # Those that are not stuck must end without it.
    worker_main.EXIT_TIMEOUT = 0.5 if stuck_from == 2 else 10 * TIMEOUT

    def collate(number):
        return threading.Event().wait() if number >= stuck_from else torch.ones(100_000)

    def train():
        redirect_errors(log)
        batches = iter(
            DataLoader(range(99), None, num_workers=2, collate_fn=collate, persistent_workers=True, device="cpu")
        )
        next(batches), next(batches)
        pids.put([worker.pid for worker in batches._workers])
        signal.pause()

    trainer = start(train)
    first, second = pids.get()
    trainer.kill()
    wait_until(lambda: not is_running(first) and not is_running(second))
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
def test_a_script_may_end_in_the_middle_of_an_epoch(device):
    trainer, workers = start_trainer(stuck_from=99, device=device, then="")
    errors = trainer.communicate(timeout=TIMEOUT)[1]
    assert trainer.returncode == 0
    assert "Traceback" not in errors
    assert not any(map(is_running, workers))


@pytest.mark.slow
def test_large_batches_need_little_dev_shm_and_few_descriptors(device, tmp_path):
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"]), "sh", "-c"]
    if subprocess.run([*unshare, mount], capture_output=True).returncode != 0:
        pytest.skip("a private /dev/shm cannot be mounted here")
    (tmp_path / "train.py").write_text(
        textwrap.dedent(f"""
            import os, subprocess, torch, cuev.torch
            daemon = subprocess.Popen(["cuevd", "--socket", os.environ["CUEV_SOCKET"]])
            try:
                samples = [torch.full((700_000,), n, dtype=torch.uint8) for n in range(100)] * 6
                kept = list(cuev.torch.DataLoader(samples, 100, num_workers=2, device="{device}"))
                assert [(batch.nbytes, int(batch[99].min())) for batch in kept] == [(70_000_000, 99)] * 6
                assert len(list(cuev.torch.DataLoader(torch.ones(600, 9), num_workers=2, device="{device}"))) == 600
            finally:
                daemon.terminate()
        """)
    )
    command = f'{mount} && ulimit -n 256 && exec "$0" "$1"'
    environment = {**os.environ, "CUEV_SOCKET": os.environ["CUEV_SOCKET"] + "-small"}
    subprocess.run(
        [*unshare, command, sys.executable, tmp_path / "train.py"], env=environment, check=True, timeout=2 * TIMEOUT
    )


def test_a_forked_child_sends_no_task_to_a_socket_of_its_own():
    batches = iter(DataLoader(range(9), num_workers=1, device="cpu"))
    wait_until(batches._pool.look_ahead)
    number = batches._pool._states[0].worker._socket.fileno()
    ours, theirs = socket.socketpair()

    def use_the_number_again():
        os.dup2(theirs.fileno(), number)
        assert next(batches) == 0

    with ours, theirs:
        (child := multiprocessing.get_context("fork").Process(target=use_the_number_again)).start()
        child.join(TIMEOUT)
        assert child.exitcode == 0
        with pytest.raises(BlockingIOError):
            ours.recv(1, socket.MSG_DONTWAIT)


def test_a_shutdown_from_elsewhere_during_a_wait_does_not_finish_the_epoch():
    loader = DataLoader(range(9), num_workers=1, device="cpu")
    batches = iter(loader)
    next(batches)
    batches._pool._await_answer = batches._shutdown_workers
    assert list(batches) == []
    resumed = DataLoader(range(9), num_workers=1, device="cpu")
    resumed.load_state_dict(loader.state_dict())
    assert [int(batch) for batch in resumed] == list(range(1, 9))
