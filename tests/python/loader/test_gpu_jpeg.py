"""examples/gpu_jpeg.py, and the benchmark that is built on it."""

import importlib
import sys

import pytest
import torch
from forked import ROOT, run_benchmark

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("only_device")]

# In levels of 255, for each image. docs/gpu-loading.md states them.
MEAN_ERROR, WORST_ERROR = 1.5, 24


def write_pictures(folder):
    """Smooth colours under sharp edges, as in a photograph, of many sizes and kinds."""
    image, draw = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageDraw")
    kinds = [("RGB", "jpg", {}), ("RGB", "jpg", {"subsampling": 0}), ("RGB", "jpg", {"progressive": True})]
    kinds += [("L", "jpg", {}), ("CMYK", "jpg", {}), ("RGBA", "png", {})]
    for number, (mode, suffix, options) in enumerate(kinds * 4):
        colours = torch.randint(64, 192, (6, 8, 3), dtype=torch.uint8).numpy()
        picture = image.fromarray(colours).resize((201 + 37 * number, 700 - 19 * number))
        for row in range(0, picture.height, 23):
            draw.Draw(picture).line((0, row, picture.width, row + 40), "white", 2)
        (own := folder / str(number % 2)).mkdir(exist_ok=True)
        picture.convert(mode).save(own / f"{number}.{suffix}", quality=90, **options)


def test_the_example_gives_torchvisions_pixels_and_trains(device, tmp_path, capsys):
    torchvision = pytest.importorskip("torchvision")
    sys.path.append(str(ROOT / "examples"))
    example, transforms = importlib.import_module("gpu_jpeg"), torchvision.transforms
    torch.manual_seed(0)
    write_pictures(tmp_path)
    steps = [transforms.RandomResizedCrop(example.SIZE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    options = {"batch_size": 6, "shuffle": True, "num_workers": 2}
    torch.manual_seed(1)
    dataset = torchvision.datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    theirs = list(torch.utils.data.DataLoader(dataset, **options))
    torch.manual_seed(1)
    ours = list(example.loader_for(torchvision.datasets.ImageFolder(tmp_path, loader=example.read), **options))
    (pixels, labels), (expected, expected_labels) = (map(torch.cat, zip(*each, strict=True)) for each in (ours, theirs))
    assert (pixels.device.type, labels.tolist()) == (device, expected_labels.tolist())
    mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in (example.MEAN, example.DEVIATION))
    errors = ((pixels.cpu() * deviation + mean) * 255 - expected).abs().flatten(1)
    assert errors.mean(1).max() < MEAN_ERROR
    assert errors.max() < WORST_ERROR

    sys.argv[1:] = [str(tmp_path), "--workers", "1", "--batch-size", "12"]
    example.main()
    assert capsys.readouterr().out.startswith("epoch 0: loss ")


def test_the_benchmark_runs(device):
    pytest.importorskip("torchvision")
    only = "" if device == "cpu" else "second stream|device_transform|gpu-uint8/cuev"
    output = run_benchmark("training_speed", "--quick", "--only", only)
    assert "device_transform" in output
    assert len(output.partition("setting\n")[2].splitlines()) == (7 if device == "cpu" else 3)
