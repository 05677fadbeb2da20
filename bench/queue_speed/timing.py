"""Runs one contender on one workload, or on the actors' job, in fresh processes."""

import itertools
import time
from multiprocessing.connection import Connection
from typing import Any

import actors
import torch
import torch.multiprocessing
from sharing_speed.process_group import FORK, new_process_group

from .contenders import Contender
from .workloads import Item, Workload

_TIMEOUT = 90


def _template_of(work: Workload) -> Item:
    torch.manual_seed(1)
    return work.template(work.source or "cpu")


# Every queue gets new tensors each time, since the stock one shares them with the receiver.
def _produce(queue: Any, work: Workload, producer: int) -> None:
    template = _template_of(work)
    if not template:
        for number in itertools.count():
            queue.put({"producer": producer, "number": number, "reward": 0.5, "done": False})
    for number in itertools.count():
        queue.put({key: tensor.clone() for key, tensor in template.items()} | {"producer": producer, "number": number})


def _consume(pipe: Connection, contender: Contender, work: Workload, seconds: float) -> None:
    torch.multiprocessing.set_sharing_strategy(contender.sharing)
    queue, take = contender.make(), contender.take
    for producer in range(work.producers):
        FORK.Process(target=_produce, args=(queue, work, producer), daemon=True).start()
    last = take(queue)  # and so the clock starts only once CUDA has
    newest = [-1] * work.producers
    for length in seconds / 2, seconds:  # the first warms up
        count, started = 0, time.perf_counter()
        while count == 0 or time.perf_counter() - started < length:
            for item in (last := take(queue)):
                if item["number"] <= newest[item["producer"]]:
                    raise RuntimeError("an item came twice, or out of order")
                newest[item["producer"]] = item["number"]
            count += len(last)
        if work.target == "cuda":
            torch.cuda.synchronize()
        rate = count / (time.perf_counter() - started)
    for key, tensor in _template_of(work).items():
        if last[-1][key].device.type != work.target or not torch.equal(last[-1][key].cpu(), tensor.cpu()):
            raise RuntimeError(f"{key} did not arrive on {work.target} as it was sent")
    pipe.send(rate)


def _run_actors(pipe: Connection, contender: Contender, as_numpy: bool, seconds: float) -> None:
    torch.multiprocessing.set_sharing_strategy(contender.sharing)
    pipe.send(actors.run(contender.make, seconds, as_numpy))


def _result_of(*job: Any) -> float:
    with new_process_group(_TIMEOUT) as group:
        return float(group.receive_from([group.start("the consumer", *job)])[0])


def items_a_second(contender: Contender, work: Workload, seconds: float) -> float:
    return _result_of(_consume, contender, work, seconds)


def steps_a_second(contender: Contender, as_numpy: bool, seconds: float) -> float:
    return _result_of(_run_actors, contender, as_numpy, seconds)
