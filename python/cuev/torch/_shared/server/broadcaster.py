"""Sends a shared loader's batches to an epoch's trainers."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

import torch

from cuev import _devices, _native
from cuev._channel_ends import Slot
from cuev._errors import Closed, CudaError, PeerLost, TimeoutError
from cuev._streams import HOST
from cuev.torch._base import gpus
from cuev.torch._base.host_copy import copy_bytes
from cuev.torch._batch.packing import PackedBatch
from cuev.torch._shared.protocol.state import POLL_INTERVAL, ServerState
from cuev.torch._shared.protocol.state_channel import StatePublisher

from .batch_writer import SLOTS, BatchWriter
from .slot_plan import SlotPlan, plan_slot
from .trainers import RemoteTrainer, TrainerSet, trainers_label


def _most_shared(trainers: list[RemoteTrainer]) -> torch.device | None:
    """Slots on a GPU save an upload only if it has two trainers."""
    for gpu, count in Counter(trainer.state.gpu for trainer in trainers).most_common():
        if gpu is not None and count > 1 and (index := _native.ordinal_of(gpu)) is not None:
            return torch.device("cuda", index)
    return None


class Broadcaster:
    def __init__(
        self,
        publisher: StatePublisher[ServerState],
        trainers: TrainerSet,
        device: torch.device | None,
        kind: Literal["ipc", "counter"],
    ) -> None:
        self._publisher, self._trainers, self._device = publisher, trainers, device
        self._kind: Literal["ipc", "counter"] = kind
        self._uuid = ""  # until the device turns out to be a GPU that can have slots
        self._host, self._gpu = BatchWriter(None, "counter"), BatchWriter(None, kind)
        self._first = BatchWriter(None, "counter", slots=3, mode="latest")
        self._first_numbers = itertools.count(1)
        self._mirrored = False
        self._sent = 0
        self._next_check = 0.0

    def begin_epoch(self, first: PackedBatch | None, members: list[RemoteTrainer], **epoch: Any) -> bool:
        """Returns once its trainers have gone on from the first batch, if there is one. False if all have left."""
        serial, names = self._publisher.state.serial + 1, {trainer.state.trainer: 0 for trainer in members}
        self._publisher.publish(
            **epoch, serial=serial, over=False, members=names, first=first and self._write_first(first)
        )
        is_open = True

        def admit_while_any_has_yet_to_ask() -> None:
            nonlocal is_open
            was_open, is_open = is_open, any(map(self._has_yet_to_ask, self._trainers.present()))
            if was_open and (newcomers := self._trainers.newcomers()):
                self._admit(newcomers, 0)
                is_open = True

        is_open = any(map(self._has_yet_to_ask, members))
        return self._wait_until_past(first, admit_while_any_has_yet_to_ask)

    def admit_midway(self, batch: PackedBatch, missed: int, all_have_left: bool) -> bool:
        """Whether any newcomer has joined the epoch, with a batch that the rest have had."""
        if not all_have_left and time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + POLL_INTERVAL
        newcomers = [each for each in self._trainers.newcomers(all_have_left) if each.state.asking or all_have_left]
        if not newcomers:
            return False
        self._close_segment()
        self._admit(newcomers, missed, first=self._write_first(batch))
        return self._wait_until_past(batch, lambda: None)

    def _has_yet_to_ask(self, trainer: RemoteTrainer) -> bool:
        return self._trainers.is_before_second_batch(trainer) and not trainer.state.asking

    def _admit(self, newcomers: list[RemoteTrainer], missed: int, **changes: Any) -> None:
        present = {trainer.state.trainer for trainer in self._trainers.present()}
        members = {name: count for name, count in self._publisher.state.members.items() if name in present}
        self._publisher.publish(members=members | {trainer.state.trainer: missed for trainer in newcomers}, **changes)

    def _write_first(self, batch: PackedBatch) -> tuple[str, int]:
        """Through the host, which suits every trainer: some have yet to say where they want their batches."""
        self._first.close()
        plan = plan_slot(batch, mirrored=True)
        channel = self._first.open(f"{self._publisher.state.prefix}/first{next(self._first_numbers)}", plan.host_bytes)
        assert self._first.producer is not None
        slot = self._first.producer.acquire(HOST)
        for (offset, count, _), (data, _) in zip(plan.entries, batch.ranges, strict=True):
            if count != 0 and data.is_cpu:
                copy_bytes(self._first.part(slot, offset, count), data)
            elif count != 0:
                self._first.part(slot, offset, count).copy_(data)
        self._first.publish_with_index(slot, plan, HOST)
        return channel

    def _wait_until_past(self, first: PackedBatch | None, meanwhile: Callable[[], None]) -> bool:
        server_state = self._publisher.state

        def also_rewrite_first() -> None:
            meanwhile()
            if (
                first
                and server_state.first
                and any(each.state.missed == server_state.first[0] for each in self._trainers.present())
            ):
                self._publisher.publish(first=self._write_first(first))  # through a new daemon

        def task(trainer: RemoteTrainer) -> str:
            step = "go on from the first batch of" if trainer.state.asking else "begin"
            if trainer.state.reading > trainer.state.done:
                step = "end its loop, and begin"
            return f"to {step} epoch {server_state.epoch} of {self._trainers.label}, or close it"

        self._trainers.wait_for(self._trainers.is_before_second_batch, task, also_rewrite_first)
        self._first.close()
        return bool(self._trainers.readers())

    def _shares_gpu(self, trainer: RemoteTrainer) -> bool:
        return trainer.state.gpu == self._uuid

    def _choose_gpu(self, readers: list[RemoteTrainer]) -> None:
        device = self._device = self._device or _most_shared(readers) or gpus.in_use()
        if not self._uuid and device is not None and device.type == "cuda" and gpus.is_supported(device):
            self._uuid = _devices.uuid_of(device)
            self._gpu = BatchWriter(self._uuid, self._kind)

    def _open_gpu_slots(self, name: str, batch: PackedBatch) -> dict[str, tuple[str, int]]:
        try:
            return {self._uuid: self._gpu.open(name, plan_slot(batch, mirrored=False).gpu_bytes)}
        except CudaError as error:
            if not gpus.is_unsupported(error):
                raise
        self._device, self._uuid = gpus.CPU, ""  # this GPU cannot share its memory, or has no `ipc` events
        return {}

    def _begin_segment(self, batch: PackedBatch) -> bool:
        """False if no trainer is left in the epoch."""
        segment = self._publisher.state.segment + 1
        self._close_segment()
        if not (readers := self._trainers.readers()):
            return False
        self._choose_gpu(readers)
        name = f"{self._publisher.state.prefix}/segment{segment}"
        channels = self._open_gpu_slots(f"{name}/gpu", batch) if any(map(self._shares_gpu, readers)) else {}
        self._mirrored = not all(map(self._shares_gpu, readers))
        channels["cpu"] = self._host.open(f"{name}/host", plan_slot(batch, self._mirrored).host_bytes)
        self._sent = 0
        for writer in self._host, self._gpu:
            writer.describe(f"the trainers {self._taking_batches()}")
        self._publisher.publish(segment=segment, channels=channels)
        if not self._trainers.wait_for(
            lambda trainer: self._trainers.is_reading(trainer) and trainer.state.segment < segment,
            lambda _: self._taking_batches(),
        ):
            return self._begin_segment(batch)  # the evicted one could still join this segment, and stop again
        # A channel that nobody has ever joined would keep its messages for the first who does.
        readers = self._trainers.readers()
        if not any(map(self._shares_gpu, readers)):
            self._gpu.close()
        return bool(readers)

    def _taking_batches(self) -> str:
        return f"to take the next batch of epoch {self._publisher.state.epoch} of {self._trainers.label}"

    def _acquire(self, writer: BatchWriter, stream: Any) -> Slot | None:
        """None if the writer has closed: for want of consumers, or with the whole segment after an eviction."""
        slot, has_waited = None, False
        while slot is None and writer.producer is not None:
            try:
                slot = writer.producer.acquire(stream, timeout=POLL_INTERVAL)
            except (Closed, PeerLost) as error:
                if error._is_for_earlier_wait:
                    raise
                writer.close(finished=False)
            except TimeoutError:
                has_waited = True
                late = [each for each in self._trainers.readers() if each.state.released <= self._sent - SLOTS]
                writer.describe(f"{trainers_label(late) if late else 'the trainers'} {self._taking_batches()}")
                if self._trainers.check_stall(late, self._has_batches):
                    self._close_segment()
        if has_waited:
            self._trainers.clear_stall()
            writer.describe(f"the trainers {self._taking_batches()}")
        return slot

    def _has_batches(self, trainer: RemoteTrainer) -> bool:
        return self._trainers.is_reading(trainer) and trainer.state.released < self._sent

    def _fits(self, plan: SlotPlan) -> bool:
        fits_gpu = self._gpu.producer is None or plan.gpu_bytes <= self._gpu.capacity
        return self._host.producer is not None and plan.host_bytes <= self._host.capacity and fits_gpu

    def send(self, batch: PackedBatch) -> bool:
        """False if no trainer is left in the epoch."""
        while True:
            stream = torch.cuda.current_stream(self._device) if self._uuid else HOST
            if self._fits(plan := plan_slot(batch, self._mirrored)):
                host_slot = self._acquire(self._host, HOST)
                gpu_slot = None if host_slot is None else self._acquire(self._gpu, stream)
                if host_slot is not None and self._host.producer is not None:
                    break
            if not self._begin_segment(batch):
                return False
        if gpu_slot is not None:
            for (offset, count, stays_on_cpu), byte_range in zip(plan.entries, batch.ranges, strict=True):
                if not stays_on_cpu:
                    # PyTorch copies on the source's GPU, which may have no access to the slot.
                    data = byte_range.data.to(self._device) if byte_range.data.is_cuda else byte_range.data
                    # The loader may refill its host memory as soon as it is asked for the next batch.
                    self._gpu.part(gpu_slot, offset, count).copy_(data, non_blocking=data.is_cuda)
            gpu_slot.publish(stream, plan.gpu_bytes)
        is_downloading = self._fill_host_slot(host_slot, batch, plan)
        self._host.publish_with_index(host_slot, plan, stream if is_downloading else HOST)
        self._sent += 1
        return True

    def _fill_host_slot(self, slot: Slot, batch: PackedBatch, plan: SlotPlan) -> bool:
        """Whether some of it is left to the current stream."""
        is_downloading = False
        for (offset, count, stays_on_cpu), (data, _) in zip(plan.entries, batch.ranges, strict=True):
            if count == 0 or not (stays_on_cpu or self._mirrored):
                continue
            target = self._host.part(slot, offset, count)
            if data.is_cpu:
                copy_bytes(target, data)
            elif self._uuid:
                self._host.pin()
                target.copy_(data, non_blocking=data.device == self._device)
                is_downloading |= data.device == self._device
            else:
                if gpus.is_supported(data.device):
                    self._host.pin()
                target.copy_(data)
        return is_downloading

    def end_epoch(self) -> None:
        self._publisher.publish(over=True)
        self._close_segment()

    def _close_segment(self) -> None:
        self._host.close()
        self._gpu.close()

    def abandon(self) -> None:
        for writer in self._host, self._gpu, self._first:
            writer.close(finished=False)
