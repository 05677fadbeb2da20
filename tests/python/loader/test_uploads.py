"""The choice of a GPU, and of the way to it, on a real one. ../test_loader_gpus.py has the cases with several."""

import fake_gpus
import pytest
import torch
from rows import Rows
from sharing import attach, epoch_of, numbered, numbers, start_server

import driver
from compare import assert_same
from cuev.torch import DataLoader
from cuev.torch._base import gpus, torch_internals
from cuev.torch._batch.copiers import SideStreamCopier
from helpers import finish, start

pytestmark = pytest.mark.frameworks


def see_a_second_gpu():
    has_context = torch_internals.has_context
    torch_internals.gpu_count = lambda: 2
    torch_internals.has_context = lambda gpu: gpu == 0 and has_context(gpu)


def test_no_context_is_made_until_the_program_makes_one():
    see_a_second_gpu()
    loops = [iter(DataLoader(Rows(6), num_workers=workers, pin_memory=True)) for workers in (2, 0)]
    with pytest.warns(UserWarning, match="uses none yet"):
        assert [next(loop).is_cpu for loop in loops] == [True, True]
    assert not driver.is_active(0)
    torch.zeros(1, device="cuda")
    for loop in loops:
        rest = list(loop)
        assert (numbers(rest), {batch.is_cuda for batch in rest}) == ([1, 2, 3, 4, 5], {True})
    assert type(loops[0]._pool.copier) is SideStreamCopier


def test_pytorchs_way_gives_the_same_batches():
    fake_gpus.refuse_with(801)
    samples = [{"image": torch.rand(600_000), "none": torch.empty(0), "length": number} for number in range(12)]
    theirs = list(torch.utils.data.DataLoader(samples, 2, collate_fn=list))
    ours = list(DataLoader(samples, 2, num_workers=2, collate_fn=list, keep_on_cpu="none"))
    assert not gpus.is_supported(torch.device("cuda", 0))
    assert_same(ours, theirs)
    assert all(sample["image"].is_cuda and sample["none"].is_cpu for batch in ours for sample in batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_many_files_cost_one_upload(workers):
    files = [torch.randint(256, (1000 + 13 * number,), dtype=torch.uint8) for number in range(300)]
    batches = iter(DataLoader(files, 300, num_workers=workers, collate_fn=list, device="cuda"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        batch = next(batches)
        torch.cuda.synchronize()
    assert len([event for event in profile.events() if "HtoD" in event.name]) == 1
    assert_same(batch, files, "cuda")
    assert [each.untyped_storage().nbytes() for each in batch] == list(map(len, files))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pinned", [False, True])
def test_what_stays_on_the_cpu_is_pinned_as_asked(workers, pinned):
    samples = [(torch.ones(3), torch.arange(5))]
    ((moved, kept),) = DataLoader(samples, num_workers=workers, keep_on_cpu=1, pin_memory=pinned)
    assert (moved.is_cuda, kept.is_pinned(), kept.tolist()) == (True, pinned, [[0, 1, 2, 3, 4]])


def test_small_batches_are_whole_on_whichever_stream_takes_them():
    streams, copies = [torch.cuda.Stream() for _ in range(2)], []
    batches = iter(DataLoader(Rows(120), num_workers=2))
    for number in range(120):
        with torch.cuda.stream(streams[number // 3 % 2]):
            batch = next(batches)
            if number % 10 == 2:
                torch.cuda._sleep(20_000_000)
            copies.append(batch.clone())
            del batch
    torch.cuda.synchronize()
    assert numbers(copies) == list(range(120))


def test_a_busy_stream_holds_up_no_worker():
    batches = iter(DataLoader(Rows(12), num_workers=1))
    taken = [next(batches) for _ in range(4)]
    torch.cuda._sleep(4_000_000_000)
    taken += [next(batches) for _ in range(7)]
    assert not torch.cuda.current_stream().query()
    assert numbers(taken) == list(range(11))


def test_a_server_follows_its_trainers_of_which_one_uploads_in_pytorchs_way():
    def train(is_refused):
        if is_refused:
            fake_gpus.refuse_with(801)
        loader = attach("cuda")
        for epoch in range(2):
            batches = list(loader)
            assert (numbers(batches), {batch.is_cuda for batch in batches}) == (epoch_of(epoch), {True})
        assert len(loader._connection.server.state.channels) == 2

    trainers = [start(train, is_refused) for is_refused in (False, False, True)]
    see_a_second_gpu()
    loader = DataLoader(Rows(0), sampler=numbered().sampler, num_workers=1)
    for process in [start_server(None, loader, consumers=3, epochs=2, kind="ipc"), *trainers]:
        finish(process)
