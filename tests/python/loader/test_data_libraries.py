"""Datasets and batches of other libraries arrive as with PyTorch's loader, and resume."""

import json

import pytest
import torch
from resuming import seed_all, stored

from compare import assert_same
from cuev.torch import DataLoader

pytestmark = pytest.mark.slow


def check_like_pytorchs_and_resumes(make, device, batches_per_epoch, **options):
    def two_epochs(loader):
        return [*loader, *loader]

    seed_all(0)
    theirs = two_epochs(torch.utils.data.DataLoader(make(), **options))
    assert len(theirs) == 2 * batches_per_epoch
    seed_all(0)
    loader, ours, states = DataLoader(make(), device=device, **options), [], []
    for batch in loader:
        ours.append(batch)
        states.append(stored(loader.state_dict()))
    states.append(stored(loader.state_dict()))
    assert_same([*ours, *loader], theirs, device)
    for done in 3, batches_per_epoch:
        (resumed := DataLoader(make(), device=device, **options)).load_state_dict(states[done - 1])
        assert_same(two_epochs(resumed), theirs[done:], device)
    (resumed := DataLoader(make(), device=device, **options)).load_state_dict(states[-1])
    assert_same(list(resumed), theirs[batches_per_epoch:], device)


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def test_hugging_faces_streaming_datasets(device, tmp_path, monkeypatch):
    for name, value in {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    datasets = pytest.importorskip("datasets")
    for shard in range(4):
        lines = [json.dumps({"number": 6 * shard + row, "text": "é" * row}) for row in range(6)]
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, tmp_path.glob("*.jsonl")))

    def make():
        stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return stream.map(lambda row: {"noise": torch.rand(2)})

    for workers in WORKERS:
        check_like_pytorchs_and_resumes(make, device, 6, batch_size=4, **workers)


def test_webdataset(device, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for row in range(6):
                writer.write({"__key__": f"{shard}-{row}", "npy": torch.rand(3).numpy(), "cls": row})

    def make():
        samples = webdataset.WebDataset(str(tmp_path / "{0..3}.tar"), shardshuffle=False)
        return samples.shuffle(5, seed=1).decode().to_tuple("__key__", "npy", "cls")

    for workers in WORKERS[:2]:
        check_like_pytorchs_and_resumes(make, device, 6, batch_size=4, **workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_pytorch_geometrics_batches(device, workers):
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyTorch Geometric needs torch.jit.script; ./dev test-oldest-torch runs this")
    geometric = pytest.importorskip("torch_geometric")

    def edges(nodes):
        return torch.randint(nodes, (2, 2 * nodes))

    def mixed(nodes):
        graph = geometric.data.HeteroData()
        graph["paper"].x, graph["paper", "cites", "paper"].edge_index = torch.rand(nodes, 3), edges(nodes)
        return graph

    plain = [geometric.data.Data(torch.rand(nodes, 3), edges(nodes), name=str(nodes)) for nodes in range(2, 10)]
    for graphs in plain, [mixed(nodes) for nodes in range(2, 10)]:
        collate = geometric.data.Batch.from_data_list
        ours = list(DataLoader(graphs, 3, num_workers=workers, collate_fn=collate, device=device))
        theirs = list(geometric.loader.DataLoader(graphs, 3))
        assert [type(batch) for batch in ours] == [type(batch) for batch in theirs]
        assert_same([batch.to_dict() for batch in ours], [batch.to_dict() for batch in theirs], device)
        assert_same(*([graph.to_dict() for graph in batches[1].to_data_list()] for batches in (ours, theirs)))

    def uses_a_file(graphs):
        return collate(graphs).x.is_shared()

    assert not any(DataLoader(plain, 3, num_workers=workers, collate_fn=uses_a_file))
