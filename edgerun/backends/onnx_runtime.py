"""ONNX Runtime: the engine for the CPU, and for a GPU under host dispatch. It also computes the references."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

from edgerun.backends.base import Call, Engine, Site
from edgerun.errors import EngineError, first_line
from edgerun.plan import Array
from edgerun.stage_file import empty_stage_file

_CUDA_PROVIDER = "CUDAExecutionProvider"
_GROW_AS_REQUESTED = 1
_FATAL_ONLY = 4  # its errors reach the user once, as ours
# Waking a second thread costs more than it saves on a stage under both of these.
_THREADED_MULTIPLY_ADDS = 1 << 24
_THREADED_BYTES = 1 << 21


def _options(threaded: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Each session has a pool of its own, which would keep spinning while the next stage needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Its faster INT8 kernels saturate on x86 processors without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not threaded:
        options.intra_op_num_threads = 1
    return options


def _sharing_scratch(options: Any) -> Any:
    """One arena for all stages, where each would keep its own peak."""
    _register_shared_scratch()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.enable_mem_pattern = False  # one block for a whole stage would not fit the holes that others leave
    return options


@cache
def _register_shared_scratch() -> None:
    """Only sessions that ask for it use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(Exception):  # the application has registered its own, which serves as well
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": _GROW_AS_REQUESTED}))


def _session(model: str | bytes, options: Any, provider: Any = "CPUExecutionProvider") -> Any:
    slower = ["SkipLayerNormFusion"] if provider == "CPUExecutionProvider" else []  # than the two that it fuses
    try:
        return ort.InferenceSession(
            model, options, providers=[provider], enable_fallback=False, disabled_optimizers=slower
        )
    except Exception as error:  # its errors share no base class
        raise EngineError(f"ONNX Runtime refuses it: {first_line(error)}") from error


def plain_session(model: str | bytes, threaded: bool) -> Any:
    """A CPU session for a few runs. Nodes run in file order and free their memory at once."""
    options = _options(threaded)
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _session(model, options)


def run_session(session: Any, inputs: Sequence[Array]) -> list[Array]:
    try:
        return list(session.run(None, {f"in{position}": array for position, array in enumerate(inputs)}))
    except Exception as error:
        raise EngineError(first_line(error)) from error


class OnnxRuntimeEngine(Engine):
    name = "onnxruntime"
    can_record = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sessions: dict[str, Any] = {}

    @classmethod
    def probe(cls, device_kind: str) -> str:
        if device_kind == "cuda" and _CUDA_PROVIDER not in ort.get_available_providers():
            raise EngineError("this ONNX Runtime has no CUDA provider; replace onnxruntime with onnxruntime-gpu")
        return f"ONNX Runtime {ort.__version__}"

    def _prepare(self, stage: str) -> int:
        facts = self.bundle.plan.stages[stage]
        large = facts.multiply_adds >= _THREADED_MULTIPLY_ADDS or facts.port_bytes >= _THREADED_BYTES
        # Its threaded ScatterND loses updates that hit the same row.
        options = _sharing_scratch(_options(threaded=large and not facts.kernel))
        provider: Any = "CPUExecutionProvider"
        if self.device.kind == "cuda":
            provider = (
                _CUDA_PROVIDER,
                {"device_id": self.gpu.index, "user_compute_stream": str(self.gpu.stream), "use_tf32": 0},
            )
        try:
            session = _session(str(self.stage_file(stage)), options, provider)
        except EngineError as error:
            raise EngineError(f"stage '{stage}': {error}") from error
        if self.device.kind == "cuda" and _CUDA_PROVIDER not in session.get_providers():
            raise EngineError("ONNX Runtime could not start its CUDA provider; check its CUDA and cuDNN libraries")
        self._sessions[stage] = session
        return 0

    def _bind(self, site: Site) -> Call:
        session, stage = self._sessions[site.run.stage], self.bundle.plan.stages[site.run.stage]
        binding, index = session.io_binding(), self.gpu.index if self.device.kind == "cuda" else 0
        sides = (
            ("in", binding.bind_input, stage.inputs, site.inputs),
            ("out", binding.bind_output, stage.outputs, site.outputs),
        )
        for prefix, bind, ports, addresses in sides:
            for position, (port, address) in enumerate(zip(ports, addresses, strict=True)):
                dtype = port.numpy_dtype(self.precision).type
                bind(f"{prefix}{position}", self.device.kind, index, dtype, list(port.shape), address)

        def run() -> None:
            try:
                session.run_with_iobinding(binding)
            except Exception as error:
                raise EngineError(f"stage '{site.run.name}' failed: {first_line(error)}") from error

        return run

    def close(self) -> None:
        self._sessions.clear()
        self.release_scratch()

    def release_scratch(self) -> None:
        # The arena shrinks only at the end of a run that asks for it.
        shrink = ort.RunOptions()
        shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        session = _session(empty_stage_file(), _sharing_scratch(_options(threaded=False)))
        with suppress(Exception):  # the application's own allocator may be no arena
            session.run(None, {"in0": np.array(True)}, shrink)
