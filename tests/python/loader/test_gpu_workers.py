"""Workers that make their batches on the GPU. ../test_loader_gpu_workers.py has the cases for a simulated one."""

import functools
import multiprocessing

import gpu_batches
import pytest
import torch
from gpu_batches import loader_of
from sharing import numbers

import cuev
from compare import assert_same
from cuev.torch import DataLoader

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]


@pytest.mark.parametrize("options", [{"prefetch_factor": 1}, {"in_order": False, "device": "cpu"}], ids=str)
def test_batches_arrive_whole_and_outlive_their_workers(options):
    loader = loader_of(gpu_batches.late, 16, persistent_workers=True, **options)
    next(iter(loader))  # an epoch that is left early
    batches = list(loader)
    del loader
    assert multiprocessing.active_children() == []
    assert (sorted if "in_order" in options else list)(numbers(batches)) == list(range(16))
    assert {batch.is_cuda for batch in batches} == {True}


def test_a_batch_may_mix_devices_and_keeps_its_aliases():
    for number, batch in enumerate(loader_of(gpu_batches.mixed, 4, keep_on_cpu="kept", num_workers=1)):
        assert_same(batch, gpu_batches.mixed(number))
        assert [batch[key].is_cuda for key in ("host", "kept", "sparse")] == [True, False, True]
        whole, _, tail = batch["views"]
        tail.zero_()
        assert whole.count_nonzero(1).tolist()[1:] == [0, 0, 0]
        assert [each.untyped_storage().nbytes() for each in batch["many"]] == list(range(0, 400 * number, 2))
    assert number == 3


def test_batches_on_the_cpu_and_errors_may_come_between():
    batches = iter(loader_of(gpu_batches.only_sometimes, 8, device="cpu", num_workers=1))
    first = [next(batches) for _ in range(4)]
    with pytest.raises(KeyError):
        next(batches)
    found = [(int(batch[0]), batch.is_cuda) for batch in [*first, *batches]]
    assert found == [(number, number % 3 != 0) for number in range(8) if number != 4]


def test_a_transform_of_a_loader_for_the_cpu_may_use_them():
    def slowly(batch):
        made = torch.zeros_like(batch)
        torch.cuda._sleep(gpu_batches.SLOW)
        return made.copy_(batch)

    with torch.cuda.stream(torch.cuda.Stream()):
        batches = loader_of(gpu_batches.late, 6, device="cpu", device_transform=slowly, num_workers=1)
        assert numbers(batches) == list(range(6))


def test_a_worker_neither_waits_for_its_stream_nor_copies_to_the_host():
    batches = loader_of(gpu_batches.never_synchronizes, 6, device_transform=torch.neg)
    assert numbers(batches) == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_worker_that_is_killed_before_its_gpu_work_ends_gives_no_torn_batch(restarts, tmp_path):
    collate = functools.partial(gpu_batches.dies_before_writing, tmp_path / "died")
    loader, batches = loader_of(collate, 10, restart_workers=restarts, prefetch_factor=3), []
    with pytest.warns(UserWarning, match="SIGKILL") if restarts else pytest.raises(cuev.PeerLost, match="SIGKILL"):
        batches.extend(loader)
    torch.cuda.synchronize()
    assert numbers(batches) == list(range(10 if restarts else len(batches)))
    assert restarts or len(batches) <= 3


def test_a_fork_after_cuda_has_started_is_told_what_to_do():
    torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match='multiprocessing_context="forkserver"'):
        list(DataLoader(range(2), None, num_workers=1, collate_fn=gpu_batches.late))
