"""The GPU path against a simulated driver and TensorRT. `tests/gpu` runs it on real hardware."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, floats, stock_onnx_runtime
from models_in_onnx import GATED_INPUTS, gated_model

import edgerun
from edgerun.nn import gated
from edgerun.runtime.verify import verify

EXPECTED = stock_onnx_runtime(gated_model().SerializeToString())(GATED_INPUTS)


@pytest.fixture
def bundle(export, simulated_gpu):
    return export(gated_model(), GATED_INPUTS)


def test_auto_picks_tensorrt_fp16_and_one_graph(bundle, simulated_gpu):
    with edgerun.load(bundle) as runtime:
        assert str(runtime) == "tensorrt, fp16, graph dispatch on Simulated GPU"
        assert len(runtime.workspace.scratch_bytes) == 1
        frame = runtime.run(GATED_INPUTS)
        assert verify(runtime).problem is None
    assert_same(frame.outputs, EXPECTED, 1e-2)
    assert not np.array_equal(frame.outputs["y"], EXPECTED["y"])


def test_launch_returns_before_the_work_and_wait_can_time_out(bundle, simulated_gpu):
    with edgerun.load(bundle) as runtime:
        runs = simulated_gpu.tensorrt.runs
        runtime.launch(GATED_INPUTS)
        simulated_gpu.stalled = True
        with pytest.raises(edgerun.WaitTimeoutError):
            runtime.wait(timeout_s=0.001)
        assert simulated_gpu.tensorrt.runs == runs
        simulated_gpu.stalled = False
        assert_same(runtime.wait(timeout_s=5).outputs, EXPECTED, 1e-2)


def by_interface(array):
    return SimpleNamespace(__cuda_array_interface__={**array.__array_interface__, "version": 3})


def by_dlpack(array):
    return SimpleNamespace(__dlpack_device__=lambda: (2, 0), __dlpack__=lambda stream: array.__dlpack__())


@pytest.mark.parametrize("on_device", [by_interface, by_dlpack])
def test_device_arrays_and_the_callers_stream(on_device, bundle, simulated_gpu):
    result, x = np.zeros_like(EXPECTED["y"]), GATED_INPUTS["x"]
    with edgerun.load(bundle) as runtime:
        out = {"y": on_device(result)}
        frame = runtime.run(
            {"x": on_device(x), "on": on_device(np.array(True))}, out=out, stream=SimpleNamespace(cuda_stream=77)
        )
        own = runtime.workspace.engine.gpu.stream
        assert simulated_gpu.stream_waits == [(77, own), (own, 77)]
        assert frame.outputs == out and frame.route == {"gate": 1}
        assert_same({"y": result}, EXPECTED, 1e-2)
        with pytest.raises(edgerun.InputError, match="not contiguous"):
            runtime.run({"x": on_device(x.T), "on": True})
        with pytest.raises(edgerun.InputError, match="output 'y' is float32"):
            runtime.run(GATED_INPUTS, out={"y": on_device(result[:2])})


def test_an_upload_is_queued_beside_the_running_frame(bundle, simulated_gpu):
    inputs = [{**GATED_INPUTS, "x": GATED_INPUTS["x"] * gain} for gain in (1, 2, 3)]
    with edgerun.load(bundle) as runtime:
        expected = [runtime.run(frame).outputs for frame in inputs]
        sent = runtime.upload(inputs[0])
        own, beside = runtime.workspace.engine.gpu.stream, sent["x"].__cuda_array_interface__["stream"]
        for following, outputs in zip([*inputs[1:], inputs[0]], expected, strict=True):
            simulated_gpu.stream_waits.clear()
            runtime.launch(old := sent)
            assert simulated_gpu.stream_waits == [(beside, own), (own, beside)]
            sent = runtime.upload(mine := {**following, "x": following["x"].astype(">f4")})
            mine["x"][:] = np.nan
            assert_same(runtime.wait().outputs, outputs, 0)
        with pytest.raises(edgerun.InputError, match="upload of 'x' has been replaced"):
            runtime.run(old)
        with pytest.raises(edgerun.InputError, match="must have shape"):
            runtime.upload({"x": floats(2)})
        assert_same(runtime.run(sent).outputs, expected[0], 0)
    with pytest.raises(edgerun.InputError, match="runtime is closed"):
        sent["x"].__cuda_array_interface__  # noqa: B018


def test_an_upload_on_the_cpu_is_a_copy(bundle):
    with edgerun.load(bundle, device="cpu") as runtime:
        sent = runtime.upload(mine := {**GATED_INPUTS, "x": GATED_INPUTS["x"].copy()})
        mine["x"][:] = np.nan
        assert_same(runtime.run(sent).outputs, EXPECTED)


@pytest.mark.parametrize(
    ("fault", "message"), [("node", "stage 'stem' holds a HOST node"), ("driver", "need CUDA 12.4.*has 12.2")]
)
def test_auto_says_why_it_dispatches_from_the_host(fault, message, bundle, simulated_gpu):
    simulated_gpu.tensorrt.host_node = fault == "node"
    simulated_gpu.driver_version = 12020 if fault == "driver" else 12060
    with pytest.raises(edgerun.EngineError, match=message) as refusal:
        edgerun.load(bundle, dispatch="graph")
    with edgerun.load(bundle) as runtime:
        assert runtime.dispatch == "host" and str(refusal.value) in str(runtime)
        assert_same(runtime.run(GATED_INPUTS).outputs, EXPECTED, 1e-2)


def test_build_rebuilds_only_what_changed_and_shares_its_timings(bundle, simulated_gpu):
    report = edgerun.build(bundle)
    assert report.built == ["kernels", "stem", "layer"] and len(report.checked) == 2
    assert simulated_gpu.tensorrt.timing_seen == [b"", b"+"]
    assert not edgerun.build(bundle).built
    onnx.save(gated_model(second_seed=3), bundle.with_suffix(".onnx"))
    edgerun.export(bundle.with_suffix(".onnx"), bundle, GATED_INPUTS)
    assert edgerun.build(bundle).built == ["layer"]
    assert len(list(bundle.glob("engines/*.engine"))) == 2


def test_strict_loading_never_builds_and_names_the_mismatch(bundle, simulated_gpu):
    with pytest.raises(edgerun.EngineError, match=r"not built.*edgerun build"):
        edgerun.load(bundle, strict=True)
    edgerun.build(bundle)
    edgerun.load(bundle, strict=True).close()
    simulated_gpu.multiprocessors = 8
    with pytest.raises(edgerun.EngineError, match="built for multiprocessors 16, but this is multiprocessors 8"):
        edgerun.load(bundle, strict=True)
    simulated_gpu.multiprocessors, simulated_gpu.tensorrt.__version__ = 16, "10.7.0"
    with pytest.raises(edgerun.EngineError, match=r"tensorrt 10\.3\.0, but this is library tensorrt 10\.7\.0"):
        edgerun.load(bundle, strict=True)
    assert simulated_gpu.tensorrt.builds == 2


def test_a_damaged_engine_is_refused_or_built_again(bundle, simulated_gpu):
    edgerun.build(bundle)
    engine = next(bundle.glob("engines/layer*.engine"))
    engine.write_bytes(engine.read_bytes()[:-1])
    with pytest.raises(edgerun.BundleError, match="damaged"):
        edgerun.load(bundle, strict=True)
    assert edgerun.build(bundle).built == ["layer"]


@pytest.mark.parametrize(
    ("factor", "message"), [(1.1, "stage 'stem' has a relative error of 0.1"), (np.nan, "stage 'stem' gives NaN")]
)
def test_an_engine_that_misses_its_references_is_named_and_not_kept(factor, message, bundle, simulated_gpu):
    with edgerun.load(bundle) as runtime:
        simulated_gpu.tensorrt.spoil = lambda graph, result: result * factor
        assert verify(runtime).problem.startswith(message)
    for attempt in (edgerun.build, edgerun.load):
        with pytest.raises(edgerun.CheckError, match=message):
            attempt(bundle)
        assert not list(bundle.glob("engines/*.engine"))


def test_a_gpu_engine_that_fails_does_not_drop_to_the_cpu(bundle, simulated_gpu):
    simulated_gpu.tensorrt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda data: None)
    with pytest.raises(edgerun.EngineError, match="stage 'stem': tensorrt cannot load its engine"):
        edgerun.load(bundle)


@pytest.mark.parametrize(
    ("count", "precision", "flipped", "reordered", "problem"),
    [(3, "fp32", 0, 2, None), (1, "fp32", 1, 0, "example 0 flips 1 values"), (1, "fp16", 1, 0, None)],
)
def test_verify_tells_a_near_tie_from_an_error(count, precision, flipped, reordered, problem, export, simulated_gpu):
    def model(x, boxes, on):
        scores = gated(on, torch.exp, x, name="score")
        return boxes[scores.topk(count).indices]

    def nudge(graph, result):
        is_scoring = any(node.op_type == "Exp" for node in graph.node)
        return result * np.array([1, 1 + 2e-5, 1, 1], result.dtype) if is_scoring else result

    inputs = {"x": np.array([1e-5, 0, -1, -2], "f"), "boxes": np.array([1, 2, 3, 4], "f"), "on": True}
    with edgerun.load(export(model, inputs), precision=precision) as runtime:
        simulated_gpu.tensorrt.spoil = nudge
        result = verify(runtime)
    assert (result.frames[0].flipped, result.frames[0].reordered, result.problem) == (flipped, reordered, problem)
