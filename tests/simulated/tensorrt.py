"""The part of TensorRT 10.3's Python interface that edgerun may use. An engine is its ONNX model, run on the CPU."""

import ctypes
import enum
import weakref
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from simulated.driver import HOST, POISON

SCRATCH_BYTES = 1000


def at(address, info):
    shape = [axis.dim_value for axis in info.type.tensor_type.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    return np.ndarray(shape, dtype, (ctypes.c_uint8 * (int(np.prod(shape)) * dtype.itemsize)).from_address(address))


def make_tensorrt(gpu):
    module = module_from_spec(ModuleSpec("tensorrt", None))
    vars(module).update(
        __version__="10.3.0", builds=0, runs=0, timing_seen=[], spoil=None, host_node=False, on_run=lambda: None
    )
    module.builders, module.alive = 0, weakref.WeakSet()
    module.ILogger = type("ILogger", (), {"Severity": enum.IntEnum("Severity", {"ERROR": 1})})
    module.NetworkDefinitionCreationFlag = enum.IntEnum("Creation", {"STRONGLY_TYPED": 1})
    module.BuilderFlag = enum.IntEnum("Flag", {"TF32": 6})
    module.ExecutionContextAllocationStrategy = enum.IntEnum("Strategy", {"USER_MANAGED": 2})

    class Config:
        max_aux_streams, tf32 = -1, True

        def clear_flag(self, flag):
            self.tf32 = False

        def create_timing_cache(self, data):
            module.timing_seen.append(data)
            return SimpleNamespace(serialize=lambda: data + b"+")

        def set_timing_cache(self, cache, ignore_mismatch):
            self.get_timing_cache = lambda: cache
            return True

    class Builder:
        def __init__(self, logger):
            self.create_builder_config = Config
            module.builders += 1
            module.alive.add(self)

        def create_network(self, flags):
            assert flags == 2
            return SimpleNamespace()

        def build_serialized_network(self, network, config):
            assert config.max_aux_streams == 0 and not config.tf32
            module.builds += 1
            return network.model.SerializeToString()

    class OnnxParser:
        def __init__(self, network, logger):
            self.network = network

        def parse_from_file(self, path):
            self.network.model = onnx.load(path)
            return True

    class Context:
        def __init__(self, engine):
            self.engine, self.addresses = engine, {}
            module.alive.add(self)

        def set_device_memory(self, address, size):
            assert address % 512 == 0 and size >= SCRATCH_BYTES
            self.scratch = address

        def set_tensor_address(self, name, address):
            self.addresses[name] = address
            return address % 256 == 0

        def execute_async_v3(self, stream):
            gpu.submit(self.run)
            if module.host_node:
                gpu.submit(lambda: None, HOST)
            return True

        def run(self):
            graph = self.engine.graph
            module.runs += 1
            module.on_run()
            # An engine may write its outputs and scratch before it has read its inputs.
            ctypes.memset(self.scratch, POISON, SCRATCH_BYTES)
            outputs = [at(self.addresses[info.name], info) for info in graph.output]
            for output in outputs:
                ctypes.memset(output.ctypes.data, POISON, output.nbytes)
            results = self.engine.session.run(
                None, {info.name: at(self.addresses[info.name], info) for info in graph.input}
            )
            for output, result in zip(outputs, results, strict=True):
                output[...] = module.spoil(graph, result) if module.spoil else result

    class Engine:
        device_memory_size_v2 = SCRATCH_BYTES

        def __init__(self, data):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            self.graph, self.session = onnx.load_from_string(data).graph, onnxruntime.InferenceSession(data, options)

        def create_execution_context(self, strategy):
            return Context(self)

    module.Builder, module.OnnxParser = Builder, OnnxParser
    module.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=Engine)
    return module
