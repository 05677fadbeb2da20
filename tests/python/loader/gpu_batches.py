"""Batches that workers make on the GPU. A fork server's workers import this."""

import multiprocessing
import os
import signal
from pathlib import Path

import torch

from cuev.torch import DataLoader

SLOW = 20_000_000  # cycles, about 10 ms


def loader_of(collate, count, make=DataLoader, **options):
    multiprocessing.set_forkserver_preload([__name__])
    options = {"num_workers": 2, "multiprocessing_context": "forkserver", **options}
    return make(range(count), None, collate_fn=collate, **options)


def late(number):
    """Its values are written long after the worker has sent it, and it keeps outgrowing its slot."""
    batch = torch.full((1000 + 50_000 * (number // 4),), -1, device="cuda")
    torch.cuda._sleep(SLOW)
    return batch.fill_(number)


def mixed(number):
    table = torch.arange(24.0, device="cuda").view(4, 6) + number
    return {
        "host": torch.utils.data.default_collate([torch.full((3,), number)] * 2),
        "views": [table, table.T, table[1:]],
        "kept": torch.tensor(number),
        "many": [torch.full((length,), length, device="cuda", dtype=torch.int16) for length in range(200 * number)],
        "sparse": table.to_sparse(),
        "text": f"batch {number}",
    }


def only_sometimes(number):
    if number == 4:
        raise KeyError(number)
    return torch.full((5,), number, device="cuda" if number % 3 else "cpu")


def never_synchronizes(number):
    torch.cuda.set_sync_debug_mode("error")
    return torch.full((1 << 20,), number, device="cuda")


def dies_before_writing(marker, number):
    """Batch 3 is sent, but the worker is killed at its next, while the GPU has yet to write the first."""
    batch = torch.full((1000,), -1, device="cuda").fill_(-2)
    if number == 3 and not Path(marker).exists():
        torch.cuda._sleep(1000 * SLOW)
    elif number == 5 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        torch.cuda._sleep(1)
    return batch.fill_(number)
