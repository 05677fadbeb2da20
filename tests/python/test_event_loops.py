import asyncio
import gc
import os
import select
import signal
import socket
import time

import pytest

import cuev
from driver import Stream
from helpers import TIMEOUT, ctl_json, finish, start, wait_until


def count(what):
    return len(os.listdir(f"/proc/self/{what}"))


def test_a_descriptor_is_polled_beside_a_socket(daemon):
    event = cuev.create_counter()
    ours, theirs = socket.socketpair()
    with cuev.Pollable(event, 1) as pollable:
        theirs.send(b"x")
        assert select.select([pollable, ours], [], [], TIMEOUT)[0] == [ours]
        finish(start(event.record))
        assert select.select([pollable], [], [], TIMEOUT)[0] == [pollable]
        pollable.reset(2)
        assert select.select([pollable], [], [], TIMEOUT)[0] == [pollable]
        with pytest.raises(cuev.Closed):
            event.query(2)
    with pytest.raises(cuev.Closed):
        pollable.fileno()


def test_wait_any_takes_events_tickets_and_ends(daemon):
    event, channel = cuev.create_counter(), cuev.create_channel(None, 8, slots=1)
    producer, consumer = channel.producer(), channel.consumer()
    targets = [(event, 2), event, consumer, producer]
    assert cuev.wait_any(targets) == 3
    producer.acquire().publish()
    assert cuev.wait_any(targets) == 2
    with consumer.receive():
        with pytest.raises(TimeoutError):
            cuev.wait_any(targets, timeout=0.01)
        event.record()
        assert cuev.wait_any(iter(targets)) == 1
    assert cuev.wait_any(cuev.open_event(name) for name in [event.name]) == 0
    for wrong in ([channel], [(event, "1")], consumer, None):
        with pytest.raises(TypeError):
            cuev.wait_any(wrong)
    for wrong in ([], [(consumer, 1)], [(event, -1)]):
        with pytest.raises(cuev.InvalidArgument):
            cuev.wait_any(wrong)


def test_wait_any_answers_ctrl_c(daemon):
    event = cuev.create_counter()

    def wait():
        with pytest.raises(KeyboardInterrupt):
            cuev.wait_any([event])

    waiter = start(wait)
    wait_until(lambda: ctl_json("why")["waits"])
    os.kill(waiter.pid, signal.SIGINT)
    finish(waiter)


def test_a_thousand_tasks_share_one_thread_and_one_descriptor(daemon):
    events = [cuev.create_counter() for _ in range(1000)]

    async def main():
        threads, descriptors = count("task"), count("fd")
        tasks = [asyncio.create_task(event.synchronize_async()) for event in events]
        await asyncio.sleep(0)
        assert (count("task"), count("fd")) == (threads + 1, descriptors + 1)
        events[7].record()
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert done == {tasks[7]}
        for event in events:
            event.record()
        await asyncio.gather(*tasks)

    gc.collect()
    before = count("fd")
    asyncio.run(main())
    gc.collect()
    wait_until(lambda: count("fd") == before)


def test_tasks_pass_messages_between_processes(daemon):
    channel = cuev.create_channel(None, 8, slots=2)

    async def produce():
        with channel.producer() as producer:
            for number in range(300):
                (await producer.acquire_async()).publish(metadata=b"%d" % number)

    async def consume():
        return [int(message.metadata) async for message in channel.consumer()]

    producer = start(lambda: asyncio.run(produce()))
    assert asyncio.run(consume()) == list(range(300))
    finish(producer)


def test_timeouts_and_cancellation_lose_no_message(daemon):
    channel = cuev.create_channel("channel", 8)
    producer, consumer = channel.producer(), channel.consumer()

    async def main():
        with pytest.raises(cuev.TimeoutError, match="a message of channel 'channel'"):
            await consumer.receive_async(timeout=0.01)
        with pytest.raises(cuev.InvalidArgument):
            await consumer.receive_async(timeout=float("nan"))
        task = asyncio.create_task(consumer.receive_async())
        await asyncio.sleep(0)
        producer.acquire().publish()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert (await consumer.receive_async(timeout=0)).ticket == 1

    asyncio.run(main())
    assert ctl_json("why")["waits"] == []


def test_a_task_left_in_a_closed_loop_lets_go_of_its_consumer(daemon):
    channel = cuev.create_channel(None, 8, slots=1)
    producer = channel.producer()

    async def receive():
        await channel.consumer().receive_async()

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(receive())
    loop.run_until_complete(asyncio.sleep(0))
    producer.wait_for_consumers(1, timeout=0)
    with producer.acquire():  # with no slot free, only the close can end the next acquire
        loop.close()
        del task
        gc.collect()
        with pytest.raises(cuev.Closed, match="no consumer left"):
            producer.acquire(timeout=TIMEOUT)


def test_a_task_learns_that_the_recorder_died(daemon):
    event = cuev.create_counter()
    recorder = start(lambda: (event.record(), signal.pause()))

    async def main():
        await event.synchronize_async(1)
        asyncio.get_running_loop().call_soon(recorder.kill)
        await event.synchronize_async(2)

    with pytest.raises(cuev.PeerLost, match=f"pid {recorder.pid}"):
        asyncio.run(main())


@pytest.mark.cuda
def test_a_task_waits_for_the_gpu_and_then_times_it(daemon):
    event, other, stream = cuev.create_event(device=0, timing=True), cuev.create_counter(timing=True), Stream()
    first = event.record(stream)
    other.record(stream)
    other.synchronize()
    gate = stream.hold()
    second = event.record(stream)

    async def main():
        asyncio.get_running_loop().call_later(0.05, gate.open)
        await event.synchronize_async(second)

    with pytest.raises(cuev.NotComplete):
        event.elapsed_time(first, second)
    asyncio.run(main())
    assert gate.value == 1
    assert event.elapsed_time(first, second) >= other.elapsed_time(1, second, end_event=event) >= 45


@pytest.mark.cuda
def test_a_stream_receives_as_soon_as_the_message_is_published(daemon):
    channel, sending, receiving = cuev.create_channel(None, 8, 0), Stream(), Stream()
    producer, consumer, gate = channel.producer(), channel.consumer(), sending.hold()

    async def main():
        asyncio.get_running_loop().call_soon(lambda: producer.acquire(sending).publish())
        with await consumer.receive_async(receiving, timeout=TIMEOUT / 2):
            assert receiving.is_held_up()

    started = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - started < TIMEOUT / 2, "only the timeout's last try found it"
    gate.open()
    receiving.finish()


@pytest.mark.cuda
def test_a_slot_that_was_dropped_on_a_busy_stream_is_no_busy_loop(daemon):
    producer, stream = cuev.create_channel(None, 8, slots=1).producer(), Stream()
    with producer.acquire(stream):
        gate = stream.hold()
    tries = 0
    started = time.monotonic()
    with cuev.Pollable(producer) as room:
        while select.select([room], [], [], TIMEOUT) and not producer.try_acquire():
            tries += 1
            if tries == 50:
                gate.open()
            room.reset()
    assert time.monotonic() - started > 49 * 0.002


def test_timing_errors_have_their_own_types(daemon):
    plain, timed = cuev.create_counter(), cuev.create_counter(timing=True)
    assert (plain.timing, timed.timing) == (False, True)
    for _ in range(1025):
        timed.record()
    assert timed.elapsed_time(2, 1025) > 0
    for error, call in [
        (cuev.TicketTooOld, lambda: timed.elapsed_time(1, 2)),
        (cuev.NotRecorded, lambda: timed.elapsed_time(2, 1026)),
        (cuev.TimingDisabled, lambda: timed.elapsed_time(2, 1, end_event=plain)),
        (TypeError, lambda: timed.elapsed_time(2, 1, end_event=1)),
    ]:
        with pytest.raises(error):
            call()
