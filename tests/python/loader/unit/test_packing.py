import pickle
import threading

import pytest
import torch

from compare import assert_same
from cuev.torch._batch.keep_on_cpu import checked_names, find_kept
from cuev.torch._batch.packing import pack, unpack


def rebuilt(packed):
    copies = [each.data.clone() for each in packed.ranges]
    return unpack(copies, packed.skeleton, torch.device("cpu"), packed.borrowed)


def test_a_batch_is_rebuilt_from_copies_of_its_ranges():
    batch = {"image": torch.rand(3, 4).T, "rest": [("text", 7), torch.eye(2).to_sparse(), torch.empty(0, 2)]}
    copy = rebuilt(pack(batch))
    assert_same(copy, batch)
    assert copy["image"].data_ptr() != batch["image"].data_ptr()


def test_the_skeleton_has_no_tensors_bytes_and_only_unpack_loads_it():
    packed = pack([torch.ones(10_000)])
    assert [each.data.numel() for each in packed.ranges] == [40_000]
    assert len(pickle.dumps(packed.skeleton)) < 1000
    with pytest.raises(pickle.UnpicklingError, match=r"only cuev\.torch"):
        pickle.loads(packed.skeleton[1])


def test_views_still_share_memory():
    base = torch.zeros(4)
    whole, same, tail = rebuilt(pack([base, base, base[2:]]))
    tail += 1
    assert same is whole
    assert (whole.tolist(), base.tolist()) == ([0, 0, 1, 1], [0, 0, 0, 0])


def test_many_small_tensors_travel_as_one_range_and_arrive_each_in_its_own_memory():
    files = [torch.randint(256, (length,), dtype=torch.uint8) for length in range(0, 300, 7)]
    kept, large = torch.rand(3), torch.rand(300_000)
    batch = [kept, *files, torch.rand(5, dtype=torch.float64).requires_grad_(), large, files[9][1:]]
    packed = pack(batch, [kept])
    assert sorted(each.data.numel() for each in packed.ranges) == [0, 12, sum(map(len, files)) + 40, large.nbytes]
    assert_same(copy := rebuilt(packed), batch)
    assert [each.untyped_storage().nbytes() for each in copy[:-1]] == [each.nbytes for each in batch[:-1]]
    assert copy[-1].data_ptr() == copy[10].data_ptr() + 1


def test_kept_tensors_and_a_packed_sequences_sizes_stay_on_the_cpu():
    kept, sequence = torch.zeros(5, dtype=torch.uint8), torch.nn.utils.rnn.pack_sequence([torch.ones(3)])
    ranges = pack([kept, sequence], [kept]).ranges
    assert {each.data.numel(): each.stays_on_cpu for each in ranges} == {5: True, 12: False, 24: True}


def test_within_a_process_other_objects_are_passed_by_reference():
    batch = torch.ones(1), threading.Lock()
    assert rebuilt(pack(batch, may_borrow=True))[1] is batch[1]
    with pytest.raises(TypeError, match="cannot pickle"):
        pack(batch)


def test_keep_on_cpu_takes_one_name_or_many():
    given = [None, "length", 0, torch.tensor(2), ["length", 1]]
    assert list(map(checked_names, given)) == [set(), {"length"}, {0}, {2}, {"length", 1}]
    for wrong in True, 1.5, [None]:
        with pytest.raises(TypeError, match="keep_on_cpu"):
            checked_names(wrong)


def test_keys_match_at_any_depth_and_positions_only_at_the_top():
    one, two, three, four = map(torch.tensor, (1, 2, 3, 4))
    batch = [[one, two], three, {"inner": {"length": [four]}}]
    batch.append(batch)
    assert sorted(map(int, find_kept(batch, frozenset({1, "length"}), warn=False))) == [3, 4]
    with pytest.warns(UserWarning, match=r"\['size'\], which the first batch lacks"):
        assert find_kept(batch, frozenset({"size"}), warn=True) == []
