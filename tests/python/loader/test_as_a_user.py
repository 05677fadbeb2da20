"""The loader among the libraries that people train with."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import TensorDataset

import cuev.torch
from compare import assert_same
from helpers import TIMEOUT

LOADERS = [torch.utils.data.DataLoader, cuev.torch.DataLoader]


@pytest.mark.slow
@pytest.mark.usefixtures("only_device")
def test_training_on_augmented_jpegs_gives_the_same_losses(device, tmp_path):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torchvision, image = pytest.importorskip("torchvision"), pytest.importorskip("PIL.Image")
    for number in range(48):
        (folder := tmp_path / f"class{number % 3}").mkdir(exist_ok=True)
        pixels = numpy.random.default_rng(number).integers(0, 128, (50 + number, 60, 3), dtype="uint8")
        pixels[..., number % 3] += 100
        image.fromarray(pixels).save(folder / f"{number}.jpg")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    dataset = torchvision.datasets.ImageFolder(tmp_path, v2.Compose(steps))
    torch.use_deterministic_algorithms(True)

    def train(make):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Conv2d(3, 4, 5, 3), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(400, 3)).to(
            device
        )
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        loader = make(dataset, batch_size=8, shuffle=True, num_workers=2, pin_memory=device == "cuda")
        for _ in range(4):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                losses.append(loss.detach())
        return torch.stack(losses).tolist()

    theirs, ours = map(train, LOADERS)
    assert ours == theirs
    assert sum(ours[-6:]) < sum(ours[:6])


@pytest.mark.slow
def test_a_batch_encoding_may_be_a_hundred_times_the_first(device):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1, "a": 2, "b": 3}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    texts = ["a b c " * (length - index) for length in (100, 50, 10_000, 70, 10_000, 9) for index in range(4)]
    arguments = {"num_workers": 2, "collate_fn": lambda batch: tokenizer(batch, padding=True, return_tensors="pt")}
    ours = list(cuev.torch.DataLoader(texts, 4, device=device, **arguments))
    assert {type(batch) for batch in ours} == {transformers.BatchEncoding}
    assert ours[2].input_ids.numel() == 100 * ours[0].input_ids.numel()
    assert ours[2].tokens(0)[:2] == ["a", "b"]
    assert_same([dict(batch) for batch in ours], [dict(batch) for batch in LOADERS[0](texts, 4, **arguments)], device)


@pytest.mark.slow
@pytest.mark.usefixtures("only_device")
def test_lightning_trains_to_the_same_weights_and_can_rebuild_the_loader(device):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return (self.layer(batch[0]) - batch[1]).square().mean()

        def predict_step(self, batch):
            return self.layer(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(make, **extra):
        lightning.seed_everything(0, workers=True)
        dataset, model = TensorDataset(torch.rand(32, 4), torch.rand(32, 1)), Model()
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=2, barebones=True)
        trainer.fit(model, make(dataset, 4, shuffle=True, num_workers=2, **extra))
        predictions = trainer.predict(model, make(dataset, 4, num_workers=1, **extra))
        return model.layer.weight.detach(), predictions, trainer.predict_dataloaders

    *theirs, _ = fit(LOADERS[0])
    *ours, rebuilt = fit(LOADERS[1], restart_workers=3)
    assert_same(ours, theirs)
    assert (type(rebuilt), rebuilt.restart_workers, rebuilt.stats().batches) == (LOADERS[1], 3, 8)
    assert type(rebuilt.batch_sampler) is not torch.utils.data.BatchSampler


@pytest.mark.slow
def test_torchrun_ranks_get_their_shards_and_resume_them(device, tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = Path(__file__).with_name("distributed.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun, "--nproc-per-node", "2", script, device, tmp_path], env=environment, check=True, timeout=2 * TIMEOUT
    )
