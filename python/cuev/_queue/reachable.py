"""Finds which objects a forked `Process` has been given, since it inherits them all."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

_DEEPEST = 8
_WIDEST = 1000
_LARGEST_LEVEL = 20_000

_Wanted = TypeVar("_Wanted")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _referents(value: object) -> list[object]:
    """A function leads only to the globals that it names. `isinstance` would run a proxy's code."""
    if type(value) is FunctionType:
        return [value.__closure__, value.__defaults__, *map(value.__globals__.get, _names_in(value.__code__))]
    return [] if issubclass(type(value), ModuleType | type) else gc.get_referents(value)[:_WIDEST]


def given_to(process: Any, candidates: Iterable[_Wanted]) -> Iterator[_Wanted]:
    """Those that its arguments, its attributes and its code lead to, within a few steps."""
    wanted = {id(candidate): candidate for candidate in candidates}
    own_classes = [kind for kind in type(process).__mro__ if not kind.__module__.startswith("multiprocessing")]
    level: list[object] = [*vars(process).values(), *(member for kind in own_classes for member in vars(kind).values())]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        yield from (wanted.pop(key) for key in wanted.keys() & fresh.keys())
        if not wanted:
            return
        level = list(itertools.islice(itertools.chain.from_iterable(map(_referents, fresh.values())), _LARGEST_LEVEL))
