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
from torch.nn.functional import cross_entropy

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
        return {"file": data, "crop": (*box, int(torch.rand(1) < 0.5), image.height, image.width)}


def collate(samples: list[tuple[dict[str, Any], int]]) -> dict[str, Any]:
    """Sorts the crops into a few groups by size, since each group is padded to its largest."""
    images, labels = zip(*samples, strict=True)
    by_size: dict[int, list[tuple[int, ...]]] = {}
    start = 0  # among all of the batch's decoded bytes
    for place, image in enumerate(images):
        _, _, height, width, _, rows, columns = image["crop"]
        by_size.setdefault(max(height, width, SIZE).bit_length(), []).append((place, start, *image["crop"]))
        start += 3 * rows * columns
    groups = [torch.tensor(group).T for group in by_size.values()]
    return {
        "files": torch.frombuffer(bytearray().join(image["file"] for image in images), dtype=torch.uint8),
        "lengths": [len(image["file"]) for image in images],
        "groups": groups,
        "padded": [[-(-int(length.max()) // 8) * 8 for length in group[4:6]] for group in groups],
        "labels": torch.tensor(labels),
    }


def resize_weights(lengths: torch.Tensor, padded: int) -> torch.Tensor:
    """For each length, the matrix of an antialiased bilinear resize to SIZE."""
    scales = lengths.view(-1, 1, 1) / SIZE
    sources = torch.arange(0.5, padded, device=lengths.device)
    centres = torch.arange(0.5, SIZE, device=lengths.device).view(-1, 1) * scales
    weights = (1 - (sources - centres).abs() / scales.clamp(min=1)).clamp(min=0) * (sources < lengths.view(-1, 1, 1))
    return (weights / weights.sum(2, keepdim=True)).to(torch.float16 if lengths.is_cuda else torch.float32)


def resized_crops(decoded: torch.Tensor, group: torch.Tensor, padded_height: int, padded_width: int) -> torch.Tensor:
    """With two matrix products for the group. A resize for each image would keep the thread busy for longer."""
    _, start, top, left, height, width, flip, rows, columns = group.reshape(len(group), -1, 1, 1)
    channel, row = torch.arange(3, device=group.device).view(-1, 1), torch.arange(padded_height, device=group.device)
    row_starts = start + (channel * rows + top + row.minimum(height - 1)) * columns + left
    down, across = resize_weights(height, padded_height), resize_weights(width, padded_width)
    crops = decoded.unfold(0, padded_width, 1)[row_starts].to(down.dtype)  # the padding has no weight
    across = torch.where(flip == 1, across.flip(1), across)
    return down.unsqueeze(1) @ (crops.flatten(1, 2) @ across.mT).unflatten(1, (3, -1))


def decode(batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The decoder takes the files from the CPU, and puts the pixels where the labels are."""
    files, device = list(batch["files"].split(batch["lengths"])), batch["labels"].device
    images = torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device=device)
    padding = images[0].new_zeros(max(width for _, width in batch["padded"]))
    decoded = torch.cat([*map(torch.flatten, images), padding])
    pixels = torch.empty(len(files), 3, SIZE, SIZE, device=device)
    for group, padded in zip(batch["groups"], batch["padded"], strict=True):
        pixels[group[0]] = resized_crops(decoded, group, *padded).float()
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
