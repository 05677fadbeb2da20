"""Which epoch each loop over a shared loader gets."""

import itertools

import pytest
import torch
from sharing import (
    NAME,
    Flag,
    attach,
    epoch_of,
    number_of,
    numbered,
    numbers,
    start_server,
    start_trainer,
    wait_until_held_up,
)

import cuev
import cuev.torch
from helpers import ctl_json, finish, start, wait_until


def peek(loader):
    next(iter(loader)).neg_().sub_(1)


def peek_and_keep_the_iterator(loader):
    batches = iter(loader)
    next(batches)
    return batches


def peek_with_for(loader):
    for _ in loader:
        break


def peek_again_and_again(loader):
    for _ in range(3):
        peek(loader)
    peek_with_for(loader)
    peek_with_for(loader)


@pytest.mark.parametrize("look", [peek, peek_and_keep_the_iterator, peek_with_for, peek_again_and_again])
def test_a_peek_before_each_epoch_costs_no_batch(device, look):
    server, other = start_server(device, consumers=2, epochs=3), start_trainer(device, range(3))
    loader = attach(device)
    for epoch in range(3):
        _kept = look(loader)
        assert (numbers(loader), loader.epoch) == (epoch_of(epoch), epoch)
    finish(other)
    finish(server)


@pytest.mark.parametrize("length", [1, 20])
def test_all_can_peek_and_a_peek_waits_for_no_other_trainer(length):
    server = start_server("cpu", numbered(length), consumers=2, epochs=2)
    has_peeked = Flag()

    def train(is_first):
        loader = attach("cpu")
        if not is_first:
            has_peeked.wait()
        peek(loader)
        has_peeked.set()
        assert [numbers(loader), numbers(loader)] == [epoch_of(0, length), epoch_of(1, length)]

    for process in start(train, True), start(train, False), server:
        finish(process)


@pytest.mark.frameworks
def test_the_loop_after_a_peek_may_be_for_another_device():
    server = start_server("cuda")
    loader = attach("cpu")
    peek(loader)
    loader._device = "cuda"  # as when another GPU has become the current one
    batches = list(loader)
    assert all(batch.is_cuda for batch in batches)
    assert numbers(batches) == epoch_of(0)
    finish(server)


def test_peeks_that_are_meant_as_steps_warn_and_then_get_new_batches():
    server = start_server("cpu", epochs=4)
    loader = attach("cpu")
    with pytest.warns(UserWarning, match="keep one iterator"):
        assert [number_of(next(iter(loader))) for _ in range(6)] == [0, 0, 0, 100, 200, 300]
    loader.close()
    finish(server)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 18, 20])
def test_a_trainer_that_caps_its_steps_gets_every_epoch_however_slow(device, steps):
    server, other = start_server(device, consumers=2, epochs=3), start_trainer(device, range(3))
    loader = attach(device)
    peek(loader)
    for epoch in range(3):
        assert (numbers(itertools.islice(loader, steps)), loader.epoch) == (epoch_of(epoch, steps), epoch)
        if epoch == 0:
            wait_until_held_up(other, server.pid, 0.7)
    finish(other)  # though this one stays attached
    finish(server)


def test_the_error_after_the_last_epoch_names_a_loop_that_was_left_early():
    server = start_server("cpu", epochs=2)
    loader = attach("cpu")
    assert [numbers(itertools.islice(loader, 3)), numbers(loader)] == [epoch_of(0, 3), epoch_of(1)]
    with pytest.raises(cuev.EndOfStream, match=r"no epoch after 1.*after 3 batches of epoch 0"):
        list(loader)
    finish(server)


def test_a_server_can_begin_with_any_epoch():
    server = start_server("cpu", first_epoch=5, epochs=7, begun=2)
    loader = attach("cpu")
    assert [(numbers(loader), loader.epoch) for _ in range(2)] == [(epoch_of(5), 5), (epoch_of(6), 6)]
    finish(server)


@pytest.mark.parametrize("loader_type", [torch.utils.data.DataLoader, cuev.torch.DataLoader])
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["plain", "persistent"])
def test_a_resumed_server_shuffles_as_the_first_would_have(loader_type, has_generator, options):
    def seeded(loader_type, **extras):
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4) if has_generator else None
        return loader_type(range(30), 4, shuffle=True, generator=generator, **options, **extras)

    def serve():
        extras = {"device": "cpu"} if loader_type is cuev.torch.DataLoader else {}
        cuev.torch.serve(seeded(loader_type, **extras), NAME, device="cpu", first_epoch=2, epochs=4)

    server, original = start(serve), seeded(torch.utils.data.DataLoader)
    expected = [torch.cat(list(original)).tolist() for _ in range(4)]
    loader = attach("cpu")
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == expected[2:]
    finish(server)


def test_a_server_whose_loader_has_a_state_skips_no_epochs_again():
    def seeded():
        generator = torch.Generator().manual_seed(4)
        return cuev.torch.DataLoader(range(30), 4, shuffle=True, generator=generator, device="cpu")

    original = seeded()
    list(original)
    (resumed := seeded()).load_state_dict(original.state_dict())
    server = start_server("cpu", resumed, first_epoch=1, epochs=2, begun=1)
    assert torch.cat(list(attach("cpu"))).tolist() == torch.cat(list(original)).tolist()
    finish(server)


def test_a_server_that_lingers_gives_each_later_trial_every_epoch():
    server = start_server("cpu", epochs=2, linger=None)
    first = attach("cpu")
    assert [numbers(first), numbers(first)] == [epoch_of(0), epoch_of(1)]
    finish(start_trainer("cpu", [0, 1]))  # and the first, which is still attached, holds nobody up
    with pytest.raises(cuev.EndOfStream, match="more epochs"):
        list(first)
    assert server.is_alive()
    server.kill()


@pytest.mark.slow
def test_a_server_lingers_after_its_trainers_have_gone_but_only_for_so_long():
    server = start_server("cpu", epochs=None, linger=2, begun=2)
    with attach("cpu") as loader:
        assert numbers(loader) == epoch_of(0)
    wait_until(lambda: [wait["cause"] for wait in ctl_json("why", server.pid)["waits"]] == ["no_consumer"])
    with attach("cpu") as loader:
        assert numbers(loader) == epoch_of(0)
    finish(server)


class Stream:
    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        return (torch.full((9,), number) for number in itertools.islice(itertools.count(), self.length))


@pytest.mark.parametrize("options", [{}, {"epochs": None, "endless": True}], ids=["guessed", "told"])
def test_a_late_trainer_joins_an_endless_loader_at_the_next_batch(device, options):
    server = start_server(device, Stream(), begun=1, **options)
    under_way = Flag()

    def come_late():
        under_way.wait()
        loader = attach(device)
        first = number_of(next(iter(loader)))
        assert first >= 10
        assert numbers(itertools.islice(loader, 30)) == list(range(first, first + 30))

    late = start(come_late)
    with attach(device) as loader:
        for step, batch in enumerate(loader):
            assert number_of(batch) == step
            if step == 10:
                under_way.set()
            if not late.is_alive():
                break
    finish(late)
    finish(server)


def test_a_late_trainer_is_told_if_it_got_only_the_end_of_an_epoch():
    server = start_server("cpu", Stream(20))
    with attach("cpu") as first:
        batches = iter(first)
        assert numbers(itertools.islice(batches, 3)) == [0, 1, 2]
        late, got = attach("cpu"), []
    with pytest.raises(cuev.EndOfStream, match="joined it after"):
        got.extend(map(number_of, late))
    assert got == list(range(got[0], 20))
    finish(server)


def test_the_timeout_covers_the_wait_for_an_epoch_that_may_never_end():
    server = start_server("cpu", Stream(), epochs=2, begun=1)
    with attach("cpu") as first:
        batches = iter(first)
        assert numbers(itertools.islice(batches, 3)) == [0, 1, 2]
        late = cuev.torch.attach(NAME, "cpu", timeout=0.2)
        with pytest.raises(cuev.TimeoutError, match=f'epoch 0 of loader "{NAME}".*endless=True'):
            list(late)
        late.close()
    finish(server)
