"""What a loader's state fits, and that stored ones go on loading."""

import copy
import json
import multiprocessing
import pickle
import random
from pathlib import Path

import numpy
import pytest
import resuming
import torch
from resuming import Numbers, rows, run, seed_all, stored
from torch.utils.data import DistributedSampler

import cuev
from cuev.torch import DataLoader
from cuev.torch._base import torch_internals

FIXTURES = Path(__file__).with_name("state_v1")


def loader_with(**options):
    return DataLoader(**{"dataset": range(12), "batch_size": 2, "shuffle": True, "device": "cpu", **options})


def state_after(count, loader):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return stored(loader.state_dict())


STORED = {
    "map": lambda: DataLoader(resuming.Noisy(), 3, shuffle=True, num_workers=2, collate_fn=rows, device="cpu"),
    "sampler": lambda: DataLoader(
        resuming.Counting(), 3, sampler=resuming.as_sampler(resuming.ResetsAtEnd), collate_fn=rows, device="cpu"
    ),
    "iterable": lambda: DataLoader(resuming.ResetsAtEnd(), 3, collate_fn=rows, device="cpu"),
}


@pytest.mark.parametrize("name", STORED)
def test_a_state_of_version_1_loads(name):
    (loader := STORED[name]()).load_state_dict(torch.load(FIXTURES / f"{name}.pt", weights_only=True))
    rest = [batch for _, batch, _ in run(loader, epochs=2)]
    assert rest == json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"dataset": range(13)}, r"len\(dataset\) was 12 and is 13"),
        ({"dataset": resuming.Stream(), "shuffle": False}, "dataset was 'map-style' and is 'iterable'"),
        ({"batch_size": 3}, "batch_size was 2 and is 3"),
        ({"drop_last": True}, "drop_last was False and is True"),
        ({"num_workers": 1}, "num_workers was 0 and is 1"),
        ({"shuffle": False}, "sampler was 'RandomSampler' and is 'SequentialSampler'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name_and_changes_nothing(options, difference):
    state, other = state_after(2, loader_with()), loader_with(**options)
    seed_all(7)
    before = stored(other.state_dict())
    with pytest.raises(cuev.InvalidArgument, match=difference):
        other.load_state_dict(state)
    assert stored(other.state_dict()) == before


def test_between_epochs_a_state_fits_another_loader_unless_a_dataset_would_lose_its_own():
    list(loader := loader_with(num_workers=2, persistent_workers=True))
    (other := loader_with(batch_size=3, num_workers=1)).load_state_dict(loader.state_dict())
    assert sorted(torch.cat(list(other)).tolist()) == list(range(12))
    list(loader := loader_with(dataset=resuming.Counting()))
    with pytest.raises(cuev.InvalidArgument, match="num_workers was 0 and is 1"):
        loader_with(dataset=resuming.Counting(), num_workers=1).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_gives_other_indices_is_refused_at_every_iter(workers):
    def make(seed):
        return loader_with(shuffle=False, sampler=DistributedSampler(range(12), 1, 0, seed=seed), num_workers=workers)

    (other := make(2)).load_state_dict(state_after(2, make(1)))
    for _ in range(2):
        with pytest.raises(cuev.InvalidArgument, match="DistributedSampler gives other indices"):
            iter(other)
    assert not multiprocessing.active_children()


def test_a_resumed_sampler_has_its_epoch_without_being_told():
    def make():
        return loader_with(shuffle=False, sampler=DistributedSampler(range(12), 1, 0))

    (loader := make()).sampler.set_epoch(5)
    whole = torch.cat(list(loader)).tolist()
    (resumed := make()).load_state_dict(state_after(2, loader))
    assert torch.cat(list(resumed)).tolist() == whole[4:]


def test_what_is_no_state_of_this_loader_is_refused():
    loader = loader_with()
    good = state_after(1, loader)
    for state, message in [
        ({"model": 1}, r"something else, with the keys \['model'\]"),
        ({"_iterator_finished": False}, "torchdata's StatefulDataLoader"),
        ({**good, "version": 2}, "version 2, not 1; upgrade cuev"),
        ({name: value for name, value in good.items() if name != "places"}, "damaged.*places"),
        ({**good, "epoch": {"pending": []}}, "damaged.*batches_taken"),
        ({**good, "random": {"torch": "00"}}, "damaged"),
    ]:
        with pytest.raises(cuev.InvalidArgument, match=message):
            loader.load_state_dict(state)
    with pytest.raises(TypeError, match="state_dict"):
        loader.load_state_dict("checkpoint.pt")
    assert stored(loader.state_dict()) == good


def test_a_state_is_a_copy_and_loading_leaves_it_whole():
    loader = DataLoader(resuming.WithCursor(), 3, collate_fn=rows, device="cpu")
    next(batches := iter(loader))
    state = loader.state_dict()
    kept = copy.deepcopy(state)
    list(batches)
    loader.load_state_dict(state)
    assert len(list(loader)) == 4
    assert state == kept


def test_a_copy_of_a_loader_keeps_a_loaded_state():
    loader = loader_with(shuffle=False)
    loader.load_state_dict(state_after(4, loader))
    for other in copy.copy(loader), pickle.loads(pickle.dumps(loader)):
        assert torch.cat(list(other)).tolist() == [8, 9, 10, 11]


def test_a_subclass_with_iterators_of_its_own_works_and_has_no_state():
    class Own(DataLoader):
        def _get_iterator(self):
            return iter("ab")

    loader = Own(range(2), device="cpu")
    assert list(loader) == ["a", "b"]
    with pytest.raises(cuev.InvalidArgument, match="Own makes iterators of its own"):
        loader.state_dict()


def test_another_rank_takes_over_only_the_generators_that_were_seeded_alike(monkeypatch):
    def start(rank):
        monkeypatch.setattr(torch_internals, "world_size_and_rank", lambda: (2, rank))
        seed_all(0), numpy.random.seed(rank)
        return DataLoader(resuming.Noisy(), 3, device="cpu")

    def draws():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    state, of_rank_0 = state_after(2, start(0)), draws()
    start(1).load_state_dict(state)
    assert [ours == theirs for ours, theirs in zip(draws(), of_rank_0, strict=True)] == [True, True, False]


@pytest.mark.parametrize("kind", [resuming.ResetsAtEnd, resuming.ResetsAtStart])
def test_another_rank_takes_over_a_samplers_state(kind, monkeypatch):
    def start(rank):
        monkeypatch.setattr(torch_internals, "world_size_and_rank", lambda: (2, rank))
        return DataLoader(range(resuming.LENGTH), 2, sampler=resuming.as_sampler(kind), num_workers=1, device="cpu")

    list(loader := start(0))
    next(batches := iter(loader))
    state, rest = loader.state_dict(), torch.cat(list(batches)).tolist()
    (other := start(1)).load_state_dict(state)
    assert torch.cat(list(other)).tolist() == rest


def test_a_datasets_state_is_for_its_own_rank_or_for_none(monkeypatch):
    def start(rank):
        monkeypatch.setattr(torch_internals, "world_size_and_rank", lambda: (2, rank))
        return DataLoader(resuming.ResetsAtEnd(), 3, collate_fn=rows, device="cpu")

    list(loader := start(0))
    state = state_after(2, loader)
    with pytest.raises(cuev.InvalidArgument, match="rank 0's dataset, and this is rank 1"):
        start(1).load_state_dict(state)
    for rank in range(2):
        (loader := start(rank)).load_state_dict({**state, "is_strict": False})  # as Lightning's is
        assert torch.cat(list(loader))[:, 0].tolist() == list(range(6, resuming.LENGTH))
        assert loader.dataset.epochs == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_map_style_dataset_is_asked_once_for_a_state_that_is_too_large(workers):
    asked = multiprocessing.Value("i", 0)

    class Large(resuming.Counting):
        def state_dict(self):
            asked.value += 1
            return {"table": bytes(2 << 20)}

    batches = iter(loader := DataLoader(Large(), 2, num_workers=workers, device="cpu"))
    for _ in range(5):
        next(batches)
    assert asked.value == 1
    with pytest.raises(cuev.InvalidArgument, match="the limit is 1048576"):
        loader.state_dict()


@pytest.mark.parametrize("key", [range(2, 4), slice(2, 4), torch.tensor([2, 3]), (2,)], ids=type)
def test_a_pending_key_keeps_its_type(key):
    def make():
        return DataLoader(torch.arange(9), None, sampler=[key] * 3, num_workers=1, device="cpu")

    (resumed := make()).load_state_dict(state_after(1, make()))
    assert [batch.tolist() for batch in resumed] == [torch.arange(9)[key].tolist()] * 2


class Unsaveable:
    def state_dict(self):
        raise NotImplementedError("not yet")

    def load_state_dict(self, state):
        raise AssertionError


class UnsaveableStream(Unsaveable, Numbers):
    pass


class UnsaveableSamples(Unsaveable, resuming.Noisy):
    pass


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_whose_state_dict_fails_still_loads(workers):
    loader = DataLoader(UnsaveableStream(6), num_workers=workers, device="cpu")
    loader.load_state_dict(state_after(4, loader))
    assert torch.cat(list(loader)).tolist() == [4, 5]
    loader = DataLoader(UnsaveableSamples(), 7, num_workers=workers, device="cpu")
    assert len(list(loader)) == 2
    with pytest.raises(cuev.InvalidArgument, match=r"state_dict\(\) cannot be saved.*NotImplementedError: not yet"):
        state_after(1, loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_become_shorter_says_so(workers):
    state = state_after(5, DataLoader(Numbers(9), num_workers=workers, device="cpu"))
    (shorter := DataLoader(Numbers(3), num_workers=workers, device="cpu")).load_state_dict(state)
    with pytest.raises(cuev.InvalidArgument, match="ended 2 batches before"):
        list(shorter)


@pytest.mark.slow
def test_the_timeout_is_for_one_batch_of_a_replay():
    state = state_after(150, DataLoader(Numbers(151), num_workers=1, device="cpu"))
    (slow := DataLoader(Numbers(151, pause=0.02), num_workers=1, timeout=2, device="cpu")).load_state_dict(state)
    assert torch.cat(list(slow)).tolist() == [150]
