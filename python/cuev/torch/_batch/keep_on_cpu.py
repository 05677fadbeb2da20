"""Finds the tensors that `keep_on_cpu=` names."""

import operator
import types
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from cuev._arguments import wrong_type

KeptNames = frozenset[str | int]
_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, type(None))


def checked_names(names: str | int | Iterable[str | int] | None) -> KeptNames:
    if names is None:
        return frozenset()
    is_many = isinstance(names, Collection) and not isinstance(names, str) and getattr(names, "ndim", 1) > 0
    return frozenset(map(_checked_name, names if is_many and isinstance(names, Iterable) else [names]))


def _checked_name(name: Any) -> str | int:
    if isinstance(name, str):
        return name
    if isinstance(name, bool) or not hasattr(name, "__index__"):
        raise wrong_type("keep_on_cpu", "a key, an attribute's name, a position, or a list of those", name)
    return operator.index(name)


def _children(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
        yield from zip(getattr(value, "_fields", ()), value, strict=False)
    yield from getattr(value, "__dict__", {}).items()
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                yield name, getattr(value, name, None)


def _walk(batch: object, names: KeptNames, met: set[object]) -> Iterator[tuple[torch.Tensor, bool]]:
    """Each tensor, and whether it is under one of `names`. Those that occur are added to `met`."""
    seen: dict[tuple[int, bool], object] = {}  # it holds them, or a lazy mapping's values would share ids
    stack = [(batch, False)]
    while stack:
        value, kept = stack.pop()
        if isinstance(value, torch.Tensor):
            yield value, kept
        elif not isinstance(value, _LEAVES) and (id(value), kept) not in seen:
            seen[id(value), kept] = value
            for name, child in _children(value):
                if named := (isinstance(name, str) or value is batch) and name in names:
                    met.add(name)
                stack.append((child, kept or named))


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    return (tensor for tensor, _ in _walk(value, frozenset(), set()))


def find_kept(batch: object, names: KeptNames, warn: bool) -> list[torch.Tensor]:
    """The tensors under a key or an attribute of those names at any depth, or under those positions of the batch."""
    met: set[object] = set()
    found = [tensor for tensor, kept in _walk(batch, names, met) if kept] if names else []
    if warn and (unused := sorted(names - met, key=str)):
        warnings.warn(f"keep_on_cpu names {unused}, which the first batch lacks", stacklevel=2)
    return found
