"""Accelerate, Hugging Face's `Trainer` and Lightning keep the loader, and resume in the middle of an epoch."""

import collections
import os
import warnings

import pytest
import resuming
import torch
from resuming import seed_all
from rows import TensorStream
from torch.utils.data import DistributedSampler, TensorDataset

import cuev
import cuev.torch
from compare import assert_same
from cuev.torch import DataLoader

pytestmark = pytest.mark.usefixtures("only_device")


def as_rows(samples):
    return torch.tensor(samples)


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))


def loader_of(kind, workers, **options):
    order = {"shuffle": True} if kind is resuming.Noisy and "sampler" not in options else {}
    return DataLoader(kind(), 3, num_workers=workers, collate_fn=as_rows, **order, **options)


@pytest.mark.parametrize("dataset", [TensorDataset(torch.arange(10)), TensorStream(10)], ids=["map", "iterable"])
def test_accelerate_keeps_the_loader_and_leaves_pytorchs_alone(device, dataset):
    pytest.importorskip("accelerate")
    from accelerate import Accelerator, skip_first_batches

    accelerator = Accelerator()
    prepared = accelerator.prepare(DataLoader(dataset, 4, num_workers=1))
    stock = accelerator.prepare(torch.utils.data.DataLoader(dataset, 4, num_workers=1))
    assert type(stock.base_dataloader) is torch.utils.data.DataLoader
    theirs = list(stock)
    assert_same(list(prepared), theirs, device)
    assert prepared.stats().batches == 3
    for source in prepared, DataLoader(dataset, 4):
        skipping = skip_first_batches(source, 1)
        assert_same(list(skipping), theirs[1:], device)
        assert skipping.stats().batches >= 2
    assert_same(list(cuev.torch.accelerate(stock)), theirs, device)
    assert stock.stats().batches == 3
    with pytest.raises(cuev.InvalidArgument, match=r"Accelerator\.prepare"):
        cuev.torch.accelerate(DataLoader(dataset))


def test_accelerate_keeps_the_extra_arguments(device):
    accelerator = pytest.importorskip("accelerate").Accelerator()
    dataset = TensorDataset(torch.arange(8), torch.arange(8))
    prepared = accelerator.prepare(
        DataLoader(dataset, 2, num_workers=1, keep_on_cpu=1, restart_workers=2, device_transform=tuple)
    )
    for loader in prepared, accelerator.skip_first_batches(prepared, 1), cuev.torch.accelerate(prepared):
        assert (loader.restart_workers, set(loader.base_dataloader.keep_on_cpu)) == (2, {1})
        assert {type(batch) for batch in loader} == {tuple}
        assert {(first.device.type, second.device.type) for first, second in loader} == {(device, "cpu")}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [resuming.Noisy, resuming.Stream, resuming.ResetsAtEnd])
def test_accelerate_resumes_from_every_step(device, kind, workers, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(seed, checkpoint=None, first_epoch=0):
        seed_all(seed)
        configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator, model, losses, saved = (
            accelerate.Accelerator(dataloader_config=configuration),
            small_model(),
            [],
            [],
        )
        optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(kind, workers))
        if checkpoint is not None:
            accelerator.load_state(checkpoint)
        for epoch in range(first_epoch, 2):
            for batch in loader:
                accelerator.backward(loss := model(batch).square().mean())
                optimizer.step(), optimizer.zero_grad()
                losses.append(loss.item())
                if checkpoint is None:
                    saved.append(
                        (accelerator.save_state(tmp_path / str(len(losses))), epoch + loader.end_of_dataloader)
                    )
        return losses, saved

    whole, saved = train(0)
    assert len(whole) == 10
    for done, (checkpoint, epoch) in enumerate(saved[:7], 1):
        assert train(done, checkpoint, epoch)[0] == whole[done:], f"after {done} steps"


def test_accelerate_keeps_a_state_that_was_loaded_before_prepare(device):
    accelerator, loader = pytest.importorskip("accelerate").Accelerator(), DataLoader(range(6), 2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert torch.cat(list(accelerator.prepare(loader))).tolist() == [2, 3, 4, 5]


def test_accelerate_skips_once_if_it_is_asked_in_both_ways(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(dataloader_config=configuration)
    next(iter(loader := accelerator.prepare(DataLoader(range(6), 2))))
    accelerator.load_state(accelerator.save_state(tmp_path))
    with pytest.warns(UserWarning, match="resumes without that call"):
        assert torch.cat([*accelerator.skip_first_batches(loader, 1), *loader]).tolist() == [2, 3, 4, 5, *range(6)]


def test_accelerate_says_when_a_checkpoint_has_another_loaders_state(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(dataloader_config=configuration)
    accelerator.prepare(DataLoader(range(4)))
    accelerator.save_state(tmp_path)
    for name, message in ("cuev_loader_0_rank_1.bin", "other ranks have theirs"), ("dl_state_dict.bin", "torchdata's"):
        next(tmp_path.glob("cuev_loader_*")).rename(tmp_path / name)
        with pytest.raises(cuev.InvalidArgument, match=message):
            accelerator.load_state(tmp_path)


@pytest.mark.slow
def test_hugging_faces_trainer_needs_one_line_and_resumes(device, tmp_path):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    torch.use_deterministic_algorithms(True)
    texts = torch.randint(50, (20, 8), generator=torch.Generator().manual_seed(0))
    dataset, loaders = [{"input_ids": text, "labels": text} for text in texts], []

    class Notes(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            loaders.append(type(accelerate.state.GradientState().active_dataloader.base_dataloader))

    def train(with_cuev, folder, checkpoint=None):
        transformers.set_seed(0)
        sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation="eager"))
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            save_steps=7,
            dataloader_num_workers=1,
            dataloader_pin_memory=False,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=dataset, eval_dataset=dataset, callbacks=[Notes()]
        )
        if with_cuev:
            cuev.torch.accelerate(trainer)
        loaders.clear()
        trainer.train(resume_from_checkpoint=checkpoint)
        return dict(model.state_dict()), trainer.evaluate()["eval_loss"]

    theirs = train(False, "theirs")
    assert loaders == [torch.utils.data.DataLoader] * 10
    assert_same(train(True, "ours"), theirs)
    assert loaders == [DataLoader] * 10
    assert_same(train(True, "resumed", str(tmp_path / "ours" / "checkpoint-7")), theirs)
    assert loaders == [DataLoader] * 3


def lightning_fit(device, loader, folder=None, checkpoint=None, fail_at=None, **options):
    """The batches that it trained on, and its checkpoints, each with how many batches came before it."""
    lightning, seen, saved = pytest.importorskip("lightning"), [], []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            if len(seen) == fail_at:
                raise FloatingPointError
            seen.append(batch.tolist())
            torch.rand(())  # as dropout on the CPU would
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    class Saver(lightning.Callback):
        def save(self, trainer, *_):
            if folder is not None:
                trainer.save_checkpoint(file := folder / f"{len(saved)}.ckpt")
                saved.append((len(seen), file))

        on_train_batch_end = on_train_epoch_end = on_exception = save

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=3, callbacks=[Saver()], **quiet, **options)
    try:
        trainer.fit(Model(), loader, ckpt_path=checkpoint)
    except FloatingPointError:
        assert fail_at is not None
    if folder is not None and fail_at is None:
        Saver().save(trainer)
    return seen, saved


LIGHTNING_LOADERS = {
    "map": lambda: loader_of(resuming.Noisy, 0),
    "workers": lambda: loader_of(resuming.Noisy, 2, sampler=DistributedSampler(range(resuming.LENGTH), 1, 0)),
    "iterable": lambda: loader_of(resuming.ResetsAtStart, 0),
    "iterable with workers": lambda: loader_of(resuming.Stream, 2, persistent_workers=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", LIGHTNING_LOADERS.values(), ids=LIGHTNING_LOADERS)
def test_lightning_resumes_from_every_checkpoint(device, make, tmp_path):
    seed_all(0)
    whole, saved = lightning_fit(device, make(), tmp_path)
    assert len(whole) == 15
    for done, checkpoint in [*saved[3:5], *saved[6:9]]:
        seed_all(done)
        assert lightning_fit(device, make(), checkpoint=checkpoint)[0] == whole[done:], checkpoint.name
    # From the end of an epoch, Lightning loads no state.
    assert len(lightning_fit(device, make(), checkpoint=saved[5][1])[0]) == 10


def indices(batches):
    return [[row[0] for row in batch] for batch in batches]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["workers", "iterable"])
def test_lightning_loses_no_batch_when_it_stops_early(device, name, tmp_path):
    make = LIGHTNING_LOADERS[name]
    whole = indices(lightning_fit(device, make())[0])
    _, saved = lightning_fit(device, make(), tmp_path, fail_at=2)
    assert indices(lightning_fit(device, make(), checkpoint=saved[-1][1])[0]) == whole[2:]
    limited, saved = lightning_fit(device, make(), tmp_path, limit_train_batches=2)
    resumed = lightning_fit(device, make(), checkpoint=saved[1][1], limit_train_batches=2)[0]
    assert indices(resumed) == indices(limited[2:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [LIGHTNING_LOADERS["workers"], lambda: loader_of(resuming.ResetsAtEnd, 0)], ids=["map", "iterable"]
)
def test_lightning_resumes_a_run_that_counts_steps(device, make, tmp_path):
    whole, saved = lightning_fit(device, make(), tmp_path, max_steps=12)
    for done, checkpoint in saved[4], saved[7]:
        assert indices(lightning_fit(device, make(), checkpoint=checkpoint, max_steps=12)[0]) == indices(whole[done:])
    after_fit = lightning_fit(device, make(), tmp_path, max_steps=2)[1][-1][1]
    assert indices(lightning_fit(device, make(), checkpoint=after_fit, max_steps=5)[0]) == indices(whole[2:5])


@pytest.mark.slow
def test_lightning_goes_on_with_a_changed_loader(device, tmp_path):
    _, saved = lightning_fit(device, loader_of(resuming.Noisy, 0), tmp_path)
    with pytest.warns(UserWarning, match="begins its epoch again, because num_workers was 0 and is 1"):
        assert len(lightning_fit(device, loader_of(resuming.Noisy, 1), checkpoint=saved[1][1])[0]) == 13
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the loader")
        assert len(lightning_fit(device, loader_of(resuming.Noisy, 1), checkpoint=saved[4][1])[0]) == 10


class WithDeque(resuming.ResetsAtEnd):
    def state_dict(self):
        return {"buffer": collections.deque()}


@pytest.mark.slow
def test_lightnings_checkpoint_stays_loadable_whatever_a_datasets_state_is(device, tmp_path):
    with pytest.warns(UserWarning, match="leaves out the loader's place"):
        checkpoint = lightning_fit(device, loader_of(WithDeque, 0), tmp_path, max_steps=2)[1][0][1]
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 1
