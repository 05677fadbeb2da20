"""A queue between processes that start late, exit early, fail or are stopped."""

import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import sys
import weakref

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


class Worker(multiprocessing.get_context("fork").Process):
    def __init__(self, may_put):
        super().__init__()
        self.may_put, self.dead_proxy = may_put, weakref.proxy(set())

    def run(self):
        self.hand_on()
        self.may_put.wait()
        self.emit()

    def hand_on(self):
        finish(start(GLOBAL_QUEUES[0].qsize))

    def emit(self):
        GLOBAL_QUEUES[0].put("late")


GLOBAL_QUEUES = []


@pytest.mark.slow
def test_iteration_waits_for_a_subclass_that_uses_a_global_queue_and_hands_it_on():
    GLOBAL_QUEUES.append(queue := cuev.Queue())
    (worker := Worker(may_put := multiprocessing.Event())).start()
    finish(start(queue.put, "early"))
    assert queue.get() == "early"
    with pytest.raises(cuev.TimeoutError):
        queue._queue.next(4)  # longer than a process that only hands it on is waited for
    may_put.set()
    assert list(queue) == ["late"]
    finish(worker)


class FailsInTheChild:
    def __reduce__(self):
        return sys.exit, (1,)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_dies_before_it_has_the_queue_ends_the_wait(method):
    queue = cuev.Queue()
    start(print, FailsInTheChild(), queue, method=method)
    with pytest.raises(cuev.PeerLost, match="never opened it"):
        list(queue)


def keep_globally(queue):
    GLOBAL_QUEUES.append(queue)
    multiprocessing.util.Finalize(None, signal.pause, exitpriority=0)  # or it may exit before the pool kills it


def put_into_the_global_queue(item):
    GLOBAL_QUEUES[0].put(item)
    if item == "for ever":
        signal.pause()


def test_the_end_of_a_pool_is_a_death_only_with_tasks_unfinished():
    queue = cuev.Queue()
    with multiprocessing.get_context("fork").Pool(2, keep_globally, (queue,)) as pool:
        pool.map(put_into_the_global_queue, range(10))
    assert sorted(queue) == list(range(10))

    with multiprocessing.get_context("fork").Pool(1, keep_globally, (queue,)) as pool:
        pool.apply_async(put_into_the_global_queue, ["for ever"])
        assert queue.get() == "for ever"
    with pytest.raises(cuev.PeerLost):
        list(queue)


def test_a_worker_that_opens_the_queue_just_before_its_pool_kills_it_has_not_died():
    queue, may_open = cuev.Queue(name="late worker"), multiprocessing.Event()

    def work():
        may_open.wait()
        (own := cuev.Queue(name="late worker")).put("started")
        signal.pause()
        own.close()

    worker = start(work)
    queue._queue.expect_end_of(worker.pid)
    may_open.set()
    assert queue.get(timeout=TIMEOUT) == "started"
    worker.kill()
    assert list(queue) == []


def test_the_end_of_a_pool_whose_workers_are_still_starting_is_no_death():
    class NeverLoads:
        def __reduce__(self):
            return signal.pause, ()

    queue = cuev.Queue()
    with multiprocessing.get_context("spawn").Pool(1, print, (NeverLoads(), queue)):
        pass
    assert list(queue) == []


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
