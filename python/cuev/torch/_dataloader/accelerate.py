"""Puts the loader back into what Accelerate's `prepare()` made of it."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from cuev._errors import InvalidArgument

from .extras import ExtraArguments, set_extras
from .loader import DataLoader

_Prepared = TypeVar("_Prepared")


def accelerate(
    prepared: _Prepared,
    *,
    device: torch.device | str | int | None = None,
    keep_on_cpu: str | int | Iterable[str | int] | None = None,
    restart_workers: int = 0,
) -> _Prepared:
    """Changes a loader from `Accelerator.prepare` to load through cuev, and returns it. It keeps its sharding.

    `prepare` drops the extra arguments of `DataLoader`, so give them here. The default device is Accelerate's.
    """
    wrapper: Any = prepared
    stock = getattr(wrapper, "base_dataloader", None)
    if type(stock) not in (torch.utils.data.DataLoader, DataLoader):
        found = type(prepared if stock is None else stock).__name__
        raise InvalidArgument(
            f"accelerate takes a loader from Accelerator.prepare (0.34 or later, not stateful), not a {found}"
        )
    dispatches = "state" in vars(wrapper)  # one process loads, and Accelerate sends each batch to the others
    if dispatches and keep_on_cpu is not None:
        raise InvalidArgument("keep_on_cpu cannot work while Accelerate dispatches; set dispatch_batches=False")
    if device is None:
        device = wrapper.state.device if dispatches else wrapper.device or getattr(stock, "device", "cpu")
    ours: DataLoader[Any] = DataLoader.__new__(DataLoader)
    vars(ours).update({"in_order": True, **vars(stock), "_iterator": None})  # PyTorch has `in_order` from 2.6 on
    set_extras(ours, ExtraArguments(device, keep_on_cpu, restart_workers), is_subclass=False)
    wrapper.base_dataloader = ours
    if not dispatches and (keep_on_cpu is not None or device is not wrapper.device):
        wrapper.device = None  # or it would move what is to stay on the CPU
    return prepared
