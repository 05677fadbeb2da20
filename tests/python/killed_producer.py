"""A producer that has written the first of two words, and is killed before the second."""

import multiprocessing
import os
import signal
import time

import cuev
import driver
from helpers import TIMEOUT, wait_until


class KilledProducer:
    """Make it before CUDA has started."""

    def __init__(self, source="event", kind="counter"):
        self._may_die, is_pending = driver.Word(), driver.Word()
        self._channel = self._consumer = self.event = None
        if source == "channel":
            self._channel = cuev.create_channel(None, 16, 0, kind=kind)
        else:
            self._memory = cuev.create_buffer(None, 16, 0)
            self.event = cuev.create_counter() if kind == "counter" else cuev.create_event(device=0)
        self.process = multiprocessing.get_context("fork").Process(target=self._produce, args=(is_pending,))
        self.process.start()
        wait_until(lambda: is_pending.value)
        self.pid_in_errors = f"pid {self.process.pid} "

    def _produce(self, is_pending):
        stream = driver.Stream()
        if self._channel is not None:
            producer = self._channel.producer()
            slot = producer.acquire(stream)
        address = self._memory.data_ptr() if self._channel is None else slot.data.data_ptr()
        stream.store(address, 1)
        stream.finish()
        stream.hold()
        if self._channel is None:
            self.event.record(stream)
        else:
            slot.publish(stream=stream)
        is_pending.value = 1
        wait_until(lambda: self._may_die.value)
        time.sleep(0.05)  # either order must pass, but the waiter is then likely to be in its next call
        os.kill(os.getpid(), signal.SIGKILL)

    def prepare(self):
        """Maps the memory, which may wait for the GPU."""
        (self._memory if self._channel is None else self._channel.buffer).data_ptr()

    def wait(self, stream=None):
        """Queues the wait, and returns the memory."""
        if self._channel is None:
            self.event.wait(stream, ticket=1, timeout=TIMEOUT)
            return self._memory
        self._consumer = self._channel.consumer()
        self._message = self._consumer.receive(stream, timeout=TIMEOUT)
        return self._message.data

    def kill_soon(self):
        self._may_die.value = 1
