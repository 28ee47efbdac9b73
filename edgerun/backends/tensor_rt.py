"""TensorRT and TensorRT-RTX, kept to the API of 10.3: strongly typed, shared scratch, no auxiliary streams."""

import importlib
import logging
import platform
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from edgerun.backends.base import Call, Engine, Site
from edgerun.backends.cache import fingerprint
from edgerun.errors import EngineError

_OLDEST_VERSION = (10, 3)
_BUILD_OPTIONS_VERSION = "2"  # raise it when `_build` changes, so that cached engines are built again
_log = logging.getLogger("edgerun")


@cache
def _logger(module_name: str) -> Any:
    """One for the process: TensorRT keeps the first logger that it is given."""
    trt = importlib.import_module(module_name)

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
            _log.debug("TensorRT: %s", message)

        def take_error(self) -> str:
            """Once only, so that a later failure is not given this cause."""
            message, self.last_error = self.last_error, ""
            return message

    return Logger()


class TensorRTEngine(Engine):
    name = "tensorrt"
    needs_gpu = True
    module_name: ClassVar[str] = "tensorrt"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trt = importlib.import_module(self.module_name)
        self._logger = _logger(self.module_name)
        self._builder: Any = None
        self._runtime: Any = None
        self._engines: dict[str, Any] = {}
        self._contexts: list[Any] = []

    @classmethod
    def probe(cls, device_kind: str) -> str:
        try:
            version = importlib.import_module(cls.module_name).__version__
        except (ImportError, OSError) as error:
            raise EngineError(f"{error}; install edgerun[{cls.name}], or on a Jetson use JetPack's TensorRT") from error
        if cls.module_name == "tensorrt" and tuple(map(int, version.split(".")[:2])) < _OLDEST_VERSION:
            raise EngineError(f"TensorRT {version} is too old; upgrade to 10.3 (JetPack 6.1) or later")
        return f"{cls.name} {version}"

    def target(self) -> dict[str, str]:
        """All that an engine depends on besides its stage. A Jetson's 30W mode halves the multiprocessors."""
        gpu = self.gpu
        return {
            **self._library(),
            "GPU": f"{gpu.name} ({gpu.architecture})",
            "multiprocessors": str(gpu.multiprocessor_count),
        }

    def _library(self) -> dict[str, str]:
        return {"library": self.probe("cuda"), "machine": platform.machine(), "options": _BUILD_OPTIONS_VERSION}

    def _prepare(self, stage: str) -> int:
        source = self.bundle.manifest.checksums[self.bundle.plan.stages[stage].files[self.precision]]
        data = self.cache.fetch(stage, ".engine", source, self.target(), lambda: self._build(stage))
        if self.device.kind != "cuda":
            return 0
        self._runtime = self._runtime or self._start(self._trt.Runtime)
        engine = self._runtime.deserialize_cuda_engine(data)
        if engine is None:
            raise self._failure(stage, "cannot load its engine")
        self._engines[stage] = engine
        return int(engine.device_memory_size_v2)

    def _start(self, kind: Any) -> Any:
        try:
            return kind(self._logger)
        except TypeError as error:  # how its bindings report a null pointer
            raise EngineError(
                f"{self.name} cannot start ({self._logger.take_error()}); "
                "install the build of it that matches the driver's CUDA version"
            ) from error

    def _build(self, stage: str) -> bytes:
        try:
            import onnx_ir

            from edgerun.backends.stage_model import load_stage
            from edgerun.backends.tensor_rt_parser import spell_out
        except ImportError as error:
            raise EngineError(f"building engines needs onnx-ir ({error}); run `pip install onnx-ir`") from error
        trt = self._trt
        # A builder loads a large library of kernels each time that one is made.
        builder = self._builder = self._builder or self._start(trt.Builder)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        with tempfile.TemporaryDirectory(prefix="edgerun-") as folder:
            path = Path(folder) / "stage.onnx"
            model = spell_out(load_stage(self.stage_file(stage)))
            onnx_ir.save(model, path, external_data="weights.bin", size_threshold_bytes=1024)
            if not parser.parse_from_file(str(path)):
                raise self._failure(stage, "cannot parse it", str(parser.get_error(0)) if parser.num_errors else "")
            config = builder.create_builder_config()
            config.max_aux_streams = 0
            config.clear_flag(trt.BuilderFlag.TF32)
            if hasattr(trt.BuilderFlag, "STRICT_NANS"):  # later than 10.3; checks and state rely on seeing NaN
                config.set_flag(trt.BuilderFlag.STRICT_NANS)
            serialized = self._serialize(builder, network, config)
        if serialized is None:
            raise self._failure(stage, "cannot build it")
        return bytes(serialized)

    def _serialize(self, builder: Any, network: Any, config: Any) -> Any:
        """Layers of one shape recur from stage to stage, so all builds for a target share their timings."""
        path = self.cache.folder / f"timing-{fingerprint(self.target())}.cache"
        timings = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
        if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, ignore_mismatch=False)
        serialized = builder.build_serialized_network(network, config)
        if serialized is not None:
            self.cache.store({path: bytes(config.get_timing_cache().serialize())})
        return serialized

    def _bind(self, site: Site) -> Call:
        self._builder = None  # every stage is built by now
        engine, stream = self._engines[site.run.stage], self.gpu.stream
        context = engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if context is None:
            raise self._failure(site.run.name, "cannot make a context")
        self._contexts.append(context)
        context.set_device_memory(site.scratch, engine.device_memory_size_v2)
        for prefix, addresses in (("in", site.inputs), ("out", site.outputs)):
            for position, address in enumerate(addresses):
                if not context.set_tensor_address(f"{prefix}{position}", address):
                    raise self._failure(site.run.name, f"cannot bind {prefix}{position}")

        # By position, so that `close` frees the context, and its engine's weights, whoever keeps the call.
        slot = len(self._contexts) - 1

        def enqueue() -> None:
            if not self._contexts[slot].execute_async_v3(stream):
                raise self._failure(site.run.name, "cannot run it")

        return enqueue

    def _failure(self, stage: str, what: str, detail: str = "") -> EngineError:
        cause = " ".join((detail or self._logger.take_error()).splitlines()[:2])
        return EngineError(f"stage '{stage}': {self.name} {what}: {cause}")

    def close(self) -> None:
        self._contexts.clear()
        self._engines.clear()
        self._builder = self._runtime = None


class TensorRTRTXEngine(TensorRTEngine):
    """Its engines are built without a GPU and specialised when loaded, so one serves every RTX card."""

    name = "tensorrt-rtx"
    module_name = "tensorrt_rtx"

    def target(self) -> dict[str, str]:
        return self._library()

    def _serialize(self, builder: Any, network: Any, config: Any) -> Any:
        # It times nothing, so it has no use for a timing cache. Capture needs this flag.
        config.set_flag(self._trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return builder.build_serialized_network(network, config)
