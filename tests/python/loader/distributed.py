"""Run by torchrun: each rank checks its shard and resumes it, alone, under Accelerate and under Lightning."""

import sys

import torch
import torch.distributed
from rows import TensorStream
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset

import cuev.torch
from compare import assert_same


def epochs(loader, sampler=None):
    seen = []
    for epoch in range(2):
        if sampler is not None:
            sampler.set_epoch(epoch)
        seen.append([batch for (batch,) in loader])
    return seen


def check_shards_are_disjoint(batches):
    shards = [None, None]
    torch.distributed.all_gather_object(shards, torch.cat(batches).tolist())
    assert sorted(shards[0] + shards[1]) == list(range(40))


def shared_by_rank_0(value):
    torch.distributed.broadcast_object_list(box := [value])
    return box[0]


class Shard(IterableDataset):
    def __iter__(self):
        return ((number,) for number in range(torch.distributed.get_rank(), 40, 2))


def check_every_rank_resumes_from_rank_0s_state(dataset, device):
    for make in lambda: {"dataset": dataset, "sampler": DistributedSampler(dataset)}, lambda: {"dataset": Shard()}:
        loader, resumed = (cuev.torch.DataLoader(**make(), batch_size=4, num_workers=1, device=device) for _ in "ab")
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(3)
        batches = iter(loader)
        next(batches), next(batches)
        state = shared_by_rank_0(loader.state_dict())
        torch.manual_seed(torch.distributed.get_rank() + 50)
        resumed.load_state_dict(state)
        assert (torch.initial_seed() == 51) == (torch.distributed.get_rank() == 1)  # ranks seeded apart stay apart
        assert_same(list(resumed), rest := list(batches), device)
        assert len(rest) == 3


def check_accelerate_resumes(dataset, folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    for arguments in {"dataset": dataset, "shuffle": True}, {"dataset": TensorStream(40)}:  # it dispatches the second
        runs = []
        for is_resumed in False, True:
            torch.manual_seed(torch.distributed.get_rank() + 10 * is_resumed)
            accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
            loader = accelerator.prepare(cuev.torch.DataLoader(**arguments, batch_size=4, num_workers=1))
            if is_resumed:
                accelerator.load_state(folder)
            runs.append(seen := [])
            for _ in range(2):
                for (batch,) in loader:
                    seen.append(batch.tolist())
                    if len(seen) == 2 and not is_resumed:
                        accelerator.save_state(folder)
        assert len(runs[0]) == 10
        assert runs[1] == runs[0][2:]


def check_lightning_resumes(dataset, folder):
    """It gives each rank a sampler, and all of them the state of rank 0."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.seen.append(batch[0].tolist())
            return self.layer(batch[0].float()[:, None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    def fit(checkpoint):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=7, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[saver], **quiet
        )
        loader = cuev.torch.DataLoader(dataset, 4, shuffle=True, num_workers=1, device="cpu")
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        return model.seen

    whole = fit(None)
    assert len(whole) == 15
    assert fit(f"{folder}/step=7.ckpt") == whole[7:]


def main(device, folder):
    from accelerate import Accelerator

    torch.distributed.init_process_group("gloo")
    dataset = TensorDataset(torch.arange(40))
    sampler = DistributedSampler(dataset)
    arguments = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    ours = epochs(cuev.torch.DataLoader(dataset, sampler=sampler, device=device, **arguments), sampler)
    assert_same(ours, epochs(torch.utils.data.DataLoader(dataset, sampler=sampler, **arguments), sampler), device)
    assert not torch.equal(torch.cat(ours[0]), torch.cat(ours[1]))
    check_shards_are_disjoint(ours[1])

    check_every_rank_resumes_from_rank_0s_state(dataset, device)

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    torch.manual_seed(1)
    theirs = epochs(accelerator.prepare(torch.utils.data.DataLoader(dataset, shuffle=True, **arguments)))
    torch.manual_seed(1)
    prepared = cuev.torch.accelerate(
        accelerator.prepare(cuev.torch.DataLoader(dataset, shuffle=True, **arguments)), device=device
    )
    ours = epochs(prepared)
    assert_same(ours, theirs, device)
    assert prepared.stats().batches == 5
    check_shards_are_disjoint(ours[1])
    check_accelerate_resumes(dataset, folder)
    check_lightning_resumes(dataset, folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
