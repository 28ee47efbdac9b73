import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch

from edgerun.bundle import open_bundle
from edgerun.plan import walk

ROOT = Path(__file__).parent.parent


def as_module(model):
    if isinstance(model, torch.nn.Module):
        return model
    module = torch.nn.Module()
    module.forward = model
    return module


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def eager(model, inputs, **more):
    with torch.no_grad():
        result = model(**{name: torch.tensor(np.asarray(value)) for name, value in {**inputs, **more}.items()})
    return {name: value.numpy() for name, value in (result if isinstance(result, dict) else {"output": result}).items()}


def relative_error(found, expected):
    return float(np.abs(found.astype(np.float64) - expected).max() / max(np.abs(expected).max(), 1e-30))


def assert_same(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype), name
        if array.dtype.kind == "f":
            assert relative_error(found[name], array) <= tolerance, name
        else:
            np.testing.assert_array_equal(found[name], array, name)


def stock_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(
        zip(names, session.run(None, {name: np.asarray(x) for name, x in inputs.items()}), strict=True)
    )


def steps_of(path, kind):
    return [step for step in walk(open_bundle(path).plan.steps) if isinstance(step, kind)]


def poison_temporaries(runtime):
    """Whatever no frame has a right to remember becomes NaN. For the CPU and the simulated GPU."""
    space = runtime.workspace
    for name in space.arena.offsets.keys() - set(space.plan.kept_tensors):
        ctypes.memset(space.address(name), 0xFF, space.size_bytes(name))


def command(*arguments):
    """Runs Python in a process of its own, as a user would."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


@contextmanager
def count_driver_calls(counts):
    """Counts edgerun's own CUDA calls."""
    from edgerun.devices import cuda, cuda_graph

    call = cuda.call

    def counting(function, *arguments):
        counts[function.__name__] += 1
        return call(function, *arguments)

    with mock.patch.object(cuda, "call", counting), mock.patch.object(cuda_graph, "call", counting):
        yield
