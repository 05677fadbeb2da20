"""Makes the states in Lightning's checkpoints right.

Lightning saves and loads them itself. But it takes a batch ahead from a loader with no length, and leaves an epoch
without asking for the batch after the last. It has no hook between a loader and a checkpoint.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from cuev._wrapping import wrap
from cuev.torch._resume.state import Reader

from .extras import EXTRAS_ATTRIBUTE, Extras, extras_of

_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
# The batch that it has prefetched, and the one whose step failed.
_MOST_AHEAD = 2


def _reader_for(extras: Extras, loop: Any) -> Reader:
    """Not strict, because the program did not ask for the state, and could not leave it out."""
    batches = loop.epoch_loop.batch_progress
    unfinished = batches.current.ready - batches.current.processed
    if batches.is_last_batch and not unfinished:
        # After a restart it calls `iter` before `set_epoch`, when workers have been given their first indices.
        epoch = loop.epoch_progress.current.started
        return Reader(has_left_epoch=True, is_strict=False, epochs={".sampler": epoch, ".batch_sampler.sampler": epoch})
    if loop._data_fetcher is not None:
        return Reader(len(getattr(loop._data_fetcher, "batches", ())) + unfinished, is_strict=False)
    # After `fit`, which has dropped what it had prefetched.
    ahead = 0 if extras.progress is None else extras.progress.batches_taken() - batches.current.processed
    return Reader(ahead if 0 <= ahead <= _MOST_AHEAD else 0, is_strict=False)


def _save_checkpoint(save: Callable[[Any], Any], loop: Any) -> Any:
    loaders = getattr(loop._combined_loader, "flattened", [])
    ours = [extras_of(loader) for loader in loaders if EXTRAS_ATTRIBUTE in getattr(loader, "__dict__", {})]
    with contextlib.ExitStack() as stack:
        for extras in ours:
            stack.enter_context(extras.read_by(_reader_for(extras, loop)))
        return save(loop)


@functools.cache
def _install(module: str) -> None:
    wrap(sys.modules[module]._FitLoop, "on_save_checkpoint", _save_checkpoint)


def prepare(extras: Extras) -> None:
    """At the start of each epoch."""
    for module in _FIT_LOOPS:
        if hasattr(sys.modules.get(module), "_FitLoop"):
            _install(module)
            extras.most_ahead = max(extras.most_ahead, _MOST_AHEAD)
