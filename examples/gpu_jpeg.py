"""Trains a ResNet-18 on a folder of images, which the GPU decodes, crops and flips while the previous batch trains.

    python examples/gpu_jpeg.py FOLDER    # FOLDER has a folder of images for each class

Workers only read the files and draw the random numbers, so a seed gives the same crops as torchvision's transforms.
"""

import argparse
import functools
import io
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from PIL import Image
from torch.nn.functional import cross_entropy

from cuev.torch import DataLoader

SIZE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Sample(NamedTuple):
    file: bytes
    size: tuple[int, int]  # rows and columns
    box: tuple[int, int, int, int]  # top, left, height and width
    flip: bool


class Group(NamedTuple):
    """Crops of a similar size, padded to one square."""

    places: torch.Tensor  # in the batch
    row_starts: torch.Tensor  # by crop, channel and row: where that begins among all of the batch's decoded bytes
    lengths: torch.Tensor  # by crop and axis
    centres: torch.Tensor  # by crop, axis and output pixel: where that lies in the crop


def read(path: str) -> Sample:
    """In a worker. Opening an image reads only its header."""
    file = Path(path).read_bytes()
    with Image.open(io.BytesIO(file)) as image:
        box = torchvision.transforms.RandomResizedCrop.get_params(image, (0.08, 1.0), (3 / 4, 4 / 3))
        if image.format != "JPEG" or image.mode not in ("RGB", "L"):  # the GPU decodes neither PNG nor CMYK
            image.convert("RGB").save(converted := io.BytesIO(), "JPEG", quality=100, subsampling=0)
            file = converted.getvalue()
        return Sample(file, (image.height, image.width), box, bool(torch.rand(1) < 0.5))


def group_of(crops: list[tuple[int, ...]]) -> Group:
    place, start, rows, columns, top, left, height, width, flip = torch.tensor(crops).T[..., None, None]
    lengths = torch.stack([height, width], 1)
    row = torch.arange(-(-int(lengths.max()) // 8) * 8).minimum(height - 1)
    centres = torch.arange(0.5, SIZE).view(-1, 1) * lengths / SIZE
    centres[:, 1] = torch.where(flip == 1, centres[:, 1].flip(1), centres[:, 1])
    row_starts = start + (torch.arange(3).view(-1, 1) * rows + top + row) * columns + left
    return Group(place.flatten().clone(), row_starts, lengths, centres)


def collate(samples: list[tuple[Sample, int]]) -> dict[str, Any]:
    """In a worker too, which does all the arithmetic that needs no pixels."""
    images, labels = zip(*samples, strict=True)
    by_size: dict[int, list[tuple[int, ...]]] = {}
    start = 0
    for place, (_, size, box, flip) in enumerate(images):
        by_size.setdefault(max(*box[2:], SIZE).bit_length(), []).append((place, start, *size, *box, int(flip)))
        start += 3 * size[0] * size[1]
    return {
        "files": torch.frombuffer(bytearray().join(image.file for image in images), dtype=torch.uint8),
        "lengths": [len(image.file) for image in images],
        "groups": [group_of(crops) for crops in by_size.values()],
        "labels": torch.tensor(labels),
    }


def resized(decoded: torch.Tensor, group: Group) -> torch.Tensor:
    """An antialiased bilinear resize as two matrix products. A call for each image would keep the thread busy."""
    side = group.row_starts.shape[-1]
    sources = torch.arange(0.5, side, device=decoded.device)
    distances = (sources - group.centres).abs_()
    weights = (group.lengths.div(SIZE).clamp_(min=1) - distances).clamp_(min=0).mul_(sources < group.lengths)
    weights = weights.div_(weights.sum(-1, keepdim=True)).to(torch.float16 if decoded.is_cuda else torch.float32)
    down, across = weights.unbind(1)
    crops = decoded.unfold(0, side, 1)[group.row_starts].to(weights.dtype)  # the padding has no weight
    return down.unsqueeze(1) @ (crops.flatten(1, 2) @ across.mT).unflatten(1, (3, side))


@functools.cache
def normalization(device: torch.device) -> torch.Tensor:
    return 255 * torch.tensor([MEAN, DEVIATION], device=device).view(2, 3, 1, 1)


def decode(batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The decoder takes the files from the CPU, and puts the pixels where the labels are."""
    files, device = list(batch["files"].split(batch["lengths"])), batch["labels"].device
    images = torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device=device)
    padding = images[0].new_zeros(max(group.row_starts.shape[-1] for group in batch["groups"]))
    decoded = torch._utils._flatten_dense_tensors([*images, padding])  # as `cat` would, with no call for each
    pixels = torch.empty(len(files), 3, SIZE, SIZE, device=device, memory_format=torch.channels_last)
    for group in batch["groups"]:
        pixels[group.places] = resized(decoded, group).float()
    mean, deviation = normalization(device)
    return pixels.sub_(mean).div_(deviation), batch["labels"]


def loader_for(dataset: Any, batch_size: int, **options: Any) -> DataLoader[Any]:
    options["pin_memory"] = torch.cuda.is_available()  # the decoder is faster from pinned files
    return DataLoader(dataset, batch_size, collate_fn=collate, keep_on_cpu="files", device_transform=decode, **options)


class Trainer:
    def __init__(self, classes: int, device: str) -> None:
        self._device = device
        self._model = torchvision.models.resnet18(num_classes=classes).to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01, momentum=0.9)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self._device == "cuda"):
            loss = cross_entropy(self._model(images.contiguous(memory_format=torch.channels_last)), labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=6)
    arguments = parser.parse_args()

    dataset = torchvision.datasets.ImageFolder(arguments.folder, loader=read)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = loader_for(dataset, arguments.batch_size, shuffle=True, num_workers=arguments.workers, device=device)
    trainer = Trainer(len(dataset.classes), device)
    for epoch in range(arguments.epochs):
        started = time.perf_counter()
        loss = float(torch.stack([trainer.step(images, labels) for images, labels in loader]).mean())
        print(f"epoch {epoch}: loss {loss:.3f}, {len(dataset) / (time.perf_counter() - started):.0f} images a second")


if __name__ == "__main__":
    main()
