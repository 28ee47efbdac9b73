"""What every engine does: run one stage at fixed addresses and, on a GPU, record that as a CUDA graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, cast

from edgerun import files
from edgerun.backends.cache import EngineCache
from edgerun.bundle import Bundle
from edgerun.devices import Device, cpu, kernels
from edgerun.errors import CaptureError, EngineError
from edgerun.plan import Precision, Run

if TYPE_CHECKING:
    from edgerun.devices.cuda import CudaDevice

Call = Callable[[], None]


@dataclass(frozen=True)
class Site:
    """Where one Run step's data lives. Sites in one lane never run at once."""

    run: Run
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scratch: int
    lane: int


class Engine(ABC):
    """Kernel stages are served here, whatever the engine: all on a GPU, and on the CPU those that work in place."""

    name: ClassVar[str]
    needs_gpu: ClassVar[bool] = False
    can_record: ClassVar[bool] = True

    def __init__(self, bundle: Bundle, device: Device, precision: Precision, cache: EngineCache) -> None:
        self.bundle, self.device, self.precision, self.cache = bundle, device, precision, cache
        self._scratch_bytes: dict[str, int] = {}

    @classmethod
    @abstractmethod
    def probe(cls, device_kind: str) -> str:
        """The library and its version. Raises EngineError, with the remedy, if it cannot serve that kind of device."""

    @abstractmethod
    def _prepare(self, stage: str) -> int:
        """Build or load a stage. Returns the scratch that it needs, in bytes."""

    @abstractmethod
    def _bind(self, site: Site) -> Call: ...

    def _record(self, site: Site, call: Call) -> int:
        from edgerun.devices.cuda_graph import capture

        return capture(self.gpu, call)

    @abstractmethod
    def close(self) -> None: ...

    def release_scratch(self) -> None:  # noqa: B027 (most engines use the scratch that they are given)
        """Give back what runs have allocated by themselves. The next run allocates it again."""

    @property
    def gpu(self) -> CudaDevice:
        assert self.device.kind == "cuda"
        return cast("CudaDevice", self.device)

    def stage_file(self, stage: str) -> Path:
        return self.bundle.file(self.bundle.plan.stages[stage].files[self.precision])

    def load_kernels(self) -> None:
        architecture, conditions = self.gpu.architecture, self.gpu.has_conditional_nodes
        source = files.sha256(kernels.source(conditions).encode())
        target = {"architecture": architecture, "driver": str(self.gpu.driver_version // 1000)}
        self.gpu.load_kernels(
            self.cache.fetch(
                "kernels", ".cubin", source, target, lambda: kernels.compile_cubin(architecture, conditions)
            )
        )

    def prepare(self, stage: str) -> int:
        if stage not in self._scratch_bytes:
            is_kernel = self._is_kernel(stage)
            self._scratch_bytes[stage] = (
                kernels.scratch_bytes(self.bundle.plan.stages[stage]) if is_kernel else self._prepare(stage)
            )
        return self._scratch_bytes[stage]

    def bind(self, site: Site) -> Call:
        """What runs the stage on the device's queue."""
        if not self._is_kernel(site.run.stage):
            return self._bind(site)
        stage = self.bundle.plan.stages[site.run.stage]
        if self.device.kind == "cpu":
            return cpu.row_writer(self.device, stage, self.precision, site.inputs, site.outputs[0])
        launches = kernels.stage_launches(stage, self.precision, site.inputs, site.outputs, site.scratch)
        launchers = [self.gpu.launcher(launch) for launch in launches]

        def launch_all() -> None:
            for launch in launchers:
                launch()

        return launch_all

    def record(self, site: Site, call: Call) -> int:
        """The handle of a CUDA graph that does what `call` does. `call` has just run once."""
        from edgerun.devices.cuda_graph import forbidden_node

        try:
            graph = Engine._record(self, site, call) if self._is_kernel(site.run.stage) else self._record(site, call)
        except EngineError as error:
            raise CaptureError(f"stage '{site.run.name}' cannot be captured: {error}") from error
        if found := forbidden_node(graph):
            raise CaptureError(f"stage '{site.run.name}' holds {found}, which a conditional graph may not")
        return graph

    def _is_kernel(self, stage: str) -> bool:
        kernel = self.bundle.plan.stages[stage].kernel
        return kernel is not None and (self.device.kind == "cuda" or self.needs_gpu or kernel.overwrites_rows)
