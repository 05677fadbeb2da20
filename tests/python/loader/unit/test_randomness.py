import pickle
import random
from types import SimpleNamespace

import numpy
import torch

from cuev.torch._resume.plain import checksum, from_plain, to_plain
from cuev.torch._resume.randomness import Randomness


def test_every_kind_of_draw_is_noticed_and_can_be_undone():
    kinds = numpy.random.MT19937, numpy.random.PCG64, numpy.random.PCG64DXSM, numpy.random.Philox, numpy.random.SFC64
    own = {kind.__name__: numpy.random.Generator(kind(1)) for kind in kinds}
    holder = SimpleNamespace(
        python=random.Random(1), legacy=numpy.random.RandomState(1), torch=torch.Generator(), **own
    )
    randomness = Randomness(SimpleNamespace(dataset=holder))
    # Every other normal or 32-bit number comes from a cache beside the state.
    draws = [random.random, lambda: random.gauss(0, 1), numpy.random.rand, numpy.random.randn, holder.legacy.randn]
    draws += [
        holder.python.random,
        lambda: torch.randn(()).item(),
        lambda: torch.rand((), generator=holder.torch).item(),
    ]
    draws += [lambda each=each: each.integers(1 << 30, dtype="int32") for each in own.values()]
    for draw in draws:
        for _ in range(3):
            randomness.have_changed()
            before = pickle.loads(pickle.dumps(randomness.states_to_pickle()))
            assert not randomness.have_changed()
            number = draw()
            assert randomness.have_changed()
            randomness.restore(from_plain(to_plain(before)))
            assert draw() == number


def test_a_key_has_one_checksum_whatever_holds_its_numbers():
    same = [1, 2], (1, 2), range(1, 3), torch.tensor([1, 2]), numpy.array([1, 2]), [numpy.int64(1), torch.tensor(2)]
    assert {checksum(key) for key in same} == {checksum([1, 2])} != {checksum([2, 1])}
    assert checksum([object()]) == checksum([object()])
