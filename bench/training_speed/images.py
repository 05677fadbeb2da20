"""Writes the JPEG files that the jobs train on."""

import concurrent.futures
import functools
import multiprocessing
import random
from pathlib import Path

import torch
from PIL import Image


def _write(folder: Path, number: int) -> None:
    """As photographs in ImageNet are, most are near 500 by 375, some are upright, and a few are far larger."""
    chance = random.Random(number)
    longer = chance.randint(1000, 2000) if number % 100 == 99 else chance.randint(350, 650)
    size = [longer, round(longer * chance.uniform(0.6, 0.9))][:: -1 if chance.random() < 0.25 else 1]
    generator = torch.Generator().manual_seed(number)
    coarse = torch.randint(256, (size[1] // 8, size[0] // 8, 3), dtype=torch.uint8, generator=generator)
    (own := folder / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse.numpy()).resize((size[0], size[1])).save(own / f"{number}.jpg", quality=90)


def write_jpegs(folder: Path, count: int) -> Path:
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(functools.partial(_write, folder), range(count), chunksize=16))
    return folder
