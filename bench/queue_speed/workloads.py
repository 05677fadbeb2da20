"""What is sent, and between how many processes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Item = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    template: Callable[[str], Item]  # its tensors, on a device
    producers: int
    source: str | None = None  # the tensors' device; None if there are none
    target: str | None = None


def _rollout_step(device: str) -> Item:
    return {
        "obs": torch.randint(0, 256, (4, 84, 84), dtype=torch.uint8, device=device),
        "state": torch.rand(256, device=device),
        "action": torch.rand(8, device=device),
        "reward": torch.rand(1, device=device),
    }


def _frame(device: str) -> Item:
    return {"frame": torch.randint(0, 256, (1080, 1920, 3), dtype=torch.uint8, device=device)}


def all_workloads(gpu: str) -> list[Workload]:
    return [
        Workload("dict-upload", _rollout_step, 8, "cpu", gpu),
        Workload("frame-upload", _frame, 4, "cpu", gpu),
        Workload("dict-gpu", _rollout_step, 1, gpu, gpu),
        Workload("frame-gpu", _frame, 1, gpu, gpu),
        Workload("objects-1", lambda _: {}, 1),
        Workload("objects-10", lambda _: {}, 10),
    ]
