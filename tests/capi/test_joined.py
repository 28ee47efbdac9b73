"""The library inside this very interpreter, which lets it meet the simulated GPU."""

import ctypes
import gc
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p, sizeof
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT, assert_same
from models_in_onnx import GATED_INPUTS, gated_model

import edgerun
from edgerun.capi import abi, bridge
from edgerun.capi.abi import Status

ILLEGAL_ADDRESS = 700


class Handle:
    def __init__(self, dll, path, **options):
        self.dll, self.pointer = dll, c_void_p()
        options = abi.Options(sizeof(abi.Options), **options)
        self.status = dll.edgerun_open(bytes(path), byref(options), byref(self.pointer))

    def __call__(self, function, *arguments):
        return getattr(self.dll, f"edgerun_{function}")(self.pointer, *arguments)

    def move(self, function, name, array):
        return self(function, name.encode(), c_void_p(array.ctypes.data), c_size_t(array.nbytes))

    def set_inputs(self, inputs):
        assert not any(self.move("set_input", name, array) for name, array in inputs.items())

    @property
    def error(self):
        return self.dll.edgerun_last_error().decode()


@pytest.fixture(scope="module")
def dll(library):
    loaded = ctypes.CDLL(str(library.path))
    loaded.edgerun_last_error.restype = ctypes.c_char_p
    return loaded


@pytest.fixture
def on_gpu(dll, export, simulated_gpu):
    path = export(gated_model(), GATED_INPUTS)
    with edgerun.load(path) as runtime:
        expected = runtime.run(GATED_INPUTS).outputs
    handle = Handle(dll, path, strict=True)
    assert handle.status == Status.OK, handle.error
    handle.expected, handle.path = expected, path
    yield handle
    handle("close")


def test_device_buffers_and_the_callers_stream(on_gpu, simulated_gpu):
    y = np.zeros_like(on_gpu.expected["y"])
    on_gpu.set_inputs({"on": GATED_INPUTS["on"]})
    assert not on_gpu.move("set_device_input", "x", GATED_INPUTS["x"])  # the simulated GPU's memory is the host's
    assert not on_gpu.move("set_device_output", "y", y)
    assert not on_gpu("launch", byref(abi.LaunchOptions(sizeof(abi.LaunchOptions), stream=77)))
    assert not on_gpu("wait", ctypes.c_double(-1), None)
    assert_same({"y": y}, on_gpu.expected, 0)
    assert [77 in pair for pair in simulated_gpu.stream_waits] == [True, True]
    assert on_gpu.move("get_output", "y", y) == Status.INPUT and "device memory" in on_gpu.error

    y[...] = 0
    on_gpu.set_inputs(GATED_INPUTS)
    assert not on_gpu("run", None)
    assert not y.any(), "a device buffer serves one frame"
    assert not on_gpu.move("get_output", "y", y)
    assert_same({"y": y}, on_gpu.expected, 0)


def test_a_wait_that_timed_out_can_be_repeated(on_gpu, simulated_gpu):
    y = np.zeros_like(on_gpu.expected["y"])
    on_gpu.set_inputs(GATED_INPUTS)
    assert not on_gpu("launch", None)
    simulated_gpu.stalled = True
    assert on_gpu("wait", ctypes.c_double(1), None) == Status.TIMEOUT
    assert on_gpu.move("get_output", "y", y) == Status.INPUT
    simulated_gpu.stalled = False
    assert not on_gpu("wait", ctypes.c_double(5000), None) and not on_gpu.move("get_output", "y", y)
    assert_same({"y": y}, on_gpu.expected, 0)


def test_a_lost_context_has_its_own_status_and_no_fallback(on_gpu, simulated_gpu, dll):
    on_gpu.set_inputs(GATED_INPUTS)
    simulated_gpu.cuEventSynchronize = simulated_gpu.cuStreamCreate = lambda *arguments: ILLEGAL_ADDRESS
    assert on_gpu("run", None) == Status.CONTEXT_LOST
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in on_gpu.error and "restart" in on_gpu.error
    on_gpu.set_inputs(GATED_INPUTS)
    assert on_gpu("run", None) == Status.CONTEXT_LOST
    assert Handle(dll, on_gpu.path).status == Status.CONTEXT_LOST


def test_the_guards_cuts_and_the_record_reach_the_caller(dll, export, tmp_path):
    from edgerun.nn import gated

    inputs = {"x": np.ones(2, "f"), "on": np.array(True)}
    path = export(lambda x, on: gated(on, lambda h: h.sin(), x.cos(), name="extra", optional=True), inputs)
    handle = Handle(dll, path, deadline_ms=1e-6, record=bytes(tmp_path / "frames.jsonl"))
    handle.set_inputs(inputs)
    frame, route, count = abi.Frame(), ctypes.POINTER(abi.Decision)(), c_size_t()
    assert not handle("run", byref(frame)) and not handle("get_route", byref(route), byref(count))
    assert (frame.cut_count, count.value, route[0].name, route[0].value, route[0].cut) == (1, 1, b"extra", 0, 1)
    handle("close")
    assert '"cut":["extra"]' in (tmp_path / "frames.jsonl").read_text()


def test_the_frame_after_a_failed_launch_does_not_run_on_its_inputs(on_gpu, monkeypatch):
    on_gpu.set_inputs(GATED_INPUTS)
    with monkeypatch.context() as patch:
        patch.setattr(edgerun.Runtime, "launch", mock.Mock(side_effect=edgerun.EngineError("a stage failed")))
        assert on_gpu("run", None) == Status.ENGINE
    assert on_gpu("run", None) == Status.INPUT and "missing" in on_gpu.error


def test_an_unexpected_exception_becomes_a_status(dll, bundle, monkeypatch):
    settings = (sys.getswitchinterval(), gc.get_freeze_count(), sys.stderr)
    handle = Handle(dll, bundle)
    monkeypatch.setattr(edgerun.Runtime, "reset", lambda self: sys.exit("é" * 5000))
    assert handle("reset") == Status.INTERNAL and handle.error.startswith("SystemExit: éé")
    handle("close")
    assert settings == (sys.getswitchinterval(), gc.get_freeze_count(), sys.stderr)


def test_a_library_from_other_sources_is_refused():
    with pytest.raises(ImportError, match="another version"):
        bridge.attach("0" * 64, 0, False)


def test_ctypes_and_the_compiler_agree_on_every_field_and_number(library):
    structs = {
        "edgerun_options": abi.Options,
        "edgerun_tensor": abi.Tensor,
        "edgerun_info": abi.Info,
        "edgerun_launch_options": abi.LaunchOptions,
        "edgerun_frame": abi.Frame,
        "edgerun_decision": abi.Decision,
        "port": abi.Port,
    }
    facts = {f"sizeof({name})": sizeof(kind) for name, kind in structs.items()}
    for name, kind in {**structs, "edgerun_runtime": abi.Shared}.items():
        for field, field_kind in kind._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(kind, field).offset
            facts[f"sizeof((({name} *)0)->{field})"] = sizeof(field_kind)
    facts |= {f"EDGERUN_ERROR_{status.name}": status.value for status in Status if status}
    facts |= {operation.name: operation.value for operation in abi.Operation}
    facts |= {name: getattr(abi, name) for name in ("NO_RESULT", "RUNNING", "FINISHED", "ERROR_BYTES")}
    source = "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    command = ["cc", "-fsyntax-only", *library.cflags, "-include", ROOT / "edgerun/capi/shim/shim.h", "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
