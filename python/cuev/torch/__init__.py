"""A drop-in for PyTorch's DataLoader that gives the same batches, already on the GPU, and a way to share one.

Its private packages, each of which imports only from those above it:

    _base        small tools
    _batch       packing a batch into a slot, and copying it out
    _resume      a DataLoader's place in an epoch
    _workers     a DataLoader's worker processes
    _dataloader  `DataLoader` and `accelerate`
    _shared      `serve` and `attach`
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError('cuev.torch needs PyTorch 2.4 or later; install it with: pip install "torch>=2.4"')

from .._errors import Evicted
from ._base.stats import Stats
from ._dataloader.accelerate import accelerate
from ._dataloader.loader import DataLoader
from ._shared.protocol.deadlock import Deadlock
from ._shared.server.serve import serve
from ._shared.trainer.shared_loader import SharedLoader, attach

__all__ = ["DataLoader", "Deadlock", "Evicted", "SharedLoader", "Stats", "accelerate", "attach", "serve"]
