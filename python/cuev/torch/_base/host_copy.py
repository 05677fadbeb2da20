"""Host copies that are faster than PyTorch's for large batches, and the memory that they use."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cuev import _native

# Anything smaller is better left in the cache.
_LARGE = 4 << 20
_SMALLEST_SAMPLE = 16 << 10
_MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_"}


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """For memory that this process will not read again."""
    if source.numel() < _LARGE:
        target.copy_(source)
    else:
        _native.gather(target.data_ptr(), [source.data_ptr()], source.numel())


def prefer_huge_pages(new: torch.Tensor) -> None:
    """Faulting a large tensor in by small pages costs more than the copy that fills it."""
    if new.nbytes >= _LARGE:
        _native.prefer_huge_pages(new.data_ptr(), new.nbytes)


def clone_bytes(source: torch.Tensor, start: int, count: int) -> torch.Tensor:
    if count < _LARGE and start + count <= source.numel():
        target = source.new_empty(count)
        ctypes.memmove(target.data_ptr(), source.data_ptr() + start, count)  # not worth waking PyTorch's threads
        return target
    prefer_huge_pages(target := source.new_empty(count))
    return target.copy_(source[start : start + count])


def tune_malloc_for_samples(batch_bytes: int) -> None:
    """Or malloc gives the samples' memory back after each batch, and the next one faults it in again."""
    user_has_chosen = _MALLOC_SETTINGS & os.environ.keys() or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    if batch_bytes >= _LARGE and not user_has_chosen:
        _native.keep_freed_memory(2 * batch_bytes)


def is_plain_memory(sample: Any) -> bool:
    """Whether it is a tensor that is no more than its dtype, its shape and a run of bytes."""
    if type(sample) is not torch.Tensor or not (sample.is_cpu or sample.is_cuda) or sample.layout != torch.strided:
        return False
    special = sample.requires_grad or sample.is_nested or sample.is_quantized or sample.is_conj() or sample.is_neg()
    return not special and bool(sample.is_contiguous())


def _is_plain_host_memory(sample: Any) -> bool:
    return is_plain_memory(sample) and sample.is_cpu


def stack(samples: Sequence[Any], allocate: Callable[[int], torch.Tensor]) -> torch.Tensor | None:
    """As `default_collate` does in a worker, with fewer steps. None unless the samples are plain and alike."""
    first = samples[0]
    if not _is_plain_host_memory(first) or (size := first.nbytes) == 0:
        return None
    dtype, shape = first.dtype, first.shape
    for sample in samples:
        if type(sample) is not torch.Tensor or sample.is_nested or sample.shape != shape or sample.dtype != dtype:
            return None
    memory = allocate(len(samples) * size)
    stacked = first.new_empty(0).set_(memory.untyped_storage(), 0, (len(samples), *shape))
    if size < max(_SMALLEST_SAMPLE, _LARGE // len(samples)) or not all(map(_is_plain_host_memory, samples)):
        return torch.stack(samples, out=stacked)
    _native.gather(memory.data_ptr(), [sample.data_ptr() for sample in samples], size)
    return stacked
