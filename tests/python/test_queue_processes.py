"""A queue between processes that start late, exit early, fail or are stopped."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

import cuev
from helpers import START_METHODS, TIMEOUT, ctl, ctl_json, finish, run_python, start, stopped, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def put_range(queue, first, count):
    for number in range(first, first + count):
        queue.put(number)


def relay(source, target):
    for item in source:
        target.put(item)


@pytest.mark.slow
@pytest.mark.parametrize("method", START_METHODS)
def test_a_pipeline_delivers_everything_once_and_ends_by_itself(method):
    first, second = cuev.Queue(8), cuev.Queue(8)
    processes = [start(put_range, first, 1000 * index, 300, method=method) for index in range(2)]
    processes += [start(relay, first, second, method=method) for _ in range(2)]
    assert sorted(second) == [*range(300), *range(1000, 1300)]
    for process in processes:
        finish(process)


@pytest.mark.slow
def test_iteration_waits_for_a_forked_child_that_has_the_queue_and_for_no_other():
    queue, may_put = cuev.Queue(), multiprocessing.Event()
    unrelated = multiprocessing.Process(target=signal.pause)
    unrelated.start()
    slow = start(lambda: (may_put.wait(), queue.put("late")))
    finish(start(queue.put, "early"))
    consumer = start(lambda: sys.exit(list(queue) != ["early", "late"]))
    wait_until(lambda: [wait["cause"] for wait in ctl_json("why")["waits"]] == ["no_producer"])
    assert f"pid {slow.pid} " in ctl("why")
    may_put.set()
    finish(slow)
    finish(consumer)
    unrelated.kill()


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 3])
def test_a_scripts_global_queues_count_only_for_the_children_that_name_them(count):
    result = run_python(f"""
        import cuev
        from helpers import finish, start

        def send(number):
            first.put(number)

        def produce():
            [send(number) for number in range({count})]

        def relay(source, target):
            [target.put(item) for item in source]

        first, second = cuev.Queue(), cuev.Queue()
        for process in start(produce), start(relay, first, second), start(lambda queue: print(list(queue)), second):
            finish(process)
    """)
    assert result.stdout == f"{list(range(count))}\n", result.stderr


def test_a_forked_child_keeps_a_queue_that_its_parent_has_closed():
    queue, may_get = cuev.Queue(), multiprocessing.Event()
    queue.put("left behind")
    child = start(lambda: (may_get.wait(), sys.exit(queue.get(timeout=TIMEOUT) != "left behind")))
    queue.close()
    may_get.set()
    finish(child)


def test_a_sender_may_exit_before_any_consumer_exists():
    assert run_python("import cuev; cuev.Queue(name='job/out').put(bytes(3_000_000))").returncode == 0
    assert list(cuev.Queue(name="job/out")) == [bytes(3_000_000)]


def test_join_does_not_wait_for_a_consumer():
    queue = cuev.Queue()
    finish(start(put_range, queue, 0, 20_000))
    assert queue.get_many(30_000) == list(range(20_000))


def fail_after(queue, count):
    put_range(queue, 0, count)
    raise KeyError


@pytest.mark.parametrize("count", [0, 2])
def test_a_producers_exception_reaches_the_consumer(count):
    queue, received = cuev.Queue(), []
    start(fail_after, queue, count)
    with pytest.raises(cuev.PeerLost, match="failed with KeyError"):
        received.extend(queue)
    assert received == list(range(count))
    with pytest.raises(queue.Empty):
        queue.get_nowait()

    finish(start(queue.put, "from a replacement"))
    assert list(queue) == ["from a replacement"]


def test_an_exception_in_a_with_block_counts_as_a_death():
    queue = cuev.Queue(name="jobs")
    with pytest.raises(KeyError), cuev.Queue(name="jobs") as other:
        fail_after(other, 1)
    assert queue.get() == 0
    with pytest.raises(cuev.PeerLost, match="KeyError"):
        queue.get(timeout=TIMEOUT)


def test_no_descriptor_is_kept_for_an_item():
    numpy = pytest.importorskip("numpy")
    queue = cuev.Queue()
    before = len(os.listdir("/proc/self/fd"))
    finish(start(lambda: [queue.put(numpy.full(100, number)) for number in range(3000)]))
    kept = list(queue)
    assert [array[-1] for array in kept] == list(range(3000))
    assert len(os.listdir("/proc/self/fd")) < before + 10


def test_why_names_the_other_side_and_break_ends_both():
    def cause():
        return [(wait["name"], wait["cause"], wait["blockers"]) for wait in ctl_json("why")["waits"]]

    queue = cuev.Queue(1, name="jobs")
    consumer = start(lambda: (queue.get(), signal.pause()))
    script = "import cuev; queue = cuev.Queue(name='jobs')\nwhile True: queue.put(1)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as producer:
        wait_until(lambda: cause() == [("jobs", "queue_full", [consumer.pid])])
        assert 'for room in queue "jobs": it is full, and its consumer' in ctl("why")
        with stopped(consumer):
            wait_until(lambda: cause() == [("jobs", "stopped", [consumer.pid])])
        ctl("break", "jobs")
        assert "broke it on request" in producer.communicate(timeout=TIMEOUT)[1]
    consumer.kill()
    assert queue.get() == 1
    with pytest.raises(cuev.PeerLost):
        queue.get(timeout=TIMEOUT)
