"""Turns values into what `torch.load` accepts with `weights_only`."""

import inspect
import zlib
from collections import OrderedDict
from typing import Any

import torch

_KIND = "cuev.kind"
_RANGES: dict[str, Any] = {"range": range, "slice": slice}


def is_stateful(value: object) -> bool:
    """A wrapper that forwards every attribute does not count, since its own place is not in that state."""
    return all(inspect.getattr_static(value, name, None) is not None for name in ("state_dict", "load_state_dict"))


def _is_numpy(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def to_plain(value: Any) -> Any:
    """A copy of its lists, tuples and dicts, in which NumPy's numbers and strings, ranges and slices are dicts."""
    if _is_numpy(value) and value.dtype.kind in "biufU":
        return {_KIND: "numpy", "dtype": value.dtype.str, "shape": value.shape, "values": value.tolist()}
    if isinstance(value, range | slice):
        return {_KIND: type(value).__name__, "values": to_plain([value.start, value.stop, value.step])}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if type(value) is dict:
        return {name: to_plain(part) for name, part in value.items()}
    return value


def is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return is_plain(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in (type(None), bool, int, float, str, bytes, torch.Tensor)


def from_plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if type(value) is not dict:
        return value
    if _KIND not in value:
        return {name: from_plain(part) for name, part in value.items()}
    if value[_KIND] in _RANGES:
        return _RANGES[value[_KIND]](*from_plain(value["values"]))
    import numpy

    return numpy.array(value["values"], value["dtype"]).reshape(value["shape"])[()]


def _comparable(key: Any) -> object:
    if isinstance(key, torch.Tensor) or _is_numpy(key):
        return key.tolist()
    if isinstance(key, list | tuple | range):
        return list(map(_comparable, key))
    return key if isinstance(key, int | float | str) else None  # another's `repr` may hold an address


def checksum(key: object) -> int:
    """Of a sampler's key. It is the same in every process."""
    return zlib.crc32(ascii(_comparable(key)).encode())
