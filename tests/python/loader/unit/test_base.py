import signal
from types import SimpleNamespace

import pytest
import torch

import cuev
from cuev.torch._base import host_copy, native_calls
from cuev.torch._base.interrupts import is_interruption
from cuev.torch._base.sampler_keys import NO_KEY, SamplerKeys


def raised_by(function):
    try:
        function()
    except BaseException as error:
        return error
    pytest.fail("it did not raise")


def test_a_handlers_exception_is_an_interruption_and_the_codes_own_is_not():
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    assert is_interruption(raised_by(lambda: signal.raise_signal(signal.SIGUSR1)))
    assert is_interruption(KeyboardInterrupt())
    assert not is_interruption(raised_by(lambda: 1 / 0))


def test_a_draw_into_the_same_list_gives_the_same_key():
    keys, drawn = SamplerKeys(iter("ab")), []
    assert [keys.draw(drawn), keys.draw(drawn), keys.draw([]), keys.draw([])] == ["a", "a", "b", NO_KEY]
    keys.check_none_is_lost()


def test_an_interrupted_sampler_does_not_look_finished():
    def sampler():
        raise KeyboardInterrupt
        yield

    keys = SamplerKeys(sampler())
    with pytest.raises(KeyboardInterrupt):
        keys.draw([])
    assert keys.draw([]) is NO_KEY
    with pytest.raises(cuev.Closed, match="sampler was interrupted"):
        keys.check_none_is_lost()


def test_only_like_samples_are_stacked_without_pytorchs_collation():
    def stack(samples):
        return host_copy.stack(samples, lambda count: torch.empty(count, dtype=torch.uint8))

    large = [torch.full((1 << 19,), number, dtype=torch.int32) for number in range(2)]
    strided = torch.arange(1 << 20, dtype=torch.int32)[::2]
    for samples in large, [large[0], strided], [torch.ones(9), torch.zeros(9)], [torch.tensor(1), torch.tensor(2)]:
        assert torch.equal(stack(samples), torch.stack(samples))
    for samples in [torch.ones(0)] * 2, [large[0], 1], [large[0], large[1].float()], [large[0], large[1][1:]], [1, 2]:
        assert stack(samples) is None


class FakeClient:
    """Its channels are numbers from 1."""

    def __init__(self):
        self.created = 0

    def create_channel(self, *_arguments, **_options):
        self.created += 1
        return self.created


def create_and_join(client, failures):
    def join(channel):
        if channel <= len(failures):
            raise failures[channel - 1]
        return channel

    return native_calls.create_and_join(client, join, slots=2, slot_bytes=8, metadata_bytes=8)


def test_a_channel_whose_daemon_dies_before_the_join_is_replaced_but_not_for_ever():
    assert create_and_join(FakeClient(), [cuev.DaemonLost, cuev.NotFound]) == 3
    with pytest.raises(cuev.DaemonLost):
        create_and_join(client := FakeClient(), [cuev.DaemonLost] * 9)
    assert client.created == 5


def test_a_creation_that_the_library_has_given_up_is_not_tried_again():
    errors = [cuev.DaemonLost("the first"), cuev.DaemonLost("another")]

    def create_channel(*_arguments, **_options):
        raise errors.pop(0)

    with pytest.raises(cuev.DaemonLost, match="the first"):
        create_and_join(SimpleNamespace(create_channel=create_channel), [])
