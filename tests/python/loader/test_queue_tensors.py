"""PyTorch's tensors, and on a GPU CuPy's arrays, in a queue."""

import os
import signal
import threading

import pytest
import torch
from forked import run_benchmark
from torch.nn.utils.rnn import pack_sequence

import cuev
import driver
from helpers import TIMEOUT, finish, start, wait_until

on_a_gpu = pytest.mark.frameworks
# About 0.1 s.
SLOW_KERNEL = 200_000_000


def through_a_queue(value, **options):
    with cuev.Queue() as queue:
        queue.put(value)
        return queue.get(timeout=TIMEOUT, **options)


def test_plain_tensors_arrive_where_they_were_and_are_the_receivers_own(device):
    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex64
    sent = [torch.arange(6, device=device).reshape(2, 3).to(dtype) for dtype in dtypes]
    sent += [torch.tensor(1.5, device=device), torch.empty(0, 3, device=device), torch.rand(2 << 20, device=device)]
    sent.append(torch.rand(3))
    expected = [tensor.clone() for tensor in sent]
    queue = cuev.Queue()
    queue.put(sent)
    for tensor in sent:
        tensor.zero_()
    received = queue.get(timeout=TIMEOUT)
    queue.put(sent)
    queue.close()
    torch.testing.assert_close(received, expected, rtol=0, atol=0)
    assert not any(tensor.is_shared() for tensor in received if tensor.is_cpu)


def test_views_still_share_memory_and_only_their_own_bytes_travel(device):
    table, large = torch.arange(12.0, device=device).reshape(3, 4), torch.zeros(4 << 20, device=device)
    whole, row, columns, few = through_a_queue((table, table[1], table.T, large[5:8]))
    whole += 1
    torch.testing.assert_close((row, columns), (table[1] + 1, table.T + 1))
    assert few.untyped_storage().nbytes() < 1000


def test_every_sort_of_tensor_goes(device):
    model = torch.nn.Linear(3, 2).to(device)
    dense = torch.eye(3, device=device)
    packed = pack_sequence([dense, dense[:1]])
    generator = torch.Generator().manual_seed(5)
    sent = model, dense.to_sparse(), packed, generator, torch.ones(2, dtype=torch.complex64).conj(), model(dense)
    got = through_a_queue(sent, device=device)
    assert type(got[0].weight) is torch.nn.Parameter
    torch.testing.assert_close(got[0](dense), got[5])
    torch.testing.assert_close(got[1].to_dense(), dense)
    assert (got[2].data.device.type, got[2].batch_sizes.device.type) == (device, "cpu")
    assert torch.equal(torch.rand(2, generator=got[3]), torch.rand(2, generator=generator))
    assert (got[4].device.type, got[5].requires_grad) == (device, True)


def test_tensors_outlive_their_sender(device):
    def send():
        tensor = torch.full((1000,), 7, device=device)
        if device == "cuda":
            torch.cuda._sleep(SLOW_KERNEL)
        queue.put({"tensor": tensor + 1, "storage": torch.ones(1, dtype=torch.uint8).untyped_storage()})

    queue = cuev.Queue()
    finish(start(send))
    [item] = queue
    assert (item["tensor"].device.type, item["tensor"].sum().item(), item["storage"].tolist()) == (device, 8000, [1])


@on_a_gpu
@pytest.mark.parametrize("kind", ["counter", "ipc"])
def test_put_follows_the_current_stream_and_does_not_wait_for_it(kind):
    def send():
        tensor = torch.zeros(1 << 20, device="cuda")
        queue.put(tensor.add_(0))  # the first of each makes a segment, or loads a kernel
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            gate = driver.Stream(stream.cuda_stream).hold()
            (gives_up := threading.Timer(TIMEOUT / 4, gate.open)).start()
            for _ in range(20):
                queue.put(tensor.add_(1))
            gives_up.cancel()
            assert not stream.query()
            gate.open()

    queue = cuev.Queue(kind=kind)
    sender = start(send)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_KERNEL)
        received = [(tensor.min(), tensor.max()) for tensor in queue]
        assert [(low.item(), high.item()) for low, high in received] == [(number, number) for number in range(21)]
    finish(sender)


@on_a_gpu
def test_device_moves_tensors_either_way_and_leaves_numpy_alone():
    sent = {"host": torch.arange(5), "gpu": torch.arange(5, device="cuda")[::2], "numpy": torch.arange(3).numpy()}
    for target in "cuda", torch.device("cuda", 0), 0, "cpu":
        got = through_a_queue(sent, device=target)
        for key in "host", "gpu":
            torch.testing.assert_close(got[key], sent[key].to(target))
        assert got["numpy"].tolist() == [0, 1, 2]


@on_a_gpu
def test_a_killed_senders_unfinished_tensor_never_comes():
    def send():
        tensor = torch.ones(10, device="cuda")
        queue.put(tensor)
        queue.join_thread()
        torch.cuda._sleep(100 * SLOW_KERNEL)
        queue.put(tensor)
        os.kill(os.getpid(), signal.SIGKILL)

    queue = cuev.Queue()
    start(send)
    assert queue.get(timeout=TIMEOUT).sum().item() == 10
    with pytest.raises(cuev.PeerLost):
        queue.get(timeout=TIMEOUT)
    torch.cuda.synchronize()


@on_a_gpu
def test_an_item_stays_when_the_gpu_has_no_room_for_it():
    queue = cuev.Queue()
    queue.put(torch.ones(64 << 20, dtype=torch.uint8))
    torch.cuda.set_per_process_memory_fraction(1e-5)
    with pytest.raises(torch.OutOfMemoryError):
        queue.get(device="cuda")
    assert queue.get_nowait().min() == 1


@on_a_gpu
def test_gigabytes_go_and_their_memory_is_given_back():
    queue = cuev.Queue()
    for device in "cpu", "cuda":
        tensor = torch.arange(300 << 20, device="cuda").to(device)
        queue.put(tensor)
        assert torch.equal(queue.get(timeout=TIMEOUT, device="cuda"), tensor.cuda())
    wait_until(lambda: queue.memory_bytes < 4 << 20)


@on_a_gpu
def test_cupy_arrays_go_beside_tensors_on_another_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        table = cupy.zeros((300, 400), dtype=cupy.float32)
        table += 0
        tensor = torch.ones(3, device="cuda")
        queue = cuev.Queue()
        queue.put((tensor, table))
        queue.get(timeout=TIMEOUT)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(SLOW_KERNEL)
        table += 2
        for _ in range(2):
            queue.put((tensor, table, table.T, table[::2]))
        table += 5
        on_gpu, on_host = queue.get(timeout=TIMEOUT), queue.get(timeout=TIMEOUT, device="cpu")
        for got, module in (on_gpu, "cupy"), (on_host, "numpy"):
            assert [type(array).__module__ for array in got[1:]] == [module] * 3
            assert [array.shape for array in got[1:]] == [(300, 400), (400, 300), (150, 400)]
            assert all(bool((array == 2).all()) for array in got[1:])


@pytest.mark.slow
def test_the_benchmark_and_the_actors_run_without_a_gpu():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    output = run_benchmark("queue_speed", "--quick", "--only", "dict-gpu|objects-1/|actors-numpy")
    rows = {"/".join(line.split()[:2]) for line in output.splitlines()}
    assert rows >= {
        f"{name}/{family}" for name in ("dict-gpu", "objects-1", "actors-numpy") for family in ("cuev", "stock")
    }
