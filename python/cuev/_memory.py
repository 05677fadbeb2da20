"""Shows shared bytes to NumPy, PyTorch and the rest, without a copy."""

import importlib.util
import sys
from typing import Any, TypeVar

from . import _devices, _native, _streams
from ._errors import InvalidArgument

# DLPack's numbers.
_CPU = 1
_CUDA = 2
_NO_ORDERING = -1

_Subclass = TypeVar("_Subclass", bound="Memory")


class Memory(_native.Exporter):
    """A shared buffer, or one slot of it. `memoryview` and NumPy see host memory, and `from_dlpack` either sort."""

    _buffer: _native.Buffer
    _name: str
    _size: int
    _gpu: str | None

    def __init__(self) -> None:
        raise TypeError("get a Memory from the `data` of a channel's slot or message")

    @classmethod
    def _from_native(cls: type[_Subclass], native: _native.Buffer) -> _Subclass:
        memory = cls.__new__(cls)
        _native.Exporter.__init__(memory, native)
        memory._buffer = native
        memory._name, memory._size, memory._gpu = native.name(), native.size(), native.gpu()
        return memory

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self._size

    @property
    def device(self) -> int | str | None:
        """The number of the GPU, or its UUID if this process cannot see it; None for host memory."""
        return _devices.ordinal_or_uuid(self._gpu)

    def data_ptr(self) -> int:
        """The memory's address, valid while its buffer is open. For a GPU buffer this starts CUDA."""
        return self._buffer.data()

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self.device
        if isinstance(device, str):
            raise InvalidArgument(
                f"buffer {self._name!r} is on {device}, which this process cannot see; check CUDA_VISIBLE_DEVICES"
            )
        return (_CPU, 0) if device is None else (_CUDA, device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The bytes as a one-dimensional uint8 tensor. `stream` is made to wait for the GPU's current stream."""
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError(f"buffer {self._name!r} can only be viewed where it is; make the view, then move that")
        if device[0] == _CPU and copy:
            return self._host_copy(max_version)
        producer: _streams.RawStream | None
        if copy:
            capsule, producer = self._gpu_copy(device[1])
        else:
            capsule = self._buffer.dlpack(*device, max_version is not None and max_version[0] >= 1)
            producer = _streams.current(device[1]) if device[0] == _CUDA and stream != _NO_ORDERING else None
        if producer is not None and stream != _NO_ORDERING:
            _streams.order_after(producer, _streams.raw_of(stream or _streams.LEGACY_STREAM)[0], device[1])
        return capsule

    def _host_copy(self, max_version: tuple[int, int] | None) -> Any:
        if importlib.util.find_spec("numpy") is not None:
            view = self.__array__()
            try:
                return view.__dlpack__(max_version=max_version, copy=True)
            except TypeError:  # before NumPy 2.1
                return view.copy().__dlpack__()
        if (torch := sys.modules.get("torch")) is None:
            raise self._missing_library_error("NumPy or PyTorch")
        return torch.utils.dlpack.to_dlpack(torch.from_dlpack(self).clone())

    def _gpu_copy(self, gpu: int) -> tuple[Any, _streams.RawStream]:
        """With the stream that fills it. Its memory is a framework's, since that of a buffer is slow to get."""
        if (torch := _streams.started_torch()) is not None:
            capsule = torch.utils.dlpack.to_dlpack(torch.from_dlpack(self).clone())
            return capsule, _streams.raw_of(torch.cuda.current_stream(gpu))
        if (cupy := sys.modules.get("cupy")) is None:
            raise self._missing_library_error("PyTorch or CuPy")
        with cupy.cuda.Device(gpu):
            capsule = cupy.from_dlpack(self).copy().__dlpack__(stream=_NO_ORDERING)
            return capsule, _streams.raw_of(cupy.cuda.get_current_stream())

    def _missing_library_error(self, wanted: str) -> BufferError:
        return BufferError(f"a copy of buffer {self._name!r} needs {wanted}; make a view, then copy that")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # NumPy ignores an error from the buffer protocol, and would make an array of this one object.
        import numpy

        array = numpy.asarray(memoryview(self), dtype=dtype)
        return array.copy() if copy else array
