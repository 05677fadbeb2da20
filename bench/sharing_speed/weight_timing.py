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

from .crew import FORK, new_crew
from .gpu import finish
from .weight_links import Link

_PATIENCE = 25
_WARM_UP = 5  # every slot and buffer has been used by then
_FEWEST = 7


@dataclass
class Delays:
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
    report: Connection, link: Link, model: torch.nn.Module, device: str, queue: Any, server: Connection, seconds: float
) -> None:
    send = link.sender(model.to(device), device, queue)
    tensors = list(model.state_dict().values())

    def one_version() -> tuple[float, float]:
        _change(tensors)
        finish(device)
        time.sleep(0.002)  # so that the server is waiting
        started = time.monotonic()
        send()
        sent = finish(device)
        arrived = server.recv()
        return arrived - started, (arrived if link.lends else sent) - started

    server.recv()
    for _ in range(_WARM_UP):
        one_version()
    times: list[tuple[float, float]] = []
    until = time.monotonic() + seconds
    while len(times) < _FEWEST or time.monotonic() < until:
        times.append(one_version())
    arrival, held_up = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    report.send(Delays(arrival, held_up, len(times)))
    server.recv()  # never comes: closing the link would make the server fail


def _serve(
    _report: Connection, link: Link, model: torch.nn.Module, device: str, queue: Any, trainer: Connection
) -> None:
    receive = link.receiver(model.to(device), device, queue)
    tensors = list(model.state_dict().values())
    expected = [tensor.clone() for tensor in tensors]
    # PyTorch unmaps memory with its last tensor, and would have to map it again. Letting go is not timed.
    mapped: deque[object] = deque(maxlen=2)
    trainer.send(finish(device))
    while True:
        message = receive()
        arrived = finish(device)
        mapped.append(message)
        _change(expected)
        if not all(map(torch.equal, tensors, expected)):
            raise RuntimeError("the weights that arrived are not the trainer's")
        trainer.send(arrived)


def time_link(link: Link, model: torch.nn.Module, device: str, seconds: float) -> Delays:
    queue = torch.multiprocessing.get_context("fork").Queue()
    to_server, to_trainer = FORK.Pipe()
    with private_daemon(), new_crew(_PATIENCE) as crew, to_server, to_trainer:
        crew.start("server", _serve, link, model, device, queue, to_trainer)
        trainer = crew.start("trainer", _train, link, model, device, queue, to_server, seconds)
        delays: Delays = crew.hear([trainer])[0]
        return delays
