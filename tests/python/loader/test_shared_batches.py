"""What the trainers of a shared loader get."""

import os
import pickle

import pytest
import torch
from procfs import buffers, descriptors
from rows import Rows
from sharing import NAME, attach, epoch_of, number_of, numbered, numbers, start_server, start_trainer

import cases
import cuev
import cuev.torch
from compare import assert_same
from helpers import ctl_json, finish, start, wait_until

on_gpu = pytest.mark.frameworks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "kind", "devices"),
    [
        ("cpu", "counter", ["cpu", "cpu", "cpu"]),
        pytest.param("cuda", "counter", ["cuda", "cuda"], marks=on_gpu),
        pytest.param("cuda", "ipc", ["cuda", "cuda"], marks=on_gpu),
        pytest.param("cuda", "counter", ["cuda", "cpu"], marks=on_gpu),
        pytest.param("cpu", "counter", ["cuda", "cpu"], marks=on_gpu),
    ],
)
def test_every_trainer_gets_every_batch_as_its_own_tensors(place, kind, devices):
    def train(device, is_slow):
        loader = attach(device)
        assert (len(loader), loader.epoch) == (20, None)
        for epoch in range(3):
            kept = []
            for batch in loader:
                assert batch.device.type == device
                if is_slow and batch.is_cuda:
                    torch.cuda._sleep(5_000_000)
                kept.append(batch.neg_())
            assert (loader.epoch, numbers(-batch for batch in kept)) == (epoch, epoch_of(epoch))
        with pytest.raises(cuev.EndOfStream, match="more epochs"):
            next(iter(loader))

    trainers = [start(train, device, index == 0) for index, device in enumerate(devices)]
    wait_until(lambda: [wait["name"] for wait in ctl_json("why")["waits"]] == [NAME] * len(devices))
    rows = Rows(0, 1 << 20 if "cuda" in devices else 1 << 19)  # 4 MiB is enough for the host's large copies
    loader = cuev.torch.DataLoader(rows, sampler=numbered().sampler, num_workers=2, device=place)
    for process in [start_server(None, loader, consumers=len(devices), epochs=3, kind=kind), *trainers]:
        finish(process)


@on_gpu
def test_a_trainer_on_another_gpu_gets_the_batches_through_the_host():
    def has_two():
        raise SystemExit(torch.cuda.device_count() >= 2)

    (probe := start(has_two)).join()
    if not probe.exitcode:
        pytest.skip("this needs 2 GPUs")
    for process in [start_server("cuda:0", consumers=2), start_trainer("cuda:0", [0]), start_trainer("cuda:1", [0])]:
        finish(process)


class Assorted:
    """Its batches outgrow their slots, on the GPU and on the host."""

    def __iter__(self):
        torch.manual_seed(0)
        cases.numpy.random.seed(0)
        for size in 1, 2, 30, 3:
            yield cases.Holder(cases.exotic(range(size)), "note")
        yield "x" * 500_000, torch.empty(0, 3)
        yield None


@pytest.mark.parametrize("loader_type", [torch.utils.data.DataLoader, cuev.torch.DataLoader])
def test_batches_of_any_structure_and_size_arrive_as_they_were(device, loader_type):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(Assorted())

    def train(device):
        loader = attach(device)
        with pytest.raises(TypeError, match="no len"):
            len(loader)
        for ours, theirs in zip(list(loader), Assorted(), strict=True):
            assert_same(ours, theirs, device)

    loader = loader_type(Wrapped(), batch_size=None, collate_fn=lambda batch: batch)
    for process in [start_server(device, loader, consumers=2), start(train, device), start(train, "cpu")]:
        finish(process)


@on_gpu
def test_what_the_loader_keeps_on_the_cpu_stays_there():
    samples = [{"image": torch.full((9,), number), "length": number} for number in range(6)]
    server = start_server(None, cuev.torch.DataLoader(samples, num_workers=1, keep_on_cpu="length"))
    batches = list(attach("cuda"))
    assert all(batch["image"].is_cuda and batch["length"].is_cpu for batch in batches)
    assert [(number_of(batch["image"]), int(batch["length"])) for batch in batches] == [(n, n) for n in range(6)]
    finish(server)


def test_set_epoch_reaches_the_sampler_of_a_batch_sampler():
    batches = torch.utils.data.BatchSampler(numbered(3).sampler, 1, False)
    server = start_server("cpu", torch.utils.data.DataLoader(Rows(0), batch_sampler=batches), epochs=2)
    loader = attach("cpu")
    assert [numbers(loader), numbers(loader)] == [epoch_of(0, 3), epoch_of(1, 3)]
    finish(server)


def test_set_epoch_reaches_a_streaming_dataset():
    class Stream(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    server = start_server("cpu", torch.utils.data.DataLoader(Stream(), None), epochs=2)
    loader = attach("cpu")
    assert [list(loader), list(loader)] == [[0], [1]]
    finish(server)


def test_an_empty_epoch_is_an_empty_loop():
    server = start_server("cpu", [], epochs=2)
    loader = attach("cpu")
    assert (len(loader), list(loader), list(loader), loader.epoch) == (0, [], [], 1)
    finish(server)


@pytest.mark.slow
def test_many_epochs_take_no_more_memory_or_descriptors(device):
    server = start_server(device, numbered(3), epochs=None, begun=60)
    with attach(device) as loader:
        for epoch in range(60):
            assert numbers(loader) == epoch_of(epoch, 3)
            if epoch == 5:
                before = len(buffers()), descriptors(), len(buffers(server.pid)), descriptors(server.pid)

        def is_no_larger():
            now = len(buffers()), descriptors(), len(buffers(server.pid)), descriptors(server.pid)
            return all(count <= earlier + 4 for count, earlier in zip(now, before, strict=True))

        wait_until(is_no_larger)
    finish(server)


def test_the_server_starts_only_when_enough_have_attached():
    server = start_server("cpu", consumers=2)

    def attach_twice():
        attach("cpu").close()
        assert numbers(attach("cpu")) == epoch_of(0)

    first = start(attach_twice)
    wait_until(lambda: {wait["cause"] for wait in ctl_json("why")["waits"]} == {"not_issued", "no_consumer"})
    for process in start_trainer("cpu", [0]), first, server:
        finish(process)


def test_a_trainer_has_the_plain_attributes_of_the_loader_and_its_dataset():
    class Pets(Rows):
        classes = ("cat", "dog")

        @property
        def file(self):
            os._exit(1)

    pets = Pets(50, 2)
    pets.targets, pets.mean, pets.huge = torch.arange(50), cases.numpy.ones(3), bytes(9 << 20)
    subset = torch.utils.data.Subset(pets, list(range(11)))
    sampler = torch.utils.data.DistributedSampler(subset, 1, 0)
    server = start_server("cpu", torch.utils.data.DataLoader(subset, 3, sampler=sampler, drop_last=True))
    loader = attach("cpu")
    loader.sampler.set_epoch(0)
    assert len(list(loader)) == 3
    finish(server)
    assert (loader.batch_size, loader.drop_last, loader.num_workers) == (3, True, 0)
    assert (len(loader.dataset), len(loader.sampler), len(loader.batch_sampler)) == (11, 11, 3)
    whole = loader.dataset.dataset
    assert (len(whole), whole.classes, int(whole.targets[7]), whole.mean.sum()) == (50, ("cat", "dog"), 7, 3)
    assert not any(hasattr(whole, name) for name in ("file", "huge", "deaths", "set_epoch"))
    with pytest.raises(AttributeError, match=f'loader "{NAME}" has no plain attribute .collate_fn'):
        _ = loader.collate_fn
    with pytest.raises(TypeError, match="stay in its server"):
        loader.dataset[0]


def test_bad_arguments_say_what_is_wrong():
    for options, error, text in [
        ({"consumers": 0}, ValueError, "from 1 to 64"),
        ({"epochs": 1.5}, TypeError, "epochs must be an integer"),
        ({"evict_after": 0}, ValueError, "more than 0"),
        ({"evict_after": float("nan")}, ValueError, "more than 0"),
        ({"kind": "event"}, ValueError, "kind must be"),
        ({"kind": "ipc", "device": "cpu"}, ValueError, "on a GPU"),
        ({"device": "meta"}, ValueError, "device must be"),
        ({"loader": 3}, TypeError, "a DataLoader"),
        ({"loader": iter([]), "epochs": 2}, ValueError, "one epoch"),
        ({"loader": iter([]), "linger": 1}, ValueError, "one epoch"),
        ({"first_epoch": 3, "epochs": 2}, ValueError, "counts from epoch 0"),
        ({"first_epoch": -1}, ValueError, "first_epoch must be"),
        ({"linger": -1}, ValueError, "linger must be"),
        ({"start_timeout": float("nan")}, ValueError, "start_timeout must be"),
        ({"endless": "no"}, TypeError, "endless must be"),
        ({"name": "", "device": "cpu"}, ValueError, "valid name"),
    ]:
        with pytest.raises(error, match=text):
            cuev.torch.serve(**{"loader": [], "name": NAME, **options})
    with pytest.raises(cuev.NotFound, match="nobody"):
        cuev.torch.attach("nobody", timeout=0)
    for mode in "queue", "latest":
        channel = cuev.create_channel(mode, 1, mode=mode)
        (producer := channel.producer()).acquire().publish(metadata=b"[]")
        with pytest.raises(cuev.InvalidArgument, match="not a shared loader's"):
            cuev.torch.attach(mode)
    producer.acquire().publish(metadata=b'{"shared_loader": 99}')
    with pytest.raises(cuev.InvalidArgument, match="same release"):
        cuev.torch.attach("latest")


def test_a_name_has_one_server_and_a_loader_one_process():
    name = "\N{SNAKE}" * 50
    server = start(lambda: cuev.torch.serve([1, 2], name, device="cpu"))
    loader = cuev.torch.attach(name, "cpu")
    with pytest.raises(cuev.AlreadyExists):
        cuev.torch.serve([], name, device="cpu")
    with pytest.raises(TypeError, match="stays in its process"):
        pickle.dumps(loader)

    def use_in_a_child():
        with pytest.raises(cuev.Closed, match="fork"):
            iter(loader)
        loader.close()

    finish(start(use_in_a_child))
    assert list(loader) == [1, 2]
    finish(server)
