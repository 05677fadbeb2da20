"""Where an epoch's time went."""

from dataclasses import dataclass


@dataclass
class Stats:
    """Seconds of the training thread's time in the latest epoch, from `iter()` to the latest `next()`."""

    batches: int = 0
    waiting: float = 0.0
    """Starting and waiting for workers, or with none, fetching."""
    uploading: float = 0.0
    """Pinning, copying and rebuilding batches, and waiting for copies that the GPU has not finished."""
    training: float = 0.0
    """Between one `next()` and the next, and waiting for a GPU that is several steps behind."""
