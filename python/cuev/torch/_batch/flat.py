"""Rebuilds the usual batches without an unpickler: a tensor, or a list, tuple or dict of nothing but tensors."""

import functools
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cuev.torch._base.interrupts import is_interruption

# A longer pickle is more likely to differ in every batch than to be flat.
_LONGEST = 512


class _Placeholder(NamedTuple):
    kind: str
    which: object
    kept: bool = False


class _OutlineUnpickler(pickle.Unpickler):
    """Runs none of the program's code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (f"{__package__}.packing", "_placeholder"):
            raise pickle.UnpicklingError
        return _Placeholder


@functools.lru_cache(maxsize=16)
def _builder_for(body: bytes) -> Callable[[list[torch.Tensor]], Any] | None:
    try:
        outline = _OutlineUnpickler(io.BytesIO(body)).load()
    except (pickle.UnpicklingError, TypeError) as error:  # the second is for a placeholder as a key
        if is_interruption(error):
            raise
        return None
    kind = type(outline)
    parts = outline.values() if kind is dict else outline if kind in (list, tuple) else [outline]
    if any(type(part) is not _Placeholder or part != ("view", place, False) for place, part in enumerate(parts)):
        return None
    if kind is dict:
        keys = list(outline)
        return (lambda tensors: dict(zip(keys, tensors, strict=True))) if set(map(type, keys)) <= {str, int} else None
    return operator.itemgetter(0) if kind is _Placeholder else kind


def builder_for(body: bytes) -> Callable[[list[torch.Tensor]], Any] | None:
    """What makes the batch with that pickle from its tensors, if it is flat."""
    return _builder_for(body) if len(body) <= _LONGEST else None
