"""Says whether two batches are the same in everything but their device."""

import numpy
import torch


def assert_same(ours, theirs, device=None, path="batch"):
    assert type(ours) is type(theirs), path
    if isinstance(theirs, torch.Tensor):
        assert device is None or ours.device.type == device, path
        facts = [(t.dtype, t.shape, t.layout, t.requires_grad) for t in (ours, theirs)]
        assert facts[0] == facts[1], path
        if theirs.layout == torch.strided and theirs.numel() > 0:
            assert ours.stride() == theirs.stride(), path
        assert torch.equal(ours.cpu().to_dense(), theirs.cpu().to_dense()), path
    elif isinstance(theirs, numpy.ndarray):
        assert (ours.dtype, ours.strides, ours.flags.writeable) == (theirs.dtype, theirs.strides, True), path
        assert numpy.array_equal(ours, theirs), path
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs), path
        for key in theirs:
            assert_same(ours[key], theirs[key], device, f"{path}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), path
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            stays = isinstance(theirs, torch.nn.utils.rnn.PackedSequence) and index == 1
            assert_same(*pair, "cpu" if stays else device, f"{path}[{index}]")
    elif hasattr(theirs, "__dict__"):
        assert_same(vars(ours), vars(theirs), device, path)
    else:
        assert ours == theirs, path


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)
    elif hasattr(value, "__dict__"):
        yield from tensors_in(vars(value))
