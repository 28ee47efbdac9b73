"""Chooses a device, an engine and a precision. `auto` keeps its reasons; a choice made by name never falls back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from edgerun.backends import ENGINES, engine_class
from edgerun.backends.base import Engine
from edgerun.backends.cache import EngineCache
from edgerun.bundle import Bundle
from edgerun.devices import Device, open_gpu
from edgerun.devices.cpu import CpuDevice
from edgerun.errors import EngineError, InputError
from edgerun.plan import Precision


@dataclass(frozen=True)
class Choice:
    engine: type[Engine]
    gpu_index: int | None  # None for the CPU
    precision: Precision

    def open(self, bundle: Bundle, cache: EngineCache) -> Engine:
        """The caller closes the engine, and then its device."""
        device: Device = CpuDevice() if self.gpu_index is None else open_gpu(self.gpu_index)
        try:
            return self.engine(bundle, device, self.precision, cache)
        except BaseException:
            device.close()
            raise


def choices(
    engine: str, device: str, precision: str, reasons: list[str], *, build_only: bool = False
) -> Iterator[Choice]:
    """What to try, best first. What is passed over goes into `reasons`. The CPU never follows a usable GPU engine."""
    if precision not in ("auto", "fp32", "fp16"):
        raise InputError(f"there is no precision '{precision}'; choose auto, fp32 or fp16 (INT8 comes from Q/DQ nodes)")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"there is no device '{device}'; choose auto, cpu, cuda or cuda:N")
    named = None if engine == "auto" else engine_class(engine)

    def choice(kind: type[Engine], gpu_index: int | None) -> Choice:
        default = "fp16" if gpu_index is not None or kind.needs_gpu else "fp32"
        return Choice(kind, gpu_index, cast(Precision, default if precision == "auto" else precision))

    index, found = int(device.partition(":")[2] or 0), False
    if device != "cpu" and _has_gpu(index, reasons):
        for name in [engine] if named else ENGINES:
            try:
                kind = engine_class(name)
                kind.probe("cuda")
            except EngineError as error:
                reasons.append(f"{name} cannot use the GPU: {error}")
            else:
                found = True
                yield choice(kind, index)
    if found:
        return
    kind = named or engine_class("onnxruntime")
    if device.startswith("cuda") or (kind.needs_gpu and not (build_only and engine == "tensorrt-rtx")):
        raise EngineError(
            f"{engine if named else 'edgerun'} cannot run on a GPU here: {'; '.join(reasons) or 'the device is cpu'}"
        )
    kind.probe("cpu")
    yield choice(kind, None)


def _has_gpu(index: int, reasons: list[str]) -> bool:
    try:
        open_gpu(index).close()
    except EngineError as error:
        reasons.append(str(error))
        return False
    return True
