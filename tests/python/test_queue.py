"""What a queue carries, and its calls, within one process."""

import asyncio
import multiprocessing
import pickle
import queue as stock
import select
import signal
import threading

import pytest

import cuev
from helpers import SPECIAL_CHARACTERS, TIMEOUT, ctl, ctl_json, run_python, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def test_has_the_calls_and_exceptions_of_multiprocessing():
    for queue in multiprocessing.Queue(2), cuev.Queue(2):
        assert (queue.empty(), queue.full(), queue.qsize()) == (True, False, 0)
        for call in queue.get_nowait, lambda: queue.get(False), lambda: queue.get(True, 0.01):  # noqa: B023
            with pytest.raises(stock.Empty):
                call()
        queue.put(None)
        queue.put_nowait("two")
        assert (queue.full(), queue.qsize()) == (True, 2)
        for options in {"block": False}, {"timeout": 0.01}, {"timeout": -1}:
            with pytest.raises(stock.Full):
                queue.put(3, **options)
        assert [queue.get(), queue.get(timeout=TIMEOUT)] == [None, "two"]
        queue.close()
        queue.join_thread()
        queue.cancel_join_thread()
        for call in queue.get, lambda: queue.put(1):  # noqa: B023
            with pytest.raises(ValueError, match="closed"):
                call()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"maxsize": "3"}, TypeError, "maxsize"),
        ({"maxsize": 1.5}, TypeError, "maxsize"),
        ({"max_bytes": 0}, cuev.InvalidArgument, "max_bytes"),
        ({"kind": "fast"}, cuev.InvalidArgument, "counter"),
        ({"name": ""}, cuev.InvalidArgument, "name"),
    ],
)
def test_a_bad_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        cuev.Queue(**options)


def test_a_bad_argument_takes_no_item():
    queue = cuev.Queue(-1)
    queue.put(1)
    for call, error in [
        (lambda: queue.get(device="gpu"), cuev.InvalidArgument),
        (lambda: queue.get(timeout="1"), TypeError),
        (lambda: queue.get_many(0), cuev.InvalidArgument),
        (lambda: cuev.wait_any(queue), TypeError),
    ]:
        with pytest.raises(error):
            call()
    assert queue.get_many(3) == [1]
    assert queue.get_many(3, timeout=0.001) == []


def test_objects_of_any_size_are_copied_at_the_put():
    queue = cuev.Queue()
    shared = [1]
    values = [b"", bytes(range(256)) * 40_000, {"a": shared, "b": shared}, list(range(100_000)), bytearray(70_000), "é"]
    expected = pickle.loads(pickle.dumps(values))
    for value in values:
        queue.put(value)
    shared.append(2)
    values[4][0] = 1
    received = list(queue)
    assert received == expected
    assert received[2]["a"] is received[2]["b"]


def test_numpy_arrays_keep_their_form_and_are_the_receivers_own():
    numpy = pytest.importorskip("numpy")
    table = numpy.arange(24, dtype=numpy.float32).reshape(4, 6)
    frozen = table.copy()
    frozen.flags.writeable = False
    arrays = [
        *(table, table.T, table[::2, ::-1], frozen, table.astype(">i2"), numpy.array(3), numpy.empty((0, 3))),
        *(numpy.array(["ab", "c"]), numpy.array(["2020-01-01"], "datetime64[D]"), numpy.array([{}, 1], object)),
        *(numpy.ones(2, [("a", "u1"), ("b", "f8", 2)]), numpy.ma.array([1, 2], mask=[0, 1]), numpy.broadcast_to(1, 5)),
    ]
    queue = cuev.Queue()
    queue.put({"arrays": arrays, "again": table})
    received = queue.get(device="cpu")
    for sent, got in zip(arrays, received["arrays"], strict=True):
        assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
        assert numpy.array_equal(got, sent)
        assert got.flags.writeable
    assert received["again"] is received["arrays"][0]
    assert received["arrays"][1].flags.f_contiguous
    queue.put(numpy.zeros(1000))
    assert numpy.array_equal(received["again"], table)


def test_what_multiprocessing_can_send_goes_too():
    queue, (ours, theirs), event = cuev.Queue(), multiprocessing.Pipe(), cuev.create_counter()
    queue.put((theirs, event, queue))
    pipe, same_event, same_queue = queue.get()
    pipe.send(same_event.record())
    same_queue.put("back")
    assert (ours.recv(), queue.get()) == (1, "back")


def test_an_item_that_cannot_be_pickled_raises_in_put():
    queue = cuev.Queue()
    with pytest.raises(TypeError, match="pickle"):
        queue.put([bytes(100_000), threading.Lock()])
    queue.put(1)
    assert list(queue) == [1]


class Unloadable:
    """Raises `error` the first `times` that it is unpickled."""

    attempts = 0

    def __init__(self, error, times):
        self.state = error, times

    def __setstate__(self, state):
        error, times = state["state"]
        Unloadable.attempts += 1
        if Unloadable.attempts <= times:
            raise error


def test_an_item_that_cannot_be_unpickled_costs_no_other():
    queue = cuev.Queue()
    for value in 1, Unloadable(KeyError, 99), 3:
        queue.put(value)
    assert queue.get_many(3) == [1]
    assert queue.qsize() == 2
    with pytest.raises(KeyError):
        queue.get_many(3)
    assert queue.get_many(3) == [3]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_error_from_a_signals_handler_loses_no_item(error):
    queue = cuev.Queue()
    for value in Unloadable(error, 1), 2:
        queue.put(value)
    with pytest.raises(error):
        queue.get_many(2)
    assert cuev.wait_any([queue], timeout=0) == 0
    assert [type(value) for value in queue.get_many(2)] == [Unloadable, int]


def test_an_item_stays_if_an_error_comes_before_it_is_unpacked(monkeypatch):
    numpy = pytest.importorskip("numpy")
    queue = cuev.Queue()
    for number in 1, 2:
        queue.put(numpy.full(1, number))
    queue._queue.get_many(2, 0)  # as if a signal's handler raised when the call returned
    with monkeypatch.context() as patch:
        patch.setattr(numpy, "empty", None)
        with pytest.raises(TypeError):
            queue.get()
    assert [array[0] for array in queue] == [1, 2]


def test_ctrl_c_ends_a_wait():
    queue = cuev.Queue()

    def interrupt():
        wait_until(lambda: ctl_json("why")["waits"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        queue.get()


def test_tasks_wait_without_holding_up_their_loop():
    queue = cuev.Queue(2)

    async def produce():
        for number in range(20):
            await queue.put_async(number)
        queue.finish()

    async def main():
        with pytest.raises(stock.Empty):
            await queue.get_async(0.01)
        cancelled = asyncio.create_task(queue.get_async())
        await asyncio.sleep(0)
        queue.put("kept")
        cancelled.cancel()
        assert await queue.get_many_async(5) == ["kept"]
        producer = asyncio.create_task(produce())
        assert [number async for number in queue] == list(range(20))
        await producer
        queue.put(1)
        queue.put(2)
        with pytest.raises(stock.Full):
            await queue.put_async(3, 0.01)

    asyncio.run(asyncio.wait_for(main(), TIMEOUT))


def test_a_pollable_becomes_readable_with_an_item():
    queue = cuev.Queue()
    with cuev.Pollable(queue) as pollable:
        assert select.select([pollable], [], [], 0)[0] == []
        queue.put(1)
        assert select.select([pollable], [], [], TIMEOUT)[0] == [pollable]


def test_it_needs_no_framework():
    result = run_python("""
        import sys, cuev
        queue = cuev.Queue()
        queue.put(range(3))
        print(queue.get(), {"torch", "numpy", "cupy"} & sys.modules.keys())
    """)
    assert result.stdout == "range(0, 3) set()\n", result.stderr


def test_cuevctl_shows_a_queue_and_none_of_its_parts():
    queue = cuev.Queue(4, name=SPECIAL_CHARACTERS)
    for value in range(3):
        queue.put(value)
    queue.get()
    listing = ctl_json("list")
    assert listing["events"] == listing["buffers"] == []
    [row] = listing["queues"]
    assert [row[key] for key in ("name", "put", "taken", "items", "max_items")] == [SPECIAL_CHARACTERS, 3, 1, 2, 4]
    assert (row["host_bytes"], len(row["producers"]), len(row["consumers"])) == (queue.memory_bytes, 1, 1)
    assert ctl("list").startswith("QUEUE")
    assert ctl_json("top", "--count", 1, "--interval", 0.1)["queues"][0]["rate"] == 0
    metrics = {family["name"]: family["samples"] for family in ctl_json("metrics")["metrics"]}
    for name, value in {"queue_items": 2, "issued_total": 3, "completed_total": 1, "queue_producers": 1}.items():
        assert [sample["value"] for sample in metrics[f"cuev_{name}"]] == [value]
