"""Brings a served loader to an epoch."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch

from cuev.torch._base.length import length_of

# A longer sampler stands for an endless one, and is only started.
_LONGEST_SAMPLER = 10**8


def set_epoch(loader: Any, epoch: int) -> None:
    """On whatever a training loop might call it on, since the trainers cannot."""
    parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
    for part in {id(part): part for part in (loader, *parts, getattr(parts[1], "sampler", None))}.values():
        if (method := getattr(part, "set_epoch", None)) is not None:
            method(epoch)


def skip_epochs(loader: Any, count: int) -> None:
    """Draws the random numbers that they would have, and loads nothing. Or a seeded loader would repeat epoch 0."""
    if count == 0 or not isinstance(loader, torch.utils.data.DataLoader):
        return
    generator = torch.default_generator if loader.generator is None else loader.generator
    keeps_workers = loader.persistent_workers and loader.num_workers > 0
    if keeps_workers:  # their seed is drawn once, before epoch 0
        state = generator.get_state()
        set_epoch(loader, 0)
        iter(loader)
        generator.set_state(state)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    length = length_of(sampler)
    for epoch in range(count):
        set_epoch(loader, epoch)
        if epoch == 0 or not keeps_workers:
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        is_finite = length is not None and length <= _LONGEST_SAMPLER
        collections.deque(itertools.islice(sampler, None if is_finite else 1), maxlen=0)
