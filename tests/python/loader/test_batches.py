"""What arrives, and the loader as an object."""

import copy
import dataclasses
import inspect
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

import cuev
from compare import assert_same
from cuev.torch import DataLoader
from helpers import START_METHODS, wait_until

with_and_without_workers = pytest.mark.parametrize("workers", [0, 1])


def one_batch(make, device, workers=1, **arguments):
    (batch,) = DataLoader([0], collate_fn=lambda _: make(), num_workers=workers, device=device, **arguments)
    return batch


def test_the_arguments_are_pytorchs_in_order_with_their_defaults():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (DataLoader, torch.utils.data.DataLoader))
    facts = [[(each.name, each.default, each.kind) for each in parameters] for parameters in (ours, theirs)]
    assert facts[0][: len(theirs)] == facts[1]
    assert issubclass(DataLoader, torch.utils.data.DataLoader)
    assert DataLoader[int].__origin__ is DataLoader


def test_bad_extra_arguments_are_named():
    for arguments in [{"device": "fast"}, {"device": "meta"}, {"restart_workers": -1}]:
        with pytest.raises(cuev.InvalidArgument, match=next(iter(arguments))):
            DataLoader([0], **arguments)
    with pytest.raises(TypeError, match="keep_on_cpu"):
        DataLoader([0], keep_on_cpu=[1.5])
    with pytest.raises(cuev.InvalidArgument, match="map-style"):
        DataLoader(torch.utils.data.ChainDataset([]), restart_workers=1)
    with pytest.raises(cuev.InvalidArgument, match="cuda:99"):
        iter(DataLoader([0], num_workers=1, device=99))


def test_a_used_loader_pickles_and_copies_with_its_extras():
    extras = {"device": "cpu", "keep_on_cpu": [0], "restart_workers": 2}
    loader = DataLoader(TensorDataset(torch.arange(6)), 2, num_workers=1, persistent_workers=True, **extras)
    expected = list(loader)
    for twin in pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader):
        assert {name: getattr(twin, name) for name in extras} == extras
        assert_same(list(twin), expected)


def test_attributes_are_read_at_iter(device):
    loader = DataLoader(range(4), 2, device="cpu")
    assert_same(list(loader), [torch.tensor([0, 1]), torch.tensor([2, 3])], "cpu")
    loader.num_workers, loader.prefetch_factor, loader.device = 2, 1, device
    loader.collate_fn = lambda numbers: torch.tensor([sum(numbers), torch.utils.data.get_worker_info().id])
    assert_same(list(loader), [torch.tensor([1, 0]), torch.tensor([5, 1])], device)


@pytest.mark.slow
@pytest.mark.parametrize("method", START_METHODS)
def test_every_start_method_works_after_the_device_is_in_use(method, device):
    data = torch.rand(10, 30_000)
    torch.zeros(1, device=device)
    loader = DataLoader(TensorDataset(data), 5, num_workers=1, multiprocessing_context=method, device=device)
    assert_same(list(loader), [[data[:5]], [data[5:]]], device)


def test_the_default_device_is_the_gpu_if_there_is_one(device):
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.zeros(1, device=device)
    assert next(iter(DataLoader([1], num_workers=1))).device.type == device


def test_tensors_are_allocations_of_their_own(device):
    data = torch.rand(1000, 1000)
    loader = DataLoader(TensorDataset(data, data), batch_size=None, num_workers=1, device=device)
    with torch.inference_mode():
        batches = iter(loader)
        next(batches)
    row, _ = next(batches)
    assert (row._base, row.is_inference(), row.untyped_storage().nbytes()) == (None, False, 4000)
    assert row.untyped_storage().resizable()
    images, labels = one_batch(lambda: default_collate([(data[0], 1), (data[1], 2)]), device)
    assert (images.untyped_storage().nbytes(), labels.untyped_storage().nbytes()) == (8000, 16)
    assert one_batch(lambda: data[:, 7], device).untyped_storage().nbytes() == 4000


@pytest.mark.slow
@with_and_without_workers
def test_large_samples_stack_as_in_pytorch(device, workers):
    def collate(case):
        torch.manual_seed(case)
        samples = [torch.randint(255, (700_001 + case,), dtype=torch.uint8)[case:] for _ in range(7)]
        odd_ones = {4: samples[3].repeat(2)[::2], 5: samples[3].bool()}
        samples[3] = odd_ones.get(case, samples[3])
        return default_collate(samples), torch.cat(samples)[3:]

    arguments = {"dataset": range(6), "batch_size": None, "collate_fn": collate, "num_workers": workers}
    assert_same(list(DataLoader(**arguments, device=device)), list(torch.utils.data.DataLoader(**arguments)), device)


@with_and_without_workers
def test_aliases_stay_aliases(device, workers):
    def make():
        base = torch.zeros(4, 4)
        return base, base, base[1:3, 1]

    base, same, column = one_batch(make, device, workers)
    column += 1
    assert same is base
    assert base.nonzero().tolist() == [[1, 1], [2, 1]]


class Tagged(torch.Tensor):
    pass


@with_and_without_workers
def test_unusual_tensors_arrive_as_they_were(device, workers):
    def make():
        tagged = torch.ones(2).as_subclass(Tagged)
        tagged.tag = "kept"
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
        return tagged, nested, quantized, torch.tensor([1j]).conj(), torch.empty(2, device="meta")

    tagged, nested, quantized, conjugate, meta = one_batch(make, device, workers)
    assert {tensor.device.type for tensor in (tagged, nested, quantized, conjugate)} == {device}
    assert (type(tagged), tagged.tag, tagged.tolist()) == (Tagged, "kept", [1, 1])
    assert [part.tolist() for part in nested.unbind()] == [[1], [1, 1]]
    assert (quantized.dequantize().tolist(), conjugate.tolist(), meta.is_meta) == ([1, 1], [-1j], True)


@dataclasses.dataclass(slots=True)
class Slotted:
    lengths: object
    other: object


@pytest.mark.frameworks
@with_and_without_workers
def test_what_keep_on_cpu_names_stays_there(workers):
    def make():
        base = torch.ones(4)
        return [
            base,
            {"lengths": [base[:2], torch.eye(2).to_sparse()], "x": base + 1},
            Slotted(base + 2, base + 3),
            base + 4,
        ]

    first, named, slotted, last = one_batch(make, "cuda", workers, keep_on_cpu=["lengths", 3])
    assert all(tensor.is_cuda for tensor in (first, named["x"], slotted.other))
    assert all(tensor.is_cpu for tensor in (*named["lengths"], slotted.lengths, last))
    with pytest.warns(UserWarning, match="lenghts"):
        one_batch(make, "cuda", 0, keep_on_cpu="lenghts")


@pytest.mark.frameworks
def test_with_no_workers_a_batch_need_not_be_picklable():
    @dataclasses.dataclass
    class Local:
        tensor: object
        lock: object
        marker: object

    lock, marker = threading.Lock(), object()
    batch = one_batch(lambda: Local(torch.ones(1), lock, marker), "cuda", workers=0)
    assert batch.marker is marker
    assert batch.tensor.is_cuda
    assert batch.lock is lock


@pytest.mark.frameworks
def test_pin_memory_pins_what_is_delivered_on_the_cpu():
    assert one_batch(lambda: torch.ones(3), "cuda", pin_memory=True).is_cuda
    assert one_batch(lambda: torch.ones(3), "cpu", pin_memory=True).is_pinned()


@pytest.mark.frameworks
def test_a_slow_gpu_neither_sees_reused_memory_nor_fills_up():
    size = 8 << 20
    batches = DataLoader(range(60), None, num_workers=2, collate_fn=lambda n: torch.full((size,), float(n)))
    batches.device, sums = "cuda", []
    for batch in batches:
        torch.cuda._sleep(30_000_000)
        sums.append(batch.mean())
    assert [round(float(each), 2) for each in sums] == list(range(60))
    assert torch.cuda.max_memory_reserved() < 10 * 4 * size


@pytest.mark.frameworks
@with_and_without_workers
def test_an_unnamed_view_and_a_generator_are_not_confused_with_what_stays(workers):
    def make():
        ids = torch.arange(4)
        return {
            "ids": ids,
            "labels": ids.view(4),
            "weight": torch.nn.Parameter(torch.ones(1)),
            "dice": torch.Generator().manual_seed(3),
        }

    batch = one_batch(make, "cuda", workers, keep_on_cpu=["labels", "weight"])
    assert (batch["ids"].is_cuda, batch["labels"].is_cpu, batch["weight"].is_cpu) == (True, True, True)
    assert batch["dice"].initial_seed() == 3


@pytest.mark.slow
def test_a_datasets_own_threads_may_collate():
    def collate(number):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda part: default_collate([torch.full((9000,), number + part)] * 2), range(8)))

    got = list(DataLoader(range(50), None, num_workers=1, collate_fn=collate, device="cpu"))
    assert_same(got, [collate(number) for number in range(50)])


@pytest.mark.frameworks
def test_the_current_stream_waits_for_a_long_upload():
    loader = DataLoader(range(1, 5), None, num_workers=1, collate_fn=lambda n: torch.full((64 << 20,), float(n)))
    torch.ones(1, device="cuda").neg()  # a kernel's first launch would wait for the upload
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(1, device="cuda").neg()  # and so might a stream's first allocation
        assert [float(batch[-1:].neg()) for batch in loader] == [-1, -2, -3, -4]


def test_a_batch_that_cannot_be_sent_raises_in_its_place():
    class LocalError(Exception):
        pass

    def collate(number):
        if number == 1:
            raise LocalError("the cause")
        return threading.Lock() if number == 0 else number

    batches = iter(DataLoader(range(3), None, num_workers=1, collate_fn=collate, device="cpu"))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    with pytest.raises(RuntimeError, match="LocalError: the cause"):
        next(batches)
    assert list(batches) == [2]


def test_keys_and_strings_of_any_size_arrive():
    class Echo:
        def __getitem__(self, key):
            return key

    keys = [str(number) * 2_000_000 for number in range(6)]
    assert list(DataLoader(Echo(), None, sampler=keys, num_workers=2, prefetch_factor=3, device="cpu")) == keys


def test_out_of_order_a_stuck_worker_holds_up_nobody(device):
    others_done = torch.multiprocessing.Event()

    def collate(number):
        assert number != 0 or others_done.wait(60)
        return torch.tensor(number)

    seen = []
    for batch in DataLoader(range(12), None, num_workers=2, collate_fn=collate, in_order=False, device=device):
        seen.append(int(batch))
        if len(seen) == 10:
            others_done.set()
    assert seen == [1, *range(3, 12), 0, 2]


def test_two_iterators_are_independent(device):
    loader = DataLoader(torch.arange(400_000).view(8, -1), 2, num_workers=2, device=device)
    expected = list(loader)
    assert_same(list(zip(loader, loader, strict=True)), [(batch, batch) for batch in expected])


def test_a_timeout_raises_and_loses_nothing():
    go = torch.multiprocessing.Event()
    batches = iter(
        DataLoader([5], None, num_workers=1, collate_fn=lambda n: go.wait() and n, timeout=0.05, device="cpu")
    )
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        next(batches)
    go.set()
    got = []

    def arrived():
        try:
            got.append(next(batches))
        except RuntimeError:
            return False
        return True

    wait_until(arrived)
    assert got == [5]


@with_and_without_workers
def test_stats_say_where_the_time_went(workers, device):
    loader = DataLoader(range(2), None, num_workers=workers, collate_fn=lambda n: time.sleep(0.2) or n, device=device)
    torch.zeros(1, device=device)
    started = time.perf_counter()
    for _ in loader:
        time.sleep(0.05)
    elapsed, stats = time.perf_counter() - started, loader.stats()
    assert stats.batches == 2
    assert stats.training >= 0.1
    assert stats.waiting > 0
    assert 0.4 <= stats.waiting + stats.uploading + stats.training <= elapsed
