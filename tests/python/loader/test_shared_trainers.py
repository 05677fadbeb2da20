"""A shared loader's trainers come, go, stop and die, and so does its server."""

import itertools
import multiprocessing
import os
import signal
import time

import pytest
import torch
from procfs import is_running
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
    stop_self,
    wait_until_held_up,
    wait_until_stopped,
)

import cuev
import cuev.torch
from cuev.torch._batch import slot_format
from helpers import ctl_json, finish, running_daemon, start, wait_until


def keep_waiting(server, seconds):
    """For a time limit to pass. The age that `why` shows will not do: on a busy machine, each poll starts it anew."""
    wait_until_held_up(server, os.getpid())
    time.sleep(seconds)


def test_a_late_trainer_starts_with_the_next_epoch():
    server = start_server("cpu", epochs=3)
    attached = Flag()

    def come_late():
        under_way.wait()
        loader = attach("cpu")
        attached.set()
        assert [numbers(loader), numbers(loader)] == [epoch_of(1), epoch_of(2)]

    under_way = Flag()
    late = start(come_late)
    loader = attach("cpu")
    batches = iter(loader)
    first = next(batches)
    under_way.set()
    attached.wait()
    assert [numbers([first, *batches]), numbers(loader), numbers(loader)] == [epoch_of(n) for n in range(3)]
    finish(late)
    finish(server)


def test_one_that_attaches_before_the_slowest_has_begun_an_epoch_gets_that_epoch():
    server = start_server("cpu", consumers=2)
    fast, slow = attach("cpu"), attach("cpu")
    assert number_of(next(iter(fast))) == 0
    fast.close()
    late = attach("cpu")
    assert number_of(next(iter(late))) == 0
    slow.close()
    assert numbers(late) == epoch_of(0)
    finish(server)


@pytest.mark.slow
def test_trainers_that_all_pause_in_an_epoch_are_not_evicted():
    server = start_server("cpu", consumers=2, evict_after=1)
    barrier = multiprocessing.Barrier(2)

    def train():
        loader = attach("cpu")
        barrier.wait()
        batches = iter(loader)
        got = numbers(itertools.islice(batches, 6))
        time.sleep(2)
        barrier.wait()
        assert got + numbers(batches) == epoch_of(0)

    for process in start(train), start(train), server:
        finish(process)


@pytest.mark.slow
@pytest.mark.parametrize("taken", [0, 1, 6])
def test_a_sole_trainer_is_not_evicted(taken):
    server = start_server("cpu", evict_after=0.05)
    batches = iter(attach("cpu"))
    got = numbers(itertools.islice(batches, taken))
    keep_waiting(server, 0.5)
    assert got + numbers(batches) == epoch_of(0)
    finish(server)


def test_one_that_keeps_a_newcomer_waiting_is_evicted():
    server = start_server("cpu", epochs=2, evict_after=0.3)
    batches = iter(attach("cpu"))
    assert numbers(itertools.islice(batches, 3)) == epoch_of(0, 3)
    finish(start_trainer("cpu", [1]))
    with pytest.raises(cuev.Evicted, match=f'loader "{NAME}"'):
        next(batches)
    finish(server)


@pytest.mark.parametrize("how", ["killed", "exits", "closes"])
def test_one_that_goes_before_the_server_has_seen_it_holds_up_nobody(how):
    server = start_server("cpu", consumers=2)
    wait_until(lambda: any(wait["pid"] == server.pid for wait in ctl_json("why")["waits"]))
    os.kill(server.pid, signal.SIGSTOP)
    wait_until_stopped(server)

    def go():
        loader = attach("cpu")
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "closes":
            loader.close()

    start(go).join()
    loader = attach("cpu")
    os.kill(server.pid, signal.SIGCONT)
    assert numbers(loader) == epoch_of(0)
    finish(server)


def test_the_server_returns_if_all_go_before_the_first_epoch():
    server = start_server("cpu", consumers=2, begun=0)
    for process in start(attach, "cpu"), start(attach, "cpu"), server:
        finish(process)


@pytest.mark.slow
def test_the_start_timeout_ends_the_wait_for_one_that_never_attaches():
    def serve():
        with pytest.raises(cuev.TimeoutError, match=f'no trainer attached to loader "{NAME}2"'):
            cuev.torch.serve([1], f"{NAME}2", device="cpu", start_timeout=0)
        with pytest.warns(UserWarning, match="starts with 1 of its 2 trainers: 1 did not attach"):
            cuev.torch.serve([1], NAME, device="cpu", consumers=2, start_timeout=1.5)

    server = start(serve)
    assert list(attach("cpu")) == [1]
    finish(server)


@pytest.mark.slow
def test_a_pause_between_epochs_that_holds_nobody_up_evicts_nobody():
    server = start_server("cpu", epochs=2, evict_after=2)
    loader = attach("cpu")
    assert numbers(loader) == epoch_of(0)
    keep_waiting(server, 2.5)
    assert numbers(loader) == epoch_of(1)
    finish(server)


def test_a_new_loop_takes_the_place_of_one_that_is_kept():
    server = start_server("cpu", epochs=5, begun=2)
    loader = attach("cpu")
    iter(loader)
    kept = iter(loader)
    assert [number_of(next(kept)), number_of(next(kept))] == [0, 1]
    assert numbers(loader) == epoch_of(1)
    with pytest.raises(cuev.Closed, match="later loop"):
        next(kept)
    loader.close()
    with pytest.raises(cuev.Closed, match="is closed"):
        iter(loader)
    finish(server)


@pytest.mark.parametrize("batches", [0, 3, 20])
def test_a_killed_trainer_costs_the_rest_no_batch(device, batches):
    there = Flag()
    server = start_server(device, consumers=2, epochs=2)

    def hang():
        loader = attach(device)
        kept = iter(loader)
        list(itertools.islice(kept, batches))
        there.set()
        signal.pause()

    victim, survivor = start(hang), start_trainer(device, [0, 1])
    there.wait()
    wait_until_held_up(server, victim.pid)
    victim.kill()
    finish(survivor)
    finish(server)


def test_a_stopped_trainer_holds_up_the_rest_and_why_names_it():
    server = start_server("cpu", consumers=2)

    def pause():
        batches = iter(attach("cpu"))
        first = next(batches)
        stop_self()
        assert numbers([first, *batches]) == epoch_of(0)

    stopped, other = start(pause), start_trainer("cpu", [0])
    wait_until_stopped(stopped)

    def chain():
        return [(wait["pid"], wait["cause"], wait["blockers"]) for wait in ctl_json("why", other.pid)["waits"]]

    wait_until(lambda: chain() == [(other.pid, "not_issued", [server.pid]), (server.pid, "stopped", [stopped.pid])])
    os.kill(stopped.pid, signal.SIGCONT)
    for process in stopped, other, server:
        finish(process)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["before its first loop", "while it copies a batch", "between two epochs"])
def test_an_evicted_trainer_gets_no_torn_batch_and_the_rest_lose_none(device, where):
    server = start_server(device, consumers=2, epochs=2, evict_after=4)

    def pause():
        torch.zeros(1, device=device)
        loader, got = attach(device), []
        read_index = slot_format.read_index

        def stop_with_the_slot_in_hand(*arguments):
            if len(got) == 2:
                stop_self()
            return read_index(*arguments)

        if where == "while it copies a batch":
            slot_format.read_index = stop_with_the_slot_in_hand
        elif where == "between two epochs":
            got.extend(numbers(loader))
            stop_self()
        else:
            stop_self()
        for _ in range(2):
            with pytest.raises(cuev.Evicted, match="evict_after"):
                got.extend(map(number_of, loader))
        assert got == epoch_of(0, {"before its first loop": 0, "while it copies a batch": 3}.get(where, 20))

    stopped = start(pause)
    torch.zeros(1, device=device)
    loader = attach(device)
    assert [numbers(loader), numbers(loader)] == [epoch_of(0), epoch_of(1)]
    finish(server)
    wait_until_stopped(stopped)
    os.kill(stopped.pid, signal.SIGCONT)
    finish(stopped)


@pytest.mark.parametrize("batches", [3, 20])
def test_trainers_of_a_killed_server_get_what_was_sent_and_can_attach_to_the_next(device, batches):
    server = start_server(device, numbered(num_workers=1), epochs=2)
    lost = Flag()

    def serve_again():
        lost.wait()
        cuev.torch.serve(numbered(), NAME, device=device)

    successor = start(serve_again)
    loader = attach(device)
    every = itertools.chain.from_iterable([loader, loader])
    got = numbers(itertools.islice(every, batches))
    server.kill()
    wait_until(lambda: not is_running(server.pid))
    with pytest.raises(cuev.PeerLost, match=f'lost the server of loader "{NAME}" in epoch 0.*{server.pid}'):
        got.extend(map(number_of, every))
    assert got == epoch_of(0, len(got))
    with pytest.raises(cuev.NotFound, match=f'loader "{NAME}" has (ended|no server)'):
        cuev.torch.attach(NAME, timeout=0)
    lost.set()
    assert numbers(attach(device)) == epoch_of(0)
    finish(successor)


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["counter", "ipc"])
def test_a_server_killed_with_a_batch_unfinished_gives_no_batch_and_no_stuck_stream(kind):
    def batches():
        yield torch.full((1000,), 0, device="cuda")  # the first goes through the host
        yield torch.full((1000,), 1, device="cuda")
        unfinished = torch.full((1000,), 2, device="cuda")
        torch.cuda._sleep(100_000_000_000)
        yield unfinished
        signal.pause()

    def train():
        got = []
        with pytest.raises(cuev.PeerLost, match="unfinished"):
            got.extend(map(number_of, attach("cuda")))
        torch.cuda.synchronize()
        assert got == [0, 1]

    server, trainer = start_server("cuda", batches(), kind=kind), start(train)

    def waits_for_the_last():
        channels = [row for row in ctl_json("list")["channels"] if row["name"].endswith("/gpu")]
        return any((row["issued"], row["completed"]) == (2, 1) and row["waiters"] for row in channels)

    wait_until(waits_for_the_last)
    server.kill()
    finish(trainer)


def test_the_loaders_exception_ends_the_server_and_reaches_the_trainers():
    def batches():
        yield 1
        raise KeyError("no such label")

    def serve():
        with pytest.raises(KeyError):
            cuev.torch.serve(batches(), NAME, device="cpu")

    server, got = start(serve), []
    loop = iter(attach("cpu"))
    for _ in range(2):  # it never looks finished
        with pytest.raises(cuev.PeerLost, match="it raised KeyError: 'no such label'"):
            got.extend(loop)
    assert got == [1]
    finish(server)


@pytest.mark.parametrize("padding", ["", "\N{SNAKE}" * 50_000], ids=["short", "long"])
def test_trainers_get_the_message_of_a_workers_exception_from_under_any_traceback(padding):
    def descend(depth):
        if depth == 0:
            raise ValueError(f"row 7 {padding}has no label")
        return again(depth - 1)

    def again(depth):
        return descend(depth)

    def serve():
        with pytest.raises(ValueError, match="row 7"):
            cuev.torch.serve(
                torch.utils.data.DataLoader([200], None, num_workers=1, collate_fn=descend), NAME, device="cpu"
            )

    server = start(serve)
    with pytest.raises(cuev.PeerLost, match=r"(?s)in epoch 0.*ValueError: row 7 .*has no label$"):
        list(attach("cpu"))
    finish(server)


def test_a_peeked_epoch_goes_on_through_a_new_daemon(daemon):
    server = start_server("cpu")
    loader = attach("cpu")
    next(iter(loader))
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon.pid))
    with running_daemon():
        assert numbers(loader) == epoch_of(0)
        finish(server)


def test_the_epoch_ends_with_no_daemon_and_the_next_uses_a_new_one(daemon, device):
    server = start_server(device, epochs=2)
    loader = attach(device)
    batches = iter(loader)
    got = numbers(itertools.islice(batches, 2))
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon.pid))
    assert got + numbers(batches) == epoch_of(0)
    with running_daemon():
        assert numbers(loader) == epoch_of(1)
        finish(server)
