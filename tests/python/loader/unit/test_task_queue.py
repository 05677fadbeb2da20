import socket
import weakref

import pytest
import torch

from cuev import _native
from cuev.torch._workers.protocol import TASK_HEADER


def fill(tasks, count):
    workers = []
    for _ in range(count):
        workers.append(tasks.next_worker())
        tasks.add(workers[-1], b"key", len(workers))
    return workers


def answer(tasks, *numbers):
    for number in numbers:
        tasks.unanswered(number).answered = True


def test_in_order_a_later_answer_waits_for_the_first():
    tasks = _native.TaskQueue(workers=2, most_tasks=4, in_order=True)
    assert fill(tasks, 4) == [0, 1, 0, 1]
    answer(tasks, 2)
    assert (tasks.current(), tasks.awaited(), tasks.unanswered(2), tasks.unanswered(5)) == (None, [0], None, None)
    answer(tasks, 1)
    assert [tasks.current().step, tasks.current().step, tasks.upcoming().step] == [1, 1, 2]
    tasks.advance()
    assert tasks.current().step == 2


def test_out_of_order_a_worker_that_has_its_share_is_passed_over():
    tasks = _native.TaskQueue(workers=2, most_tasks=4, in_order=False)
    fill(tasks, 4)
    assert (tasks.awaited(), tasks.next_worker()) == ([0, 1], None)
    answer(tasks, 2)
    assert (tasks.current().step, tasks.next_worker()) == (2, 1)


def test_a_task_gets_one_successor_however_often_it_is_asked_for():
    tasks = _native.TaskQueue(workers=1, most_tasks=3, in_order=True)
    fill(tasks, 1)
    answer(tasks, 1)
    tasks.current()
    assert tasks.wants_successor()
    fill(tasks, 1)
    assert tasks.current().number == 1
    assert not tasks.wants_successor()


def test_an_exhausted_worker_has_no_tasks_until_the_next_epoch():
    tasks = _native.TaskQueue(workers=2, most_tasks=4, in_order=True)
    fill(tasks, 4)
    tasks.mark_exhausted(0)
    assert ([task.number for task in tasks.tasks_of(1)], len(tasks), fill(tasks, 2)) == ([2, 4], 2, [1, 1])
    tasks.mark_exhausted(1)
    assert tasks.next_worker() is None
    tasks.clear()
    assert fill(tasks, 2) == [0, 1]
    assert tasks.unanswered(7).worker == 0


def test_a_batch_is_freed_when_the_queue_goes_on():
    tasks = _native.TaskQueue(workers=1, most_tasks=1, in_order=True)
    fill(tasks, 1)
    tasks.unanswered(1).batch = torch.ones(1)
    answer(tasks, 1)
    batch = weakref.ref(tasks.current().batch)
    assert batch() is not None
    tasks.advance()
    assert batch() is None


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield _native.TaskSocket(ours.fileno()), theirs


def test_tasks_that_do_not_fit_the_socket_arrive_whole_and_in_order(ends):
    sender, theirs = ends
    keys = [bytes([number]) * size for number, size in enumerate([3 << 20, 1, 0, 1 << 20])]
    for number, key in enumerate(keys, -1):
        sender.send(number, key)
    assert sender.flush() > 0
    expected = b"".join(TASK_HEADER.pack(number, len(key)) + key for number, key in enumerate(keys, -1))
    received = bytearray()
    while len(received) < len(expected):
        received += theirs.recv(1 << 20)
        sender.flush()
    assert received == expected
    assert sender.flush() == 0


def test_nothing_is_left_to_send_to_a_dead_worker(ends):
    sender, theirs = ends
    sender.send(1, bytes(4 << 20))
    theirs.shutdown(socket.SHUT_RDWR)
    assert sender.flush() == 0
