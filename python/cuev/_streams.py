"""Finds the CUDA stream behind an argument, without importing any framework."""

import enum
import functools
import sys
from typing import Any, Final, Protocol, TypeAlias

from . import _native
from ._arguments import whole_number, wrong_type
from ._errors import InvalidArgument


class Host(enum.Enum):
    HOST = enum.auto()

    def __repr__(self) -> str:
        return "cuev.HOST"


HOST: Final = Host.HOST
"""In place of a stream: the calling thread. In place of a device: host memory."""


class _ProtocolStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    @property
    def stream_id(self) -> int: ...


class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


StreamLike: TypeAlias = _ProtocolStream | _TorchStream | _CupyStream | int

# A handle, and for a default stream the GPU that it is of, since all GPUs' default streams have the same handles.
RawStream: TypeAlias = tuple[int, int]
THREADS_GPU: Final = -1
DEFAULT_STREAM: Final = (0, THREADS_GPU)

LEGACY_STREAM: Final = 1
_LAST_DEFAULT_HANDLE = 2
FIRST_ADDRESS: Final = 1 << 22


def started_torch() -> Any:
    """PyTorch, if it has started CUDA in this process; else None."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return sys.modules["torch"] if is_initialized is not None and is_initialized() else None


def torch_current(gpu: int) -> RawStream | None:
    # The public calls would build a Stream object for every record and wait.
    private = sys.modules.get("torch._C")
    get_gpu = getattr(private, "_cuda_getDevice", None)
    get_handle = getattr(private, "_cuda_getCurrentRawStream", None)
    torch = started_torch()
    if get_gpu is None or get_handle is None:
        return None if torch is None else raw_of(torch.cuda.current_stream(None if gpu == THREADS_GPU else gpu))
    if torch is None:
        # Creating a stream and making it current does not count as starting.
        threads_gpu = _native.threads_gpu()
        handle = get_handle(threads_gpu) if threads_gpu is not None and gpu in (THREADS_GPU, threads_gpu) else 0
        return (handle, THREADS_GPU) if handle != 0 else None
    if gpu == THREADS_GPU:
        gpu = get_gpu()
    handle = get_handle(gpu)
    return handle, gpu if handle <= _LAST_DEFAULT_HANDLE else THREADS_GPU


def cupy_current(gpu: int) -> RawStream | None:
    get_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    if get_stream is None or not _native.process_has_context():
        return None
    handle, its_gpu = raw_of(get_stream(gpu))
    return handle, its_gpu if THREADS_GPU in (gpu, its_gpu) else gpu


def current(gpu: int = THREADS_GPU) -> RawStream | None:
    """What `stream=None` means; None for the host. Starts nothing.

    With both frameworks in use, a stream that was chosen in either goes before the other's default one.
    """
    from_torch = torch_current(gpu)
    if from_torch is not None and from_torch[0] != 0:
        return from_torch
    from_cupy = cupy_current(gpu)
    if from_cupy is not None and from_cupy[0] != 0:
        return from_cupy
    return from_torch or from_cupy or (None if _native.threads_gpu() is None else (0, gpu))


def _is_from_cupy(value: object) -> bool:
    return type(value).__module__.startswith("cupy")


def _handle_of(stream: Any) -> object:
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        answer = protocol() if callable(protocol) else protocol
        if not isinstance(answer, tuple | list) or len(answer) != 2 or answer[0] != 0:
            raise TypeError(f"__cuda_stream__ must give (0, handle), not {answer!r}")
        return answer[1]
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream
    # CuPy's events and memory have a `ptr` too, and the driver would crash on one.
    if hasattr(stream, "ptr") and (hasattr(stream, "wait_event") or not _is_from_cupy(stream)):
        return stream.ptr
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(stream, torch.Stream | torch.cpu.Stream):
        if (device_type := stream.device.type if isinstance(stream, torch.Stream) else "cpu") != "cuda":
            raise TypeError(
                f"a stream must be of a CUDA GPU, not of PyTorch's {device_type!r} device; "
                "for the calling thread, pass cuev.HOST, or call synchronize()"
            )
        fields = {field: getattr(stream, field) for field in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**fields).cuda_stream
    raise wrong_type("a stream", "one of PyTorch, CuPy or cuda.core, or an integer handle", stream)


def _not_a_handle(number: int) -> InvalidArgument:
    return InvalidArgument(f"{number} is not a stream's handle; the stream comes first, so pass anything else by name")


@functools.lru_cache(maxsize=64)
def _check_address(handle: int) -> None:
    if not _native.may_be_a_stream(handle):
        raise _not_a_handle(handle)


def raw_of(stream: object) -> RawStream:
    handle = whole_number("a stream's handle", _handle_of(stream))
    if handle >= FIRST_ADDRESS and handle % 8 == 0:
        if isinstance(stream, int):
            _check_address(handle)
        return handle, THREADS_GPU
    if handle > _LAST_DEFAULT_HANDLE:
        raise _not_a_handle(handle)
    if _is_from_cupy(stream):
        return handle, sys.modules["cupy.cuda"].runtime.getDevice()
    return handle, getattr(stream, "device_index", THREADS_GPU)


def raw_or_host(stream: StreamLike | Host | None) -> RawStream | None:
    """The stream that an argument of a shared event means; None for the host."""
    if stream is None:
        return current()
    return None if stream is HOST else raw_of(stream)


def order_after(earlier: RawStream, later: int, gpu: int) -> None:
    """Makes the work that the stream `later` gets from now on wait for what `earlier` has now."""
    if (earlier[0] or LEGACY_STREAM) == (later or LEGACY_STREAM):
        return
    event = _native.make_event(False, False, False, False, None)
    event.record(*earlier)
    event.block(later, gpu)


def owner_of_current(handle: int | None, gpu: int) -> object:
    """What must stay alive for a handle from `current` to stay good. PyTorch never destroys its streams."""
    get_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    return get_stream(gpu) if handle and get_stream is not None else None


def positional_stream(by_position: Any, by_name: Any, call: str, other: str, largest: int | None) -> Any:
    """The stream of a call whose first argument may be a mistake for `other`, if it is a number up to `largest`."""
    if by_name is not None:
        raise TypeError(f"{call}() got two streams; if the first is a {other}, pass it as {other}=")
    is_whole = hasattr(by_position, "__index__")
    if largest is not None and (isinstance(by_position, float) or (is_whole and by_position <= largest)):
        raise InvalidArgument(
            f"{call}() takes the stream first, and {by_position} looks like a {other}; pass {other}={by_position}"
            + (f", or stream={by_position} if it is a stream" if is_whole else "")
        )
    return by_position
