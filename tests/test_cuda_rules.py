"""Rules from NVIDIA's headers and sources, against the simulated driver and TensorRT-RTX's real parser."""

import gc
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
from helpers import floats
from models_in_onnx import GATED_INPUTS, gated_model, parse

import edgerun
from edgerun.backends.tensor_rt_parser import spell_out
from edgerun.devices import open_gpu
from edgerun.devices.arrays import view


@pytest.fixture
def gpu(simulated_gpu):
    with closing(open_gpu()) as device, device.active():
        yield device
        device.synchronize()


def test_no_garbage_is_collected_during_a_capture(gpu):
    from edgerun.devices.cuda_graph import capture

    old_runtime = [gpu.mirror(0, 8)]
    old_runtime.append(old_runtime)

    def enqueue():
        nonlocal old_runtime
        old_runtime = None
        assert not gc.isenabled()
        return [[] for _ in range(100_000)]

    capture(gpu, enqueue)
    assert gc.isenabled()


def test_a_captured_copy_may_touch_pinned_memory_but_not_pageable(gpu):
    from edgerun.devices.cuda_graph import capture, forbidden_node

    address = gpu.allocate(8)
    found = [
        forbidden_node(capture(gpu, lambda host=host: gpu.copy(address, host.ctypes.data, 8)))
        for host in (gpu.mirror(address, 8), np.zeros(8, np.uint8))
    ]
    assert found == [None, "a copy of pageable host memory"]


@pytest.mark.parametrize("status", [700, 810, 911])
def test_errors_that_need_a_new_process(status, gpu, simulated_gpu, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(edgerun.ContextLostError):
        patch.setattr(simulated_gpu, "drain", lambda: status)
        gpu.synchronize()


def test_bindings_too_new_for_the_driver_are_named(simulated_gpu, monkeypatch):
    def not_found(*events):
        raise RuntimeError('Function "cuEventElapsedTime_v2" not found')

    simulated_gpu.driver_version = 12060
    monkeypatch.setattr("cuda.bindings.driver.cuEventElapsedTime", not_found)
    with pytest.raises(edgerun.EngineError, match=r"too new for the driver's CUDA 12\.6; install edgerun\[cuda12\]"):
        open_gpu()


def test_kernels_from_too_new_a_compiler_are_named(gpu, simulated_gpu, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "cuModuleLoadData", lambda out, image: 200)
    with pytest.raises(edgerun.EngineError, match=r"INVALID_IMAGE.*NVRTC of no later major version"):
        gpu.load_kernels(b"cubin")


def test_a_stream_of_another_context_is_named(gpu, simulated_gpu, monkeypatch):
    monkeypatch.setattr(simulated_gpu, "cuEventRecord", lambda event, stream: 400)
    with pytest.raises(edgerun.EngineError, match=r"INVALID_HANDLE.*primary context"):
        gpu.order_streams(77, gpu.stream)


def described(**changes):
    return SimpleNamespace(__cuda_array_interface__={**floats(4).__array_interface__, "version": 3, **changes})


def on_device(kind, index):
    return SimpleNamespace(__dlpack_device__=lambda: (kind, index), __dlpack__=lambda stream: floats(4).__dlpack__())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (described(strides=(5,)), "not contiguous"),
        (described(mask=described()), "has a mask"),
        (on_device(10, 0), "not in CUDA memory"),
        (on_device(2, 1), "on GPU 1, and this runtime is on GPU 0"),
    ],
    ids=["packed records", "mask", "ROCm", "another GPU"],
)
def test_device_arrays_that_a_plain_copy_would_misread(array, message, gpu):
    with pytest.raises(edgerun.InputError, match=message):
        view(gpu, "x", array)


def test_one_builder_serves_all_stages_and_closing_frees_every_context(export, simulated_gpu):
    with edgerun.load(export(gated_model(), GATED_INPUTS), dispatch="host") as runtime:
        workspace, tensorrt = runtime.workspace, simulated_gpu.tensorrt
        assert (tensorrt.builders, tensorrt.builds) == (1, 2)
        assert {type(held).__name__ for held in tensorrt.alive} == {"Context"}
    assert workspace.calls and not tensorrt.alive


def test_a_tensorrt_for_another_cuda_is_named(export, simulated_gpu):
    def fail(logger):
        logger.log(1, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    simulated_gpu.tensorrt.Builder = fail
    with pytest.raises(edgerun.EngineError, match=r"error: 35.*matches the driver's CUDA version"):
        edgerun.load(export(gated_model(), GATED_INPUTS), engine="tensorrt")


def test_what_the_parser_of_10_3_would_assume_wrongly_is_spelled_out(export):
    model = parse(
        """m (float[4, 4] x, float[1, 1, 4, 4] image, float[1, 2, 2, 2] grid) => (float[] y, float[] z) {
            w = DequantizeLinear (levels, scales, zeros)
            q = QuantizeLinear (x, scale, zero)
            rounded = DequantizeLinear (q, scale, zero)
            h = MatMul (rounded, w)
            y = Trilu (h)
            z = GridSample <mode = "cubic"> (image, grid)
        }""",
        levels=np.arange(16, dtype="int8").reshape(4, 4),
        scales=np.array([1, 2, 3, 4], "f"),
        zeros=np.zeros(4, "int8"),
        scale=np.array(0.1, "f"),
        zero=np.array(0, "int8"),
    )
    graph = spell_out(ir.from_proto(model)).graph
    stated = [{name: attribute.value for name, attribute in node.attributes.items()} for node in graph]
    assert stated == [{"axis": 1}, {}, {}, {}, {"upper": 1}, {"mode": "bicubic"}]
    inputs = {"x": floats(4, 4), "image": floats(1, 1, 4, 4), "grid": floats(1, 2, 2, 2)}
    assert edgerun.build(export(model, inputs), engine="tensorrt-rtx", device="cpu").built


def test_a_current_parser_still_knows_the_old_name_of_cubic_sampling():
    trt = pytest.importorskip("tensorrt_rtx")
    from edgerun.backends.tensor_rt import _logger

    text = 'm (float[1, 1, 4, 4] x, float[1, 2, 2, 2] g) => (float[] y) { y = GridSample <mode = "cubic"> (x, g) }'
    builder = trt.Builder(_logger("tensorrt_rtx"))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger("tensorrt_rtx"))
    assert parser.parse(ir.to_proto(spell_out(ir.from_proto(parse(text)))).SerializeToString())
    (layer,) = (layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
    layer.__class__ = trt.IGridSampleLayer
    assert layer.interpolation_mode == trt.InterpolationMode.CUBIC
