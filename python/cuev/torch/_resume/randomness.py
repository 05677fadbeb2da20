"""Saves and restores what decides the random numbers of a sampler or a dataset: generators, and epoch numbers."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

# By a generator's name. Those of the process have no dot in theirs.
GeneratorStates: TypeAlias = dict[str, Any]

# The attributes in which loaders, and the wrappers of PyTorch, Accelerate and Lightning, hold what they wrap.
_WRAPPED = "sampler", "batch_sampler", "_sampler", "dataset"


def _parts(root: object) -> list[tuple[str, Any]]:
    parts = [("", root)]
    for path, part in parts:
        for name in _WRAPPED:
            inner = getattr(part, "__dict__", {}).get(name)
            if hasattr(inner, "__dict__") and not any(inner is known for _, known in parts):
                parts.append((f"{path}.{name}", inner))
    return parts


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel()).hex()  # which no `map_location` moves to a GPU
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


class Randomness:
    """The process's generators on the CPU, and those that are attributes of `root` or of what it wraps."""

    def __init__(self, root: object = None) -> None:
        self._generators: dict[str, Any] = {"torch": torch.default_generator, "python": random}
        self._with_epoch: dict[str, Any] = {}
        kinds: list[type] = [torch.Generator, random.Random]
        if (numpy := sys.modules.get("numpy")) is not None:
            self._generators["numpy"] = numpy.random
            kinds += numpy.random.Generator, numpy.random.RandomState
        for path, part in _parts(root):
            attributes = getattr(part, "__dict__", {})
            for name, value in attributes.items():
                if type(value) in kinds and not (type(value) is torch.Generator and value.device.type != "cpu"):
                    self._generators[f"{path}.{name}"] = value
            if path and ("epoch" in attributes or hasattr(type(part), "set_epoch")):
                self._with_epoch[path] = part

    def states(self) -> GeneratorStates:
        return {name: _state_of(generator) for name, generator in self._generators.items()}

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
