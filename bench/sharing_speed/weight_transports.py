"""The ways to get one process's weights into another's model."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from latest_weights import Weights

import cuev

Step: TypeAlias = Callable[[], object]  # a receiver may give something to be kept for a while
End: TypeAlias = Callable[[torch.nn.Module, str, Any], Step]  # takes the model, its device and a queue
_NAME = "bench/weights"


@dataclass(frozen=True)
class Transport:
    family: str
    setting: str
    sender: End
    receiver: End
    lends: bool = False  # the trainer must leave its weights alone until they have arrived


def _channel_sender(model: torch.nn.Module, device: str, _queue: Any) -> Step:
    weights = Weights(model)
    producer = cuev.create_channel(_NAME, weights.nbytes, device, mode="latest").producer()

    def send() -> None:
        slot = producer.acquire()
        weights.write(slot.data)
        slot.publish()

    return send


def _channel_receiver(model: torch.nn.Module, _device: str, _queue: Any) -> Step:
    weights, consumer = Weights(model), cuev.open_channel(_NAME).consumer()

    def receive() -> None:
        with consumer.receive() as message:
            weights.read(message.data)

    return receive


def _state_sender(model: torch.nn.Module, _device: str, queue: Any, clone: bool) -> Step:
    state = model.state_dict()

    def send() -> None:
        queue.put({name: tensor.clone() for name, tensor in state.items()} if clone else state)

    return send


def _state_receiver(model: torch.nn.Module, _device: str, queue: Any, foreach: bool) -> Step:
    groups: dict[torch.dtype, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in model.state_dict().items():
        groups[tensor.dtype][name] = tensor

    def receive() -> object:
        state = queue.get()
        if foreach:
            for group in groups.values():
                torch._foreach_copy_(list(group.values()), [state[name] for name in group])
        else:
            model.load_state_dict(state)
        return state

    return receive


def _flat_sender(model: torch.nn.Module, device: str, queue: Any) -> Step:
    """Reused buffers stay mapped. That is safe only because the benchmark waits for each message to arrive."""
    weights = Weights(model)
    buffers = [torch.empty(weights.nbytes, dtype=torch.uint8, device=device).share_memory_() for _ in range(2)]
    turns = itertools.cycle(buffers)

    def send() -> None:
        weights.write(flat := next(turns))
        queue.put(flat)

    return send


def _flat_receiver(model: torch.nn.Module, _device: str, queue: Any) -> Step:
    weights = Weights(model)
    return lambda: weights.read(queue.get())


def all_transports() -> list[Transport]:
    found = [Transport("cuev", "latest channel", _channel_sender, _channel_receiver)]
    for clone, foreach in itertools.product((True, False), (False, True)):
        setting = f"{'cloned' if clone else 'live'} state_dict, {'foreach copy' if foreach else 'load_state_dict'}"
        ends = partial(_state_sender, clone=clone), partial(_state_receiver, foreach=foreach)
        found.append(Transport("queue", setting, *ends, lends=not clone))
    return [
        *found,
        Transport("flat", "one tensor through the queue, from two reused buffers", _flat_sender, _flat_receiver),
    ]
