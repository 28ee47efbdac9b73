"""Proves on this very device that a TensorRT engine runs inside an IF node which the GPU opens and closes.

The bundle is written by hand, since a device has neither torch nor a use for the compiler.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from edgerun.backends import engine_class
from edgerun.bundle import REFERENCE_FOLDER, Example
from edgerun.bundle_writer import writing_bundle
from edgerun.devices import open_gpu
from edgerun.errors import CheckError, EngineError
from edgerun.plan import Array, Copy, If, Output, Plan, Run, Stage, Tensor
from edgerun.runtime.api import load

_WIDTH = 64
_TOLERANCE = 1e-3
_GATE_STATES = (True, False, True)  # opening again shows that the condition is set anew on each launch


def self_test() -> str:
    """What was proved. Raises EngineError if it cannot be tried, and CheckError if a result is wrong."""
    with closing(open_gpu()):
        engine = _tensorrt()
    weight, *matrices = np.random.default_rng(0).standard_normal((1 + len(_GATE_STATES), _WIDTH, _WIDTH), np.float32)
    with tempfile.TemporaryDirectory(prefix="edgerun-") as folder:
        path = Path(folder) / "self-test.edgerun"
        write_gate_bundle(path, weight, matrices[0])
        with load(path, engine=engine, dispatch="graph", precision="fp32") as runtime:
            for on, x in zip(_GATE_STATES, matrices, strict=True):
                frame, expected = runtime.run({"x": x, "on": on}), _layer(x, weight) if on else x
                error = np.abs(frame.outputs["y"] - expected).max() / np.abs(expected).max()
                if frame.route != {"gate": on} or not error <= _TOLERANCE:
                    raise CheckError(
                        f"with its gate {'open' if on else 'closed'}, the layer ran {frame.route['gate']} times and "
                        f"the result has a relative error of {error:.2g}; use --dispatch host on this device"
                    )
            return f"a {engine} engine ran, and was skipped, inside an IF node on {runtime.device}"


def _tensorrt() -> str:
    failures = []
    for name in ("tensorrt", "tensorrt-rtx"):
        try:
            engine_class(name).probe("cuda")
        except EngineError as error:
            failures.append(error)
        else:
            return name
    raise failures[0]


def _layer(x: Array, weight: Array) -> Array:
    return np.asarray(np.maximum(x @ weight, 0))


def _layer_as_onnx(weight: Array) -> bytes:
    try:
        from onnx import numpy_helper, parser
    except ImportError as error:
        raise EngineError(f"building engines needs onnx-ir ({error}); run `pip install onnx-ir`") from error
    matrix = f"float{list(weight.shape)}"
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        layer ({matrix} in0) => ({matrix} out0) {{
            product = MatMul (in0, weight)
            out0 = Relu (product)
        }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    return bytes(model.SerializeToString())


def write_gate_bundle(path: Path, weight: Array, x: Array) -> None:
    """`y` is `relu(x @ weight)` where the input `on` is true, and otherwise `x`."""
    matrix = Tensor(x.shape, "float32")
    with writing_bundle(path) as writer:
        file = writer.add_stage("layer", _layer_as_onnx(weight))
        stage = Stage({"fp32": file, "fp16": file}, (matrix,), (matrix,), (False,), 0)
        plan = Plan(
            tensors={"x": matrix, "on": Tensor((), "bool"), "y": matrix},
            stages={"layer": stage},
            steps=(Copy("x", "y"), If("gate", "gate", "on", 0, (Run("layer", "layer", ("x",), ("y",)),))),
            inputs={"x": "x", "on": "on"},
            outputs={"y": Output("y", x.shape)},
            constants={},
            state={},
            row_counts={},
            persistent=(),
            budgets=(),
            status=None,
            failures=(),
        )
        x_file, on_file, y_file = (
            writer.add_array(REFERENCE_FOLDER, array) for array in (x, np.array(True), _layer(x, weight))
        )
        writer.finish(plan, (Example({"x": x_file, "on": on_file}, {"y": y_file}, {"gate": 1}, None),), {})
