"""A loader that has loaded a state goes on exactly as the one that gave it."""

import collections
import functools
import itertools
import multiprocessing
import os
import signal
import sys

import pytest
import resuming
import torch
from resuming import LENGTH, Numbers, rows, run, seed_all, stored
from torch.utils.data import ConcatDataset, DistributedSampler, IterableDataset, Subset

import cuev
from cuev.torch import DataLoader

SETUPS = {
    "shuffled": lambda: {"dataset": resuming.Noisy(), "shuffle": True},
    "generator": lambda: {"dataset": resuming.Noisy(), "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda: {"dataset": resuming.Noisy(), "sampler": DistributedSampler(range(LENGTH), 1, 0)},
    "own batches": lambda: {"dataset": resuming.Noisy(), "batch_sampler": resuming.SelfCounting(), "batch_size": 1},
    "stateful map": lambda: {"dataset": resuming.Counting(), "drop_last": True},
    "sampler resets at end": lambda: {
        "dataset": resuming.Noisy(),
        "sampler": resuming.as_sampler(resuming.ResetsAtEnd),
    },
    "sampler resets at start": lambda: {
        "dataset": resuming.Noisy(),
        "sampler": resuming.as_sampler(resuming.ResetsAtStart),
    },
    "sampler's iterator": lambda: {"dataset": resuming.Noisy(), "sampler": resuming.CursorSampler()},
    "only next": lambda: {"dataset": resuming.Noisy(), "batch_sampler": resuming.OnlyNextBatches(), "batch_size": 1},
    "concatenated": lambda: {"dataset": ConcatDataset([Subset(resuming.Noisy(), range(6)) for _ in range(2)])},
    "told its epoch": lambda: {"dataset": resuming.ToldItsEpoch()},
    "pipe": lambda: {"dataset": resuming.shuffled_pipe()},
    "stream": lambda: {"dataset": resuming.Stream()},
    "stream resets at end": lambda: {"dataset": resuming.ResetsAtEnd()},
    "stream resets at start": lambda: {"dataset": resuming.ResetsAtStart(), "batch_size": 2, "drop_last": True},
    "stream's iterator": lambda: {"dataset": resuming.WithCursor()},
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "prefetch_factor": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def loader_for(setup, workers, **options):
    return DataLoader(**{"batch_size": 3, "collate_fn": rows, "device": "cpu", **SETUPS[setup](), **workers, **options})


def check_every_place(make, stride=1):
    """Each resumed run is itself saved and resumed once, straight after its `iter`."""
    seed_all(0)
    loader, states = make(), []
    whole = run(loader, save=lambda epoch, seen: states.append((epoch, len(seen), stored(loader.state_dict()))))
    assert {epoch for epoch, *_ in whole} == {0, 1, 2}
    for number, (epoch, done, state) in enumerate(states):
        if epoch < 2 and (number % stride == 0 or state["epoch"] is None):
            if state["epoch"] is not None and number % 2:
                (between := make()).load_state_dict(state)
                iter(between)
                state = stored(between.state_dict())
            seed_all(1000 + number)
            (resumed := make()).load_state_dict(state)
            assert run(resumed, epoch) == whole[done:], f"state {number}"


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("setup", SETUPS)
def test_the_rest_is_that_of_an_unbroken_run(setup, workers):
    stride = 1 if workers == "none" else int(os.environ.get("CUEV_TEST_STRIDE", "3"))
    check_every_place(lambda: loader_for(setup, WORKERS[workers]), stride)


def test_with_no_workers_a_stream_may_count_its_epochs():
    check_every_place(lambda: DataLoader(resuming.CountsEpochs(), 3, collate_fn=rows, device="cpu"))


@pytest.mark.parametrize("workers", WORKERS)
def test_samplers_are_started_and_closed_as_by_pytorch(workers):
    def after_a_break(make, **options):
        loader = make(range(LENGTH), **options, **WORKERS[workers])
        next(iter(loader))
        return torch.cat(list(loader)).tolist()

    ours = functools.partial(DataLoader, device="cpu")
    stateful = type("Stateful", (resuming.Reshuffling,), {"state_dict": dict, "load_state_dict": print})
    for name, kind in ("sampler", resuming.ResetsWhenClosed), ("batch_sampler", stateful):
        assert after_a_break(ours, **{name: kind()}) == after_a_break(torch.utils.data.DataLoader, **{name: kind()})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_resets_when_it_is_closed_resumes_after_a_break(workers):
    loader = DataLoader(range(LENGTH), 2, sampler=resuming.ResetsWhenClosed(), num_workers=workers, device="cpu")
    next(iter(loader))
    assert loader.sampler.place == 0
    loader.load_state_dict(stored(loader.state_dict()))
    assert torch.cat(list(loader)).tolist() == list(range(2, LENGTH))


def test_a_workers_replacement_has_its_datasets_state():
    has_died = multiprocessing.Event()

    class Deadly(resuming.Counting):
        def __getitem__(self, index):
            if index == 5 and not has_died.is_set():
                has_died.set()
                os.kill(os.getpid(), signal.SIGKILL)
            super().__getitem__(index)
            return self.calls

    with pytest.warns(UserWarning, match="a new one has taken over"):
        calls = list(DataLoader(Deadly(), None, num_workers=1, restart_workers=1, device="cpu"))
    assert calls == list(range(1, LENGTH + 1))


@pytest.mark.frameworks
@pytest.mark.parametrize("workers", WORKERS)
def test_so_it_is_on_a_gpu(workers):
    check_every_place(lambda: loader_for("shuffled", WORKERS[workers], device="cuda"), stride=3)


def state_after(count, loader):
    batches = iter(loader)
    return [next(batches).tolist() for _ in range(count)], stored(loader.state_dict()), batches


@pytest.mark.slow
def test_spawned_workers_resume():
    def make():
        return loader_for("stream resets at end", {"num_workers": 1}, multiprocessing_context="spawn")

    _, state, rest = state_after(1, make())
    (resumed := make()).load_state_dict(state)
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in rest] != []


@pytest.mark.parametrize("workers", WORKERS)
def test_a_loader_can_go_back_to_its_own_state_after_a_break(workers):
    loader = loader_for("stream", WORKERS[workers])
    _, state, rest = state_after(2, loader)
    expected = [batch.tolist() for batch in rest]
    for _ in range(2):
        loader.load_state_dict(state)
        assert stored(loader.state_dict()) == state
        for batch in loader:
            assert batch.tolist() == expected[0]
            break
        loader.load_state_dict(loader.state_dict())
        assert [batch.tolist() for batch in loader] == expected[1:]
    loader.load_state_dict(state)
    loader.load_state_dict({})
    assert len(list(loader)) == 2 + len(expected)


class Watched:
    def __init__(self):
        self.loads = multiprocessing.Array("i", 40)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.loads[index] += 1
        return index


class WatchedStream(IterableDataset):
    def __init__(self, padding=0):
        self.samples, self.place, self.padding = Watched(), 0, "x" * padding

    def __iter__(self):
        while self.place < 40:
            self.place += 1
            yield self.samples[self.place - 1]

    def state_dict(self):
        return {"place": self.place, "padding": self.padding}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("workers", [0, 1])
def test_skipped_samples_are_not_loaded(workers):
    # A large state is saved at every fourth batch, which a worker counts from its first.
    large = lambda: WatchedStream(padding=900_000), 18 if workers else 16
    for make, first_loaded in (Watched, 22), (WatchedStream, 22), large:
        state = state_after(11, DataLoader(make(), 2, num_workers=workers, device="cpu"))[1]
        (resumed := DataLoader(make(), 2, num_workers=workers, device="cpu")).load_state_dict(state)
        assert torch.cat(list(resumed)).tolist() == list(range(22, 40))
        loads = getattr(resumed.dataset, "samples", resumed.dataset).loads
        assert loads[:] == [0] * first_loaded + [1] * (40 - first_loaded)


def test_out_of_order_every_sample_comes_once():
    release = multiprocessing.Event()

    def slow_first(samples):
        assert samples != [0] or release.wait(60)
        return torch.tensor(samples)

    def make(**options):
        return DataLoader(range(20), num_workers=2, in_order=False, collate_fn=slow_first, device="cpu", **options)

    seen, state, _ = state_after(7, make(prefetch_factor=4))
    release.set()
    (resumed := make(prefetch_factor=1)).load_state_dict(state)
    assert [0] not in seen
    assert sorted(seen + [batch.tolist() for batch in resumed]) == [[number] for number in range(20)]


def failing(samples):
    if samples == [2]:
        raise KeyError(2)
    return torch.tensor(samples)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [range(6), Numbers(6)], ids=["map", "iterable"])
def test_a_batch_that_failed_does_not_come_again(dataset, workers):
    loader = DataLoader(dataset, num_workers=workers, collate_fn=failing, device="cpu")
    batches = state_after(2, loader)[2]
    with pytest.raises(KeyError):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert torch.cat(list(loader)).tolist() == [3, 4, 5]


def test_the_state_after_a_workers_death_loses_nothing():
    is_fixed = multiprocessing.Event()

    def deadly(samples):
        if samples == [5] and not is_fixed.is_set():
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor(samples)

    loader, seen = DataLoader(range(12), num_workers=2, collate_fn=deadly, device="cpu"), []
    with pytest.raises(cuev.PeerLost):
        collections.deque(map(seen.append, loader))
    is_fixed.set()
    loader.load_state_dict(stored(loader.state_dict()))
    assert torch.cat([*seen, *loader]).tolist() == list(range(12))


def test_a_sampler_that_draws_as_it_goes_resumes_with_a_warning():
    class Endless:
        def __iter__(self):
            return (torch.randint(LENGTH, ()) for _ in itertools.count())

    def make():
        return DataLoader(resuming.Noisy(), 3, sampler=Endless(), collate_fn=rows, device="cpu")

    _, state, rest = state_after(3, make())
    expected = [next(rest).tolist() for _ in range(3)]
    (resumed := make()).load_state_dict(state)
    with pytest.warns(UserWarning, match="Endless gives other indices than before"):
        assert state_after(3, resumed)[0] == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_samplers_resume(workers):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    for sampler in samplers.RandomSampler, lambda data: samplers.StatefulDistributedSampler(data, 1, 0):

        def make(sampler=sampler):
            dataset = resuming.Noisy()
            return DataLoader(dataset, 3, sampler=sampler(dataset), num_workers=workers, collate_fn=rows, device="cpu")

        check_every_place(make, stride=3 if workers else 1)


def test_the_comparison_notices_a_loader_that_forgets():
    class Forgetful(DataLoader):
        def state_dict(self):
            state = super().state_dict()
            return {**state, "places": state["places"] and [{"snapshot": {}, "batches_since": 0}]}

    with pytest.raises(AssertionError, match="state 2"):
        check_every_place(lambda: Forgetful(resuming.Noisy(), 3, num_workers=1, collate_fn=rows, device="cpu"))


class SavesEverywhere:
    """Takes a state before each bytecode of `next`, as a signal's handler could."""

    def __init__(self, loader):
        self.loader, self.states, self.seen_at = loader, [], set()

    def trace(self, frame, event, _):
        if not frame.f_globals["__name__"].startswith("cuev.torch"):
            return None
        frame.f_trace_opcodes = True
        is_returning = frame.f_code.co_name == "__next__" and "batch" in frame.f_locals  # no handler runs there
        if event == "opcode" and not is_returning and (frame.f_code, frame.f_lasti) not in self.seen_at:
            self.seen_at.add((frame.f_code, frame.f_lasti))
            if (state := self.loader.state_dict()) not in self.states:
                self.states.append(state)
        return self.trace


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(5), Numbers(3)], ids=["map", "iterable"])
def test_a_state_taken_inside_next_is_that_from_before_it(dataset, workers):
    def make():
        return DataLoader(dataset, 2, num_workers=workers, device="cpu")

    whole, batches = [batch.tolist() for batch in make()], iter(loader := make())
    for done in range(len(whole) + 1):
        saver = SavesEverywhere(loader)
        sys.settrace(saver.trace)
        try:
            next(batches, None)
        finally:
            sys.settrace(None)
        assert len(saver.seen_at) > 50
        for saved in saver.states:
            (resumed := make()).load_state_dict(saved)
            is_next_epoch = done == len(whole) and saved["epoch"] is None
            assert [batch.tolist() for batch in resumed] == (whole if is_next_epoch else whole[done:])
