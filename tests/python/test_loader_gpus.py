"""Which GPUs the loaders use, and what they do where cuev does not support one. PyTorch only pretends to have them.

Importing PyTorch takes seconds, so one test does it for all of the scenarios, which fork a process for each case.
"""

import ctypes
import itertools
import os
import warnings

import pytest

import cuev
from helpers import TIMEOUT, finish, require, start, wait_until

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
