import collections

import pytest
import torch

from compare import assert_same
from cuev.torch._batch import flat, slot_format
from cuev.torch._batch.packing import pack

A, B = torch.ones(2, 3), torch.arange(4)
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("batch", "tensors"), [(A, [A]), ([A], [A]), ((A, B), [A, B]), ({"ids": B, 7: A}, [B, A]), ([], [])]
)
def test_a_flat_batch_is_built_from_its_tensors(batch, tensors):
    built = flat.builder_for(pack(batch).skeleton[1])(tensors)
    assert type(built) is type(batch)
    assert_same(built, batch)


@pytest.mark.parametrize(
    "batch",
    [[A, A], [A, 1], [[A]], {A: B}, {A}, Pair(A, B), collections.OrderedDict(a=A), [("view", 0, False)], None, "text"],
)
def test_any_other_is_left_to_the_unpickler(batch):
    assert flat.builder_for(pack(batch).skeleton[1]) is None


def test_only_ranges_that_are_whole_tensors_on_the_gpu_are_delivered_as_they_are():
    def is_formed(batch, kept=()):
        packed = pack(batch, kept)
        entries = [(0, each.data.numel(), each.stays_on_cpu) for each in packed.ranges]
        return slot_format.Index(slot_format.encode_index(entries, packed.skeleton)).is_formed

    assert is_formed({"a": A, "b": [B, "text"]})
    assert not is_formed([A, B], kept=[B])
    assert not is_formed([A, A[1]])
    assert not is_formed(torch.ones(1, requires_grad=True))
    assert not is_formed([torch.ones(1) for _ in range(20)])
