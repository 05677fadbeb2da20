"""Eight actors send observations to one policy, which answers them in batches, on the GPU if there is one.

    python3 actors.py           # with cuev.Queue
    python3 actors.py --stock   # with torch.multiprocessing.Queue

The queue's class is the only difference between the two.
"""

import argparse
import contextlib
import time
from collections.abc import Callable
from queue import Empty
from typing import Any

import torch
import torch.multiprocessing
from torch import nn

import cuev

ACTORS = 8
ACTIONS = 6
FRAMES = 4, 84, 84
CONTEXT = torch.multiprocessing.get_context("fork")


def act(actor: int, requests: Any, replies: Any, as_numpy: bool) -> None:
    """The environment is a stand-in that costs almost nothing: each action brightens the screen."""
    screen = torch.randint(0, 256, FRAMES, dtype=torch.uint8)
    action = 0
    while action is not None:
        screen = screen + action
        requests.put((actor, screen.numpy() if as_numpy else screen))
        action = replies.get()


def make_policy() -> nn.Module:
    convolutions = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    return nn.Sequential(
        *convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, ACTIONS)
    )


def serve(policy: nn.Module, device: str, requests: Any, replies: list[Any], seconds: float) -> float:
    """Returns the steps a second."""
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        batch = [requests.get()]
        with contextlib.suppress(Empty):
            while len(batch) < ACTORS:
                batch.append(requests.get_nowait())
        observations = torch.stack([torch.as_tensor(screen) for _, screen in batch]).to(device)
        actions = policy(observations / 255).argmax(1).tolist()
        for (actor, _), action in zip(batch, actions, strict=True):
            replies[actor].put(action)
        steps += len(batch)
    return steps / elapsed


def run(queue_class: Callable[[], Any], seconds: float, as_numpy: bool = False) -> float:
    torch.set_num_threads(1)
    requests, replies = queue_class(), [queue_class() for _ in range(ACTORS)]
    actors = [CONTEXT.Process(target=act, args=(actor, requests, replies[actor], as_numpy)) for actor in range(ACTORS)]
    for actor in actors:
        actor.start()  # before this process starts CUDA
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = make_policy().to(device)
    with torch.inference_mode():
        for size in range(1, ACTORS + 1):  # each size's first batch is slow
            policy(torch.zeros(size, *FRAMES, device=device))
        serve(policy, device, requests, replies, seconds / 4)
        rate = serve(policy, device, requests, replies, seconds)
    for _ in actors:
        replies[requests.get()[0]].put(None)
    for actor in actors:
        actor.join()
    return rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stock", action="store_true", help="use torch.multiprocessing.Queue")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print(f"{run(CONTEXT.Queue if arguments.stock else cuev.Queue, arguments.seconds):.0f} steps a second")
