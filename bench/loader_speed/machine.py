"""What a benchmark needs of the machine, found without starting CUDA in this process."""

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import cuev


@contextlib.contextmanager
def private_daemon() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="cuev-tmp-") as folder:
        os.environ.update(CUEV_SOCKET=f"{folder}/socket", CUEV_AUTOSTART="0")
        with subprocess.Popen(["cuevd", "--log-level", "error"]) as daemon:
            try:
                cuev.create_counter().close()  # which waits until it listens
                yield Path(folder)
            finally:
                daemon.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    daemon.wait(10)
                daemon.kill()


def _gpu_model() -> str:
    return str(torch.cuda.get_device_name()) if torch.cuda.is_available() else ""


def gpu_model() -> str:
    """Empty if there is no GPU."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_gpu_model)
