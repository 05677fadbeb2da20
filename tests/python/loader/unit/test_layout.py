import torch

from cuev.torch._batch.layout import lay_out


def sizes(*tensors, by_address=False):
    ranges, _ = lay_out([(tensor, False) for tensor in tensors], by_address)
    return sorted(each.data.numel() for each in ranges)


def test_a_range_has_only_the_bytes_in_use():
    base = torch.arange(1000, dtype=torch.int32)
    ((data, _),), (view,) = lay_out([(base[10:13], False)], by_address=False)
    assert data.view(torch.int32).tolist() == [10, 11, 12]
    assert data.data_ptr() == base[10:].data_ptr()
    assert view == (0, torch.int32, 0, (3,), (1,), False)


def test_tensors_of_one_storage_share_a_range_across_a_small_gap_only():
    base = torch.zeros(1000, dtype=torch.uint8)
    assert sizes(base[:10], base[5:20]) == [20]
    assert sizes(base[:10], base[266:276]) == [276]
    assert sizes(base[:10], base[267:277]) == [10, 10]


def test_a_range_starts_on_a_boundary_of_its_widest_type():
    base = torch.zeros(4, dtype=torch.int64)
    ((data, _),), views = lay_out([(base.view(torch.uint8)[11:], False), (base[2:], False)], by_address=False)
    assert (data.numel(), [view[2] for view in views]) == (24, [3, 1])


def test_what_stays_on_the_cpu_shares_no_range_with_what_goes():
    base = torch.zeros(4)
    ranges, views = lay_out([(base, True), (base[:2], False)], by_address=False)
    assert [(ranges[view[0]].stays_on_cpu, ranges[view[0]].data.numel()) for view in views] == [(True, 16), (False, 8)]


def test_columns_of_a_large_table_are_made_dense_unless_they_overlap():
    table = torch.empty(1000, 2000, dtype=torch.uint8)
    assert sizes(table[:, 3], table[:, 4]) == [1000, 1000]
    assert sizes(table[:, 3:5], table[:, 4]) == [999 * 2000 + 2]
    assert sizes(table[:10, 3]) == [9 * 2000 + 1]


def test_two_storages_over_the_same_memory_are_joined_only_by_address():
    memory = bytearray(8)
    twins = [torch.frombuffer(memory, dtype=torch.uint8) for _ in range(2)]
    assert (sizes(*twins), sizes(*twins, by_address=True)) == ([8, 8], [8])
