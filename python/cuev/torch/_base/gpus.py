"""Which GPU a batch goes to, and whether cuev can upload to it. Nothing here makes a context on any other GPU."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import warnings
from typing import Any

import torch

from cuev._client import connect
from cuev._errors import CudaError, DaemonLost, InvalidArgument, LimitExceeded, TimeoutError
from cuev._streams import THREADS_GPU

from . import native_calls, torch_internals
from .interrupts import is_interruption

CPU = torch.device("cpu")

# The CUresults NO_DEVICE, as with no libcuda, NOT_PERMITTED and NOT_SUPPORTED. Any other is a fault.
_UNSUPPORTED = frozenset({100, 800, 801})


def checked_device(device: Any) -> torch.device | None:
    """Starts nothing."""
    if device is None:
        return None
    try:
        is_number = hasattr(device, "__index__") and not isinstance(device, bool)
        parsed = torch.device("cuda", operator.index(device)) if is_number else torch.device(device)
    except (RuntimeError, TypeError) as error:
        if is_interruption(error):
            raise
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InvalidArgument(f'device must be None, "cpu", "cuda", "cuda:N" or a GPU\'s number, not {device!r}')
    return parsed


def resolve(device: Any) -> torch.device | None:
    """None while the program has yet to show which of several GPUs it uses."""
    parsed = checked_device(device)
    if parsed is None:
        return in_use() if torch.utils.data.get_worker_info() is None and torch.cuda.is_available() else CPU
    if parsed.type == "cpu":
        return CPU
    if (parsed.index or 0) >= torch.cuda.device_count():
        raise InvalidArgument(f'PyTorch sees {torch.cuda.device_count()} GPUs, so not {parsed}; try device="cpu"')
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def in_use() -> torch.device | None:
    """That GPU 0 is current says nothing, since it is so by default, even after `model.to(3)`."""
    count = torch_internals.gpu_count()
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = current if current != 0 or count == 1 else next(filter(torch_internals.has_context, range(count)), None)
    return None if index is None else torch.device("cuda", index)


def in_use_or_warn(warn: bool) -> torch.device | None:
    """For a batch that is wanted now, where `resolve` gave None."""
    device = in_use()
    if device is None and warn:
        warnings.warn(
            "this process sees several GPUs and uses none yet, so batches stay on the CPU until it does; "
            'to choose now, pass device="cuda", "cuda:N" or "cpu"',
            stacklevel=1,
        )
    return device


@functools.cache
def side_stream(device: torch.device) -> Any:
    # One for good, because PyTorch's allocator keeps a separate cache for every stream.
    return torch.cuda.Stream(device)


@functools.cache
def transform_stream(device: torch.device) -> Any:
    # Or each of a transform's small kernels would wait for one of the step's large ones.
    return torch.cuda.Stream(device, priority=-1)


def initialize(device: torch.device) -> None:
    """Until some GPU has a context and streams, pinning memory or asking for a stream starts the current one."""
    side_stream(device)


def prepare_to_pin(device: torch.device | None) -> bool:
    """False if pinning could make a context on a GPU that the program will not use."""
    if device is not None and device.type == "cuda":
        initialize(device)
        return True
    return not torch.cuda.is_available() or in_use() is not None


def is_unsupported(error: CudaError) -> bool:
    """Whether the platform does not offer what was asked."""
    return error.code in _UNSUPPORTED


def _record_on(stream: int) -> None:
    """That needs the driver, registered host memory and 64-bit stream writes, which is all that an upload does."""
    with contextlib.closing(native_calls.create_counter(connect(timeout=0))) as counter:
        counter.record(stream, THREADS_GPU, math.inf)


@functools.cache
def _probe(device: torch.device) -> bool:
    try:
        _record_on(side_stream(device).cuda_stream)
    except CudaError as error:
        if is_interruption(error) or not is_unsupported(error):
            raise
        return False
    return True


def is_supported(device: torch.device) -> bool:
    """Whether cuev's events and pinned slots work on this GPU. It starts the GPU."""
    initialize(device)
    if torch.version.hip is not None:  # NVIDIA's driver may be there too, and would crash on such a stream
        return False
    try:
        return _probe(device)
    except (DaemonLost, LimitExceeded, TimeoutError) as error:
        if is_interruption(error):
            raise
        return False  # only for now: PyTorch's way needs no daemon
