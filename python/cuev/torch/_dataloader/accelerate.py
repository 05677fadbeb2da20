"""Keeps the loader inside what Accelerate makes of it, which would be PyTorch's. Accelerate has no hook for that."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from cuev._errors import InvalidArgument
from cuev._wrapping import wrap, wrap_in_place

from . import accelerate_state
from .accelerate_state import our_loader_in
from .extras import ExtraArguments, current_arguments, extras_of, set_extras
from .loader import DataLoader

_Target = TypeVar("_Target")

_TRAINERS_LOADERS = "get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"


def _as_ours(stock: Any, arguments: ExtraArguments) -> DataLoader[Any]:
    ours: DataLoader[Any] = DataLoader.__new__(DataLoader)
    vars(ours).update({"in_order": True, **vars(stock), "_iterator": None})  # PyTorch has `in_order` from 2.6 on
    set_extras(ours, arguments, is_subclass=False)
    return ours


def _placed_on(wrapper: Any) -> Any:
    """Where Accelerate moves the batches, if it does."""
    return wrapper.state.device if accelerate_state.dispatches(wrapper) else vars(wrapper).get("device")


def _adopt(wrapper: Any, arguments: ExtraArguments) -> None:
    base = wrapper.base_dataloader
    if isinstance(base, DataLoader):  # which may have workers, or a state to go on from
        base.device, base.keep_on_cpu, base.restart_workers, base.device_transform = arguments
        current_arguments(base)
    else:
        wrapper.base_dataloader = _as_ours(base, arguments)
    accelerate_state.attach(wrapper)
    is_elsewhere = arguments.keep_on_cpu or arguments.device is not _placed_on(wrapper)
    if is_elsewhere and not accelerate_state.dispatches(wrapper):
        wrapper.device = None  # or it would move what is to stay on the CPU


def _adopt_rebuilt(rebuilt: Any, source: Any) -> Any:
    """Gives it the extra arguments of the loader that it was made from."""
    arguments = current_arguments(source)
    if type(rebuilt) is torch.utils.data.DataLoader:
        return _as_ours(rebuilt, arguments)
    if type(vars(rebuilt).get("base_dataloader")) is torch.utils.data.DataLoader:  # not so for XLA
        if arguments.keep_on_cpu and accelerate_state.dispatches(rebuilt):
            warnings.warn(
                "keep_on_cpu has no effect while Accelerate dispatches; set dispatch_batches=False", stacklevel=1
            )
        _adopt(rebuilt, arguments._replace(device=_placed_on(rebuilt) or arguments.device))
    return rebuilt


def _prepare(prepare: Callable[..., Any], dataloader: Any, *arguments: Any, **options: Any) -> Any:
    if (source := our_loader_in(dataloader)) is None:
        return prepare(dataloader, *arguments, **options)
    call = inspect.signature(prepare).bind(dataloader, *arguments, **options)
    if is_saved := call.arguments.get("use_stateful_dataloader", False):
        call.arguments["use_stateful_dataloader"] = False  # or it would make torchdata's
    prepared = _adopt_rebuilt(prepare(*call.args, **call.kwargs), source)
    if extras_of(source).resumption is not None and our_loader_in(prepared) is not None:
        prepared.load_state_dict(source.state_dict())
    if is_saved:
        accelerate_state.save_with_checkpoints(prepared)
    return prepared


def _skip_first_batches(skip: Callable[..., Any], dataloader: Any, *arguments: Any, **options: Any) -> Any:
    skipping, source = skip(dataloader, *arguments, **options), our_loader_in(dataloader)
    if source is None:
        return skipping
    if accelerate_state.is_saved(dataloader):
        source.load_state_dict({})  # or the epoch after this one would begin at the checkpoint's place
        warnings.warn(
            "checkpoints have no place in an epoch of skip_first_batches; a stateful loader resumes without that call",
            stacklevel=1,
        )
    return _adopt_rebuilt(skipping, source)


@functools.cache
def install() -> None:
    """It changes nothing for other loaders."""
    from accelerate import data_loader

    if hasattr(data_loader, "DataLoaderAdapter"):  # from 0.34 on
        wrap_in_place(data_loader.prepare_data_loader, _prepare)
        wrap_in_place(data_loader.skip_first_batches, _skip_first_batches)
        accelerate_state.install()


def accelerate(
    prepared: _Target,
    *,
    device: torch.device | str | int | None = None,
    keep_on_cpu: str | int | Iterable[str | int] | None = None,
    restart_workers: int | None = None,
    device_transform: Callable[[Any], Any] | None = None,
) -> _Target:
    """Makes a Hugging Face `Trainer`, or a loader from `Accelerator.prepare`, load through cuev, and returns it.

    The other arguments are those of `DataLoader`. The default device is Accelerate's.
    """
    target: Any = prepared
    given = ExtraArguments(device, keep_on_cpu, restart_workers, device_transform)._asdict()
    given = {name: value for name, value in given.items() if value is not None}
    if all(hasattr(type(target), name) for name in _TRAINERS_LOADERS):
        for name in _TRAINERS_LOADERS:
            wrap(target, name, lambda get, *arguments, **options: _if_prepared(get(*arguments, **options), given))
        return prepared
    if not _is_prepared(target):
        found = type(getattr(target, "base_dataloader", target)).__name__
        raise InvalidArgument(
            "accelerate takes a Trainer, or a loader from Accelerator.prepare (0.34 or later, not torchdata's), "
            f"not a {found}"
        )
    if keep_on_cpu is not None and accelerate_state.dispatches(target):
        raise InvalidArgument("keep_on_cpu cannot work while Accelerate dispatches; set dispatch_batches=False")
    install()
    ours = our_loader_in(target)
    before = ExtraArguments(_placed_on(target) or "cpu") if ours is None else current_arguments(ours)
    _adopt(target, before._replace(device=_placed_on(target) or before.device)._replace(**given))
    return prepared


def _is_prepared(loader: Any) -> bool:
    return type(getattr(loader, "base_dataloader", None)) in (torch.utils.data.DataLoader, DataLoader)


def _if_prepared(loader: Any, given: dict[str, Any]) -> Any:
    """A subclass of `Trainer` may make loaders of its own."""
    return accelerate(loader, **given) if _is_prepared(loader) else loader
