"""PyTorch and CuPy code that never asks whether its producer lives, on a real GPU."""

import pytest

import cuev
from helpers import call_on_another_thread, require, run_python
from killed_producer import KilledProducer

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("daemon")]

# How to start, view memory as words, and use them. The first use is warmed up, and the others load their kernels.
FRAMEWORKS = {
    "torch": (
        "import torch; torch.arange(2, device='cuda').float().mean().item()",
        "torch.from_dlpack(memory).view(torch.int64)",
        [
            "batch.float().mean().item()",
            "torch.cuda.synchronize()",
            "1 if batch[1] else 0",
            "batch.tolist()",
            "((event := torch.cuda.Event(blocking=True)).record(), event.synchronize())",
            "(batch.sum(), torch.cuda.empty_cache(), batch.cpu())",
        ],
    ),
    "cupy": (
        "import cupy; float(cupy.arange(2).mean())",
        "cupy.from_dlpack(memory).view(cupy.int64)",
        [
            "float(batch.mean())",
            "cupy.cuda.Device().synchronize()",
            "batch.get()",
            "((event := cupy.cuda.Event(block=True)).record(), event.synchronize())",
            "1 if batch[1] else 0",
            "int(batch.max())",
        ],
    ),
}
USES = [(framework, use) for framework, (_, _, uses) in FRAMEWORKS.items() for use in uses]


def expect_peer_lost(producer, framework, use):
    begin, view, _ = FRAMEWORKS[framework]
    names = {}
    exec(begin, names)
    producer.prepare()
    with pytest.raises(cuev.PeerLost, match=producer.pid_in_errors):
        names["memory"] = producer.wait()
        producer.kill_soon()
        exec(f"batch = {view}; result = {use}", names)
    assert "result" not in names
    assert eval(f"({view}).tolist()", names) == [1, 0]  # the context works, and this is what it would have used
    with pytest.raises(cuev.TimeoutError):
        cuev.create_counter().synchronize(1, timeout=0.2)


@pytest.mark.parametrize(("framework", "use"), USES)
def test_no_result_is_used_and_the_context_lives(framework, use):
    require(framework)
    expect_peer_lost(KilledProducer(), framework, use)


@pytest.mark.parametrize(("framework", "use"), USES)
def test_nor_by_another_thread_that_receives_from_a_channel(framework, use):
    require(framework)
    producer = KilledProducer("channel")
    call_on_another_thread(expect_peer_lost, producer, framework, use)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("source", ["event", "channel"])
@pytest.mark.parametrize(("kind", "is_told", "status"), [("counter", False, 1), ("ipc", False, 75), ("ipc", True, 1)])
def test_the_program_ends_with_the_cause(framework, source, kind, is_told, status):
    require(framework)
    begin, view, uses = FRAMEWORKS[framework]
    result = run_python(f"""
        import time, killed_producer
        producer = killed_producer.KilledProducer({source!r}, {kind!r})
        {begin}
        print(producer.pid_in_errors, flush=True)
        memory = producer.wait()
        batch = {view}
        producer.kill_soon()
        print({"time.sleep(600)" if is_told else uses[0]})
    """)
    assert result.returncode == status, result.stderr
    (pid_in_errors,) = result.stdout.splitlines()
    assert pid_in_errors in result.stderr.splitlines()[-1]
