"""A dataset that can kill its worker, and ways to look at workers from outside."""

import multiprocessing
import os
import re
import signal
from pathlib import Path

import torch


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


def buffers(pid="self"):
    """The channels' memory that a process maps: each one's inode and size."""
    found = re.findall(r"(\w+)-(\w+) \S+ \S+ \S+ (\d+) .*cuev-buffer", Path(f"/proc/{pid}/maps").read_text())
    return {inode: int(end, 16) - int(start, 16) for start, end, inode in found}


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
