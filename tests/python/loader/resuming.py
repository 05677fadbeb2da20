"""Datasets and samplers that keep their places in the ways that people write them, and a run that can be cut short."""

import io
import random
import time

import numpy
import torch
from torch.utils.data import IterableDataset, get_worker_info

LENGTH = 14


def noise():
    return torch.rand(()).item() + random.random() + numpy.random.rand()


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Noisy:
    def __init__(self):
        self.own = numpy.random.default_rng(5)

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return [float(index), noise() + self.own.random()]


class Counting(Noisy):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return [float(index), noise() + self.calls]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def share():
    """Workers get unequal ones."""
    info = get_worker_info()
    return range(LENGTH) if info is None else range(100 * info.id, 100 * info.id + 9 - 5 * info.id)


class Numbers(IterableDataset):
    def __init__(self, count, pause=0):
        self.count, self.pause = count, pause

    def __iter__(self):
        for number in range(self.count):
            time.sleep(self.pause)
            yield number


class Stream(IterableDataset):
    """Has no state, and shuffles."""

    def __iter__(self):
        numbers = list(share())
        for index in torch.randperm(len(numbers)).tolist():
            yield [float(numbers[index]), noise()]


class ResetsAtEnd(IterableDataset):
    place = epochs = 0

    def numbers(self):
        return share()

    def item(self, number):
        return [float(number), noise() + self.epochs]

    def __iter__(self):
        while self.place < len(self.numbers()):
            self.place += 1
            yield self.item(self.numbers()[self.place - 1])
        self.place, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"place": self.place, "epochs": self.epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


class ResetsAtStart(ResetsAtEnd):
    loaded = 0

    def __iter__(self):
        self.place, self.loaded = self.loaded, 0
        for number in self.numbers()[self.place :]:
            self.place += 1
            yield self.item(number)

    def load_state_dict(self, state):
        self.loaded = state["place"]


class Cursor:
    def __init__(self, items):
        self.items, self.place = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.items):
            raise StopIteration
        self.place += 1
        return self.items[self.place - 1]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor([[float(number), 0.0] for number in share()])


def as_sampler(kind):
    class Sampler(kind):
        def numbers(self):
            return range(LENGTH)

        def item(self, number):
            return (3 * number + self.epochs) % LENGTH

    return Sampler()


class CursorSampler:
    def __iter__(self):
        return Cursor(torch.randperm(LENGTH).tolist())


class SelfCounting:
    """Has no state, but counts its epochs, owns a generator, and gives NumPy's arrays."""

    def __init__(self):
        self.epoch, self.own = 0, random.Random(3)

    def __iter__(self):
        order = numpy.array(self.own.sample(range(LENGTH), LENGTH))
        yield from numpy.array_split((order + self.epoch) % LENGTH, 5)
        self.epoch += 1


class Reshuffling:
    """A batch sampler that is its own iterator, so that each `iter` starts it again."""

    passes = place = 0

    def __iter__(self):
        self.passes, self.place = self.passes + 1, 0
        return self

    def __next__(self):
        if self.place == 4:
            raise StopIteration
        self.place += 1
        return [(self.place + self.passes) % LENGTH]


class OnlyNext:
    def __init__(self):
        self.place = 0

    def __next__(self):
        if self.place == 4:
            raise StopIteration
        self.place += 1
        return [self.place]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class OnlyNextBatches:
    def __iter__(self):
        return OnlyNext()


class ResetsWhenClosed(ResetsAtEnd):
    def __iter__(self):
        try:
            while self.place < LENGTH:
                self.place += 1
                yield self.place - 1
        finally:
            self.place = 0


class CountsEpochs(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter([[float(number), 0.0] for number in random.Random(self.epoch).sample(share(), len(share()))])


class ToldItsEpoch(Noisy):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return [float(index), float(self.epoch)]

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled_pipe():
    items = [[float(number), 0.0] for number in range(LENGTH)]
    return torch.utils.data.datapipes.iter.IterableWrapper(items).shuffle().sharding_filter()


def rows(samples):
    return torch.tensor(samples, dtype=torch.float64)


def run(loader, first_epoch=0, epochs=3, save=lambda epoch, seen: None):
    """The batches, and the trainer's own random numbers. It calls `save` wherever a script might."""
    seen = []
    for epoch in range(first_epoch, epochs):
        save(epoch, seen)
        for part in loader.sampler, loader.dataset:
            if hasattr(type(part), "set_epoch"):
                part.set_epoch(epoch)
        batches = iter(loader)
        save(epoch, seen)
        for batch in batches:
            seen.append((epoch, batch.tolist(), torch.rand(()).item()))
            save(epoch, seen)
    return seen
