"""Workers that make their batches on a GPU that PyTorch only pretends to have. loader/ has those for a real one."""

import contextlib
import os
import signal

import pytest
from interrupter import Interrupter

import cuev
from helpers import ctl_json, require, running_daemon, state_of, stopped, wait_until

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.simulated, pytest.mark.slow]

COUNT = 8
NO_EXPORT = "103"  # an attribute, for CUEV_SIM_LACKS


def import_torch():
    global fake_gpus, torch
    require("torch")
    import fake_gpus
    import torch

    import cuev.torch  # noqa: F401


def loader_with_gpu_workers(before=lambda number: None, **options):
    """Each batch has a tensor on GPU 1, which outgrows its slot, and one on the CPU. Call `iter` before `Gpus`."""

    def start_gpus(_worker):
        fake_gpus.Gpus()

    def collate(number):
        before(number)
        length = torch.utils.data.default_collate([torch.tensor(number)])
        return torch.full((1 + 40_000 * (number // 3),), number).to(torch.device("cuda", 1)), length

    options = {"num_workers": 2, "device": "cpu", "collate_fn": collate, "worker_init_fn": start_gpus, **options}
    return cuev.torch.DataLoader(range(COUNT), None, **options)


def gpu_channels():
    return [channel for channel in ctl_json("list")["channels"] if channel["gpu"]]


def check_from_gpu_workers(gpus, batches):
    found = [(made.unique().tolist(), gpus.of(made), int(length), gpus.of(length)) for made, length in batches]
    assert sorted(found) == [([number], 1, number, None) for number in range(COUNT)]


@pytest.mark.parametrize("options", [{}, {"prefetch_factor": 1}, {"in_order": False}], ids=str)
def test_a_workers_gpu_tensors_come_through_that_gpu(options):
    import_torch()
    batches = loader_with_gpu_workers(persistent_workers=True, **options)
    first, gpus = iter(batches), fake_gpus.Gpus()
    next(first)
    check_from_gpu_workers(gpus, batches)
    assert gpus.contexts() == {1}
    wait_until(lambda: len(gpu_channels()) == 2)
    del first, batches
    wait_until(lambda: not gpu_channels())


def test_a_gpu_worker_that_dies_is_named_after_whole_batches():
    import_torch()
    batches = iter(loader_with_gpu_workers(lambda number: number == 5 and os.kill(os.getpid(), signal.SIGKILL)))
    _, seen = fake_gpus.Gpus(), []
    with pytest.raises(cuev.PeerLost, match="SIGKILL"):
        seen.extend(made.unique().tolist() for made, _ in batches)
    assert seen == [[number] for number in range(len(seen))]


@pytest.mark.parametrize("countdown", [0, 3000], ids=str)
def test_an_interrupt_before_any_bytecode_costs_no_batch_of_a_gpu_worker(countdown):
    import_torch()
    batches, gpus, seen = iter(loader_with_gpu_workers(num_workers=1)), fake_gpus.Gpus(), []
    interrupter = Interrupter(InterruptedError, countdown, spared=("sampler_keys", "sampling"))  # which cannot go on
    while len(seen) < COUNT:
        with contextlib.suppress(InterruptedError):
            seen.append(interrupter.call(next, batches))
    check_from_gpu_workers(gpus, seen)
    assert len(interrupter.raised_at) > 100


def test_a_worker_whose_gpu_cannot_share_memory_goes_through_the_host():
    import_torch()
    os.environ["CUEV_SIM_LACKS"] = NO_EXPORT
    batches = iter(loader_with_gpu_workers())
    assert [made.unique().tolist() for made, _ in batches] == [[number] for number in range(COUNT)]


def test_gpu_workers_outwait_a_daemon_that_is_stopped(daemon):
    import_torch()
    batches = iter(
        loader_with_gpu_workers(
            collate_fn=lambda number: torch.tensor([number]).to(torch.device("cuda", 1)), in_order=False
        )
    )
    wait_until(lambda: len(gpu_channels()) == 2)
    fake_gpus.Gpus()
    first_ready = batches._pool._first_ready

    def resume_the_daemon(*arguments):
        index = first_ready(*arguments)
        os.kill(daemon.pid, signal.SIGCONT)
        return index

    batches._pool._first_ready = resume_the_daemon
    with stopped(daemon):
        assert sorted(map(int, batches)) == list(range(COUNT))


def test_gpu_workers_lose_no_batch_with_the_daemon(daemon):
    import_torch()
    batches = iter(loader_with_gpu_workers())
    wait_until(lambda: len(gpu_channels()) == 2)  # which the trainer has yet to join
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: state_of(daemon.pid) == "Z")
    with running_daemon():
        check_from_gpu_workers(fake_gpus.Gpus(), batches)
