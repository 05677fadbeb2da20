import gc
import multiprocessing
import random
import threading
import weakref

import numpy
import pytest
import torch
from rows import Rows
from sharing import numbers

from cuev.torch import DataLoader
from helpers import TIMEOUT, finish, run_python, start, wait_until

each_kind = pytest.mark.parametrize("workers", [0, 2])


def wait_until_loading(batches, count):
    wait_until(lambda: batches._pool._states[0].worker.process.status.begun == count)


def transform_threads():
    return [thread for thread in threading.enumerate() if thread.name == "device_transform"]


@each_kind
def test_it_gets_each_batch_once_in_order_and_on_the_device(device, workers):
    seen = []

    def transform(batch):
        seen.append((int(batch["kept"]), batch["x"].device.type, batch["kept"].device.type))
        return batch["x"].add_(100)

    samples = [{"x": torch.full((3,), number), "kept": torch.tensor(number)} for number in range(9)]
    options = {"num_workers": workers, "persistent_workers": workers > 0, "keep_on_cpu": "kept", "device": device}
    loader = DataLoader(samples, None, collate_fn=lambda each: {**each, "x": each["x"] + 0}, **options)
    loader.device_transform = transform
    assert numbers([*loader, *loader]) == [*range(100, 109)] * 2
    assert seen == [(number, device, "cpu") for number in range(9)] * 2
    wait_until(lambda: not transform_threads())


def test_it_runs_while_the_loop_has_the_batch_before(device):
    begun, may_end = threading.Event(), threading.Event()

    def transform(batch):
        if numbers([batch]) == [1]:
            begun.set()
            assert may_end.wait(TIMEOUT)
        return batch

    batches = iter(DataLoader(Rows(3, 2), num_workers=1, prefetch_factor=3, device=device, device_transform=transform))
    wait_until_loading(batches, 3)
    first = next(batches)
    assert begun.wait(TIMEOUT)
    may_end.set()
    assert numbers([first, *batches]) == [0, 1, 2]


DRAWS = {
    "torch": lambda device: torch.rand((), device=device),
    "python": lambda _: random.random(),
    "numpy": lambda _: numpy.random.random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_one_that_draws_random_numbers_gets_those_that_it_would_in_the_loop(device, name):
    def transform(batch):
        return batch + DRAWS[name](device)

    def train(batches):
        return [(batch.tolist(), float(DRAWS[name](device))) for batch in batches]

    runs = []
    for is_inside in False, True:
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        loader = DataLoader(range(12), num_workers=1, prefetch_factor=12, shuffle=True, device=device)
        loader.device_transform = transform if is_inside else None
        batches = iter(loader)
        wait_until_loading(batches, 12)
        runs.append(train(batches if is_inside else map(transform, batches)))
    assert runs[0] == runs[1]


@each_kind
@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: None, TypeError, "must return the batch"),
        (lambda: next(iter(())), RuntimeError, "device_transform raised StopIteration"),
    ],
    ids=["error", "none", "stop"],
)
def test_a_failure_takes_the_place_of_its_batch(workers, failure, kind, message):
    calls = []

    def transform(batch):
        calls.append(int(batch))
        return failure() if batch == 2 else batch

    gc.disable()
    batches = iter(DataLoader(range(5), num_workers=workers, device="cpu", device_transform=transform))
    assert numbers([next(batches), next(batches)]) == [0, 1]
    with pytest.raises(kind, match=message):
        next(batches)
    assert numbers([next(batches)]) == [3]
    assert calls[:4] == [0, 1, 2, 3]
    reference = weakref.ref(batches)
    del batches
    assert reference() is None
    wait_until(lambda: not transform_threads())


def test_a_workers_error_does_not_go_through_it():
    batches = iter(DataLoader([0, 1], None, num_workers=1, collate_fn=lambda each: 1 / each, device_transform=abs))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]


@each_kind
def test_a_state_leaves_out_the_batch_that_is_ahead(workers):
    def new():
        return DataLoader(range(9), num_workers=workers, shuffle=True, device="cpu", device_transform=torch.neg)

    batches = iter(loader := new())
    taken, state = numbers(next(batches) for _ in range(4)), loader.state_dict()
    rest = numbers(batches)
    (resumed := new()).load_state_dict(state)
    assert numbers(resumed) == rest
    assert sorted(taken + rest) == list(range(-8, 1))


@each_kind
def test_it_has_the_loops_grad_mode(workers):
    weight = torch.ones(1, requires_grad=True)
    loader = DataLoader(range(3), num_workers=workers, device="cpu", device_transform=lambda each: each.neg_() * weight)
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        with mode():
            assert [batch.requires_grad for batch in loader] == [mode is torch.enable_grad] * 3


def test_a_method_of_the_loaders_owner_keeps_no_worker_alive():
    class Owner:
        def __init__(self):
            options = {"num_workers": 1, "persistent_workers": True, "device": "cpu"}
            self.loader = DataLoader(range(9), device_transform=self.transform, **options)

        def transform(self, batch):
            return batch

    next(iter(Owner().loader))
    wait_until(lambda: (gc.collect(), multiprocessing.active_children(), transform_threads())[1:] == ([], []))


def test_an_epoch_with_no_workers_goes_on_in_a_fork():
    def go_on():
        assert numbers(batches) == [-1, -2]

    next(batches := iter(DataLoader(range(3), device="cpu", device_transform=torch.neg)))
    finish(start(go_on))


def test_it_must_be_a_function():
    with pytest.raises(TypeError, match="device_transform must be a function"):
        DataLoader([0], device_transform=[abs])


def test_a_subclass_that_has_its_own_keeps_it_to_itself():
    class Mine(DataLoader):
        def __init__(self):
            super().__init__([1], None, device="cpu")
            self.device_transform = str

    assert list(Mine()) == [1]


@pytest.mark.slow
def test_a_program_may_end_while_it_runs():
    result = run_python("""
        import threading, torch, cuev.torch
        from helpers import wait_until

        def transform(batch):
            for _ in range(200 * int(batch)):
                begun.set()
                torch.ones(300, 300) @ torch.ones(300, 300)
            return batch

        begun = threading.Event()
        loader = cuev.torch.DataLoader(range(3), num_workers=1, prefetch_factor=3, device_transform=transform)
        batches = iter(loader)
        wait_until(lambda: batches._pool._states[0].worker.process.status.begun == 3)
        next(batches)
        begun.wait()
    """)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.frameworks
@each_kind
def test_the_step_waits_for_its_stream_and_its_memory_is_not_reused_early(workers):
    streams = set()

    def transform(batch):
        streams.add(torch.cuda.current_stream())
        made = torch.full_like(batch, -1)
        torch.cuda._sleep(2_000_000)
        return {"dense": made.copy_(batch), "sparse": torch.sparse_coo_tensor([[0]], made[0, :1], (1,))}

    copies = []
    for batch in DataLoader(Rows(20), num_workers=workers, device_transform=transform):
        torch.cuda._sleep(10_000_000 * (len(copies) % 2))
        copies.append(batch["dense"].clone())
    assert numbers(copies) == list(range(20))
    assert len(streams - {torch.cuda.current_stream()}) == len(streams) == 1
