import os
import pickle
import signal
import threading

import numpy
import pytest

import cuev
from driver import Stream
from helpers import START_METHODS, TIMEOUT, ctl_json, finish, start, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def send(producer, data, **arguments):
    slot = producer.acquire(timeout=TIMEOUT)
    memoryview(slot.data)[: len(data)] = data
    slot.publish(size=len(data), **arguments)


def count_to(channel, last):
    with channel.producer() as producer:
        for number in range(1, last + 1):
            send(producer, bytes([number]) * number, metadata=b"%d" % number)


@pytest.mark.parametrize("method", START_METHODS)
def test_a_loop_gets_every_message_and_ends_with_the_stream(method):
    channel = cuev.create_channel("numbers", 100, slots=1)
    producer = start(count_to, channel, 50, method=method)
    got = [(m.ticket, bytes(memoryview(m.data)), m.metadata) for m in cuev.open_channel("numbers").consumer()]
    assert got == [(n, bytes([n]) * n, b"%d" % n) for n in range(1, 51)]
    finish(producer)


def fail_inside_with(channel):
    with channel.producer() as producer:
        send(producer, b"a")
        raise SystemExit(1)


def forget_to_close(channel):
    send(channel.producer(), b"a")


def be_killed(channel):
    producer = channel.producer()
    send(producer, b"a")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("produce", [fail_inside_with, forget_to_close, be_killed])
def test_a_failed_producer_never_looks_like_the_end_of_the_stream(produce):
    channel = cuev.create_channel(None, 8)
    producer = start(produce, channel)
    messages = iter(channel.consumer())
    assert next(messages).ticket == 1
    with pytest.raises(cuev.PeerLost, match=f"message 2 .* pid {producer.pid}"):
        next(messages)
    producer.join()


def test_with_and_collection_give_slots_back():
    channel = cuev.create_channel(None, 8, slots=1)
    producer, consumer = channel.producer(), channel.consumer()
    with producer.acquire() as dropped:
        assert producer.try_acquire() is None
    with pytest.raises(cuev.Closed):
        dropped.publish()
    producer.acquire()
    producer.acquire(timeout=0).publish()
    with consumer.receive() as message:
        assert (message.ticket, message.data.size) == (1, 8)
        assert producer.try_acquire() is None
    producer.acquire(timeout=0).publish(size=0)
    consumer.receive()
    assert producer.try_acquire() is not None
    assert consumer.try_receive() is None


def test_views_need_no_copy_and_outlive_the_channel():
    with cuev.create_channel(None, 5000, slots=2) as channel, channel.producer() as producer:
        assert (channel.slots, channel.slot_bytes, channel.kind, channel.buffer.size) == (2, 5000, "counter", 16384)
        held, slot = producer.acquire(), producer.acquire()
        view = numpy.from_dlpack(slot.data)
        assert (view.ctypes.data, view.size) == (channel.buffer.data_ptr() + 8192, 5000)
        numpy.asarray(slot.data)[:] = 7
    del held, slot, producer, channel
    assert view.sum() == 7 * 5000


def test_a_closed_channels_buffer_backs_the_next():
    first = cuev.create_channel(None, 8)
    count_to(first, 1)
    with pytest.raises(cuev.AlreadyExists):
        cuev.create_channel(None, 8, buffer=first.buffer)
    first.consumer().close()
    second = cuev.create_channel(None, 8, buffer=first.buffer)
    assert second.buffer.data_ptr() == first.buffer.data_ptr()


def test_bad_arguments_are_named():
    for arguments, complaint in [({"slots": 0}, "slots"), ({"kind": "fast"}, "kind"), ({"slots": -1}, "slots")]:
        with pytest.raises(cuev.InvalidArgument, match=complaint):
            cuev.create_channel(None, 8, **arguments)
    with pytest.raises(TypeError, match="SharedBuffer"):
        cuev.create_channel(None, 8, buffer=bytearray(8))
    channel = cuev.create_channel(None, 8)
    with pytest.raises(cuev.InvalidArgument, match="either"):
        cuev.create_channel(None, 8, "cpu", buffer=channel.buffer)
    producer = channel.producer()
    with pytest.raises(TypeError, match="send the channel"):
        pickle.dumps(producer)
    slot = producer.acquire()
    with pytest.raises(TypeError, match="bytes-like"):
        slot.publish(metadata="text")
    with pytest.raises(cuev.InvalidArgument, match="larger channel"):
        slot.publish(size=9)
    with pytest.raises(cuev.TimeoutError, match="not published"):
        channel.consumer().receive(timeout=0.001)


def test_ctrl_c_ends_a_receive():
    consumer = cuev.create_channel(None, 8).consumer()
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        consumer.receive(timeout=TIMEOUT)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["counter", "ipc"])
def test_a_message_is_released_on_the_stream_that_received_it(kind):
    channel = cuev.create_channel(None, 8, 0, slots=1, kind=kind)
    stream = Stream()
    producer, consumer = channel.producer(), channel.consumer()
    assert (channel.kind, channel.buffer.device) == (kind, 0)
    producer.acquire(stream).publish()
    with consumer.receive(stream):
        gate = stream.hold()
    with pytest.raises(cuev.TimeoutError, match="a consumer still has"):
        producer.acquire(cuev.HOST, timeout=0.1)
    gate.open()
    assert producer.acquire(cuev.HOST, timeout=TIMEOUT).data.device == 0


def publish_behind_a_gate(channel):
    stream, producer = Stream(), channel.producer()
    stream.hold()
    producer.acquire(stream).publish()
    signal.pause()


@pytest.mark.cuda
def test_on_broken_tells_of_a_producer_killed_with_data_unfinished():
    channel = cuev.create_channel("doomed", 8)
    producer = start(publish_behind_a_gate, channel)
    wait_until(lambda: channel.published == 1)
    errors = []
    subscription = channel.on_broken(errors.append)
    producer.kill()
    wait_until(lambda: errors)
    assert "'doomed'" in str(errors[0]).replace('"', "'")
    subscription.cancel()
    producer.join()


def test_latest_mode_gives_the_newest_and_keeps_it_until_its_release(daemon):
    with pytest.raises(cuev.InvalidArgument, match="mode must be"):
        cuev.create_channel(None, 8, mode="newest")
    channel = cuev.create_channel("weights", 8, mode="latest")
    assert (cuev.create_channel(None, 8).mode, cuev.open_channel("weights").mode) == ("queue", "latest")
    assert ctl_json("list")["channels"][0]["mode"] == "latest"
    consumer = channel.consumer()

    def publish(*numbers):
        for number in numbers:
            slot = producer.try_acquire()
            memoryview(slot.data)[0] = number
            slot.publish(size=1)

    with channel.producer() as producer:
        publish(1, 2, 3)
        with consumer.receive() as held:
            publish(*range(4, 30))
            assert (held.ticket, bytes(held.data)) == (3, bytes([3]))
    assert [bytes(message.data) for message in consumer] == [bytes([29])]
