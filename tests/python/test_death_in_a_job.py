"""What one death does to the other processes of a job, none of which asks about it.

Each test runs with PyTorch and CuPy on a real GPU, and with the bare driver, which can be simulated.
"""

import ctypes
import importlib
import os
import signal

import pytest

import cuev
import driver
from helpers import TIMEOUT, finish, require, start, wait_until
from killed_producer import KilledProducer

pytestmark = pytest.mark.usefixtures("daemon")
each_daemon_fate = pytest.mark.parametrize("daemon_dies", [False, True])


class BareDriver:
    def __init__(self):
        self.stream, self._word = driver.Stream(), driver.Word()
        self._staging, self._handle = self._word.registered, ctypes.c_void_p(self.stream.handle)

    def fill(self, memory, value):
        self.stream.store(memory.data_ptr(), value)

    def _download(self, memory):
        driver.call(
            "cuMemcpyDtoHAsync", self._staging, ctypes.c_uint64(memory.data_ptr()), ctypes.c_size_t(8), self._handle
        )

    def copy(self, source, target):
        self._download(source)
        driver.call(
            "cuMemcpyHtoDAsync", ctypes.c_uint64(target.data_ptr()), self._staging, ctypes.c_size_t(8), self._handle
        )

    def read(self, memory):
        self._download(memory)
        driver.call("cuStreamSynchronize", self._handle)
        return self._word.value


class Framework:
    """Works on its current stream. Its kernels are loaded first, since loading one waits for held-up work."""

    stream = None

    def __init__(self, name):
        self._module = importlib.import_module(name)
        scratch = self._scratch = cuev.create_buffer(None, 16, 0)
        self.fill(scratch, 1)
        self.copy(scratch, scratch)
        self.read(scratch)

    def _words(self, memory):
        return self._module.from_dlpack(memory).view(self._module.int64)

    def fill(self, memory, value):
        self._words(memory)[:] = value

    def copy(self, source, target):
        self._module.abs(self._words(source), out=self._words(target))

    def read(self, memory):
        return self._words(memory)[0].item()


@pytest.fixture(
    params=[
        pytest.param("driver", marks=pytest.mark.cuda),
        pytest.param("torch", marks=pytest.mark.frameworks),
        pytest.param("cupy", marks=pytest.mark.frameworks),
    ]
)
def start_gpu(request):
    if request.param == "driver":
        return BareDriver
    require(request.param)
    return lambda: Framework(request.param)


@each_daemon_fate
@pytest.mark.parametrize("source", ["event", "channel"])
def test_what_a_relay_passes_on_names_the_first_to_die(daemon, start_gpu, source, daemon_dies):
    first, onward = KilledProducer(source), cuev.create_channel(None, 16, 0)
    consumer, has_published = onward.consumer(), driver.Word()

    def relay():
        gpu, producer = start_gpu(), onward.producer()
        with producer.acquire(gpu.stream) as slot:
            gpu.fill(slot.data, 7)
            slot.publish()
        first.prepare()
        slot = producer.acquire(gpu.stream)
        with pytest.raises(cuev.PeerLost, match=first.pid_in_errors):
            memory = first.wait(gpu.stream)
            gpu.copy(memory, slot.data)
            slot.publish()
            has_published.value = 1
            gpu.read(memory)

    second = start(relay)
    gpu = start_gpu()
    with consumer.receive(gpu.stream, timeout=TIMEOUT) as message:
        assert gpu.read(message.data) == 7
    wait_until(lambda: has_published.value)
    with pytest.raises(cuev.PeerLost, match=f"was waiting for {first.pid_in_errors}"):
        message = consumer.receive(gpu.stream, timeout=TIMEOUT)
        if daemon_dies:
            os.kill(daemon.pid, signal.SIGKILL)
        first.kill_soon()
        gpu.read(message.data)
    finish(second)
    onward.synchronize(1, timeout=0)


@each_daemon_fate
def test_a_stopped_waiter_delays_no_other_and_is_told_when_it_resumes(daemon, start_gpu, daemon_dies):
    producer, has_queued = KilledProducer(), driver.Word()

    def wait(once_queued):
        gpu = start_gpu()
        producer.prepare()
        with pytest.raises(cuev.PeerLost, match=producer.pid_in_errors):
            memory = producer.wait(gpu.stream)
            once_queued()
            gpu.read(memory)
        assert gpu.read(memory) == 1

    def stop_it_and_kill():
        wait_until(lambda: has_queued.value)
        os.kill(stopped.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
        if daemon_dies:
            os.kill(daemon.pid, signal.SIGKILL)
        producer.kill_soon()

    stopped = start(wait, lambda: setattr(has_queued, "value", 1))
    wait(stop_it_and_kill)
    os.kill(stopped.pid, signal.SIGCONT)
    finish(stopped)


@each_daemon_fate
def test_a_dead_consumer_costs_the_producer_and_the_other_consumers_nothing(daemon, start_gpu, daemon_dies):
    channel, has_released = cuev.create_channel(None, 16, 0, slots=1), driver.Word()

    def read_for_ever():
        stream, consumer = driver.Stream(), channel.consumer()
        with consumer.receive(stream, timeout=TIMEOUT):
            stream.hold()
        has_released.value = 1
        signal.pause()

    def read_both():
        gpu, consumer = start_gpu(), channel.consumer()
        for expected in (1, 2):
            with consumer.receive(gpu.stream, timeout=TIMEOUT) as message:
                assert gpu.read(message.data) == expected

    doomed, bystander = start(read_for_ever), start(read_both)
    gpu, producer = start_gpu(), channel.producer()
    producer.wait_for_consumers(2, timeout=TIMEOUT)
    for value in (1, 2):
        with producer.acquire(gpu.stream, timeout=TIMEOUT) as slot:
            gpu.fill(slot.data, value)
            slot.publish()
        wait_until(lambda: has_released.value)
    with pytest.raises(cuev.TimeoutError):
        channel.synchronize(2, timeout=0.1)
    if daemon_dies:
        os.kill(daemon.pid, signal.SIGKILL)
    doomed.kill()
    assert gpu.read(channel.buffer) == 2
    finish(bystander)
