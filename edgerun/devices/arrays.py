"""Reads a caller's device array, through DLPack or `__cuda_array_interface__`."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from edgerun.errors import InputError, first_line

if TYPE_CHECKING:
    from edgerun.devices.cuda import CudaDevice

_DLPACK_HOST_DEVICES = (1, 3)  # plain and pinned host memory
_DLPACK_CUDA_DEVICES = (2, 13)  # device and managed memory
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: Any  # held until the frame ends, and with it the memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_device_array(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def view(gpu: CudaDevice, name: str, value: Any) -> DeviceArray:
    """The GPU's stream then waits for the stream that produces the array, where the protocol tells which."""
    try:
        array, strides_bytes = (_from_dlpack if hasattr(value, "__dlpack__") else _from_interface)(gpu, value)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"'{name}' cannot be read as a device array: {first_line(error)}") from error
    for axis, stride_bytes in enumerate(strides_bytes):
        if array.shape[axis] > 1 and stride_bytes != math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize:
            raise InputError(f"'{name}' is a device array that is not contiguous; make it contiguous first")
    if not array.dtype.isnative:
        raise InputError(f"'{name}' is a device array in the other byte order; convert it")
    return array


def _from_dlpack(gpu: CudaDevice, value: Any) -> tuple[DeviceArray, list[int]]:
    kind, index = value.__dlpack_device__()
    if kind not in _DLPACK_CUDA_DEVICES:
        raise TypeError("it is not in CUDA memory")
    if kind == _DLPACK_CUDA_DEVICES[0] and index != gpu.index:
        raise ValueError(f"it is on GPU {index}, and this runtime is on GPU {gpu.index}")
    # The capsule is only read, so it releases its hold on the array by itself.
    capsule = value.__dlpack__(stream=gpu.stream)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.kind not in _DLPACK_KINDS or tensor.lanes != 1:
        raise TypeError("edgerun does not take its element type")
    dtype = np.dtype(f"{_DLPACK_KINDS[tensor.kind]}{tensor.bits // 8}")
    array = DeviceArray(tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.rank]), dtype, value)
    return array, [stride * dtype.itemsize for stride in tensor.strides[: tensor.rank]] if tensor.strides else []


def _from_interface(gpu: CudaDevice, value: Any) -> tuple[DeviceArray, list[int]]:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask")
    array = DeviceArray(int(interface["data"][0]), tuple(interface["shape"]), np.dtype(interface["typestr"]), value)
    if interface.get("stream"):
        gpu.order_streams(interface["stream"], gpu.stream)
    return array, list(interface.get("strides") or ())
