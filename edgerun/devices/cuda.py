"""One NVIDIA GPU through the driver API. Every CUDA call that edgerun makes is here or in `cuda_graph`."""

import ctypes
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from edgerun.devices import Timestamp
from edgerun.devices.kernels import Launch
from edgerun.errors import ContextLostError, EngineError
from edgerun.memory import SCRATCH_ALIGNMENT_BYTES, align
from edgerun.plan import Array

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_POLL_INTERVAL_S = 50e-6
# After these, every call in the context fails: an uncorrectable or contained memory error, an illegal address, the
# watchdog, a destroyed context, a device assert, the faults of a kernel from a stack error to a failed launch, leaked
# tensor memory, an ended MPS client and an external device's error.
_CONTEXT_LOST = frozenset({214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911})


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A driver call's results, or an EngineError."""
    results = function(*arguments)
    if (status := results[0]) != _SUCCESS:
        if int(status) in _CONTEXT_LOST:
            raise ContextLostError(f"the CUDA context is lost ({status.name}); restart the process")
        raise EngineError(f"{function.__name__} failed with {status.name}")
    return results[1] if len(results) == 2 else results[1:]


class _Current:
    """Makes a context current for a block. A class, since a generator would cost each frame a microsecond or two."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        driver.cuCtxPopCurrent()


class KernelArguments:
    """The array of pointers that the driver takes, and the 64-bit values behind it."""

    def __init__(self, values: tuple[int, ...]) -> None:
        self._values = (ctypes.c_uint64 * len(values))(*values)
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        self.address = ctypes.addressof(self._pointers)


class CudaDevice:
    kind = "cuda"

    def __init__(self, index: int) -> None:
        try:
            call(driver.cuInit, 0)
        except (RuntimeError, OSError) as error:
            raise EngineError("no NVIDIA driver is installed") from error
        except EngineError as error:
            raise EngineError(f"no NVIDIA GPU is usable: {error}") from error
        if not 0 <= index < (count := call(driver.cuDeviceGetCount)):
            raise EngineError(f"there is no GPU {index}; the driver sees {count}")
        handle, attributes = call(driver.cuDeviceGet, index), driver.CUdevice_attribute
        self.index = index
        self.name: str = call(driver.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode()
        self.driver_version: int = call(driver.cuDriverGetVersion)
        self.has_conditional_nodes = self.driver_version >= 12040
        self.cuda_version = f"{self.driver_version // 1000}.{self.driver_version % 1000 // 10}"
        major, minor, self.multiprocessor_count = (
            call(driver.cuDeviceGetAttribute, attribute, handle)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.uuid = f"GPU-{uuid.UUID(bytes=call(driver.cuDeviceGetUuid, handle).bytes)}"  # NVML numbers GPUs otherwise
        self.architecture = f"sm_{major}{minor}"
        # The context that torch and TensorRT use. It is never released: pinned outputs may outlive this object.
        self.context = call(driver.cuDevicePrimaryCtxRetain, handle)
        self._current, self._cleanup = _Current(self.context), ExitStack()
        self._module: Any = None
        self._streams: list[int] = []
        with self.active():
            self.stream = self.new_stream()
            self._begin, self._end = self._new_event(), self._new_event()
            self._handover = self._new_event(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._require_event_timing()

    def _require_event_timing(self) -> None:
        """Bindings of CUDA 13 time events by a function that drivers before 12.8 lack. Better now than in a frame."""
        self.begin_frame()
        self.end_frame()
        try:
            self.wait_frame(None)
        except RuntimeError as error:
            self._cleanup.close()
            raise EngineError(
                f"cuda-bindings is too new for the driver's CUDA {self.cuda_version}; install edgerun[cuda12]"
            ) from error

    def active(self) -> AbstractContextManager[None]:
        return self._current

    def own(self, handle: Any, destroy: Callable[[Any], Any]) -> Any:
        self._cleanup.callback(destroy, handle)
        return handle

    def new_stream(self) -> int:
        handle = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._streams.append(int(self.own(handle, driver.cuStreamDestroy)))
        return self._streams[-1]

    def _new_event(self, flags: int = 0) -> Any:
        return self.own(call(driver.cuEventCreate, flags), driver.cuEventDestroy)

    def allocate(self, size_bytes: int) -> int:
        size_bytes += SCRATCH_ALIGNMENT_BYTES
        address = self.own(call(driver.cuMemAlloc, size_bytes), driver.cuMemFree)
        self.zero(int(address), size_bytes)
        return align(int(address), SCRATCH_ALIGNMENT_BYTES)

    def mirror(self, address: int, size_bytes: int) -> Array:
        host = int(call(driver.cuMemHostAlloc, max(size_bytes, 1), 0))
        memory = (ctypes.c_uint8 * size_bytes).from_address(host)
        weakref.finalize(memory, _free_pinned, self.context, host).atexit = False
        ctypes.memset(host, 0, size_bytes)
        return np.asarray(memory)

    def copy(self, target: int, source: int, size_bytes: int, stream: int | None = None) -> None:
        if size_bytes:
            call(driver.cuMemcpyAsync, target, source, size_bytes, stream or self.stream)

    def zero(self, address: int, size_bytes: int) -> None:
        if size_bytes:
            call(driver.cuMemsetD8Async, address, 0, size_bytes, self.stream)

    def synchronize(self, stream: int | None = None) -> None:
        call(driver.cuStreamSynchronize, stream or self.stream)

    def drain(self) -> None:
        for stream in self._streams:
            driver.cuStreamSynchronize(stream)

    def begin_frame(self) -> None:
        call(driver.cuEventRecord, self._begin, self.stream)

    def end_frame(self) -> None:
        call(driver.cuEventRecord, self._end, self.stream)

    def wait_frame(self, timeout_s: float | None) -> float | None:
        if timeout_s is not None:
            give_up_s = time.monotonic() + timeout_s
            while driver.cuEventQuery(self._end)[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
                if time.monotonic() >= give_up_s:
                    return None
                time.sleep(_POLL_INTERVAL_S)
        call(driver.cuEventSynchronize, self._end)
        return float(call(driver.cuEventElapsedTime, self._begin, self._end))

    def new_timestamp(self) -> Timestamp:
        event = self._new_event()
        return Timestamp(
            lambda: call(driver.cuEventRecord, event, self.stream),
            lambda: float(call(driver.cuEventElapsedTime, self._begin, event)),
        )

    def used_bytes(self) -> int:
        """Of the whole GPU: every process and its context."""
        free_bytes, total_bytes = call(driver.cuMemGetInfo)
        return int(total_bytes - free_bytes)

    def order_streams(self, first: int, then: int) -> None:
        """Later work in `then` waits for what `first` holds now."""
        try:
            call(driver.cuEventRecord, self._handover, first)
        except EngineError as error:
            raise EngineError(
                f"{error}; a stream must belong to GPU {self.index}'s primary context (pycuda.autoprimaryctx in PyCUDA)"
            ) from error
        call(driver.cuStreamWaitEvent, then, self._handover, 0)

    def load_kernels(self, cubin: bytes) -> None:
        try:
            self._module = self.own(call(driver.cuModuleLoadData, cubin), driver.cuModuleUnload)
        except EngineError as error:
            raise EngineError(
                f"{error}; the kernels need an NVRTC of no later major version than the driver's CUDA "
                f"{self.cuda_version}, so remove any newer one and delete the .cubin in the bundle's engines folder"
            ) from error

    def function(self, name: str) -> Any:
        return call(driver.cuModuleGetFunction, self._module, name.encode())

    def launcher(self, launch: Launch) -> Callable[[], None]:
        function, arguments = self.function(launch.kernel), KernelArguments(launch.arguments)

        def enqueue() -> None:
            call(
                driver.cuLaunchKernel,
                function,
                launch.blocks,
                1,
                1,
                launch.threads,
                1,
                1,
                0,
                self.stream,
                arguments.address,
                0,
            )

        return enqueue

    def close(self) -> None:
        with self.active():
            self._cleanup.close()


def _free_pinned(context: Any, address: int) -> None:
    driver.cuCtxPushCurrent(context)
    driver.cuMemFreeHost(address)
    driver.cuCtxPopCurrent()
