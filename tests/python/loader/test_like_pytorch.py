"""What programs rely on in PyTorch's loader besides the values of its batches."""

import copy
import ctypes
import multiprocessing
import os
import signal
import threading
import time

import numpy
import pytest
import torch
from procfs import is_running
from rows import Rows

import cuev
from cuev.torch import DataLoader
from cuev.torch._workers import worker_main
from helpers import START_METHODS, TIMEOUT, start, wait_until


def both(make, device):
    options = {"dataset": [0], "collate_fn": lambda _: make(), "num_workers": 1}
    return next(iter(DataLoader(**options, device=device))), next(iter(torch.utils.data.DataLoader(**options)))


def wide():
    return torch.zeros(40_000, 16)


def over_one_array():
    array = numpy.zeros(5)
    return torch.from_numpy(array), torch.from_numpy(array)


ALIASES = {
    "base and column": lambda: (table := wide(), table[:, 3]),
    "one column twice": lambda: ((table := wide())[:, 3], table[:, 3], table[:, 4]),
    "row and column": lambda: ((table := wide())[7], table[:, 3]),
    "columns that overlap": lambda: ((table := wide())[:, 1:3], table[5:, 2:4], table[:, 9]),
    "diagonal and column": lambda: ((table := torch.zeros(900, 900)).diagonal(), table[:, 3]),
    "round the row's end": lambda: ((table := wide()).view(-1)[15:-1].view(-1, 16)[:, :2], table[:, 0]),
    "other dtype": lambda: ((table := wide()).view(torch.uint8)[:, 13], table[:, 3]),
    "two storages": over_one_array,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ALIASES)
def test_a_write_reaches_the_same_tensors(name, device):
    ours, theirs = both(ALIASES[name], device)
    for index in range(len(ours)):
        ours[index].fill_(index + 1), theirs[index].fill_(index + 1)
        assert all(torch.equal(one.cpu(), other) for one, other in zip(ours, theirs, strict=True))


def test_columns_that_share_nothing_still_arrive_dense(device):
    columns, _ = both(lambda: wide().unbind(1)[:3], device)
    assert [column.untyped_storage().nbytes() for column in columns] == [160_000] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_empty_tensors_grow_apart(workers, device):
    def collate(_):
        return [torch.empty(0), torch.empty(0, 3), torch.utils.data.default_collate([torch.empty(0)] * 2)]

    (batch,) = DataLoader([0], collate_fn=collate, num_workers=workers, device=device)
    for value, tensor in enumerate(batch):
        tensor.resize_(2).fill_(value)
    assert [tensor.tolist() for tensor in batch] == [[0, 0], [1, 1], [2, 2]]


def test_an_empty_view_keeps_its_place_in_its_base(device):
    (base, view), _ = both(lambda: (whole := torch.zeros(4), whole[2:2]), device)
    view.resize_(1).fill_(1)
    assert base.tolist() == [0, 0, 1, 0]


@pytest.mark.slow
def test_jagged_tensors_share_their_offsets_and_values(device):
    def make():
        values, offsets = torch.arange(10.0).view(5, 2), torch.tensor([0, 2, 5])
        from_jagged = torch.nested.nested_tensor_from_jagged
        return from_jagged(values, offsets), from_jagged(values + 1, offsets), values, offsets

    first, second, values, offsets = next(
        iter(DataLoader([0], collate_fn=lambda _: make(), num_workers=1, device=device))
    )
    assert {tensor.device.type for tensor in (first, second, values, offsets)} == {device}
    values.zero_()
    assert first.offsets() is second.offsets() is offsets
    assert (first + second).values().flatten().tolist() == list(range(1, 11))


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return Boxed(operation(arguments[0].inner, *arguments[1:], **(options or {})))

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_a_wrapper_subclass_shares_memory_with_what_it_wraps(device):
    loader = DataLoader(
        [0], collate_fn=lambda _: (ones := torch.ones(3), Boxed(ones[1:])), num_workers=1, device=device
    )
    ((base, boxed),) = loader
    base += 1
    assert (type(boxed), boxed.device.type, boxed.inner.device.type) == (Boxed, device, device)
    assert boxed.inner.tolist() == ([2, 2] if device == "cpu" else [1, 1])


@pytest.mark.parametrize("kind", [numpy.int64, numpy.uint8, torch.tensor])
def test_numbers_may_be_of_any_integer_type(kind, device):
    def collate(_):
        worker = torch.utils.data.get_worker_info()
        return torch.tensor([worker.seed, worker.num_workers]), torch.ones(1)

    numbers = {"num_workers": 2, "prefetch_factor": 130, "timeout": TIMEOUT}
    torch.manual_seed(0)
    theirs = list(torch.utils.data.DataLoader(range(3), collate_fn=collate, **numbers))
    numbers.update(restart_workers=1, keep_on_cpu=0, **({"device": 0} if device == "cuda" else {}))
    torch.manual_seed(0)
    options = {"device": "cpu", **{name: kind(number) for name, number in numbers.items()}}
    ours = list(DataLoader(range(3), collate_fn=collate, **options))
    assert [(seeds.numpy().tolist(), rest.device.type) for seeds, rest in ours] == [
        (seeds.tolist(), device) for seeds, _ in theirs
    ]


@pytest.mark.parametrize("name", ["num_workers", "prefetch_factor"])
def test_a_count_that_is_a_fraction_is_named(name):
    with pytest.raises(TypeError, match=f"{name} must be an integer, not float"):
        iter(DataLoader([0], **{"num_workers": 1, name: 1.5}))


def test_prefetch_factor_may_be_more_than_a_channel_has_slots():
    assert list(DataLoader(range(3), None, num_workers=1, prefetch_factor=100_000, device="cpu")) == [0, 1, 2]


NAMES = ["device", "keep_on_cpu", "restart_workers", "stats", "_stats", "_spare_slots", "_make_iterator"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("when", ["before", "after", "class", "property"])
def test_a_subclass_keeps_its_own_attributes(when, workers):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    own = dict.fromkeys(NAMES, 0.5) | {"device": "cuda:7"}

    def __init__(self, **options):
        vars(self).update(own if when == "before" else {})
        DataLoader.__init__(self, range(2), None, **options)
        vars(self).update(own if when == "after" else {})

    members = {"class": own, "property": {name: property(lambda _, name=name: own[name]) for name in own}}
    loader = type("Mine", (DataLoader,), {"__init__": __init__, **members.get(when, {})})(num_workers=workers)
    for each in loader, copy.copy(loader):
        assert list(each) == [0, 1]
        assert {name: getattr(each, name) for name in own} == own
        assert DataLoader.stats(each).batches == 2


def test_a_subclass_may_still_use_the_extra_arguments(device):
    class PassesItOn(DataLoader):
        def __init__(self, device):
            self.device = device
            super().__init__([1], device=device)

    class SetsItLater(DataLoader):
        def __init__(self, device):
            super().__init__([1], device="cuda:99")
            self.device = device

    moved = PassesItOn("cuda:99")
    moved.device = device
    for loader in PassesItOn(device), SetsItLater(device), moved:
        assert next(iter(loader)).device.type == device


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_can_be_reached_and_shut_down_by_pytorchs_names(persistent, device):
    loader = DataLoader(range(9), num_workers=2, persistent_workers=persistent, device=device)
    batches = iter(loader)
    next(batches)
    assert isinstance(batches, torch.utils.data.dataloader._MultiProcessingDataLoaderIter)
    assert set(batches._workers) == set(multiprocessing.active_children())
    for _ in range(2):
        batches._shutdown_workers()
    assert [worker.exitcode for worker in batches._workers] == [0, 0]
    assert list(batches) == []
    assert len(list(loader)) == 9


class ShortAndEndless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10**9 if torch.utils.data.get_worker_info().id else 2))


@pytest.mark.parametrize("in_order", [True, False])
def test_an_exhausted_worker_ends_before_the_epoch(in_order, device):
    batches = iter(DataLoader(ShortAndEndless(), num_workers=2, in_order=in_order, timeout=TIMEOUT, device=device))
    short, endless = batches._workers
    wait_until(lambda: next(batches) is not None and not os.path.exists(f"/proc/{short.pid}"))
    assert (short.exitcode, endless.is_alive()) == (0, True)


def reap_all(*_):
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass


@pytest.mark.parametrize("handler", [signal.SIG_IGN, reap_all], ids=["ignored", "reaped"])
def test_a_program_may_reap_its_own_children(handler):
    signal.signal(signal.SIGCHLD, handler)
    worker_main.EXIT_TIMEOUT = 10 * TIMEOUT  # so that waiting it out fails the test
    assert len(list(DataLoader(Rows(4), num_workers=2, device="cpu"))) == 4
    assert not multiprocessing.active_children()
    with pytest.raises(cuev.PeerLost, match=r"worker 0 \(pid \d+\) .* while loading samples \[2\]"):
        list(DataLoader(Rows(4, fatal=[2]), num_workers=2, device="cpu"))
    with pytest.warns(UserWarning, match="taken over"):
        assert len(list(DataLoader(Rows(4, fatal=[2], deaths=1), num_workers=2, restart_workers=1, device="cpu"))) == 4
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "in_python"), [*((method, True) for method in START_METHODS), ("fork", False)])
def test_workers_end_with_a_killed_trainer_whose_child_lives_on(method, in_python):
    pids = multiprocessing.SimpleQueue()

    def train():
        batches = iter(DataLoader(range(99), num_workers=1, multiprocessing_context=method, device="cpu"))
        next(batches)
        if child := (os.fork if in_python else ctypes.PyDLL(None).fork)():
            pids.put((child, batches._workers[0].pid))
        signal.pause()

    trainer = start(train)
    child, worker = pids.get()
    trainer.kill()
    wait_until(lambda: not is_running(worker))
    os.kill(child, signal.SIGKILL)


@pytest.mark.slow
def test_waiting_out_of_order_sleeps():
    def collate(number):
        return threading.Event().wait(1)

    def wakes():
        with open("/proc/thread-self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("voluntary"))

    batches = iter(DataLoader(range(2), num_workers=2, collate_fn=collate, in_order=False, device="cpu"))
    before, started = wakes(), time.monotonic()
    next(batches)
    assert wakes() - before < 100 * (time.monotonic() - started) + 20
