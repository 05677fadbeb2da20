"""Trains a ResNet-18 on a folder of images, which the GPU decodes, crops and flips while the previous batch trains.

    python examples/gpu_jpeg.py FOLDER    # FOLDER has a folder of images for each class

Workers only read the files and draw the random numbers, so a seed gives the same crops as torchvision's transforms.
"""

import argparse
import io
import time
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch.nn.functional import cross_entropy, interpolate

from cuev.torch import DataLoader

SIZE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read(path: str) -> dict[str, Any]:
    """In a worker. Opening an image reads only its header."""
    data = Path(path).read_bytes()
    with Image.open(io.BytesIO(data)) as image:
        box = torchvision.transforms.RandomResizedCrop.get_params(image, (0.08, 1.0), (3 / 4, 4 / 3))
        if image.format != "JPEG" or image.mode not in ("RGB", "L"):  # the GPU decodes neither PNG nor CMYK
            image.convert("RGB").save(converted := io.BytesIO(), "JPEG", quality=100, subsampling=0)
            data = converted.getvalue()
    return {"file": data, "box": box, "flip": bool(torch.rand(1) < 0.5)}


def collate(samples: list[tuple[dict[str, Any], int]]) -> dict[str, Any]:
    images, labels = zip(*samples, strict=True)
    return {
        "files": torch.frombuffer(bytearray().join(image["file"] for image in images), dtype=torch.uint8),
        "lengths": [len(image["file"]) for image in images],
        "boxes": [image["box"] for image in images],
        "flips": torch.tensor([image["flip"] for image in images]),
        "labels": torch.tensor(labels),
    }


def decode(batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The decoder takes the files from the CPU, and puts the pixels where the labels are."""
    files, device = list(batch["files"].split(batch["lengths"])), batch["labels"].device
    decoded = torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device=device)
    crops = [
        interpolate(image[None, :, y : y + height, x : x + width].float(), SIZE, mode="bilinear", antialias=True)
        for image, (y, x, height, width) in zip(decoded, batch["boxes"], strict=True)
    ]
    pixels = torch.cat(crops)
    pixels = torch.where(batch["flips"].view(-1, 1, 1, 1), pixels.flip(3), pixels)
    for channel, mean, deviation in zip(pixels.unbind(1), MEAN, DEVIATION, strict=True):
        channel.sub_(255 * mean).div_(255 * deviation)
    return pixels, batch["labels"]


def loader_for(dataset: Any, batch_size: int, **options: Any) -> DataLoader[Any]:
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
    parser.add_argument("--workers", type=int, default=8)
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
