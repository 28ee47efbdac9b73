"""Stock ONNX Runtime and TensorRT, each on the whole model with its `If` nodes."""

import importlib
import importlib.util
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.race.terms import CannotRun, Case, Entrant, Timed, Track
from benchmarks.race.timing import fastest, thread_counts
from benchmarks.race.torch_io import Tensors, host_tensors, static_entrant, static_inputs
from edgerun.compiler import to_onnx

_CUDA_PROVIDER = "CUDAExecutionProvider"
_ERRORS_ONLY = 3


def if_model(track: Track, half: bool) -> Path:
    plain, halved = track.folder / "model.onnx", track.folder / "half.onnx"
    if not plain.exists():
        to_onnx(track.workload.model, plain, track.workload.arguments(track.workload.cases[-1], padded=True))
    if half and not halved.exists():
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(plain), keep_io_types=True), halved)
    return halved if half else plain


def onnx_runtime(track: Track, one_thread: bool = False) -> Entrant:
    provider = _CUDA_PROVIDER if track.on_gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise CannotRun("this ONNX Runtime has no CUDA provider")
    path, hosted = if_model(track, track.half), host_tensors(track, padded=True)

    def entrant(threads: int) -> Entrant:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
        session = onnxruntime.InferenceSession(path, options, providers=[provider])
        if provider not in session.get_providers():
            raise CannotRun("ONNX Runtime could not start its CUDA provider")
        names = [output.name for output in session.get_outputs()]

        def prepare(case: Case) -> Timed:
            run = partial(session.run, names, {name: tensor.numpy() for name, tensor in hosted(case).items()})
            return lambda: dict(zip(names, run(), strict=True))

        return prepare

    return fastest(track, [entrant(threads) for threads in ([1] if one_thread else thread_counts(track))])


def tensorrt(track: Track) -> Entrant:
    """One engine, enqueued on each frame: TensorRT cannot capture an `If`."""
    if not track.on_gpu:
        raise CannotRun("it needs a GPU")
    name = next((name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)), None)
    if name is None:
        raise CannotRun("TensorRT is not installed")
    trt = importlib.import_module(name)
    logger = trt.Logger(trt.Logger.ERROR)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(build_engine(track, trt, logger))
    context, inputs = engine.create_execution_context(), static_inputs(track)
    outputs = {}
    for port in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if port not in inputs:
            dtype = getattr(torch, np.dtype(trt.nptype(engine.get_tensor_dtype(port))).name)
            outputs[port] = torch.empty(tuple(engine.get_tensor_shape(port)), dtype=dtype, device=track.device)
        context.set_tensor_address(port, {**inputs, **outputs}[port].data_ptr())
    stream = torch.cuda.Stream()  # on the default stream, TensorRT adds waits of its own

    def run(owners: object = (logger, runtime, engine)) -> Tensors:
        stream.wait_stream(torch.cuda.current_stream())
        if not context.execute_async_v3(stream.cuda_stream):
            raise CannotRun("TensorRT cannot run its engine")
        torch.cuda.current_stream().wait_stream(stream)
        return outputs

    return static_entrant(track, inputs, run)


def build_engine(track: Track, trt: Any, logger: Any) -> Any:
    """TensorRT 10 places FP16 by itself. Later libraries take their types from the model."""
    chooses_types = trt.__name__ == "tensorrt" and hasattr(trt.BuilderFlag, "FP16")
    builder = trt.Builder(logger)
    network = builder.create_network(0 if chooses_types else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse_from_file(str(if_model(track, track.half and not chooses_types))):
        raise CannotRun(f"TensorRT cannot parse the model: {parser.get_error(0).desc()}")
    if track.half and chooses_types:
        config.set_flag(trt.BuilderFlag.FP16)
    serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        raise CannotRun("TensorRT cannot build the model")
    return serialized
