"""A trainer's end of a shared loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from cuev._arguments import seconds
from cuev.torch._base import gpus

from .connection import Connection
from .loop import Loop
from .progress import LoopHistory


class SharedLoader:
    """The batches of a server. Get one from `attach`. Each `for` loop is one epoch. For one thread at a time.

    It has the served loader's plain attributes, such as `batch_size`, and proxies for its dataset and samplers.
    The server waits for every trainer in every epoch, so `close` it when training is over.
    """

    _device: Any
    _connection: Connection
    _history: LoopHistory

    def __init__(self) -> None:
        raise TypeError("get a SharedLoader from cuev.torch.attach")

    @property
    def epoch(self) -> int | None:
        """The server's number for the latest epoch that this trainer has begun. None before the first."""
        return None if self._history.server_state is None else self._history.server_state.epoch

    def __len__(self) -> int:
        if self._connection.is_open:
            self._connection.server.poll()
        if (length := self._connection.server.state.length) is None:
            raise TypeError(f"{self._connection.label} has no len()")
        return length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._connection.attributes, name)

    def __iter__(self) -> Iterator[Any]:
        self._connection.require_open()
        return Loop.over(self._connection, self._history, gpus.resolve(self._device))

    def close(self) -> None:
        """Leaves, so that the server no longer waits for this trainer. Dropping the loader does so too."""
        self._connection.close()

    def __enter__(self) -> SharedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SharedLoader stays in its process; call cuev.torch.attach in the other")


def attach(name: str, device: Any = None, *, timeout: float | None = None) -> SharedLoader:
    """Joins the trainers of `serve(loader, name)`, from its next epoch on.

    Args:
        device: Where the tensors arrive. None is the GPU that this process uses, as for `DataLoader`.
        timeout: How long to wait for the server to appear. Then it raises `NotFound`. It also limits the first loop's
            wait for the end of an epoch that has no length, and so may never end. Then that raises `TimeoutError`.
    """
    gpus.checked_device(device)
    loader = object.__new__(SharedLoader)
    loader._device, loader._history, loader._connection = device, LoopHistory(seconds(timeout)), Connection(name)
    try:
        loader._connection.open(seconds(timeout))
        return loader
    except BaseException:
        loader._connection.withdraw()
        raise
