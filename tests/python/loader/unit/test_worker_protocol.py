import torch

from compare import assert_same
from cuev.torch._resume.progress import Step
from cuev.torch._workers import protocol
from cuev.torch._workers.protocol import ChannelChange
from cuev.torch._workers.task import Task


def test_a_task_is_its_length_and_then_its_number_and_key():
    for key in None, 3, [1, 2], [], ("name", 4), [torch.tensor([[5]], dtype=torch.int16)]:
        encoded = protocol.encode_task(7, key)
        assert protocol.TASK_LENGTH.unpack_from(encoded) == (len(encoded) - protocol.TASK_LENGTH.size,)
        assert_same(protocol.decode_task(encoded), (7, key))


def test_a_key_that_is_a_view_goes_without_its_base():
    assert len(protocol.encode_task(1, torch.arange(10_000)[:2])) < 500


def test_an_answer_ends_with_where_its_note_is_and_its_tasks_number():
    assert [protocol.numbers_in(each) for each in (b"b4096 4000 96 12", b"e 0 0 3")] == [(4000, 96, 12), (0, 0, 3)]


def test_a_move_names_the_channel_and_whether_to_collate_in_place():
    for in_place in True, False:
        assert protocol.decode_move(protocol.encode_move(b"unnamed/1", in_place)) == (b"unnamed/1", in_place)


def test_a_channel_change_is_one_line():
    change = ChannelChange(41, protocol.encode_move(b"unnamed/1", True))
    assert ChannelChange.decoded(change.encoded().removesuffix(b"\n")) == change
    assert ChannelChange.failed(OSError("two\nlines")).encoded() == b"0 ftwo lines\n"


def test_a_task_names_its_samples_if_it_has_any():
    def samples(key):
        return Task(1, Step(1, 0, protocol.encode_task(1, key))).samples(most=3)

    assert [samples(key) for key in (None, [None, None])] == ["", ""]
    assert [samples(key) for key in (0, [1, 2, 3, 4])] == ["samples 0", "samples [1, 2, 3, ...]"]
