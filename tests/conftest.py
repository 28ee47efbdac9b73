import ctypes.util
import functools
import itertools
import os
import sys
from pathlib import Path

import pytest

import edgerun
from edgerun.devices import kernels, open_gpu
from edgerun.errors import EngineError


@pytest.fixture(scope="session")
def data_dir():
    """Real sensor data, which is not part of the project."""
    folder = os.environ.get("EDGERUN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set EDGERUN_DATA to the folder of real sensor data")
    return Path(folder).resolve()


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    try:
        if needing_gpu:
            open_gpu().close()
    except EngineError as error:
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {error}"))


@pytest.fixture(scope="session")
def simulated_library(tmp_path_factory):
    if ctypes.util.find_library("cuda"):
        pytest.skip("the simulated driver cannot share a process with a real one")
    from simulated.driver import Library

    with pytest.MonkeyPatch.context() as patch:
        # NVRTC's output is checked on its own, so these tests compile it once.
        patch.setattr(kernels, "compile_cubin", functools.cache(kernels.compile_cubin))
        yield Library(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def simulated_gpu(simulated_library, monkeypatch):
    """A simulated GPU with a simulated TensorRT, which `edgerun.load` then picks by itself."""
    from simulated.driver import SimulatedGpu
    from simulated.tensorrt import make_tensorrt

    gpu = simulated_library.gpu = SimulatedGpu(simulated_library)
    gpu.tensorrt = make_tensorrt(gpu)
    monkeypatch.setitem(sys.modules, "tensorrt", gpu.tensorrt)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)  # the real one must not meet the simulated driver
    yield gpu
    simulated_library.gpu = None
    assert not gpu.faults
    assert not gpu.allocations, "device memory was not freed"
    assert gpu.context_depth == 0


@pytest.fixture
def export(tmp_path):
    """Exports a module, an ONNX model or a plain function into a new bundle."""
    import onnx
    from helpers import as_module

    paths = (tmp_path / f"model{number}.edgerun" for number in itertools.count())

    def run(model, inputs, **options):
        path = next(paths)
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, source := path.with_suffix(".onnx"))
            return edgerun.export(source, path, inputs, **options)
        return edgerun.export(as_module(model), path, inputs, **options)

    return run
