"""The state of a loader inside Accelerate's wrapper, which takes batches ahead, and counts the epochs itself."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from cuev._errors import InvalidArgument
from cuev._wrapping import wrap, wrap_in_place
from cuev.torch._resume.state import Reader

from .extras import extras_of
from .loader import DataLoader

# Attributes that this module gives a wrapper.
_LATEST_EPOCH = "_cuev_latest_epoch"
_IS_SAVED = "_cuev_is_saved"
# A key that it adds to a state.
_EPOCH = "accelerate_epoch"


def dispatches(wrapper: Any) -> bool:
    """Whether one process loads, and Accelerate sends each batch to the others."""
    return "state" in vars(wrapper)


def our_loader_in(loader: Any) -> DataLoader[Any] | None:
    """That inside a wrapper, or the loader itself."""
    base = getattr(loader, "__dict__", {}).get("base_dataloader", loader)
    return base if isinstance(base, DataLoader) else None


def _is_ours(wrapper: Any) -> bool:
    return our_loader_in(wrapper) is not None


def _batches_per_step(wrapper: Any) -> int:
    return int(wrapper.state.num_processes) if dispatches(wrapper) and not wrapper.split_batches else 1


def attach(wrapper: Any) -> None:
    extras = extras_of(wrapper.base_dataloader)
    extras.most_ahead = _batches_per_step(wrapper)
    extras.shares_generators = vars(wrapper).get("synchronized_generator") is not None


def save_with_checkpoints(wrapper: Any) -> None:
    vars(wrapper)[_IS_SAVED] = _is_ours(wrapper)


def is_saved(loader: Any) -> bool:
    return bool(getattr(loader, "__dict__", {}).get(_IS_SAVED))


def _note_epoch(update: Callable[[Any], None], wrapper: Any) -> None:
    """In place of taking a state at every batch."""
    if _is_ours(wrapper):
        vars(wrapper)[_LATEST_EPOCH] = vars(wrapper).get("iteration")
    else:
        update(wrapper)


def _batches_ahead(wrapper: Any) -> int:
    progress = extras_of(wrapper.base_dataloader).progress
    if progress is None or progress.batches_taken() == 0 or "iteration" not in vars(wrapper):  # the last only skips
        return 0
    return (progress.batches_taken() - 1) % _batches_per_step(wrapper) + 1


def _state_dict(state_dict: Callable[[Any], Any], wrapper: Any) -> Any:
    if not _is_ours(wrapper):
        return state_dict(wrapper)
    extras, epoch = extras_of(wrapper.base_dataloader), vars(wrapper).get("iteration")
    has_ended = wrapper.end_of_dataloader and extras.progress is not None
    if has_ended and epoch is not None and epoch == vars(wrapper).get(_LATEST_EPOCH):
        epoch += 1  # which it does itself once the last batch has been used
    with extras.read_by(Reader(_batches_ahead(wrapper), has_left_epoch=has_ended)):
        return {**wrapper.base_dataloader.state_dict(), _EPOCH: epoch}


def _load_state_dict(load: Callable[..., None], wrapper: Any, state_dict: Mapping[str, Any]) -> None:
    load(wrapper, state_dict)
    if _is_ours(wrapper) and state_dict.get(_EPOCH) is not None:
        wrapper.iteration = state_dict[_EPOCH]


def _files(function: Callable[..., Any], arguments: Any, options: Any) -> list[tuple[Any, Path]]:
    """Each rank has its own, where Accelerate would have them all write one."""
    call = inspect.signature(function).bind(*arguments, **options).arguments
    folder = Path(call.get("output_dir") or call["input_dir"])
    return [
        (loader, folder / f"cuev_loader_{index}_rank_{call['process_index']}.bin")
        for index, loader in enumerate(call["dataloaders"])
        if is_saved(loader)
    ]


def _save_checkpoint(save: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = save(*arguments, **options)
    for loader, file in _files(save, arguments, options):
        torch.save(loader.state_dict(), file)
    return result


def _load_checkpoint(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    for loader, file in _files(load, arguments, options):
        if file.exists():
            loader.load_state_dict(torch.load(file, weights_only=True))
        elif other := next(file.parent.glob("dl_state_dict*.bin"), None):
            raise InvalidArgument(
                f"{other} is the state of torchdata's loader; prepare PyTorch's loader to finish that epoch, or remove "
                "the file to begin it again"
            )
        elif any(file.parent.glob(file.name.rpartition("_")[0] + "_*.bin")):
            raise InvalidArgument(
                f"{file} is missing, though other ranks have theirs; run as many processes as before, or remove "
                "cuev_loader_*.bin to begin the epoch again"
            )
    return load(*arguments, **options)


def install() -> None:
    from accelerate import checkpointing
    from accelerate.data_loader import DataLoaderAdapter

    wrap(DataLoaderAdapter, "_update_state_dict", _note_epoch)
    wrap(DataLoaderAdapter, "state_dict", _state_dict)
    wrap(DataLoaderAdapter, "load_state_dict", _load_state_dict)
    wrap_in_place(checkpointing.save_accelerator_state, _save_checkpoint)
    wrap_in_place(checkpointing.load_accelerator_state, _load_checkpoint)
