"""The datasets that the loaders are compared on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# A run times at most half of it, and it is still quick to shuffle.
_BATCHES_AN_EPOCH = 4096


class Repeated:
    """A dataset that goes round and round `samples`."""

    def __init__(self, samples: Any, length: int) -> None:
        self._samples, self._count, self._length = samples, len(samples), length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._samples[index % self._count]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    make_samples: Callable[[Path], Any]
    batch_size: int
    workers: int
    goal: float  # times the stock loader's batches a second
    device: str = "cuda"
    seconds: float = 3.0
    batches: int = _BATCHES_AN_EPOCH
    reruns: int = 0  # for results so close that the best of several settings would win by luck

    def dataset(self, folder: Path) -> Repeated:
        return Repeated(self.make_samples(folder), self.batches * self.batch_size)


def _images(dtype: torch.dtype, count: int) -> Callable[[Path], Any]:
    def make(_folder: Path) -> Any:
        pixels = torch.randint(0, 256, (count, 3, 224, 224), dtype=torch.uint8).to(dtype)
        return [(image, label % 1000) for label, image in enumerate(pixels)]

    return make


def _tokens(_folder: Path) -> Any:
    return list(torch.randint(0, 50_000, (4096, 2048)))


def augmented_on_cpu(folder: Path) -> Any:
    """An `ImageFolder` with ImageNet's usual crop and flip."""
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(folder, transforms.Compose([*steps, transforms.Normalize(0.45, 0.22)]))


def _jpegs(folder: Path) -> Any:
    from PIL import Image

    (pictures := folder / "jpegs" / "class").mkdir(parents=True)
    for number in range(128):
        coarse = torch.randint(0, 256, (47, 63, 3), dtype=torch.uint8).numpy()
        Image.fromarray(coarse).resize((500, 375)).save(pictures / f"{number}.jpg", quality=90)
    return augmented_on_cpu(pictures.parent)


def all_workloads(quick: bool) -> list[Workload]:
    cores = len(os.sched_getaffinity(0))
    workers, batch, count = (2, 4, 8) if quick else (8, 256, 2048)
    decoders = workers if quick else max(cores - 2, 1)
    return [
        Workload("uint8", "Images, uint8", _images(torch.uint8, count), batch, workers, 10),
        Workload("float32", "Images, float32", _images(torch.float32, count), batch, workers, 8),
        Workload("tokens", "Tokens", _tokens, 8, workers, 10, batches=200_000),
        Workload("jpeg", "JPEG decoding", _jpegs, batch // 2, decoders, 1, seconds=12, reruns=3),
        Workload("cpu", 'Images, device="cpu"', _images(torch.uint8, count), batch, 2, 1.5, device="cpu"),
    ]
