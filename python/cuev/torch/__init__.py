"""A drop-in for PyTorch's DataLoader that gives the same batches, already on the GPU."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError('cuev.torch needs PyTorch 2.4 or later; install it with: pip install "cuev[torch]"')

from ._accelerate import accelerate
from ._loader import DataLoader
from ._stats import Stats

__all__ = ["DataLoader", "Stats", "accelerate"]
