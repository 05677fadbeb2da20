"""Hands one GPU tensor back and forth between two processes. Neither waits for the GPU inside its loop."""

import multiprocessing

import torch

import cuev

ROUNDS = 100
SHAPE = (1024, 1024)


def view(memory: cuev.SharedBuffer) -> torch.Tensor:
    return torch.from_dlpack(memory).view(torch.float32).view(SHAPE)


def produce(memory: cuev.SharedBuffer, ready: cuev.SharedEvent, free: cuev.SharedEvent) -> None:
    tensor = view(memory)
    for number in range(1, ROUNDS + 1):
        free.wait(ticket=number - 1, timeout=60)  # ticket 0 is always complete
        tensor.fill_(number)
        ready.record()  # on PyTorch's current stream


def main() -> None:
    memory = cuev.create_buffer(None, SHAPE[0] * SHAPE[1] * 4, "cuda:0")
    ready, free = cuev.create_counter(), cuev.create_counter()
    producer = multiprocessing.get_context("spawn").Process(target=produce, args=(memory, ready, free))
    producer.start()

    tensor = view(memory)
    total = torch.zeros_like(tensor)
    for number in range(1, ROUNDS + 1):
        ready.wait(ticket=number, timeout=60)
        total += tensor
        free.record()
    ready.synchronize(ROUNDS, timeout=60)  # raises if the producer died instead
    print(f"every element adds up to {total.unique().tolist()}")
    producer.join()


if __name__ == "__main__":
    main()
