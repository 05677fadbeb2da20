"""What a benchmark needs of the machine, found without starting CUDA in this process."""

import contextlib
import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import torch

import cuev


@contextlib.contextmanager
def private_daemon() -> Iterator[Path]:
    """Yields its folder, which goes with it and so suits the benchmark's own files."""
    with cuev.private_daemon() as socket:
        yield Path(socket).parent


def _gpu_model() -> str:
    return str(torch.cuda.get_device_name()) if torch.cuda.is_available() else ""


def gpu_model() -> str:
    """Empty if there is no GPU."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_gpu_model)
