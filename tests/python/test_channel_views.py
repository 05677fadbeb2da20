"""A view of a slot or a message keeps its bytes, and no misuse of one crashes the interpreter."""

import asyncio
import contextlib
import copy
import ctypes
import gc
import queue
import sys
import threading
import weakref

import numpy
import pytest

import cuev
from driver import Stream
from helpers import TIMEOUT, call_on_another_thread, require

pytestmark = pytest.mark.usefixtures("daemon")


VIEWS = {
    "the memory itself": lambda memory: memory,
    "memoryview": memoryview,
    "numpy.asarray": lambda memory: numpy.asarray(memory)[:1],
    "numpy.from_dlpack": numpy.from_dlpack,
    "numpy.ndarray": lambda memory: numpy.ndarray((1,), numpy.uint8, buffer=memory),
}
each_view = pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS.keys())


def first_byte(view):
    return int(memoryview(view)[0] if isinstance(view, cuev.Memory) else view[0])


def ends(name="frames", **options):
    channel = cuev.create_channel(name, 8, **options)
    return channel.producer(), channel.consumer()


def try_publish(producer, *values):
    """Returns how many found a slot."""
    for count, value in enumerate(values):
        if (slot := producer.try_acquire()) is None:
            return count
        memoryview(slot.data)[0] = value
        slot.publish()
    return len(values)


@each_view
@pytest.mark.parametrize("mode", ["queue", "latest"])
def test_a_view_holds_its_message_until_it_goes(view_of, mode):
    producer, consumer = ends(None, slots=3, mode=mode)
    try_publish(producer, 1)
    view = view_of(consumer.receive().data)
    assert try_publish(producer, *range(2, 10)) == (2 if mode == "queue" else 8)
    assert first_byte(view) == 1
    del view
    assert try_publish(producer, 10) == 1
    assert first_byte(consumer.receive(timeout=0).data) == (2 if mode == "queue" else 10)


@pytest.mark.parametrize("is_async", [False, True])
def test_views_kept_from_a_loop_stay_as_they_were(is_async):
    producer, consumer = ends(slots=3)
    views = []

    def keep(message):
        views.append(numpy.asarray(message.data))
        if len(views) == 3:
            assert try_publish(producer, 4) == 0
            producer.close()

    async def loop():
        async for message in consumer:
            keep(message)

    try_publish(producer, 1, 2, 3)
    if is_async:
        asyncio.run(loop())
    else:
        for message in consumer:
            keep(message)
    assert [view[0] for view in views] == [1, 2, 3]


def test_a_loops_variable_holds_nothing_once_the_loop_has_moved_on_or_ended():
    producer, consumer = ends(slots=1)
    try_publish(producer, 1)
    for message in consumer:
        assert first_byte(message.data) == 1
        break
    assert try_publish(producer, 2) == 1
    assert (message.ticket, message.metadata) == (1, b"")
    with pytest.raises(cuev.Closed, match="released"):
        first_byte(message.data)


@pytest.mark.parametrize("release", [cuev.Message.release, cuev.Message.__exit__])
def test_a_release_on_purpose_gives_the_slot_back_under_a_view(release):
    producer, consumer = ends(slots=1)
    try_publish(producer, 1)
    view = numpy.asarray((message := consumer.receive()).data)
    release(message)
    assert try_publish(producer, 2) == 1
    assert view[0] == 2


def test_a_view_outlasts_a_consumer_that_is_dropped_and_holds_up_no_other():
    channel = cuev.create_channel(None, 8, slots=2)
    producer, other = channel.producer(), channel.consumer()
    departing = channel.consumer()
    try_publish(producer, 1)
    message = departing.receive()
    view = numpy.asarray(message.data)
    del departing
    for value in range(1, 9):
        assert first_byte(other.receive(timeout=0).data) == value
        assert try_publish(producer, value + 1) == 1
    assert view[0] == 1


def test_a_view_of_a_forgotten_slot_never_writes_to_a_later_message():
    producer, _consumer = ends(slots=2)
    with pytest.warns(RuntimeWarning, match="never published"):
        view = numpy.asarray(producer.acquire().data)
    slot = producer.acquire()
    assert not numpy.shares_memory(view, numpy.asarray(slot.data))
    slot.discard()


@pytest.mark.parametrize("view_of", [memoryview, numpy.asarray, numpy.from_dlpack])
def test_a_message_cannot_be_written_to(view_of):
    producer, consumer = ends()
    try_publish(producer, 1)
    with pytest.raises((TypeError, ValueError), match="read-only"):
        view_of(consumer.receive().data)[0] = 2


@pytest.mark.slow
def test_a_consumer_that_blocks_the_ring_itself_is_told_and_loses_nothing():
    producer, consumer = ends(slots=2)
    try_publish(producer, 1, 2)
    oldest = numpy.asarray(consumer.receive().data)
    consumer.receive().release()
    with pytest.raises(cuev.TimeoutError, match="own messages"):
        consumer.receive(timeout=0.01)
    with pytest.raises(cuev.LimitExceeded, match=r"own messages, or views of them.*'frames'"):
        next(iter(consumer))
    del oldest
    try_publish(producer, 3)
    assert consumer.receive(timeout=0).ticket == 3


def test_a_latest_channels_error_names_the_view_in_the_loops_variable():
    producer, consumer = ends(slots=3, mode="latest")
    try_publish(producer, 1)
    loop = iter(consumer)
    frame = numpy.asarray(next(loop).data)
    try_publish(producer, 2)
    with pytest.raises(cuev.LimitExceeded, match="loop's variable"):
        next(loop)
    del frame
    assert next(loop).ticket == 2


def test_so_is_a_task_and_a_producer(monkeypatch):
    monkeypatch.setattr(cuev._self_deadlock, "TASK_GRACE_PERIOD", 0.01)
    monkeypatch.setattr(cuev._self_deadlock, "_THREAD_GRACE_PERIOD", 0.06)
    producer, consumer = ends(slots=1)
    slot = producer.acquire()
    with pytest.raises(cuev.LimitExceeded, match="own unpublished"):
        producer.acquire()
    slot.publish()
    with consumer.receive(), pytest.raises(cuev.LimitExceeded, match="own messages"):
        asyncio.run(consumer.receive_async())


def test_one_whose_messages_another_thread_releases_just_waits(monkeypatch):
    monkeypatch.setattr(cuev._self_deadlock, "_THREAD_GRACE_PERIOD", 0.06)
    producer, consumer = ends(slots=1)
    try_publish(producer, 1)
    message = consumer.receive()
    threading.Timer(0.2, lambda: (message.release(), try_publish(producer, 2))).start()
    assert consumer.receive(timeout=TIMEOUT).ticket == 2


@pytest.mark.parametrize("mode", ["queue", "latest"])
def test_a_view_that_only_garbage_holds_blocks_nothing(mode):
    gc.disable()
    producer, consumer = ends(slots=3, mode=mode)
    try_publish(producer, 1)
    cycle = [numpy.asarray(consumer.receive().data)]
    cycle.append(cycle)
    del cycle
    sending = threading.Thread(target=lambda: [producer.acquire(timeout=TIMEOUT).publish() for _ in range(3)])
    sending.start()
    while consumer.receive(timeout=TIMEOUT).ticket < 4:
        pass
    sending.join()


@each_view
def test_a_view_of_a_buffer_can_be_read_after_the_close(view_of):
    name = f"table {id(view_of)}"
    with cuev.create_buffer(name, 1 << 20) as buffer:
        memoryview(buffer)[0] = 5
        view = view_of(buffer)
    if view is buffer:
        cuev.create_buffer(name, 8)  # a view that has gone does not keep the name
    else:
        del buffer
        assert first_byte(view) == 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not writable")
def test_pytorchs_views_hold_a_message_and_outlast_a_close_too():
    """One test, since importing PyTorch takes seconds."""
    require("torch")
    import torch

    views = {
        "from_dlpack": lambda memory: torch.from_dlpack(memory)[:1],
        "frombuffer": lambda memory: torch.frombuffer(memory, dtype=torch.uint8),
    }
    for name, view_of in views.items():
        print(name)
        for mode in ("queue", "latest"):
            test_a_view_holds_its_message_until_it_goes(view_of, mode)
        test_a_view_of_a_buffer_can_be_read_after_the_close(view_of)


def test_a_deep_copy_of_a_buffer_has_bytes_of_its_own():
    buffer = cuev.create_buffer(None, 3)
    memoryview(buffer)[:] = b"abc"
    other = copy.deepcopy({"weights": buffer})["weights"]
    memoryview(buffer)[0] = 0
    assert bytes(other) == b"abc"


def test_threads_that_share_a_slot_or_a_message_get_errors_and_no_crash():
    producer, consumer = ends(mode="latest")
    sys.setswitchinterval(1e-6)
    shared = queue.SimpleQueue()

    def use_shared():
        while (held := shared.get()) is not None:
            with contextlib.suppress(cuev.Closed, cuev.InvalidArgument), held:
                assert held.data.size == 8

    other_thread = threading.Thread(target=use_shared)
    other_thread.start()
    for _ in range(5000):
        shared.put(slot := producer.acquire(timeout=TIMEOUT))
        with contextlib.suppress(cuev.Closed):
            slot.publish()
        with contextlib.suppress(cuev.Closed, cuev.LimitExceeded):
            if message := consumer.try_receive():
                shared.put(message)
                message.release()
    shared.put(None)
    other_thread.join()
    assert try_publish(producer, 1) == 1


@pytest.mark.parametrize("number", [0, 1, 2, 32, 4 << 20, 1920 * 1080 * 3, numpy.int64(8 << 20), 0.5])
def test_a_size_or_a_timeout_in_the_streams_place_is_named(number):
    channel = cuev.create_channel(None, 8 << 20)
    producer, consumer = channel.producer(), channel.consumer()
    slot = producer.acquire()
    with pytest.raises(cuev.InvalidArgument, match=f"size={number}"):
        slot.publish(number)
    for call in producer.acquire, consumer.receive, lambda first: asyncio.run(consumer.receive_async(first)):
        with pytest.raises(cuev.InvalidArgument, match=f"timeout={min(number, 600)}"):
            call(min(number, 600))
    slot.publish(size=1)
    assert consumer.receive(timeout=0).data.size == 1


@pytest.mark.cuda
def test_a_number_that_cannot_be_a_stream_never_reaches_the_driver():
    stream, event = Stream(), cuev.create_counter()
    producer, consumer = ends()
    slot = producer.acquire(stream=stream.handle)
    for number in 1 << 40, 1 << 63, ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "PyType_Type")):
        for call in event.record, cuev.Event().record, slot.publish, consumer.try_receive:
            with pytest.raises(cuev.InvalidArgument, match="not a stream's handle"):
                call(number)
    slot.publish(stream.handle)
    consumer.receive(stream.handle, timeout=TIMEOUT).release(0)


@pytest.mark.cuda
def test_the_last_view_releases_on_the_receiving_stream_which_it_keeps_alive():
    stream = Stream()
    producer, consumer = ends(device=0, slots=1)
    producer.acquire(cuev.HOST).publish(cuev.HOST)
    views = [consumer.receive(stream).data.__dlpack__(stream=-1)]
    gate, reference = stream.hold(), weakref.ref(stream)
    del stream
    assert reference() is not None
    call_on_another_thread(views.clear)
    assert reference() is None
    with pytest.raises(cuev.TimeoutError, match="a consumer still has"):
        producer.acquire(cuev.HOST, timeout=0.1)
    gate.open()
    producer.acquire(cuev.HOST, timeout=TIMEOUT)


@pytest.mark.frameworks
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_gpu_tensors_kept_from_a_loop_stay_as_they_were(framework):
    require(framework)
    module = __import__(framework)
    module.zeros(1) if framework == "cupy" else module.zeros(1, device="cuda")
    producer, consumer = ends(device=0, slots=3)

    def send(value):
        if slot := producer.try_acquire():
            module.from_dlpack(slot.data)[:] = value
            slot.publish()
        return slot is not None

    with module.cuda.Stream() if framework == "cupy" else module.cuda.stream(module.cuda.Stream()):
        assert all(map(send, (1, 2, 3)))
        views = [module.from_dlpack(message.data) for _, message in zip(range(3), consumer, strict=False)]
        assert not send(4)
        assert [int(view[0]) for view in views] == [1, 2, 3]
    views.clear()  # after the program has let go of the stream
    producer.acquire(cuev.HOST, timeout=TIMEOUT)


@pytest.mark.frameworks
@pytest.mark.parametrize("is_loop", [False, True])
def test_an_upload_from_a_dropped_view_of_a_host_slot_finishes_before_the_slot_is_reused(is_loop):
    require("torch")
    import torch

    channel = cuev.create_channel(None, 1 << 20, slots=1)
    producer, consumer, target = channel.producer(), channel.consumer(), torch.zeros(1 << 20, dtype=torch.uint8).cuda()
    channel.buffer.pin()
    torch.cuda._sleep(1)
    loop = iter(consumer)

    def send(value):
        slot = producer.acquire(timeout=TIMEOUT)
        numpy.asarray(slot.data)[:] = value
        slot.publish(cuev.HOST)

    send(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        target.copy_(torch.from_dlpack((next(loop) if is_loop else consumer.receive()).data), non_blocking=True)
    (sending := threading.Thread(target=send, args=(2,))).start()
    assert next(loop).ticket == 2
    sending.join()
    torch.cuda.synchronize()
    assert target.unique().tolist() == [1]
