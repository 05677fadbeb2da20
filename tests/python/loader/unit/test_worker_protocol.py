import pickle

import torch

from compare import assert_same
from cuev.torch._workers import protocol
from cuev.torch._workers.protocol import ChannelChange


def test_a_key_arrives_as_it_was():
    for key in None, 3, [1, 2], [], ("name", 4), [torch.tensor([[5]], dtype=torch.int16)]:
        assert_same(pickle.loads(protocol.encode_key(key)), key)


def test_a_key_that_is_a_view_goes_without_its_base():
    assert len(protocol.encode_key(torch.arange(10_000)[:2])) < 500


def test_a_move_names_the_channel_and_whether_to_collate_in_place():
    for in_place in True, False:
        assert protocol.decode_move(protocol.encode_move(b"unnamed/1", in_place)) == (b"unnamed/1", in_place)


def test_a_channel_change_is_one_line():
    change = ChannelChange(41, protocol.encode_move(b"unnamed/1", True))
    assert ChannelChange.decoded(change.encoded().removesuffix(b"\n")) == change
    assert ChannelChange.failed(OSError("two\nlines")).encoded() == b"0 ftwo lines\n"


def test_a_task_names_its_samples_if_it_has_any():
    def samples(key):
        return protocol.describe_key(protocol.encode_key(key), most=3)

    assert [samples(key) for key in (None, [None, None])] == ["", ""]
    assert [samples(key) for key in (0, [1, 2, 3, 4])] == ["samples 0", "samples [1, 2, 3, ...]"]
