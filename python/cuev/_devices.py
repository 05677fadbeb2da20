"""Turns device arguments into UUIDs, which are the same in every process, and back."""

import re
from typing import Any, Protocol, TypeAlias

from . import _native
from ._arguments import whole_number, wrong_type
from ._errors import InvalidArgument
from ._streams import HOST, started_torch


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class _CupyDevice(Protocol):
    @property
    def id(self) -> int: ...


class _CoreDevice(Protocol):
    @property
    def device_id(self) -> int: ...


DeviceLike: TypeAlias = int | str | _TorchDevice | _CupyDevice | _CoreDevice


def _as_text(device: Any) -> str | None:
    is_from_torch = hasattr(device, "type") and hasattr(device, "index")
    return str(device) if isinstance(device, str) or is_from_torch else None


def is_cpu(device: object) -> bool:
    return _as_text(device) in ("cpu", "cpu:0")


def _uuid_at(ordinal: object) -> str:
    number = whole_number("a GPU's number", ordinal)
    if number >= 2**31:
        raise InvalidArgument(f"there is no GPU {number}")
    return _native.uuid_at(number)


def current() -> str:
    """PyTorch's current GPU, else that of the thread's context, else GPU 0."""
    torch = started_torch()
    return _native.default_uuid() if torch is None else _uuid_at(torch.cuda.current_device())


def uuid_of(device: Any) -> str:
    text = _as_text(device)
    if text is None:
        for attribute in ("device_id", "id"):
            if hasattr(device, attribute):
                return _uuid_at(getattr(device, attribute))
        if hasattr(device, "__index__"):
            return _uuid_at(device)
        raise wrong_type("a device", "a number, a str, or a device of PyTorch, CuPy or cuda.core", device)
    if text == "cuda":
        return current()
    if match := re.fullmatch(r"cuda:([0-9]{1,9})", text):
        return _uuid_at(int(match[1]))
    if text.startswith(("GPU-", "MIG-")) and text.isascii():
        return text
    raise InvalidArgument(f'{text!r} is not a GPU; pass a number, "cuda", "cuda:N" or a UUID from `nvidia-smi -L`')


def gpu_or_host(device: object) -> str | None:
    """The GPU's UUID; None for None, `cuev.HOST` and "cpu"."""
    return None if device is None or device is HOST or is_cpu(device) else uuid_of(device)


def ordinal_or_uuid(uuid: str | None) -> int | str | None:
    """This process's number for a GPU, which every framework takes; its UUID if the GPU is hidden."""
    ordinal = None if uuid is None else _native.ordinal_of(uuid)
    return uuid if ordinal is None else ordinal
