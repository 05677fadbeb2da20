from types import SimpleNamespace

import torch

from cuev.torch._batch import slot_format
from cuev.torch._batch.layout import ByteRange
from cuev.torch._batch.packing import PackedBatch
from cuev.torch._shared.server.slot_plan import plan_slot

SKELETON = [], b"the rest", []


def test_ranges_are_padded_to_256_bytes():
    assert [slot_format.padded(count) for count in (0, 1, 256, 257)] == [0, 256, 256, 512]


def test_a_new_slot_has_spare_room_and_grows_by_at_least_half():
    assert 64 << 20 < slot_format.capacity_for(64 << 20, outgrown=0) < 66 << 20
    assert slot_format.capacity_for((64 << 20) + 1, outgrown=64 << 20) == 96 << 20


def test_the_index_is_found_through_the_metadata_whatever_follows_it():
    entries = [(0, 100, False)]
    slot = bytes(256) + slot_format.encode_index(entries, SKELETON)
    for suffix in b"", b" 12":
        metadata = slot_format.batch_metadata(256) + suffix
        message = SimpleNamespace(offset=lambda: 512, size=lambda: len(slot), metadata=lambda text=metadata: text)
        start, index = slot_format.read_index(memoryview(bytes(512) + slot), message)
        assert (start, index.entries, index.skeleton) == (512, entries, SKELETON)


def test_a_shared_host_slot_has_the_gpus_ranges_only_if_it_is_mirrored():
    shapes = (10, True), (300, False), (20, False)
    batch = PackedBatch(
        [ByteRange(torch.empty(count, dtype=torch.uint8), kept) for count, kept in shapes], SKELETON, []
    )
    mirrored, separate = plan_slot(batch, mirrored=True), plan_slot(batch, mirrored=False)
    assert mirrored.entries == [(768, 10, True), (0, 300, False), (512, 20, False)]
    assert separate.entries == [(0, 10, True), (0, 300, False), (512, 20, False)]
    assert [(plan.gpu_bytes, plan.index_start) for plan in (mirrored, separate)] == [(768, 1024), (768, 256)]
    assert separate.host_bytes == 256 + len(separate.encoded_index)
