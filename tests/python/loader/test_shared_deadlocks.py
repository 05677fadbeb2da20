"""Trainers that share several loaders."""

import itertools
import multiprocessing
import threading
import time

import pytest
from sharing import attach, epoch_of, numbers, start_server

import cuev.torch
from helpers import TIMEOUT, finish, start


@pytest.mark.slow
@pytest.mark.parametrize("evict_after", [None, 0.5])
@pytest.mark.parametrize("count", [2, 3])
def test_a_cycle_ends_in_an_error_that_names_it(count, evict_after):
    names = [f"ring{index}" for index in range(count)]
    servers = [start_server("cpu", name=name, consumers=2, evict_after=evict_after) for name in names]
    errors, barrier = multiprocessing.Queue(), multiprocessing.Barrier(count)

    def train(index):
        errors.put(None)  # its thread is no reason for doubt
        with attach("cpu", names[index]) as own, attach("cpu", names[index - 1]):
            barrier.wait()
            try:
                assert numbers(own) == epoch_of(0)
            except cuev.torch.Deadlock as error:
                errors.put(str(error))

    began, trainers = time.monotonic(), [start(train, index) for index in range(count)]
    text = next(filter(None, iter(lambda: errors.get(timeout=TIMEOUT), "")))
    assert time.monotonic() - began < 25
    assert all(f'epoch 0 of loader "{name}"' in text for name in names)
    assert all(f"pid {trainer.pid}" in text for trainer in trainers)
    for process in trainers + servers:
        finish(process)


def test_a_trainer_that_waits_for_itself_is_told_and_can_go_on():
    server = start_server("cpu", consumers=2)
    batches, idle, got = iter(attach("cpu")), attach("cpu"), []
    with pytest.raises(cuev.torch.Deadlock, match="attached twice"):
        got.extend(batches)
    idle.close()
    assert numbers([*got, *batches]) == epoch_of(0)
    finish(server)


def start_two_servers():
    return [start_server("cpu", name=name, consumers=2, epochs=count) for name, count in (("fit", 1), ("check", 4))]


@pytest.mark.slow
def test_trainers_that_validate_at_the_same_steps_share_both_loaders():
    def train(is_slow):
        fit, check = attach("cpu", "fit"), attach("cpu", "check")
        if is_slow:
            next(iter(check))
        for step, _ in enumerate(fit, 1):
            if step % 5 == 0:
                time.sleep(0.4 * is_slow)
                assert numbers(check) == epoch_of(step // 5 - 1)

    for process in [*start_two_servers(), start(train, True), start(train, False)]:
        finish(process)


@pytest.mark.slow
@pytest.mark.parametrize("taken", [0, 3])
def test_a_loader_that_another_thread_will_use_closes_no_cycle(taken):
    def validate_first():
        fit, check = attach("cpu", "fit"), attach("cpu", "check")
        assert [numbers(check) for _ in range(4)] == [epoch_of(epoch) for epoch in range(4)]
        assert numbers(fit) == epoch_of(0)

    servers, other = start_two_servers(), start(validate_first)
    fit, check, got = attach("cpu", "fit"), attach("cpu", "check"), []

    def validate():
        batches = iter(check)
        first = numbers(itertools.islice(batches, taken))
        time.sleep(4.5)  # longer than any trainer takes to raise
        got.extend([first + numbers(batches), *(numbers(check) for _ in range(3))])

    (thread := threading.Thread(target=validate, daemon=True)).start()
    assert numbers(fit) == epoch_of(0)
    thread.join()
    assert got == [epoch_of(epoch) for epoch in range(4)]
    for process in [other, *servers]:
        finish(process)
