"""A shared loader's trainers come, go, stop and die, and so does its server."""

import itertools
import os
import signal
import subprocess
import time

import pytest
import torch
from sharing import NAME, Flag, attach, epoch_of, number_of, numbered, numbers, start_server, start_trainer
from watching import is_running

import cuev
import cuev.torch
from helpers import ask, finish, is_listening, start, wait_until


def stop_self():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_until_stopped(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


def wait_until_held_up(server, pid):
    wait_until(lambda: any(pid in wait["blockers"] for wait in ask("why", server.pid)["waits"]))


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


def test_one_that_leaves_its_loop_early_holds_nobody_up_and_can_come_back(device):
    in_second_epoch = Flag()
    server = start_server(device, consumers=2, epochs=3)

    def leave_early():
        loader = attach(device)
        for _ in loader:
            break
        in_second_epoch.wait()
        assert numbers(loader) == epoch_of(2)

    leaver = start(leave_early)
    loader = attach(device)
    assert numbers(loader) == epoch_of(0)
    batches = iter(loader)
    first = next(batches)
    in_second_epoch.set()
    wait_until(lambda: any(wait["name"] == NAME for wait in ask("why", leaver.pid)["waits"]))
    assert [numbers([first, *batches]), numbers(loader)] == [epoch_of(1), epoch_of(2)]
    finish(leaver)
    finish(server)


@pytest.mark.parametrize("steps", [3, 20])
def test_those_that_all_stop_at_the_same_step_miss_no_epoch(steps):
    server = start_server("cpu", consumers=2, epochs=2)

    def hurry():
        loader = attach("cpu")
        assert [numbers(itertools.islice(loader, steps)) for _ in range(2)] == [epoch_of(0, steps), epoch_of(1, steps)]

    other = start(hurry)
    loader = attach("cpu")
    assert numbers(itertools.islice(loader, steps)) == epoch_of(0, steps)

    def has_long_waited_for_us():
        return any(os.getpid() in wait["blockers"] and wait["seconds"] > 1 for wait in ask("why", server.pid)["waits"])

    wait_until(has_long_waited_for_us)
    assert numbers(loader) == epoch_of(1)
    finish(other)
    finish(server)


@pytest.mark.parametrize("evict_after", [None, 30])
def test_one_that_leaves_just_before_the_end_holds_up_no_slower_one(evict_after):
    server = start_server("cpu", numbered(4), consumers=2, epochs=2, evict_after=evict_after)
    has_left = Flag()

    def lag():
        loader = attach("cpu")
        batches = iter(loader)
        first = next(batches)
        has_left.wait()
        keep_waiting(server, 0.6)
        assert [numbers([first, *batches]), numbers(loader)] == [epoch_of(0, 4), epoch_of(1, 4)]

    slow, loader = start(lag), attach("cpu")
    assert numbers(itertools.islice(loader, 3)) == epoch_of(0, 3)
    has_left.set()
    finish(slow)
    finish(server)
    with pytest.raises(cuev.EndOfStream):  # and not Evicted
        list(loader)


def test_a_sole_trainer_that_has_left_its_loop_holds_up_no_newcomer():
    server = start_server("cpu", epochs=2)
    loader = attach("cpu")
    assert number_of(next(iter(loader))) == 0
    finish(start_trainer("cpu", [1]))
    finish(server)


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
    assert number_of(next(kept)) == 0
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
        return [(wait["pid"], wait["cause"], wait["blockers"]) for wait in ask("why", other.pid)["waits"]]

    wait_until(lambda: chain() == [(other.pid, "not_issued", [server.pid]), (server.pid, "stopped", [stopped.pid])])
    os.kill(stopped.pid, signal.SIGCONT)
    for process in stopped, other, server:
        finish(process)


@pytest.mark.parametrize("where", ["before its first loop", "while it copies a batch", "between two epochs"])
def test_an_evicted_trainer_gets_no_torn_batch_and_the_rest_lose_none(device, where):
    server = start_server(device, consumers=2, epochs=2, evict_after=4)

    def pause():
        torch.zeros(1, device=device)
        loader, got = attach(device), []
        contents = cuev.torch._delivery._contents

        def stop_with_the_slot_in_hand(*arguments):
            if len(got) == 2:
                stop_self()
            return contents(*arguments)

        if where == "while it copies a batch":
            cuev.torch._delivery._contents = stop_with_the_slot_in_hand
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

    def succeed_it():
        lost.wait()
        cuev.torch.serve(numbered(), NAME, device=device)

    successor = start(succeed_it)
    loader = attach(device)
    every = itertools.chain.from_iterable([loader, loader])
    got = numbers(itertools.islice(every, batches))
    server.kill()
    wait_until(lambda: not is_running(server.pid))
    with pytest.raises(cuev.PeerLost, match=f"lost the server of '{NAME}'.*{server.pid}"):
        got.extend(map(number_of, every))
    assert got == epoch_of(0, len(got))
    with pytest.raises(cuev.NotFound, match="has ended"):
        cuev.torch.attach(NAME, timeout=0)
    lost.set()
    assert numbers(attach(device)) == epoch_of(0)
    finish(successor)


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["counter", "ipc"])
def test_a_server_killed_with_a_batch_unfinished_gives_no_batch_and_no_stuck_stream(kind):
    def batches():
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
        assert got == [1]

    server, trainer = start_server("cuda", batches(), kind=kind), start(train)

    def waits_for_the_second():
        channels = [row for row in ask("list")["channels"] if row["name"].endswith("/gpu")]
        return any((row["issued"], row["completed"]) == (2, 1) and row["waiters"] for row in channels)

    wait_until(waits_for_the_second)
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
        with pytest.raises(cuev.PeerLost, match=r"it raised KeyError\('no such label'\)"):
            got.extend(loop)
    assert got == [1]
    finish(server)


def test_the_epoch_ends_with_no_daemon_and_the_next_uses_a_new_one(daemon, device):
    server = start_server(device, epochs=2)
    loader = attach(device)
    batches = iter(loader)
    first = next(batches)
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(daemon.pid))
    assert numbers([first, *batches]) == epoch_of(0)
    with subprocess.Popen(["cuevd", "--log-level", "error"]) as successor:
        try:
            wait_until(lambda: is_listening(os.environ["CUEV_SOCKET"]))
            assert numbers(loader) == epoch_of(1)
            finish(server)
        finally:
            successor.terminate()
