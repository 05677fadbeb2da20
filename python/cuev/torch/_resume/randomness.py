"""Saves and restores what decides the random numbers of a sampler or a dataset: generators, and epoch numbers."""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from .plain import to_plain

# By a generator's name. Those of the process have no dot in theirs.
GeneratorStates: TypeAlias = dict[str, Any]

# The attributes in which the loaders, samplers, datasets and transforms of the usual libraries hold others.
_WRAPPED = "sampler", "batch_sampler", "_sampler", "dataset", "datasets", "transform", "transforms"
_MOST_PARTS = 256  # a worker checks each one's generators after every batch
_PYTHONS = random.getstate.__self__  # type: ignore[attr-defined]


def _wrapped_by(part: object) -> Iterator[tuple[str, Any]]:
    for name in _WRAPPED:
        inner = getattr(part, "__dict__", {}).get(name)
        if type(inner) is not list:
            yield name, inner
        elif name.endswith("s"):  # any other list holds samples or indices
            yield from ((f"{name}[{index}]", each) for index, each in enumerate(inner[:_MOST_PARTS]))


def _parts(root: object) -> list[tuple[str, Any]]:
    parts, known = [("", root)], {id(root)}
    for path, part in parts:
        for name, inner in _wrapped_by(part):
            if hasattr(inner, "__dict__") and id(inner) not in known and len(parts) < _MOST_PARTS:
                parts.append((f"{path}.{name}", inner))
                known.add(id(inner))
    return parts


def _bytes_of(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return _bytes_of(generator).hex()  # which no `map_location` moves to a GPU
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _memory_of(value: object) -> bytes:
    return ctypes.string_at(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)


def _fingerprint(generator: Any) -> object:
    """Changes at every draw. Python's and NumPy's objects hold their states, which are slow to ask for."""
    if type(generator) is torch.Generator:
        return _bytes_of(generator)
    if isinstance(generator, random.Random):
        return _memory_of(generator), vars(generator).get("gauss_next")
    return _memory_of(generator), _memory_of(generator._bit_generator)


class _Pickled:
    """A value that has been pickled once, for many pickles to hold."""

    def __init__(self, value: object) -> None:
        self._pickle = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickle,)


class Randomness:
    """The process's generators on the CPU, and those that are attributes of `root` or of what it wraps."""

    def __init__(self, root: object = None) -> None:
        self._generators: dict[str, Any] = {"torch": torch.default_generator, "python": _PYTHONS}
        self._latest: dict[str, tuple[object, Any]] = {}  # each one's fingerprint and state
        self._pickled: dict[str, tuple[Any, _Pickled]] = {}
        self._with_epoch: dict[str, Any] = {}
        kinds: list[type] = [torch.Generator, random.Random]
        if (numpy := sys.modules.get("numpy")) is not None:
            self._generators["numpy"] = numpy.random.random_sample.__self__
            kinds += numpy.random.Generator, numpy.random.RandomState
        for path, part in _parts(root):
            attributes = getattr(part, "__dict__", {})
            for name, value in attributes.items():
                if type(value) in kinds and not (type(value) is torch.Generator and value.device.type != "cpu"):
                    self._generators[f"{path}.{name}"] = value
            if path and ("epoch" in attributes or hasattr(type(part), "set_epoch")):
                self._with_epoch[path] = part

    def states(self) -> GeneratorStates:
        self.have_changed()
        return {name: state for name, (_, state) in self._latest.items()}

    def have_changed(self) -> bool:
        """Since this or `states` was last called."""
        changed = False
        for name, generator in self._generators.items():
            if (fingerprint := _fingerprint(generator)) != self._latest.get(name, (None,))[0]:
                self._latest[name], changed = (fingerprint, _state_of(generator)), True
        return changed

    def states_to_pickle(self) -> dict[str, _Pickled]:
        """What unpickles as the states at the latest `have_changed`, at little cost for those that had not."""
        for name, (_, state) in self._latest.items():
            if self._pickled.get(name, (None,))[0] is not state:
                self._pickled[name] = state, _Pickled(state)
        return {name: pickled for name, (_, pickled) in self._pickled.items()}

    def restore(self, states: GeneratorStates) -> None:
        for name in states.keys() & self._generators.keys():
            _set_state(self._generators[name], states[name])

    @contextlib.contextmanager
    def rewound_to(self, states: GeneratorStates) -> Iterator[None]:
        """Within it, the generators that `states` names draw as they did then. Afterwards they go on as before."""
        now = {name: state for name, state in self.states().items() if name in states}
        try:
            self.restore(states)
            yield
        finally:
            self.restore(now)

    def seeds(self) -> dict[str, int]:
        """Those that are known, which are PyTorch's."""
        return {name: each.initial_seed() for name, each in self._generators.items() if type(each) is torch.Generator}

    def checksums(self) -> dict[str, int]:
        return {name: zlib.crc32(ascii(to_plain(state)).encode()) for name, state in self.states().items()}

    def epochs(self) -> dict[str, int]:
        epochs = {path: getattr(part, "epoch", None) for path, part in self._with_epoch.items()}
        return {path: epoch for path, epoch in epochs.items() if type(epoch) is int}

    def set_epochs(self, epochs: dict[str, int]) -> None:
        for path, part in self._with_epoch.items():
            if path in epochs and getattr(part, "epoch", None) != epochs[path]:
                if hasattr(type(part), "set_epoch"):
                    part.set_epoch(epochs[path])
                else:
                    part.epoch = epochs[path]
