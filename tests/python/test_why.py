"""What a stuck job says, when asked and by itself."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

import cuev
from helpers import ctl, ctl_json, finish, start, wait_until


def waits(count, *arguments):
    found = []

    def look():
        found[:] = ctl_json("why", *arguments)["waits"]
        return len(found) == count

    wait_until(look)
    return found


def test_follows_one_wait_through_its_causes(daemon):
    assert ctl("why") == "Nobody is waiting.\n"
    waiter = start(lambda: cuev.open_event("event", timeout=None).synchronize(2))
    [wait] = waits(1)
    assert (wait["pid"], wait["name"], wait["cause"]) == (waiter.pid, "event", "no_such_name")

    event = cuev.create_counter("event", keep=True)
    wait_until(lambda: waits(1)[0]["cause"] == "never_recorded")
    assert 'for ticket 2 of event "event": nobody has ever recorded it' in ctl("why")
    assert "is not waiting" in ctl("why", os.getpid())
    assert abs(wait["since"] + wait["seconds"] - time.time()) < 120

    recorder = start(lambda: (event.record(), signal.pause()))
    event.synchronize()
    [wait] = waits(1)
    assert (wait["cause"], wait["ticket"], wait["blockers"]) == ("not_issued", 2, [recorder.pid])
    assert f"the recorder, pid {recorder.pid} ({wait['program']}), has not issued it" in wait["text"]

    os.kill(recorder.pid, signal.SIGSTOP)
    wait_until(lambda: waits(1)[0]["cause"] == "stopped")
    event.record()
    finish(waiter)
    recorder.kill()
    assert ctl_json("why") == {"waits": [], "deadlocks": []}


def relay(awaited, recorded, recorder=True):
    mine = cuev.open_event(recorded, recorder=recorder)
    cuev.open_event(awaited).synchronize(1)
    mine.record()


def test_follows_a_chain_to_its_end(daemon):
    events = [cuev.create_counter(name, recorder=name == "a") for name in "abcd"]
    second, first, bystander = start(relay, "a", "b"), start(relay, "b", "c"), start(relay, "a", "d")
    wait_until(lambda: min(wait["seconds"] for wait in waits(3)) > 0.3)
    report = ctl_json("why", first.pid)
    chain = [(wait["pid"], wait["depth"], wait["blockers"]) for wait in report["waits"]]
    assert chain == [(first.pid, 0, [second.pid]), (second.pid, 1, [os.getpid()])]
    assert report["deadlocks"] == []
    events[0].record()
    for each in (first, second, bystander):
        finish(each)


@pytest.mark.parametrize("declared", [True, False])
def test_names_a_cycle_as_a_deadlock_which_break_ends(daemon, declared):
    for name in "abc":
        ctl("create", name)
    ring = [start(relay, awaited, recorded, declared) for awaited, recorded in ("ab", "bc", "ca")]
    wait_until(lambda: ctl_json("why")["deadlocks"])
    [deadlock] = ctl_json("why", ring[1].pid)["deadlocks"]
    assert (sorted(deadlock["pids"]), deadlock["certain"]) == (sorted(each.pid for each in ring), declared)
    assert ("Deadlock: " if declared else "Possible deadlock: ") in ctl("why")
    if declared:
        with cuev.open_event("a", recorder=True):
            assert ctl_json("why")["deadlocks"] == []
    ctl("break", "a")
    ring[0].join()
    assert ring[0].exitcode == 1
    for name in "bc":
        ctl("break", name)


@pytest.mark.slow
def test_a_threads_wait_shows_before_a_loops_and_recorders_of_one_event_form_a_cycle(daemon):
    event = cuev.create_counter("event")

    def wait():
        with cuev.open_event("event", recorder=True) as mine, cuev.Pollable(mine, 9):
            mine.synchronize(1)

    pair = [start(wait), start(wait)]
    wait_until(lambda: [(each["by"], each["seconds"] > 1.2) for each in waits(2)] == [("thread", True)] * 2)
    assert sorted(ctl_json("why")["deadlocks"][0]["pids"]) == sorted(each.pid for each in pair)
    event.record()


def test_waiters_for_one_late_recorder_are_no_deadlock(daemon):
    ctl("create", "late")
    for _ in range(2):
        start(lambda: cuev.open_event("late").synchronize())
    wait_until(lambda: min(wait["seconds"] for wait in waits(2)) > 0.3)
    assert ctl_json("why")["deadlocks"] == []
    ctl("record", "late")


def test_explains_a_channels_waits(daemon):
    channel = cuev.create_channel("batches", 8, slots=1)

    def produce():
        producer = channel.producer()
        for _ in range(2):
            producer.acquire().publish()
        with producer.acquire(), cuev.Pollable(producer):
            signal.pause()

    producer = start(produce)
    assert waits(1)[0]["cause"] == "no_consumer"
    consumer = channel.consumer()
    with consumer.receive():
        wait_until(lambda: waits(1)[0]["cause"] == "slot_held")
        assert f'a slot of channel "batches": a consumer, pid {os.getpid()} ' in ctl("why")
    consumer.receive().release()
    wait_until(lambda: waits(1)[0]["cause"] == "own_slot")
    with cuev.Pollable(consumer):
        wait = waits(2, os.getpid())[0]
        assert [wait[key] for key in ("by", "ticket", "cause", "blockers")] == ["loop", 3, "not_issued", [producer.pid]]
    producer.kill()
    with cuev.Pollable(idle := cuev.create_channel("idle", 8).consumer()), idle:
        wait_until(lambda: waits(1)[0]["cause"] == "no_producer")


def only_wait(pid):
    """A process's only wait, and what follows "for" in its sentence."""
    found = []

    def look():
        found[:] = [wait for wait in ctl_json("why")["waits"] if wait["pid"] == pid]
        return found

    wait_until(look)
    return found[0], found[0]["text"].partition(" for ")[2]


def test_a_described_wait_is_told_in_the_users_words(daemon):
    def train():
        consumer = cuev.open_channel("batches").consumer()
        consumer._describe("trainer", "worker 1 to load samples [20, 21]")
        consumer.receive()

    def load():
        elsewhere, producer = cuev.create_channel("other", 8).producer(), cuev.open_channel("batches").producer()
        elsewhere._describe("server", "")
        go_on.synchronize(1)
        producer._describe("worker 1", "")
        signal.pause()

    with cuev.create_channel("batches", 8), cuev.create_counter("go on") as go_on:
        trainer = start(train)
        alone = "worker 1 to load samples [20, 21]: the process that it needs has not come."
        wait_until(lambda: only_wait(trainer.pid)[1] == alone)

        worker = start(load)
        program = only_wait(trainer.pid)[0]["program"]
        lead = f"worker 1 to load samples [20, 21]: that is up to pid {worker.pid} ({program})"
        wait_until(lambda: only_wait(trainer.pid)[1] == f"{lead}, server.")
        go_on.record()
        wait_until(lambda: only_wait(trainer.pid)[1] == f"{lead}, worker 1.")
        os.kill(worker.pid, signal.SIGSTOP)
        wait_until(lambda: only_wait(trainer.pid)[1] == f"{lead}, worker 1, which is stopped.")
        wait = only_wait(trainer.pid)[0]
        assert [wait[key] for key in ("name", "ticket", "cause", "blockers")] == ["batches", 1, "stopped", [worker.pid]]
        assert wait["awaited"] == "worker 1 to load samples [20, 21]"
        trainer.kill()
        worker.kill()


def test_a_producers_words_cover_each_of_its_waits_and_nobody_elses(daemon):
    channel = cuev.create_channel("batches", 8, slots=1)

    def serve():
        producer = channel.producer()
        producer._describe("server", "a trainer")
        for _ in range(2):
            producer.acquire().publish()
        with producer.acquire(), cuev.Pollable(producer):
            signal.pause()

    server = start(serve)
    wait_until(lambda: only_wait(server.pid)[1] == "a trainer: the process that it needs has not come.")
    consumer = channel.consumer()
    with consumer.receive():
        wait_until(lambda: only_wait(server.pid)[0]["cause"] == "slot_held")
        wait, words = only_wait(server.pid)
        assert words == f"a trainer: that is up to pid {os.getpid()} ({wait['program']})."
    consumer.receive().release()
    wait_until(lambda: only_wait(server.pid)[1] == "a trainer: it is itself still using the memory that this needs.")
    with cuev.Pollable(consumer):
        wait = only_wait(os.getpid())[0]
        assert wait["awaited"] is None
        assert 'message 3 of channel "batches"' in wait["text"]
    server.kill()


def test_a_wait_that_is_made_in_slices_counts_from_the_first(daemon):
    event = cuev.create_counter()

    def poll():
        while not event.query():
            with contextlib.suppress(TimeoutError):
                event.synchronize(timeout=0.02)

    waiter = start(poll)
    wait_until(lambda: any(wait["seconds"] > 0.5 for wait in ctl_json("why")["waits"]))
    event.record()
    finish(waiter)


LONG_WAITS = """
import asyncio, threading, cuev

events = [cuev.create_counter(name) for name in ("thread", "any", "task")]
consumer = cuev.create_channel("empty", 8).consumer()
producer = cuev.create_channel("lonely", 8).producer()
for wait in [
    events[0].synchronize,
    consumer.receive,
    lambda: producer.wait_for_consumers(1),
    lambda: cuev.wait_any([events[1], events[1]]),
    lambda: cuev.open_event("missing", timeout=None),
]:
    threading.Thread(target=wait).start()
asyncio.run(events[2].synchronize_async())
"""


@pytest.mark.slow
def test_a_long_wait_logs_one_line(daemon):
    os.environ["CUEV_WARN_AFTER"] = "0.05"
    job = subprocess.Popen([sys.executable, "-c", LONG_WAITS], stderr=subprocess.PIPE, text=True)
    lines = [job.stderr.readline() for _ in range(6)]
    time.sleep(1.2)  # that no more come is no state to wait for
    job.kill()
    lines += job.stderr.readlines()
    assert sorted(line.partition(" has waited 0.05 s for ")[2].partition(";")[0] for line in lines) == [
        'any of 2 tickets or channels, the first being ticket 1 of event "any", which nobody has recorded',
        'channel "lonely" to have 1 consumer(s)',
        'event "missing" to be created',
        'message 1 of channel "empty", which is not published',
        'ticket 1 of event "task", which nobody has recorded',
        'ticket 1 of event "thread", which nobody has recorded',
    ]


@pytest.mark.parametrize(("setting", "complaints"), [("0", 0), ("", 0), ("soon", 1)])
def test_the_log_line_can_be_turned_off(daemon, setting, complaints):
    os.environ["CUEV_WARN_AFTER"] = setting
    ctl("create", "event")
    waiter = subprocess.Popen(["cuevctl", "wait", "event", "1"], stderr=subprocess.PIPE, text=True)
    waits(1)  # a wait asks whether it is overdue as soon as it shows
    ctl("record", "event")
    said = waiter.communicate()[1]
    assert waiter.returncode == 0
    assert "has waited" not in said
    assert said.count("CUEV_WARN_AFTER") == complaints
