"""An exception from a signal handler, wherever it comes in a trainer of a shared loader, loses nothing."""

import contextlib
import dis
import itertools
import os
import signal
import sys

import pytest
import torch
from sharing import NAME, Flag, attach, epoch_of, number_of, numbers, start_server

import cuev.torch
from cuev.torch._base import native_calls
from cuev.torch._shared.protocol import state, state_channel, wording
from cuev.torch._shared.trainer import batch_reader, connection, loop, progress, shared_loader
from helpers import ctl_json, finish, wait_until

TRACED = {
    module.__name__
    for module in (native_calls, batch_reader, connection, loop, progress, shared_loader, state, state_channel, wording)
}


class Interrupt(BaseException):
    pass


@contextlib.contextmanager
def interrupt_at(bytecode):
    """Counts those of the shared loader's own modules."""
    left = bytecode

    def trace(frame, event, _):
        nonlocal left
        if frame.f_globals.get("__name__") not in TRACED or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True
        has_attached = frame.f_code.co_name == "attach" and "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if event == "opcode" and not has_attached and (left := left - 1) < 0:
            raise Interrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


class Growing:
    """Each epoch needs a second segment."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (torch.full((9 if number % 100 < 3 else 20_000,), number) for number in epoch_of(self.epoch, 5))


@pytest.mark.slow
def test_an_interrupt_at_any_bytecode_of_next_loses_no_batch():
    server = start_server("cpu", Growing(), epochs=None)
    loader, kept = attach("cpu"), []
    for epoch in itertools.count():
        batches, got, before = iter(loader), [], len(kept)
        for _ in range(6):
            try:
                with interrupt_at(13 * epoch):
                    batch = next(batches, None)
            except Interrupt as interrupt:
                kept.append(interrupt)  # its traceback must hold nobody up
                batch = next(batches, None)
            got.append(None if batch is None else number_of(batch))
        assert got == [*epoch_of(epoch, 5), None]
        if len(kept) == before:
            break
    assert epoch > 20
    server.kill()


def test_an_attach_that_is_interrupted_anywhere_does_not_count():
    server = start_server("cpu")
    cuev.open_channel(NAME).close()
    for bytecode in itertools.count(0, 7):
        with contextlib.suppress(Interrupt), interrupt_at(bytecode):
            loader = attach("cpu")
            break
    assert numbers(loader) == epoch_of(0)
    finish(server)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [0, 1, 5])
def test_ctrl_c_in_a_blocked_next_loses_no_batch(device, sent):
    interrupted, pid = Flag(), os.getpid()

    def batches():
        for number in range(8):
            if number == sent:
                wait_until(lambda: any(wait["seconds"] > 0.3 for wait in ctl_json("why", pid)["waits"]))
                os.kill(pid, signal.SIGINT)
                interrupted.wait()
            yield torch.full((9,), number)

    server = start_server(device, batches())
    epoch, got = iter(attach(device)), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(epoch)
    interrupted.set()
    assert numbers([*got, *epoch]) == list(range(8))
    finish(server)
