"""Times new weights on their way from a trainer to a server, one version at a time."""

import statistics
import time
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing
from latest_weights import make_model
from loader_speed.machine import private_daemon

from .gpu import synchronized_time
from .process_group import FORK, new_process_group
from .weight_transports import Transport

_TIMEOUT = 25
_WARM_UP = 5  # every slot and buffer has been used by then
_FEWEST = 7


@dataclass
class Latencies:
    arrival_ms: float
    held_up_ms: float
    versions: int


def model_to_send(quick: bool) -> torch.nn.Module:
    if quick:
        return make_model()
    from torchvision.models import resnet50

    return resnet50()


def _change(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.add_(1)


def _train(
    report: Connection,
    transport: Transport,
    model: torch.nn.Module,
    device: str,
    queue: Any,
    server: Connection,
    seconds: float,
) -> None:
    send = transport.sender(model.to(device), device, queue)
    tensors = list(model.state_dict().values())

    def one_version() -> tuple[float, float]:
        _change(tensors)
        synchronized_time(device)
        time.sleep(0.002)  # so that the server is waiting
        started = time.monotonic()
        send()
        sent = synchronized_time(device)
        arrived = server.recv()
        return arrived - started, (arrived if transport.lends else sent) - started

    server.recv()
    for _ in range(_WARM_UP):
        one_version()
    times: list[tuple[float, float]] = []
    until = time.monotonic() + seconds
    while len(times) < _FEWEST or time.monotonic() < until:
        times.append(one_version())
    arrival, held_up = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    report.send(Latencies(arrival, held_up, len(times)))
    server.recv()  # never comes: closing the transport would make the server fail


def _serve(
    _report: Connection, transport: Transport, model: torch.nn.Module, device: str, queue: Any, trainer: Connection
) -> None:
    receive = transport.receiver(model.to(device), device, queue)
    tensors = list(model.state_dict().values())
    expected = [tensor.clone() for tensor in tensors]
    # PyTorch unmaps memory with its last tensor, and would have to map it again. Letting go is not timed.
    mapped: deque[object] = deque(maxlen=2)
    trainer.send(synchronized_time(device))
    while True:
        message = receive()
        arrived = synchronized_time(device)
        mapped.append(message)
        _change(expected)
        if not all(map(torch.equal, tensors, expected)):
            raise RuntimeError("the weights that arrived are not the trainer's")
        trainer.send(arrived)


def time_transport(transport: Transport, model: torch.nn.Module, device: str, seconds: float) -> Latencies:
    queue = torch.multiprocessing.get_context("fork").Queue()
    to_server, to_trainer = FORK.Pipe()
    with private_daemon(), new_process_group(_TIMEOUT) as group, to_server, to_trainer:
        group.start("server", _serve, transport, model, device, queue, to_trainer)
        trainer = group.start("trainer", _train, transport, model, device, queue, to_server, seconds)
        latencies: Latencies = group.receive_from([trainer])[0]
        return latencies
