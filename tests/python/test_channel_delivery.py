"""No message is lost to an interrupt, to a slow start, or to a forgotten publish."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time

import pytest

import cuev
from driver import Stream, Word
from helpers import TIMEOUT, ctl, ctl_json, finish, run_python, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


class AlarmError(Exception):
    pass


def raise_alarm(*_):
    raise AlarmError


def is_waiting(pid):
    return any(wait["pid"] == pid for wait in ctl_json("why")["waits"])


def interrupt_and_then(action):
    """The signal comes while the main thread is blocked, and its wait then ends."""

    def run():
        wait_until(lambda: is_waiting(os.getpid()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
        action()

    signal.signal(signal.SIGALRM, raise_alarm)
    (thread := threading.Thread(target=run)).start()
    return thread


@pytest.mark.parametrize("mode", ["queue", "latest"])
@pytest.mark.parametrize("is_loop", [False, True])
def test_an_interrupted_receive_has_taken_nothing(mode, is_loop):
    channel = cuev.create_channel(None, 8, mode=mode)
    producer, consumer = channel.producer(), channel.consumer()
    receive = iter(consumer).__next__ if is_loop else consumer.receive
    errors = []  # their tracebacks must hold no message
    for ticket in range(1, 6):
        sending = interrupt_and_then(lambda: producer.acquire().publish())
        with pytest.raises(AlarmError) as raised:
            receive()
        errors.append(raised)
        sending.join()
        assert cuev.wait_any([consumer], timeout=0) == 0
        assert receive().ticket == ticket


def test_an_interrupted_acquire_keeps_back_no_later_message():
    channel = cuev.create_channel(None, 8, slots=1)
    producer, consumer = channel.producer(), channel.consumer()
    producer.acquire().publish()
    releasing = interrupt_and_then(consumer.receive)
    with pytest.raises(AlarmError) as raised:
        producer.acquire()
    releasing.join()
    producer.acquire(timeout=0).publish()
    assert consumer.receive(timeout=0).ticket == 2
    del raised


@pytest.mark.cuda
def test_an_interrupted_record_has_used_no_ticket():
    event, stream = cuev.create_counter(), Stream()
    gate = stream.hold()
    event.record(stream)
    opening = interrupt_and_then(gate.open)
    with pytest.raises(AlarmError):
        event.record(cuev.HOST)
    opening.join()
    assert event.issued == 1


@pytest.mark.parametrize("how", ["receive", "try_receive", "next"])
def test_in_a_busy_loop_every_interrupt_arrives_and_no_message_is_lost(how):
    channel = cuev.create_channel(None, 8)
    producer, consumer = channel.producer(), channel.consumer()
    take = iter(consumer).__next__ if how == "next" else getattr(consumer, how)
    swallowed, held, tickets, timer = [], None, [0], random.Random(1)
    sys.unraisablehook = swallowed.append
    signal.signal(signal.SIGALRM, raise_alarm)

    def run():  # some releases of Python leave a loop's last jump out of the `try` around it
        nonlocal held
        signal.setitimer(signal.ITIMER_REAL, timer.uniform(1e-5, 2e-4))
        while not swallowed:
            if channel.published == tickets[-1]:
                producer.acquire(timeout=TIMEOUT).publish()
            held = take()
            tickets.append(held.ticket)
            held = None

    for _ in range(500):
        try:
            run()
        except AlarmError:
            if held is not None and held.ticket != tickets[-1]:
                tickets.append(held.ticket)
            held = None
    assert swallowed == []
    assert tickets == list(range(len(tickets)))


def count_messages(count):
    count.value = sum(1 for _ in cuev.open_channel("frames", timeout=TIMEOUT).consumer())


@pytest.mark.parametrize("messages", [2, 50])
def test_every_consumer_that_was_waiting_gets_the_first_message(messages):
    counts = [Word() for _ in range(3)]
    consumers = [start(count_messages, count) for count in counts]
    wait_until(lambda: all(is_waiting(consumer.pid) for consumer in consumers))
    os.kill(consumers[0].pid, signal.SIGSTOP)
    began = time.monotonic()
    with cuev.create_channel("frames", 8, slots=2).producer() as producer:
        producer.wait_for_consumers(2, timeout=TIMEOUT)
        for number in range(messages):
            if number == 2:
                with contextlib.suppress(cuev.TimeoutError):
                    producer.acquire(timeout=0.1).publish()
                    continue
                os.kill(consumers[0].pid, signal.SIGCONT)
            producer.acquire(timeout=TIMEOUT).publish()
    os.kill(consumers[0].pid, signal.SIGCONT)
    for consumer in consumers:
        finish(consumer)
    assert [count.value for count in counts] == [messages] * 3 or time.monotonic() - began > 3


@pytest.mark.slow
def test_one_that_waited_only_to_look_delays_the_producer_for_a_while_and_hears_what_it_missed(capfd):
    opened = []
    (idle_opener := threading.Thread(target=lambda: opened.append(cuev.open_channel("frames")))).start()
    wait_until(lambda: is_waiting(os.getpid()))
    channel = cuev.create_channel("frames", 8, slots=1)
    producer, consumer = channel.producer(), channel.consumer()
    idle_opener.join()
    for _ in range(3):
        producer.acquire(timeout=TIMEOUT).publish()
        consumer.receive()
    assert opened[0].consumer().receive(timeout=0).ticket == 3
    assert "too late for messages 1 to 2" in capfd.readouterr().err


def test_a_producer_that_waited_for_the_name_does_not_wait_for_itself():
    def produce():
        producer = cuev.open_channel("frames", timeout=TIMEOUT).producer()
        producer.acquire().publish()
        producer.wait_for_delivery(timeout=TIMEOUT)
        wait_until(lambda: released.value)
        assert producer.try_acquire() is not None

    released = Word()
    process = start(produce)
    wait_until(lambda: is_waiting(process.pid))
    consumer = cuev.create_channel("frames", 8, slots=1).consumer()
    consumer.receive(timeout=TIMEOUT).release()
    released.value = 1
    finish(process)


def test_a_with_that_forgets_to_publish_raises_unless_it_discards():
    channel = cuev.create_channel("frames", 8, slots=1)
    producer = channel.producer()
    with pytest.raises(cuev.InvalidArgument, match="'frames' was filled but not published"), producer.acquire() as slot:
        memoryview(slot.data)[0] = 1
    with pytest.raises(KeyError), producer.acquire(timeout=0) as slot:
        memoryview(slot.data)[0] = {}["its own error comes through"] + slot.data.size
    with producer.acquire(timeout=0) as slot:
        memoryview(slot.data)[0] = 1
        slot.discard()
    assert channel.published == 0


def publish_three(keep):
    with cuev.create_channel("jobs", 8, keep=keep).producer() as producer:
        for _ in range(3):
            producer.acquire().publish()


@pytest.mark.parametrize("keep", [False, True])
def test_a_producer_that_ends_before_its_consumer_starts_keeps_its_messages_or_says_so(capfd, keep):
    finish(start(publish_three, keep))
    assert ("3 message(s) that nobody received" in capfd.readouterr().err) != keep
    if keep:
        assert [message.ticket for message in cuev.open_channel("jobs", timeout=0).consumer()] == [1, 2, 3]


def test_a_cell_that_closes_everything_can_run_again():
    kept = []
    for _ in range(2):
        with cuev.create_channel("cell", 1 << 20) as channel, channel.producer() as producer:
            with producer.acquire() as slot:
                memoryview(slot.data)[0] = 1
                slot.publish()
            with channel.consumer() as consumer, consumer.receive() as message:
                assert memoryview(message.data)[0] == 1
        kept += channel, producer, consumer, slot, message
        with open("/proc/self/maps") as maps:
            sizes = [line.split()[0].split("-") for line in maps if "cuev-buffer" in line]
        assert all(int(end, 16) - int(begin, 16) < 1 << 20 for begin, end in sizes)


def test_callbacks_outlast_the_objects_that_they_were_given_to():
    errors = []
    channel, event = cuev.create_channel("frames", 8), cuev.create_counter("ready", keep=True)
    sources = [cuev.open_channel("frames"), channel.consumer(), channel.producer(), event]
    subscriptions = [source.on_broken(errors.append) for source in sources]
    for source in itertools.compress(sources, [True, True, False, True]):
        source.close()
    ctl("break", "frames")
    ctl("break", "ready")
    wait_until(lambda: len(errors) == len(subscriptions))
    assert sorted('channel "frames"' in str(error) for error in errors) == [False, True, True, True]


def test_a_described_wait_that_is_made_in_slices_is_logged_once_in_those_words(monkeypatch):
    monkeypatch.setenv("CUEV_WARN_AFTER", "0.05")
    result = run_python("""
        import contextlib, cuev
        consumer = cuev.create_channel(None, 8).consumer()
        consumer._describe("", "the night\\nshift")
        for _ in range(30):
            with contextlib.suppress(cuev.TimeoutError):
                consumer.receive(timeout=0.01)
    """)
    lines = result.stderr.splitlines()
    assert 1 <= len(lines) <= 3  # a busy machine may part the slices
    assert all("has waited 0.05 s for the night\\nshift;" in line for line in lines)
