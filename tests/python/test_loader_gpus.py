"""Which GPUs the loaders use, and what they do where cuev does not support one. PyTorch only pretends to have them.

Importing PyTorch takes seconds, so one test does it for all of the scenarios, which fork a process for each case.
"""

import contextlib
import ctypes
import itertools
import os
import signal
import warnings

import pytest
from interrupter import Interrupter

import cuev
from helpers import TIMEOUT, ctl_json, finish, require, running_daemon, start, state_of, stopped, wait_until

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.slow]

COUNT = 8
NO_STREAM_WRITES, NO_EXPORT = "122", "103"  # attributes, for CUEV_SIM_LACKS
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def import_torch():
    global fake_gpus, torch
    require("torch")
    import fake_gpus
    import torch

    import cuev.torch  # noqa: F401

    torch.set_num_threads(1)


def each(case, *choices):
    for arguments in itertools.product(*choices):
        print(arguments)
        finish(start(case, *arguments))


def loader(workers=1, **options):
    samples = [{"image": torch.full((9,), number), "length": torch.tensor(number)} for number in range(COUNT)]
    return cuev.torch.DataLoader(samples, None, num_workers=workers, keep_on_cpu="length", **options)


def gpus_of(gpus, batches, first=0):
    """The GPU of each batch, which must be the right one in its turn."""
    batches = list(batches)
    found = [(batch["image"].tolist(), int(batch["length"]), gpus.of(batch["length"])) for batch in batches]
    assert found == [([number] * 9, number, None) for number in range(first, first + len(batches))]
    return [gpus.of(batch["image"]) for batch in batches]


@scenario
def the_loader_takes_the_gpu_that_the_program_uses_and_starts_no_other():
    def case(workers, setting):
        count, used, current, device, expected = setting
        gpus = fake_gpus.Gpus(count)
        gpus.current = current
        for gpu in used:
            gpus.use(gpu)
        assert gpus_of(gpus, loader(workers, device=device, pin_memory=True)) == [expected] * COUNT
        assert (gpus.contexts(), gpus.current) == ({*used, expected} - {None}, current)

    settings = [
        (2, [1], 0, None, 1),  # model.to(1)
        (2, [0], 0, None, 0),
        (2, [0, 1], 1, None, 1),  # set_device(1)
        (2, [0, 1], 0, None, 0),
        (1, [], 0, None, 0),
        (2, [], 0, "cuda:1", 1),
        (2, [], 0, "cuda", 0),
        (2, [], 0, "cpu", None),
    ]
    each(case, [0, 1], settings)


@scenario
def batches_stay_on_the_cpu_until_the_program_uses_a_gpu():
    def case(options, early):
        gpus = fake_gpus.Gpus()
        batches = iter(loader(pin_memory=True, **options))
        for number in range(early):
            with pytest.warns(UserWarning, match="uses none yet"):
                assert gpus_of(gpus, [next(batches)], number) == [None]
        assert gpus.contexts() == set()
        gpus.use(1)
        warnings.filterwarnings("error", message=".*uses none yet")
        assert gpus_of(gpus, batches, early) == [1] * (COUNT - early)
        assert gpus.contexts() == {1}

    each(case, [{"workers": 0}, {"workers": 2}], [0, 2])


def serve(make_loader, contexts, prepare=lambda gpus: None, has_slots=True, has_driver=True, **options):
    gpus = fake_gpus.Gpus(has_driver=has_driver)
    prepare(gpus)
    warnings.filterwarnings("error", message=".*uses none yet")
    cuev.torch.serve(make_loader(), "shared", epochs=2, **options)
    assert (gpus.contexts(), bool(gpus.copies)) == (contexts, has_slots)


def train(gpu, prepare=lambda gpus: None, has_driver=True):
    """It builds its model after a look at the first batch."""
    gpus = fake_gpus.Gpus(has_driver=has_driver)
    prepare(gpus)
    shared = cuev.torch.attach("shared", timeout=TIMEOUT)
    batches = iter(shared)
    with pytest.warns(UserWarning, match="uses none yet"):
        assert gpus_of(gpus, [next(batches)]) == [None]
    gpus.use(gpu)
    assert gpus_of(gpus, batches, 1) + gpus_of(gpus, shared) == [gpu] * (2 * COUNT - 1)
    assert gpus.contexts() == {gpu}


def share(server, *trainers):
    for process in [start(function) for function in (server, *trainers)]:
        finish(process)


@scenario
def a_server_that_uses_no_gpu_takes_the_one_that_its_trainers_share():
    for kind in "counter", "ipc":
        trainers = [lambda gpu=gpu: train(gpu) for gpu in (0, 1, 1)]
        share(lambda kind=kind: serve(loader, {1}, consumers=3, kind=kind), *trainers)
    share(lambda: serve(loader, set(), has_slots=False, consumers=2), lambda: train(0), lambda: train(1))


@scenario
def a_server_and_its_loader_may_have_different_gpus():
    trainers = lambda: train(0), lambda: train(1)
    share(lambda: serve(lambda: loader(device=0), {0, 1}, consumers=2, device=1), *trainers)
    share(lambda: serve(loader, {1}, consumers=2, device=1), *trainers)
    share(lambda: serve(lambda: loader(device=1), {1}, has_slots=False, consumers=2, device="cpu"), *trainers)


def on_rocm(_gpus):
    torch.version.hip = "6.4"
    cuev.torch._base.gpus._record_on = lambda _: pytest.fail("it gave NVIDIA's driver another maker's stream")


def with_no_stream_writes(_gpus):
    os.environ["CUEV_SIM_LACKS"] = NO_STREAM_WRITES


def with_no_registering(_gpus):
    fake_gpus.refuse_with(801)


def with_registering_forbidden(_gpus):
    fake_gpus.refuse_with(800)


def load_as_pytorch_does(lack, has_driver=True):
    gpus = fake_gpus.Gpus(has_driver=has_driver)
    lack(gpus)
    batches = loader(2, device=1, persistent_workers=True)
    assert gpus_of(gpus, batches) + gpus_of(gpus, batches) == [1] * 2 * COUNT
    assert gpus.contexts() == {1}
    assert not any(state.worker.receiver.slots.pinned for state in batches._iterator._pool._states)


@scenario
def where_cuev_does_not_support_the_gpu_pytorch_uploads():
    lacks = [on_rocm, with_no_stream_writes, with_no_registering, with_registering_forbidden]
    each(load_as_pytorch_does, lacks)
    for lack in lacks[:2]:
        share(
            lambda lack=lack: serve(loader, {1}, lack, has_slots=False, device=1, kind="ipc"),
            lambda lack=lack: train(1, lack),
        )
    # One trainer's lack is not the others'.
    share(lambda: serve(loader, {1}, device=1, consumers=2), lambda: train(1), lambda: train(1, with_no_registering))


@scenario
def a_server_whose_gpu_cannot_share_memory_goes_through_the_host():
    share(
        lambda: serve(loader, {1}, lambda _: os.environ.update(CUEV_SIM_LACKS=NO_EXPORT), has_slots=False, device=1),
        lambda: train(1),
    )


@scenario
def a_fault_is_not_taken_for_a_missing_feature_and_a_working_gpu_gets_pinned_slots():
    def case(code):
        fake_gpus.Gpus()
        if code is None:
            batches = iter(loader(device=1))
            next(batches)
            assert batches._pool._states[0].worker.receiver.slots.pinned
        else:
            fake_gpus.refuse_with(code)
            with pytest.raises(cuev.CudaError, match=str(code)):
                iter(loader(device=1))

    each(case, [None, 2, 700])


def loader_with_gpu_workers(before=lambda number: None, **options):
    """Each batch has a tensor on GPU 1, which outgrows its slot, and one on the CPU. Call `iter` before `Gpus`."""

    def start_gpus(_worker):
        fake_gpus.Gpus()

    def collate(number):
        before(number)
        length = torch.utils.data.default_collate([torch.tensor(number)])
        return torch.full((1 + 40_000 * (number // 3),), number).to(torch.device("cuda", 1)), length

    options = {"num_workers": 2, "device": "cpu", "collate_fn": collate, "worker_init_fn": start_gpus, **options}
    return cuev.torch.DataLoader(range(COUNT), None, **options)


def gpu_channels():
    return [channel for channel in ctl_json("list")["channels"] if channel["gpu"]]


def check_from_gpu_workers(gpus, batches):
    found = [(made.unique().tolist(), gpus.of(made), int(length), gpus.of(length)) for made, length in batches]
    assert sorted(found) == [([number], 1, number, None) for number in range(COUNT)]


@scenario
def a_workers_gpu_tensors_come_through_that_gpu():
    def case(options):
        batches = loader_with_gpu_workers(persistent_workers=True, **options)
        first, gpus = iter(batches), fake_gpus.Gpus()
        next(first)
        check_from_gpu_workers(gpus, batches)
        assert gpus.contexts() == {1}
        wait_until(lambda: len(gpu_channels()) == 2)
        del first, batches
        wait_until(lambda: not gpu_channels())

    each(case, [{}, {"prefetch_factor": 1}, {"in_order": False}])


@scenario
def a_gpu_worker_that_dies_is_named_after_whole_batches():
    def case():
        batches = iter(loader_with_gpu_workers(lambda number: number == 5 and os.kill(os.getpid(), signal.SIGKILL)))
        _, seen = fake_gpus.Gpus(), []
        with pytest.raises(cuev.PeerLost, match="SIGKILL"):
            seen.extend(made.unique().tolist() for made, _ in batches)
        assert seen == [[number] for number in range(len(seen))]

    each(case)


@scenario
def an_interrupt_before_any_bytecode_costs_no_batch_of_a_gpu_worker():
    def case(countdown):
        batches, gpus, seen = iter(loader_with_gpu_workers(num_workers=1)), fake_gpus.Gpus(), []
        interrupter = Interrupter(
            InterruptedError, countdown, spared=("sampler_keys", "sampling")
        )  # which cannot go on
        while len(seen) < COUNT:
            with contextlib.suppress(InterruptedError):
                seen.append(interrupter.call(next, batches))
        check_from_gpu_workers(gpus, seen)
        assert len(interrupter.raised_at) > 100

    each(case, [0, 3000])


@scenario
def a_worker_whose_gpu_cannot_share_memory_goes_through_the_host():
    def case():
        os.environ["CUEV_SIM_LACKS"] = NO_EXPORT
        batches = iter(loader_with_gpu_workers())
        assert [made.unique().tolist() for made, _ in batches] == [[number] for number in range(COUNT)]

    each(case)


@scenario
def a_batch_that_was_staged_before_the_program_used_a_gpu_goes_there():
    def case():
        gpus = fake_gpus.Gpus()
        batches = iter(loader())
        wait_until(batches._pool.look_ahead)
        gpus.use(1)
        assert gpus_of(gpus, batches) == [1] * COUNT

    each(case)


@pytest.mark.simulated
def test_gpu_workers_outwait_a_daemon_that_is_stopped(daemon):
    import_torch()
    batches = iter(
        loader_with_gpu_workers(
            collate_fn=lambda number: torch.tensor([number]).to(torch.device("cuda", 1)), in_order=False
        )
    )
    wait_until(lambda: len(gpu_channels()) == 2)
    fake_gpus.Gpus()
    first_ready = batches._pool._first_ready

    def resume_the_daemon(*arguments):
        index = first_ready(*arguments)
        os.kill(daemon.pid, signal.SIGCONT)
        return index

    batches._pool._first_ready = resume_the_daemon
    with stopped(daemon):
        assert sorted(map(int, batches)) == list(range(COUNT))


@pytest.mark.simulated
def test_gpu_workers_lose_no_batch_with_the_daemon(daemon):
    import_torch()
    batches = iter(loader_with_gpu_workers())
    wait_until(lambda: len(gpu_channels()) == 2)  # which the trainer has yet to join
    os.kill(daemon.pid, signal.SIGKILL)
    wait_until(lambda: state_of(daemon.pid) == "Z")
    with running_daemon():
        check_from_gpu_workers(fake_gpus.Gpus(), batches)


@pytest.mark.simulated
def test_every_scenario_on_simulated_gpus():
    import_torch()
    for run in SCENARIOS:
        print(run.__name__)
        run()


def test_with_no_libcuda_pytorch_uploads():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        import_torch()
        each(load_as_pytorch_does, [lambda _: None], [False])
        share(
            lambda: serve(loader, {1}, has_slots=False, has_driver=False, device=1), lambda: train(1, has_driver=False)
        )
    else:
        pytest.skip("this machine has a driver")
