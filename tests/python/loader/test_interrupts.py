"""Exceptions from signal handlers, wherever they land in the loader."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from interrupter import Interrupter
from procfs import is_running

import cuev
from cuev.torch import DataLoader
from helpers import TIMEOUT, is_asleep, wait_until


class AlarmError(RuntimeError):
    pass


def numbers(batches):
    return [int(batch[0]) if batch.min() == batch.max() else "torn" for batch in batches]


def growing(number):
    return torch.full((1 + 100_000 * (number // 3),), number)


class Uneven(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter([0, 2, 3, 4, 5, 6] if worker.id == 0 else [1])


def epoch_through(interrupter, batches):
    """The batches, and whether the epoch reached its end. If not, its error must last."""
    seen = []
    while True:
        try:
            seen.append(interrupter.call(next, batches))
        except interrupter.kind:
            assert not torch.cuda.is_initialized() or torch.cuda.current_stream() == torch.cuda.default_stream()
        except StopIteration:
            return numbers(seen), True
        except cuev.Closed:
            with pytest.raises(cuev.Closed, match=r"interrupted.*call iter\(\) again"):
                next(batches)
            return numbers(seen), False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "options", "kind"),
    [
        (range(7), {"num_workers": 2}, AlarmError),
        (range(7), {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": True}, KeyboardInterrupt),
        (range(7), {"num_workers": 2, "in_order": False}, KeyboardInterrupt),
        (Uneven(), {"num_workers": 2}, KeyboardInterrupt),
        (range(7), {}, KeyboardInterrupt),
        (range(7), {"num_workers": 1, "device_transform": torch.clone}, AlarmError),
    ],
    ids=["plain", "persistent", "unordered", "iterable", "no workers", "transform"],
)
def test_an_interrupt_before_any_bytecode_of_next_costs_no_batch(dataset, options, kind, device):
    for countdown in 0, 1500 if options else 300:
        interrupter, has_ended = Interrupter(kind, countdown), False
        while not has_ended:
            # A new loader's slots have to grow again.
            loader = DataLoader(dataset, None, collate_fn=growing, timeout=TIMEOUT * bool(options), **options)
            loader.device = device
            seen, has_ended = epoch_through(interrupter, iter(loader))
            if not options.get("in_order", True):
                assert len(set(seen)) == len(seen)
                seen = sorted(seen) if has_ended else []
            assert seen == list(range(7 if has_ended else len(seen)))
        assert len(interrupter.raised_at) > 100


@pytest.mark.slow
def test_an_interrupt_in_iter_leaves_a_loader_that_works():
    loader = DataLoader(range(5), None, num_workers=1, collate_fn=growing, persistent_workers=True, device="cpu")
    for countdown in itertools.count(0, 149):
        old, interrupter = iter(loader), Interrupter(AlarmError, countdown)
        next(old)
        with contextlib.suppress(AlarmError):
            interrupter.call(iter, loader)
        with contextlib.suppress(cuev.Closed):
            assert numbers(old) in ([1, 2, 3, 4], [0, 1, 2, 3, 4])
        assert numbers(loader) == list(range(5))
        assert len(multiprocessing.active_children()) == 1
        if not interrupter.raised_at:
            break


@pytest.mark.slow
def test_an_epoch_that_an_interrupted_iter_replaces_never_looks_finished():
    class InBegin(Interrupter):
        def trace(self, frame, event, argument):
            return super().trace(frame, event, argument) if frame.f_code.co_name == "_begin" else None

    loader = DataLoader(range(3), None, num_workers=1, collate_fn=growing, persistent_workers=True, device="cpu")
    interrupter, count = InBegin(AlarmError), -1
    while len(interrupter.raised_at) > count:
        old, count = iter(loader), len(interrupter.raised_at)
        with contextlib.suppress(AlarmError):
            interrupter.call(iter, loader)
        with contextlib.suppress(cuev.Closed):
            assert numbers(old) == [0, 1, 2]
    assert count > 20


def raise_on_usr1(error):
    def handler(*_):
        raise error

    signal.signal(signal.SIGUSR1, handler)


def once_asleep(action, pid):

    wait_until(lambda: is_asleep(pid, pid))
    action()


def earlier_wait():
    error = cuev.PeerLost("a stream's wait has broken")
    error._is_for_earlier_wait = True
    return error


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("error", [AlarmError(), KeyboardInterrupt(), SystemExit(), TimeoutError(), earlier_wait()])
def test_a_handler_that_raises_in_a_blocked_next_costs_no_batch(error, in_order, device):
    inside, caught, trainer = multiprocessing.Event(), multiprocessing.Event(), os.getpid()

    def collate(number):
        if number == 0:
            inside.wait()
            once_asleep(lambda: os.kill(trainer, signal.SIGUSR1), trainer)
        elif number == 1:
            caught.wait()
        return torch.tensor([number])

    raise_on_usr1(error)
    batches = iter(DataLoader(range(9), None, num_workers=2, collate_fn=collate, in_order=in_order, device=device))
    seen = []
    with pytest.raises(type(error)):  # noqa: PT012
        inside.set()
        for batch in batches:
            seen.append(batch)
    caught.set()
    seen = numbers([*seen, *batches])
    assert (seen if in_order else sorted(seen)) == list(range(9))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_is_interrupted_never_looks_finished(workers):
    def keys():
        yield from range(4)
        signal.raise_signal(signal.SIGUSR1)
        yield 4

    raise_on_usr1(AlarmError)
    batches, seen = iter(DataLoader(range(5), None, sampler=keys(), num_workers=workers, device="cpu")), []
    with pytest.raises(AlarmError):
        seen.extend(batches)
    for _ in range(2):
        with pytest.raises(cuev.Closed, match="sampler was interrupted"):
            seen.extend(batches)
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_samplers_own_error_is_raised_once(workers):
    sampler = (int(text) for text in "0123x")
    batches, seen = iter(DataLoader(range(5), None, sampler=sampler, num_workers=workers, device="cpu")), []
    with pytest.raises(ValueError, match="'x'"):
        seen.extend(batches)
    assert [*seen, *batches] == [0, 1, 2, 3]


def test_with_no_workers_only_the_datasets_own_alarm_skips_a_sample():
    signalled = []

    def collate(number):
        if number == 1 and not signalled:
            signalled.append(number)
            signal.raise_signal(signal.SIGUSR1)
        if number == 2:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            try:
                signal.raise_signal(signal.SIGALRM)
            finally:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return number

    raise_on_usr1(AlarmError)
    batches, seen = iter(DataLoader(range(4), None, collate_fn=collate, device="cpu")), []
    for error in AlarmError, ZeroDivisionError:
        with pytest.raises(error):
            seen.extend(batches)
    assert [*seen, *batches] == [0, 1, 3]


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


def test_a_batch_that_cannot_be_rebuilt_raises_once_in_its_place(device):
    batches = iter(DataLoader([Unloadable(), 1], None, num_workers=1, device=device))
    with pytest.raises(ValueError, match="'x'"):
        next(batches)
    assert list(batches) == [1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, AlarmError("the cause"), SystemExit(3)])
def test_an_interrupt_while_a_dropped_iterator_waits_for_its_workers_is_raised(error):
    dropping, started, trainer = multiprocessing.Event(), multiprocessing.Event(), os.getpid()

    def collate(_):
        started.set()
        dropping.wait()
        once_asleep(lambda: os.kill(trainer, signal.SIGUSR1), trainer)
        threading.Event().wait()

    raise_on_usr1(error)
    batches = iter(DataLoader(range(2), num_workers=1, collate_fn=collate, device="cpu"))
    started.wait()
    with pytest.raises(error if isinstance(error, type) else type(error)) as raised:  # noqa: PT012
        dropping.set()
        del batches
        time.sleep(0)
    assert error in (raised.value, raised.type)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("restarts", [0, 1])
def test_persistent_workers_that_ctrl_c_is_ending_are_replaced_for_the_next_epoch(restarts, recwarn):
    may_end = multiprocessing.Event()
    is_stuck = multiprocessing.Value("b", False, lock=False)

    def collate(number):
        if number == 1 and not may_end.is_set():
            try:
                is_stuck.value = True
                wait_until(lambda: False)
            finally:
                may_end.wait()
        return number

    options = {"persistent_workers": True, "restart_workers": restarts, "device": "cpu"}
    loader = DataLoader(range(3), None, num_workers=1, collate_fn=collate, **options)
    (worker,) = iter(loader)._workers
    wait_until(lambda: is_stuck.value)
    os.kill(worker.pid, signal.SIGINT)
    threading.Thread(target=once_asleep, args=(may_end.set, os.getpid())).start()
    assert list(loader) == [0, 1, 2]
    assert not is_running(worker.pid)
    assert not [each for each in recwarn if "taken over" in str(each.message)]


def test_an_epoch_whose_workers_ctrl_c_has_ended_says_so():
    batches = iter(DataLoader(range(99), num_workers=1, device="cpu"))
    next(batches)
    os.kill(batches._workers[0].pid, signal.SIGINT)
    for _ in range(2):
        with pytest.raises(cuev.Closed, match=r"worker 0 .* interrupted by Ctrl-C.*call iter\(\) again"):
            list(batches)


def test_after_ctrl_c_in_next_a_new_epoch_does_not_wait_for_a_stuck_worker():
    inside, trainer = multiprocessing.Event(), os.getpid()
    first = multiprocessing.Value("b", True, lock=False)

    def collate(number):
        if first.value:
            first.value = False
            inside.wait()
            once_asleep(lambda: os.kill(trainer, signal.SIGINT), trainer)
            threading.Event().wait()
        return number

    loader = DataLoader(range(3), None, num_workers=1, collate_fn=collate, persistent_workers=True, device="cpu")
    batches = iter(loader)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        inside.set()
        next(batches)
    assert list(loader) == [0, 1, 2]
