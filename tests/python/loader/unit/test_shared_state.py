import json
import pickle

import pytest
import torch

import cuev
from cuev.torch._shared.protocol.attributes import AttributeProxy, snapshot_of
from cuev.torch._shared.protocol.state import ServerState, TrainerState, decode_state, encode_state
from cuev.torch._shared.protocol.wording import reword_for_loader


def test_states_arrive_as_they_were_published():
    for state in ServerState(epoch=3, members={"a": 0}, failure="\N{SNAKE}"), TrainerState(pid=7, gpu="GPU-1"):
        assert decode_state(type(state), encode_state(state), "name") == state


def test_a_field_may_be_added_within_a_format():
    fields = json.loads(encode_state(TrainerState(pid=7, released=2))) | {"newer": 1}
    del fields["released"]
    assert decode_state(TrainerState, json.dumps(fields).encode(), "name") == TrainerState(pid=7)


def test_anything_else_is_refused_by_the_channels_name():
    for text in b"", b"\xff", b"[]", b"{}":
        with pytest.raises(cuev.InvalidArgument, match="'name' is not a shared loader's"):
            decode_state(ServerState, text, "name")
    with pytest.raises(cuev.InvalidArgument, match=r"'name' shares batches in format 2.*same release"):
        decode_state(ServerState, b'{"shared_loader": 2}', "name")


def test_a_channels_error_is_reworded_for_the_loader():
    lost = 'message 4 of channel "x/host" will not come: its producer, pid 7, died; a new producer needs a new channel'
    assert reword_for_loader(lost, "x") == "the server, pid 7, died"
    assert reword_for_loader('cannot open channel "x/host"', r"a\1") == r'cannot open loader "a\1"'


def test_a_proxy_has_plain_attributes_and_runs_no_property():
    class Dataset(list):
        @property
        def file(self):
            pytest.fail("the property was run")

    dataset = Dataset([0] * 5)
    dataset.targets, dataset.transform, dataset.dataset = torch.arange(5), lambda sample: sample, dataset
    snapshot = pickle.loads(pickle.dumps(snapshot_of(torch.utils.data.DataLoader(dataset, 2))))
    proxy = AttributeProxy(snapshot, "the loader")
    assert (len(proxy), proxy.batch_size, proxy.dataset.targets.tolist()) == (3, 2, [0, 1, 2, 3, 4])
    assert (len(proxy.dataset.dataset), repr(proxy.dataset)) == (5, "<the dataset of the loader>")
    assert not any(hasattr(proxy.dataset, name) for name in ("file", "transform", "append"))
