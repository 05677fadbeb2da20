"""Small datasets."""

import multiprocessing
import os
import signal

import torch


class TensorStream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ((torch.tensor(number),) for number in range(self.count))


class Rows:
    """Sample n is a row of ns. Loading one of `fatal` kills the worker, as often as `deaths` allows."""

    def __init__(self, count, width=30_000, fatal=(), deaths=1000):
        self.count, self.width, self.fatal = count, width, fatal
        self.deaths = multiprocessing.Value("i", deaths, lock=False)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.fatal and self.deaths.value > 0:
            self.deaths.value -= 1
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((self.width,), index)
