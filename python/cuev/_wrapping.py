"""Wraps the functions of libraries that have no hook where cuev needs one."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `wrapper` is called in its place, with the original as an extra first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


def _forward(*arguments: Any, _cuev_target: Any, **options: Any) -> Any:
    return _cuev_target(*arguments, **options)


def wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """The same for a function that programs have imported by name. It must have no closure."""
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__kwdefaults__ = {"_cuev_target": functools.partial(wrapper, original)}
    function.__code__, function.__defaults__, function.__wrapped__ = _forward.__code__, None, original
