"""Both loaders run the same seeded cases, and must agree on every batch, error and random state."""

import copy
import itertools
import os
import random

import numpy
import pytest
import torch

import cases
import cuev.torch
from compare import assert_same, tensors_in

CASES = int(os.environ.get("CUEV_TEST_CASES", "200"))
GROUPS = 10


def described(error):
    lines = str(error).replace("\\n", "\n").strip().splitlines()
    is_ragged = "equal size" in lines[-1] or "not resizable" in lines[-1]  # which it is depends on the memory
    return (
        type(error).__name__,
        lines[0] if "worker process" in lines[0] or not is_ragged else "",
        is_ragged or lines[-1],
    )


def slow_step(batch):
    """Reads the batch late, and then lets go of it: a slot or a tensor that is reused too early shows."""
    if not any(tensor.is_cuda for tensor in tensors_in(batch)):
        return batch
    torch.cuda._sleep(3_000_000)
    return copy.deepcopy(batch, {id(t): t.detach() for t in tensors_in(batch) if t.layout != torch.strided})


def transcript(make, seed, **extra):
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
    arguments, seen = cases.arguments_for(seed), []
    try:
        loader = make(**arguments, **extra)
        seen.append(None if isinstance(loader.dataset, cases.Stream) else len(loader))
    except ValueError as error:
        return [described(error)]
    for limit in cases.breaks_for(seed):
        batches = iter(loader)
        for _ in itertools.islice(itertools.count(), limit):
            try:
                seen.append(slow_step(next(batches)))
            except StopIteration:
                break
            except Exception as error:
                seen.append(described(error))
            seen.append(torch.rand(()).item())  # as dropout would
    generator = arguments.get("generator", torch.default_generator)
    states = torch.get_rng_state(), generator.get_state()
    return [*seen, [state.numpy().tobytes() for state in states], random.getstate(), numpy.random.rand()]


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_both_loaders_give_the_same(group, device):
    for seed in range(group, CASES, GROUPS):
        theirs = transcript(torch.utils.data.DataLoader, seed)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and seed % 3 else None):
            ours = transcript(cuev.torch.DataLoader, seed, device=device)
            assert_same(ours, theirs, device, f"case {seed}")


def test_the_comparison_notices_a_different_seed():
    seed = next(seed for seed in range(CASES) if cases.arguments_for(seed).get("collate_fn") is cases.converted)

    def reseeded(**arguments):
        torch.rand(1)
        arguments.pop("generator", None)
        return cuev.torch.DataLoader(**arguments, device="cpu")

    with pytest.raises(AssertionError):
        assert_same(transcript(reseeded, seed)[:-3], transcript(torch.utils.data.DataLoader, seed)[:-3])
