"""A trainer publishes its weights as it goes, and a server takes the newest between requests. Neither waits."""

import hashlib
import multiprocessing
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import Any

import torch

import cuev

STEPS = 200
ALIGNMENT = 64  # enough for vector loads of any dtype


class Weights:
    """Copies a model's state_dict to and from slots. It keeps the tensors, so move the model to its device first."""

    def __init__(self, model: torch.nn.Module) -> None:
        # _foreach_copy_ takes its fast path only if a list has a single dtype.
        by_dtype = defaultdict(list)
        for tensor in model.state_dict().values():
            by_dtype[tensor.dtype].append(tensor)
        self._groups = list(by_dtype.values())
        self._sizes = [tensor.nbytes + -tensor.nbytes % ALIGNMENT for group in self._groups for tensor in group]
        self._views: dict[int, list[list[torch.Tensor]]] = {}
        self.nbytes: int = sum(self._sizes)

    def write(self, data: Any) -> None:
        for views, tensors in zip(self._views_of(data), self._groups, strict=True):
            torch._foreach_copy_(views, tensors)

    def read(self, data: Any) -> None:
        for views, tensors in zip(self._views_of(data), self._groups, strict=True):
            torch._foreach_copy_(tensors, views)

    def _views_of(self, data: Any) -> list[list[torch.Tensor]]:
        """Making the views takes longer than the copy, so each slot's are kept."""
        address = data.data_ptr()
        if address not in self._views:
            pieces = iter(torch.from_dlpack(data)[: self.nbytes].split(self._sizes))
            self._views[address] = [
                [next(pieces)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for tensor in group]
                for group in self._groups
            ]
        return self._views[address]


def make_model() -> torch.nn.Module:
    """Batch normalisation has buffers, one of them an int64."""
    nn = torch.nn
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))


def digest(model: torch.nn.Module) -> str:
    return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest()


def train(channel: cuev.Channel, device: str, final: Connection) -> None:
    model = make_model().to(device)
    weights, optimizer = Weights(model), torch.optim.SGD(model.parameters(), lr=0.01)
    with channel.producer() as producer:
        for _ in range(STEPS):
            inputs = torch.randn(32, 16, device=device)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()

            slot = producer.acquire()  # never waits for the server
            weights.write(slot.data)
            slot.publish()
    final.send(digest(model))


def main() -> None:
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    model = make_model().to(device).eval()
    weights = Weights(model)
    channel = cuev.create_channel(None, weights.nbytes, device, mode="latest")
    spawn = multiprocessing.get_context("spawn")
    final, theirs = spawn.Pipe(duplex=False)
    trainer = spawn.Process(target=train, args=(channel, device, theirs))
    trainer.start()

    requests = updates = 0
    with channel.consumer() as consumer, torch.no_grad():
        message: cuev.Message | None = consumer.receive(timeout=60)  # there is nothing to serve before the first
        while True:
            if message is not None:
                with message:
                    weights.read(message.data)
                updates += 1
            model(torch.randn(1, 16, device=device)).item()  # a request
            requests += 1
            try:
                message = consumer.try_receive()
            except cuev.EndOfStream:  # only after the last weights; a trainer's death is PeerLost
                break
    print(f"served {requests} requests on {device}, with {updates} of {STEPS} versions")
    if not final.poll(60) or final.recv() != digest(model):
        raise SystemExit("the server does not have the final weights")
    print("the server has exactly the final weights")
    trainer.join()


if __name__ == "__main__":
    main()
