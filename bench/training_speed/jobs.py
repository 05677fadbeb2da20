"""The jobs, and for each the ways to feed it. Every way gives images and labels that are ready on the device."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpu_jpeg
import torch
from loader_speed.contenders import moved
from loader_speed.workloads import Repeated, augmented_on_cpu
from torch.utils.data import DataLoader
from torchvision import datasets

import cuev.torch

_BATCHES_AN_EPOCH = 16384
_ON_GPU = {"multiprocessing_context": "forkserver"}


@dataclass(frozen=True)
class Scale:
    folder: Path
    device: str
    batch_size: int
    workers: int


@dataclass(frozen=True)
class Feed:
    job: str
    family: str
    setting: str
    batches: Callable[[], Iterable[Any]]
    trains: bool = True


def _as_floats(batches: Iterable[Any]) -> Iterator[Any]:
    return ((images.float().div_(255), labels) for images, labels in batches)


def _decoded(batch: dict[str, Any], device: str) -> Any:
    (labels,), *groups = moved([[batch["labels"]], *batch["groups"]], device)
    return gpu_jpeg.decode({**batch, "labels": labels, "groups": [gpu_jpeg.Group(*group) for group in groups]})


def _decoded_beside_the_step(loader: Iterable[Any]) -> Iterator[Any]:
    """On a second stream, so that the GPU trains on one batch while the thread waits for the decoder."""
    side = torch.cuda.Stream(priority=-1)
    for batch in loader:
        side.synchronize()  # the decoder may write to memory that the last batch's crops still read
        with torch.cuda.stream(side):
            decoded = _decoded(batch, "cuda")
        torch.cuda.current_stream().wait_stream(side)
        for tensor in decoded:
            tensor.record_stream(torch.cuda.current_stream())
        yield decoded


def _collate_on_gpu(samples: list[Any]) -> Any:
    torch.cuda.synchronize()  # as in `_decoded_beside_the_step`
    batch = gpu_jpeg.collate(samples)
    return _decoded({**batch, "files": batch["files"].pin_memory()}, "cuda")


def _made_on_gpu(dtype: torch.dtype, keys: list[int]) -> Any:
    return (torch.full((len(keys), 3, gpu_jpeg.SIZE, gpu_jpeg.SIZE), keys[0] % 256, dtype=dtype, device="cuda"),)


class Feeds:
    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._length = _BATCHES_AN_EPOCH * scale.batch_size

    def _loader(self, make: Any, samples: Any, **options: Any) -> Any:
        options = {"num_workers": self._scale.workers, **options}
        return make(Repeated(samples, self._length), self._scale.batch_size, shuffle=True, **options)

    def _stock(self, samples: Any, **options: Any) -> Any:
        return self._loader(DataLoader, samples, **options)

    def _ours(self, samples: Any, **options: Any) -> Any:
        return self._loader(cuev.torch.DataLoader, samples, device=self._scale.device, **options)

    def _uploading(self, job: str, samples: Any, finish: Callable[[Any], Any] = iter) -> Iterator[Feed]:
        device = self._scale.device

        def stock(pinned: bool) -> Any:
            return finish(moved(self._stock(samples, pin_memory=pinned), device))

        for pinned in (True, False) if device == "cuda" else (False,):
            yield Feed(job, "stock", f"pin_memory={pinned}", functools.partial(stock, pinned))
        yield Feed(job, "cuev", "defaults", lambda: finish(self._ours(samples)))

    def _from_memory(self) -> Iterator[Feed]:
        scale = self._scale
        pixels = torch.randint(256, (4 * scale.batch_size, 3, gpu_jpeg.SIZE, gpu_jpeg.SIZE), dtype=torch.uint8)
        one = pixels[: scale.batch_size], torch.arange(scale.batch_size) % 10
        yield Feed("resident", "none", "", lambda: _as_floats(itertools.repeat(next(moved([one], scale.device)))))
        yield from self._uploading("memory", [(image, key % 10) for key, image in enumerate(pixels)], _as_floats)

    def _from_jpegs(self) -> Iterator[Feed]:
        scale = self._scale
        yield from self._uploading("cpu-decode", augmented_on_cpu(scale.folder))
        files = datasets.ImageFolder(scale.folder, loader=gpu_jpeg.read)
        options = {"num_workers": min(scale.workers, 6), "pin_memory": scale.device == "cuda"}
        stock = functools.partial(self._stock, files, collate_fn=gpu_jpeg.collate, **options)
        ours = functools.partial(self._loader, gpu_jpeg.loader_for, files, **options)
        yield Feed("gpu-decode", "stock", "in the loop", lambda: (_decoded(each, scale.device) for each in stock()))
        yield Feed("gpu-decode", "cuev", "device_transform", lambda: ours(device=scale.device))
        if scale.device == "cuda":
            yield Feed("gpu-decode", "stock", "on a second stream", lambda: _decoded_beside_the_step(stock()))
            for family, make in self._families():
                batches = functools.partial(make, files, collate_fn=_collate_on_gpu, num_workers=4, **_ON_GPU)
                yield Feed("gpu-decode", family, "in 4 workers", batches)

    def _families(self) -> list[tuple[str, Callable[..., Any]]]:
        return [("stock", self._stock), ("cuev", self._ours)]

    def _from_gpu_workers(self) -> Iterator[Feed]:
        for (name, dtype), (family, make) in itertools.product(
            [("uint8", torch.uint8), ("float32", torch.float32)], self._families()
        ):
            collate = functools.partial(_made_on_gpu, dtype)
            batches = functools.partial(make, range(256), collate_fn=collate, num_workers=2, **_ON_GPU)
            yield Feed(f"gpu-{name}", family, "2 workers, no step", batches, trains=False)

    def all(self) -> list[Feed]:
        on_gpu = self._from_gpu_workers() if self._scale.device == "cuda" else ()
        return [*self._from_memory(), *self._from_jpegs(), *on_gpu]
