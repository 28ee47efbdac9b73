"""Stages as PyTorch operators: for any NVIDIA GPU without TensorRT, and on the CPU as a second opinion."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from edgerun.backends.base import Call, Engine, Site
from edgerun.backends.stage_model import load_stage
from edgerun.backends.torch_stage import TorchStage
from edgerun.errors import EngineError, first_line
from edgerun.plan import Tensor as Port


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        on_gpu = self.device.kind == "cuda"
        self._torch_device = torch.device("cuda", self.gpu.index) if on_gpu else torch.device("cpu")
        # Compiling is a build, which strict loading never does.
        self.compiles = on_gpu and not self.cache.strict and importlib.util.find_spec("triton") is not None
        self._stream = torch.cuda.ExternalStream(self.gpu.stream, self._torch_device) if on_gpu else None
        self._stages: dict[str, TorchStage] = {}
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._work: dict[str, Call] = {}
        self._lanes: dict[int, tuple[Any, Any]] = {}
        self._graphs: list[Any] = []

    @classmethod
    def probe(cls, device_kind: str) -> str:
        if device_kind == "cuda" and not torch.cuda.is_available():
            raise EngineError(f"torch {torch.__version__} cannot use the GPU; install a CUDA build of torch")
        return f"torch {torch.__version__}"

    def _prepare(self, stage: str) -> int:
        with self._running(stage, self._stream):
            self._stages[stage] = TorchStage(load_stage(self.stage_file(stage)).graph, self._torch_device)
        return 0

    def _bind(self, site: Site) -> Call:
        stage, ports = self._stages[site.run.stage], self.bundle.plan.stages[site.run.stage]
        views = [
            self._view(*pair) for pair in zip(site.inputs + site.outputs, ports.inputs + ports.outputs, strict=True)
        ]
        arguments, function = [*stage.weights, *views], stage.run
        if self.compiles:
            # Weights are arguments, so layers that differ only in them share one compilation.
            if stage.structure not in self._compiled:
                with self._running(site.run.name, self._stream):
                    traced = make_fx(stage.run, tracing_mode="fake")(
                        *(torch.empty_like(tensor) for tensor in arguments)
                    )
                self._compiled[stage.structure] = torch.compile(traced, dynamic=False)
            function = self._compiled[stage.structure]
        work = self._work[site.run.name] = lambda: function(*arguments)

        def run() -> None:
            with self._running(site.run.name, self._stream):
                work()

        return run

    def _record(self, site: Site, call: Call) -> int:
        from edgerun.devices.cuda_graph import no_collection

        # Lanes run side by side, so each has its own memory pool, and its own stream, which keys cuBLAS's workspace.
        if site.lane not in self._lanes:
            stream = torch.cuda.ExternalStream(self.gpu.new_stream(), self._torch_device)
            self._lanes[site.lane] = (stream, torch.cuda.graph_pool_handle())
        (stream, pool), work = self._lanes[site.lane], self._work[site.run.name]
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        self.device.synchronize()
        with self._running(site.run.name, stream):
            work()
            stream.synchronize()
            with no_collection():
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        self._graphs.append(graph)
        return int(graph.raw_cuda_graph())

    @contextmanager
    def _running(self, stage: str, stream: Any) -> Iterator[None]:
        # cuDNN's default TF32 would miss FP32's tolerance.
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if stream else nullcontext()
        try:
            with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext(), exact:
                yield
        except RuntimeError as error:
            raise EngineError(f"stage '{stage}' failed in torch: {first_line(error)}") from error

    def _view(self, address: int, port: Port) -> Tensor:
        dtype = port.numpy_dtype(self.precision)
        if self.device.kind == "cuda":
            interface = {"shape": port.shape, "typestr": dtype.str, "data": (address, False), "version": 2}
            view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._torch_device)
            if view.data_ptr() != address:
                raise EngineError("torch copied the arena, where it should have viewed it")
            return view
        memory = (ctypes.c_uint8 * port.size_bytes(self.precision)).from_address(address)
        return torch.frombuffer(memory, dtype=getattr(torch, dtype.name)).view(port.shape)

    def close(self) -> None:
        for held in (self._graphs, self._work, self._compiled, self._stages, self._lanes):
            held.clear()
        if self._stream:
            torch.cuda.empty_cache()  # what torch has cached for our streams, no other stream could use
