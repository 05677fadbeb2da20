"""Run by torchrun: each rank checks its shard against the stock loader's, alone and under Accelerate."""

import sys

import torch
import torch.distributed
from torch.utils.data import DistributedSampler, TensorDataset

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


def main(device):
    from accelerate import Accelerator

    torch.distributed.init_process_group("gloo")
    dataset = TensorDataset(torch.arange(40))
    sampler = DistributedSampler(dataset)
    arguments = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    ours = epochs(cuev.torch.DataLoader(dataset, sampler=sampler, device=device, **arguments), sampler)
    assert_same(ours, epochs(torch.utils.data.DataLoader(dataset, sampler=sampler, **arguments), sampler), device)
    assert not torch.equal(torch.cat(ours[0]), torch.cat(ours[1]))
    check_shards_are_disjoint(ours[1])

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
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
