"""A server and trainers, each in a process of its own. The test's process forks them all before it starts CUDA."""

import multiprocessing
import os
import signal

import torch
from rows import Rows

import cuev.torch
from helpers import TIMEOUT, ctl_json, start, wait_until

NAME = "shared"


class Flag:
    """Unlike an Event, it survives the killing or stopping of whoever waits for it."""

    def __init__(self):
        self._receiver, self._sender = multiprocessing.Pipe(duplex=False)

    def set(self):
        self._sender.send(None)

    def is_set(self):
        return self._receiver.poll()

    def wait(self):
        assert self._receiver.poll(TIMEOUT)


class Epochs(torch.utils.data.Sampler):
    """Epoch e is the numbers from 100e on."""

    def __init__(self, length):
        self.length, self.epoch = length, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(epoch_of(self.epoch, self.length))


def epoch_of(epoch, length=20):
    return list(range(100 * epoch, 100 * epoch + length))


def numbered(length=20, **options):
    return torch.utils.data.DataLoader(Rows(0), sampler=Epochs(length), **options)


def number_of(batch):
    return int(least) if (least := batch.min()) == batch.max() else "torn"


def numbers(batches):
    return [number_of(batch) for batch in batches]


def start_server(device, loader=None, *, begun=None, name=NAME, **options):
    def serve():
        count = cuev.torch.serve(numbered() if loader is None else loader, name, device=device, **options)
        assert count == (options.get("epochs", 1) if begun is None else begun)

    return start(serve)


def attach(device, name=NAME):
    return cuev.torch.attach(name, device, timeout=TIMEOUT)


def start_trainer(device, epochs):
    def train():
        loader = attach(device)
        assert [numbers(loader) for _ in epochs] == [epoch_of(epoch) for epoch in epochs]

    return start(train)


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_until_stopped(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


def wait_until_held_up(process, pid, seconds=0):
    def is_so():
        waits = [wait for wait in ctl_json("why", process.pid)["waits"] if wait["pid"] == process.pid]
        return any(pid in wait["blockers"] and wait["seconds"] >= seconds for wait in waits)

    wait_until(is_so)
